"""Streams in step, whose small records wait in tails, and whose blocks are recycled."""

import shutil

import numpy as np
import pytest
from helpers import IS_LINUX, assert_same, faults_in, plain, snapshot

import mmbuf
from mmbuf.storage import system


def rows(streams, numbers):
    places = np.asarray(streams * 10_000 + numbers)
    obs = np.add.outer(places, np.zeros(48)).astype("f4")
    return {"obs": obs, "next_obs": obs + 1, "action": places, "terminated": places % 7 == 6}


def assert_genuine(buffer, batch):
    numbers, streams = buffer.locate(batch["_id"])
    assert_same(plain(batch), rows(streams, numbers))


@pytest.mark.long
@pytest.mark.skipif(not IS_LINUX, reason="freed space may stay taken")
def test_a_full_buffer_reuses_its_blocks_and_makes_no_holes(folder, monkeypatch):
    streams, holes, release = np.arange(512), [], system.release
    monkeypatch.setattr(system, "release", lambda *span: holes.append(release(*span)))
    monkeypatch.setattr("mmbuf.storage.format.planning._WAITING_BYTES", 100_000)
    with mmbuf.ReplayBuffer(folder, 512 * 128, streams=512, alpha=1) as buffer:
        with mmbuf.open(folder) as reader:
            for number in range(400):
                buffer.add_batch(rows(streams, number))
                if number % 37 == 0:
                    assert_genuine(reader, reader.sample(300))
                    assert_genuine(reader, reader.take(number, stream=streams))
        assert holes == []
        assert system.disk_usage(folder / "segments") < 1.6 * len(buffer) * 250
        buffer.clear()
        assert system.disk_usage(folder / "segments") < 0.2 * 512 * 128 * 250
    assert faults_in(folder) == []


@pytest.mark.long
def test_a_handle_whose_budget_does_not_map_the_tails(folder, tmp_path):
    def maps_tails(buffer):
        return buffer._handle.store.reader.files.shares.maps_tails

    streams = np.arange(1024)
    with mmbuf.ReplayBuffer(folder, 1024 * 1000, streams=1024) as buffer:
        for number in range(3):
            buffer.add_batch(rows(streams, number))
        killed = shutil.copytree(folder, tmp_path / "killed", copy_function=shutil.copyfile)
        with mmbuf.open(folder, memory="32MB") as reader:
            assert (maps_tails(buffer), maps_tails(reader)) == (True, False)
            assert_genuine(reader, reader.take(2, stream=streams))
    with mmbuf.ReplayBuffer(killed, memory="32MB") as buffer:
        buffer.add_batch(rows(streams, 3))
        buffer.extend(rows(5, np.arange(4, 90)), stream=5)
        assert_genuine(buffer, buffer.sample(1024 * 4 + 86, replace=False))
    assert faults_in(killed) == []


@pytest.mark.usefixtures("no_background")
def test_any_handles_flush_makes_what_waits_in_a_tail_durable(folder, tmp_path):
    with mmbuf.ReplayBuffer(folder, 999) as buffer, mmbuf.ReplayBuffer(folder) as other:
        for number in range(6):
            buffer.add(rows(0, number))
        other.flush()
        lost = shutil.copytree(folder, tmp_path / "lost")
    np.load(lost / "tails-1.npy", "r+")[:] = 0
    with mmbuf.ReplayBuffer(lost) as buffer:
        assert_same(plain(buffer.read()), rows(0, np.arange(6)))


@pytest.mark.usefixtures("no_background")
def test_after_a_power_loss_a_record_in_a_tail_does_not_pass_for_an_equal_one(folder, tmp_path):
    """The steps' tail is longer than that of the goals, and neither's count reached the disk."""
    goal = np.ones(256, "f4")
    with mmbuf.ReplayBuffer(folder, 10_000) as buffer:
        buffer.add(goal=goal, action=0)
        buffer.flush()
        durable = snapshot(folder)
        for number in range(1, 100):
            buffer.add(goal=goal, action=number)
        lost = shutil.copytree(folder, tmp_path / "lost")
    for path, content in durable.items():
        if path.name.startswith(("written", "frames")):
            (lost / path.relative_to(folder)).write_bytes(content)
    with mmbuf.ReplayBuffer(lost) as buffer:
        buffer.add(goal=goal, action=-1)
        assert buffer.sample(len(buffer), replace=False)["goal"].all()
    assert faults_in(lost) == []
