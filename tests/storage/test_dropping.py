"""`clear(since=)`, which drops a stream's newest rows."""

import numpy as np
import pytest
from helpers import (
    IS_LINUX,
    assert_same,
    faults_in,
    held_ranges,
    numbered,
    plain,
    step,
    steps,
)
from helpers.disks import skip_syncs

import mmbuf
from mmbuf import errors


def test_the_newest_rows_go_and_the_stream_goes_on_from_there(folder, options):
    with mmbuf.ReplayBuffer(folder, 60, streams=2, **options) as buffer:
        buffer.extend(numbered(0, 9, 1, buffer.alpha), stream=1)
        buffer.extend(numbered(0, 43, 0, buffer.alpha))
        dropped = buffer.extend(numbered(500, 507, 0, buffer.alpha))
        buffer.clear(0, since=43)
        assert held_ranges(buffer) == [range(20, 43), range(9)]
        assert buffer.sample(200, stream=0)["action"].max() < 43
        buffer.extend(numbered(43, 47, 0, buffer.alpha))
        for row_id in dropped[[0, -1]]:
            with pytest.raises(errors.MissingRowError, match="dropped"):
                buffer.get(row_id)
        if buffer.alpha:
            buffer.update_priorities(dropped, 99)
        assert buffer.episodes(0)["_length"].tolist() == [10, 10, 7]
    with mmbuf.open(folder) as reopened:
        assert held_ranges(reopened) == [range(20, 47), range(9)]
    assert faults_in(folder) == []


@pytest.mark.parametrize(("since", "end"), [(0, 50), (50, 50), (51, 51), (150, 150), (999, 150)])
def test_at_and_beyond_the_ends(filled, since, end):
    filled.clear(since=since)
    assert np.array(filled.bounds()).tolist() == [[50], [end]]
    filled.extend(steps(end, end + 5))
    assert_same(plain(filled.read(-5)), steps(end, end + 5))
    assert faults_in(filled.path) == []


def test_what_is_refused(filled, tmp_path):
    for arguments in {"since": -1}, {"since": 1.5}, {"since": 90, "before": 60}:
        with pytest.raises(errors.ArgumentError, match="since"):
            filled.clear(**arguments)
    with mmbuf.open(filled.path, "r+") as other, pytest.raises(errors.BusyError):
        other.clear(since=60)
    with mmbuf.open(filled.path) as reader, pytest.raises(errors.ReadOnlyError):
        reader.clear(since=60)
    assert len(filled) == 100
    with (
        mmbuf.ReplayBuffer(tmp_path / "two", 9, streams=2) as two,
        pytest.raises(errors.ArgumentError, match="say which"),
    ):
        two.clear(since=0)


def test_a_reader_draws_by_the_priorities_of_the_rows_that_took_their_place(folder):
    with mmbuf.ReplayBuffer(folder, 9, alpha=1) as buffer, mmbuf.open(folder) as reader:
        buffer.extend(action=[0, 1, 2], _priority=[0, 0, 1])
        ahead = reader.batches(20)
        assert set(reader.sample(20)["action"]) == set(next(ahead)["action"]) == {2}
        buffer.clear(since=1)
        buffer.extend(action=[11, 12], _priority=[1, 0])
        assert set(reader.sample(20)["action"]) == set(next(ahead)["action"]) == {11}
        ahead.close()


@pytest.mark.skipif(not IS_LINUX, reason="freed space may stay taken")
def test_their_space_comes_back(folder):
    with mmbuf.ReplayBuffer(folder, 1000) as buffer:
        buffer.extend(steps(0, 1000, 1000), note=["x" * 4000] * 1000)
        buffer.clear(since=10)
        assert buffer.stats()["disk_bytes"] < 5e6


@pytest.mark.slow
def test_no_id_and_no_episode_is_given_twice(folder, monkeypatch):
    """An id has room to count 128 drops. Some of them here go deeper than the rest."""
    skip_syncs(monkeypatch)
    ids, episodes = [], []
    with mmbuf.ReplayBuffer(folder, 99) as buffer, mmbuf.open(folder) as reader:
        kept = buffer.extend(steps(0, 10))
        for turn in range(300):
            if (end := len(buffer)) == 10:
                ids += buffer.extend(steps(10, 20)).tolist()
            ids.append(buffer.add(step(20), _attributes={"turn": turn} if turn % 50 else None))
            assert reader.read(-1)["_id"] == reader.get(ids[-1])["_id"] == ids[-1]
            episodes.append((table := reader.episodes())["_episode"][-1])
            assert table.get("turn", [0])[-1] == turn * (turn % 50 > 0)
            buffer.clear(since=10 if turn % 128 == 5 else 20)
        ids.append(buffer.add(step(20)))
    assert end == 20
    assert (len(set(ids)), len(set(episodes))) == (len(ids), 300)
    with mmbuf.ReplayBuffer(folder) as reopened:
        held = reopened.read()["_id"]
        assert held[[*range(10), -1]].tolist() == [*kept, ids[-1]]
        assert reopened.locate(held)[0].tolist() == list(range(21))
        assert reopened.episodes()["_episode"][-1] not in episodes
        for row_id in set(ids) - set(held):
            with pytest.raises(errors.MissingRowError, match="dropped"):
                reopened.get(row_id)
        for episode in episodes:
            with pytest.raises(errors.MissingRowError):
                reopened.set_attributes({"good": True}, episode=episode)
