"""A buffer of format 1 takes the calls that came later, and survives a crash in any of them."""

import shutil
from contextlib import closing

import numpy as np
import pytest
from helpers import IS_LINUX, assert_same, faults_in, row, snapshot
from helpers.disks import SEED, Disk, skip_syncs, stride, watch
from helpers.stored import STORED

import mmbuf

pytestmark = pytest.mark.usefixtures("no_background")
NAMES = ["killed", "plain", "lz4", "zstd", "odd/buffer", "spelled/buffer"]


def streams_of(buffer):
    return [buffer.read(stream=stream) for stream in range(buffer.streams)]


def change(buffer):
    """Label the oldest episode, drop a row of its stream, and double the streams."""
    buffer.set_attributes({"task": "lift"}, episode=buffer.episodes()["_episode"][0])
    buffer.clear(0, since=buffer.bounds()[1][0] - 1)
    buffer.resize(capacity=4 * buffer.capacity, streams=2 * buffer.streams)


def assert_kept(buffer, before):
    """All the rows, with their ids and priorities, but perhaps for the one that is dropped."""
    first, *others = streams_of(buffer)[: len(before)]
    assert len(first["_id"]) >= len(before[0]["_id"]) - 1
    assert_same((first, *others), (row(before[0], slice(len(first["_id"]))), *before[1:]))


@pytest.mark.parametrize(
    "name", [NAMES[0], *(pytest.param(n, marks=pytest.mark.long) for n in NAMES[1:])]
)
def test_it_is_labelled_cut_and_resized(folder, name):
    files = snapshot(shutil.copytree(STORED / "version-1" / name, folder))
    with mmbuf.open(folder) as reader:
        before, size = streams_of(reader), len(reader)
        assert reader.episodes()["_length"].sum() == size
    assert snapshot(folder) == files
    with mmbuf.ReplayBuffer(folder) as buffer:
        change(buffer)
        assert len(buffer) == size - 1
        buffer.resize(capacity="unlimited")
        for _ in range(3):
            buffer.extend(before[0], stream=len(before))
    with mmbuf.open(folder) as reader:
        assert_kept(reader, before)
        assert len(reader) == size - 1 + 3 * len(before[0]["_id"])
        assert reader.episodes()["task"][0] == "lift"
    assert faults_in(folder) == []
    assert not {"blocks.npy", "owners.npy"} & {path.name for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.skipif(not IS_LINUX, reason="the model of the disk keeps folders open")
@pytest.mark.parametrize("name", NAMES)
def test_a_kill_or_a_power_loss_after_each_step(folder, tmp_path, monkeypatch, name):
    shutil.copytree(STORED / "version-1" / name, folder)
    with mmbuf.open(folder) as reader:
        before, wrecks, random = (
            streams_of(reader),
            [],
            np.random.default_rng([SEED, *name.encode()]),
        )
    skip_syncs(monkeypatch)
    with monkeypatch.context() as patch, closing(Disk(folder)) as disk:

        def after(step, arguments):
            disk.after(step, arguments)
            for is_power_lost in (False, True):
                if random.integers(stride(99)) == 0 or (is_power_lost and step == "replace"):
                    wrecks.append(tmp_path / str(len(wrecks)))
                    disk.wreck(wrecks[-1], random, is_power_lost)

        watch(patch, lambda _: disk.look(), after)
        with mmbuf.ReplayBuffer(folder) as buffer:
            change(buffer)
    for wreck in wrecks:
        with mmbuf.open(wreck) as reader:
            assert_kept(reader, before)
        with mmbuf.ReplayBuffer(wreck) as buffer:
            buffer.resize(capacity=1000, streams=2 * len(before) + 1)
            buffer.extend(before[0], stream=len(before))
            assert_kept(buffer, before)
        assert faults_in(wreck) == []
        shutil.rmtree(wreck)
