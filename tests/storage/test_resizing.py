"""Changing a buffer's capacity and streams in place, and buffers with no limit."""

import errno

import numpy as np
import pytest
from helpers import (
    IS_LINUX,
    assert_frequencies,
    assert_genuine,
    assert_same,
    faults_in,
    held_ranges,
    ids_at,
    numbered,
    snapshot,
    steps,
)

import mmbuf
from mmbuf import errors


@pytest.fixture
def short_rings(monkeypatch):
    """So that a few rows outgrow the block table of an unlimited buffer."""
    monkeypatch.setattr("mmbuf.storage.format.planning._UNLIMITED_BYTES", 1 << 16)
    monkeypatch.setattr("mmbuf.storage.format.planning._LEAST_BLOCK_BYTES", 1024)
    monkeypatch.setattr("mmbuf.storage.format.planning._FIRST_RING_ENTRIES", 256)


def test_growing_keeps_rows_and_ids_and_brings_no_evicted_row_back(folder, options):
    with mmbuf.ReplayBuffer(folder, 40, streams=2, **options) as buffer:
        for stream in (0, 1):
            buffer.extend(numbered(0, 35, stream, buffer.alpha), stream=stream)
        before = buffer.read(stream=1)
        buffer.resize(capacity=300, streams=3)
        assert (buffer.capacity, buffer.streams) == (300, 3)
        assert_same(buffer.get(before["_id"]), before)
        for stream, start, stop in (0, 35, 130), (2, 0, 50):
            buffer.extend(numbered(start, stop, stream, buffer.alpha), stream=stream)
        assert buffer.locate(buffer.sample(5, stream=2)["_id"])[1].tolist() == [2] * 5
    with mmbuf.ReplayBuffer(folder, 300, streams=3) as reopened:
        assert held_ranges(reopened) == [range(30, 130), range(15, 35), range(50)]
    assert faults_in(folder) == []
    assert [len(list(folder.glob(f"{name}-*"))) for name in ("blocks", "tails")] == [1, 1]


@pytest.mark.skipif(not IS_LINUX, reason="freed space may stay taken")
def test_no_row_moves_and_a_smaller_capacity_frees_the_oldest(folder):
    with mmbuf.ReplayBuffer(folder, 1000) as buffer:
        buffer.extend(steps(0, 1000, 1000))
        buffer.flush()
        before = snapshot(folder / "segments")
        buffer.resize(capacity="unlimited", streams=2)
        assert snapshot(folder / "segments") == before
        buffer.resize(capacity=100)
        assert buffer.stats()["disk_bytes"] < 1e6
        buffer.resize(capacity=2000)
        assert buffer.read(stream=0)["action"].tolist() == list(range(950, 1000))


def test_a_buffer_with_no_schema_is_resized(buffer):
    buffer.resize(capacity=6, streams=3)
    for start in range(3):
        buffer.add_batch(steps(start, start + 3))
    assert buffer.stats()["stream_lengths"] == [2, 2, 2]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"streams": 2}, "give capacity=200 to keep all"),
        ({"capacity": 2, "streams": 3}, "leaves no room"),
        ({"capacity": 0}, "capacity"),
        ({"capacity": float("inf")}, '"unlimited"'),
        ({"capacity": "Unlimited"}, '"unlimited"'),
    ],
)
def test_a_wrong_size_changes_nothing(filled, settings, words):
    with pytest.raises(errors.ArgumentError, match=words):
        filled.resize(**settings)
    filled.extend(steps(150, 160))
    assert (filled.capacity, filled.streams) == (100, 1)
    assert filled.read()["action"].tolist() == list(range(60, 160))


def test_streams_are_not_removed_and_the_constructor_does_not_resize(folder):
    with (
        mmbuf.ReplayBuffer(folder, 9, streams=2) as buffer,
        pytest.raises(errors.ArgumentError, match="not remove"),
    ):
        buffer.resize(streams=1)
    with pytest.raises(errors.ArgumentError, match="resize changes it in place"):
        mmbuf.ReplayBuffer(folder, "unlimited")


