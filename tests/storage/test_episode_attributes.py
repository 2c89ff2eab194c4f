"""`episodes()`, and the JSON values that are kept with each episode."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from helpers import assert_same, faults_in, snapshot, step, steps

import mmbuf
from mmbuf import errors


def listed(table):
    return {name: column.tolist() for name, column in table.items()}


def test_the_table_has_cut_off_and_unfinished_episodes(folder):
    with mmbuf.ReplayBuffer(folder, 60, streams=2) as buffer:
        empty = buffer.episodes()
        buffer.extend(steps(0, 43))
        assert_same(buffer.episodes(1), empty)
        buffer.extend(steps(0, 10), stream=1)
        table = listed(buffer.episodes())
        numbers = table.pop("_episode")
        assert (numbers[:4], len(set(numbers))) == ([1, 2, 3, 4], 5)
        assert table == {
            "_stream": [0, 0, 0, 0, 1],
            "_start": [13, 20, 30, 40, 0],
            "_length": [7, 10, 10, 3, 10],
            "_return": [56, 122.5, 172.5, 61.5, 22.5],
            "_complete": [False, True, True, False, True],
            "_terminated": [False, True, False, False, True],
        }
        assert buffer.episodes(1)["_episode"].tolist() == numbers[4:]


def test_each_call_describes_the_episode_of_its_last_row(folder):
    with mmbuf.ReplayBuffer(folder, 99, streams=2) as buffer:
        buffer.extend(steps(0, 12), _attributes={"task": "lift", "tries": 1})
        buffer.add(step(12), _attributes={"tries": 2})
        buffer.add_batch(steps(12, 14), streams=[1, 0], _attributes=[{"task": "pour"}, None])
        buffer.set_attributes({"tries": np.int8(7)}, episode=buffer.episodes()["_episode"][0])
        assert buffer.attributes == {}
    before = snapshot(folder)
    with mmbuf.open(folder) as reader:
        table = reader.episodes()
    assert table["task"].tolist() == ["", "lift", "pour"]
    assert_same(table["tries"], np.array([7, 2, np.nan]))
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([True, False], "b"),
        ([1, 2**62 + 1], "i"),
        ([1, 0.5], "f"),
        (["a", "bcd"], "U"),
        ([2**62 + 1, 0.5], "O"),
        ([2**70, 1], "O"),
        ([True, 2], "O"),
        (["a\0", "b"], "O"),
        ([[1, 2], [3, 4]], "O"),
        ([{"a": None}, None], "O"),
    ],
)
def test_a_column_changes_no_value(buffer, values, kind):
    for value in values:
        buffer.extend(steps(0, 10), _attributes={"x": value})
    column = buffer.episodes()["x"]
    assert (column.tolist(), column.dtype.kind, column.shape) == (values, kind, (2,))


def stored_count(folder):
    with closing(sqlite3.connect(folder / "episodes.sqlite")) as database:
        return database.execute("select count(*) from attributes").fetchone()[0]


def test_they_go_with_the_last_row_of_their_episode(folder):
    with mmbuf.ReplayBuffer(folder, 21) as buffer:
        for number in range(6):
            buffer.extend(steps(10 * number, 10 * number + 10), _attributes={"number": number})
            buffer.flush()
        buffer.set_attributes({"good": True}, episode=3)
        table = listed(buffer.episodes())
        assert (table["number"], table["good"]) == ([3, 4, 5], [True, False, False])
        assert stored_count(folder) <= 4  # The newest of the evicted may wait.
        buffer.add(step(60))
        assert "good" not in buffer.episodes()
        for episode in (3, 7, -1, 1 << 50):
            with pytest.raises(errors.MissingRowError, match=f"episode {episode} is not held"):
                buffer.set_attributes({"good": True}, episode=episode)
        buffer.clear()
        assert stored_count(folder) == 0


def test_a_drop_keeps_those_of_the_episode_that_it_cuts(buffer):
    for start in (0, 10, 20):
        buffer.extend(steps(start, start + 10), _attributes={"start": start})
    buffer.clear(since=15)
    buffer.extend(steps(15, 25))
    table = buffer.episodes()
    assert table["_episode"].tolist() == [0, 1, 3]
    assert_same(table["start"], np.array([0, 10, np.nan]))


def test_rows_that_start_in_mid_episode_can_have_them(filled, tmp_path):
    with mmbuf.ReplayBuffer(tmp_path / "copy", 99) as copy:
        copy.extend(filled.read(3, 6), _attributes={"task": "lift"})
        copy.set_attributes({"good": True}, episode=copy.episodes()["_episode"][0])
        table = listed(copy.episodes())
        assert (table["task"], table["good"], table["_complete"]) == (["lift"], [True], [False])


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"_return": 1}, "reserved"),
        ({"x": object()}, "JSON"),
        ({"x": "y" * 2**20}, "keep larger values in a field"),
        ("lift", "dict"),
    ],
)
def test_wrong_ones_store_no_row(filled, values, words):
    with pytest.raises(errors.ArgumentError, match=words):
        filled.add(step(150), _attributes=values)
    with pytest.raises(errors.ArgumentError, match=words):
        filled.set_attributes(values, episode=9)
    with pytest.raises(errors.ArgumentError, match="a list with a dict or None"):
        filled.add_batch(steps(150, 151), _attributes={"x": 1})
    assert filled.bounds()[1] == 150
    assert not (filled.path / "episodes.sqlite").exists()


@pytest.mark.parametrize("damage", [(b"lift", b"list"), (b"SQLite", b"XQLite")])
def test_damaged_ones_are_an_error_and_the_rows_stay_readable(folder, damage):
    with mmbuf.ReplayBuffer(folder, 99) as buffer:
        buffer.extend(steps(0, 10), _attributes={"task": "lift"})
    (path := folder / "episodes.sqlite").write_bytes(path.read_bytes().replace(*damage))
    with mmbuf.open(folder) as reader:
        with pytest.raises(errors.FormatError, match="sqlite is damaged"):
            reader.episodes()
        assert len(reader.read()["action"]) == 10
    assert "episodes.sqlite" in "".join(faults_in(folder))