def test_it_needs_the_buffer_to_itself(filled):
    with mmbuf.open(filled.path) as reader:
        with pytest.raises(errors.BusyError, match="close its other handles"):
            filled.resize(capacity=5)
        with pytest.raises(errors.ReadOnlyError):
            reader.resize(capacity=5)
        assert len(reader) == 100
    filled.resize(capacity=5)
    assert len(filled) == 5


def test_batches_follow_a_resize_and_an_epoch_says_that_it_cannot(filled):
    endless, epoch = filled.batches(20), filled.batches(20, epochs=1)
    next(endless), next(epoch)
    filled.resize(capacity=10)
    assert_genuine(batch := next(endless))
    assert batch["action"].min() >= 140
    with pytest.raises(errors.ArgumentError, match="within an epoch"):
        list(epoch)


@pytest.mark.usefixtures("short_rings")
def test_an_unlimited_buffer_outgrows_its_table_beside_other_handles(folder):
    with (
        mmbuf.ReplayBuffer(folder, "unlimited", streams=2, alpha=1) as one,
        mmbuf.ReplayBuffer(folder) as other,
        mmbuf.open(folder) as reader,
    ):
        for start, stop in (0, 3), (3, 20), (20, 70), (70, 75):
            for stream, writer in enumerate((one, other)):
                writer.extend(numbered(start, stop, stream, True), stream=stream)
            assert held_ranges(reader) == held_ranges(one) == [range(stop)] * 2
        assert reader.capacity == reader.stats()["capacity"] == "unlimited"
        other.clear(1, before=60)
        one.extend(numbered(75, 200, 0, True))
        tables = {path.name for path in folder.glob("blocks-*.npy")}
        assert tables - {"blocks-0.npy"}
        assert len(tables) == 1 or not IS_LINUX  # Windows keeps a file that is still mapped.
    with mmbuf.ReplayBuffer(folder, "unlimited") as reopened:
        assert held_ranges(reopened) == [range(200), range(60, 75)]
    assert faults_in(folder) == []


def test_priorities_of_an_unlimited_buffer_outgrow_their_tree(folder):
    with mmbuf.ReplayBuffer(folder, "unlimited", alpha=1, seed=0) as buffer:
        buffer.add(action=0, _priority=1)
        with mmbuf.open(folder, seed=0) as reader:
            masses = {0: 1}
            for start, stop in (1, 50_000), (50_000, 70_000), (70_000, 300_000):
                buffer.extend(action=np.arange(start, stop), _priority=np.zeros(stop - start))
                masses[stop - 1] = len(masses) + 1
                buffer.update_priorities(ids_at(buffer, stop - 1), len(masses))
                for handle in (buffer, reader):
                    assert_frequencies(handle.sample(500)["action"].tolist(), masses)


@pytest.mark.parametrize(("streams", "memory"), [(1, "32MB"), (1024, "64MB")])
def test_a_small_buffer_with_priorities_becomes_unlimited_in_its_budget(folder, streams, memory):
    with mmbuf.ReplayBuffer(folder, 5 * streams, streams=streams, alpha=1, memory=memory) as buffer:
        buffer.extend(steps(0, 5))
        buffer.resize(capacity="unlimited")
        buffer.extend(steps(5, 300))
        assert len(set(buffer.sample(300, replace=False)["action"])) == 300


@pytest.mark.usefixtures("short_rings")
def test_a_table_that_outgrows_the_budget_is_an_error_that_loses_nothing(folder, monkeypatch):
    monkeypatch.setattr("mmbuf.storage.budget._GROWTH_BYTES", 0)
    monkeypatch.setattr("mmbuf.storage.budget._GROWTH_PARTS", 2000)
    with mmbuf.ReplayBuffer(folder, "unlimited", memory="32MB") as buffer:
        with pytest.raises(errors.DiskError, match="open it again with more") as raised:
            [buffer.extend(numbered(start, start + 10)) for start in range(0, 300, 10)]
        assert raised.value.errno == errno.ENOMEM
    with mmbuf.ReplayBuffer(folder, memory="1GB") as buffer:
        buffer.extend(numbered(len(buffer), 300))
        assert held_ranges(buffer) == [range(300)]
