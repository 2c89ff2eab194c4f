import pickle

import numpy as np
import pytest
from helpers import assert_same, plain, row, steps

import mmbuf
from mmbuf import errors
from mmbuf.storage.read.reader import Reader


@pytest.fixture
def two_streams(folder):
    """Stream 0 holds 15 to 44, and stream 1 holds 100 to 124, in episodes of ten."""
    with mmbuf.ReplayBuffer(folder, 60, streams=2) as buffer:
        buffer.extend(steps(0, 45))
        buffer.extend(steps(100, 125), stream=1)
        yield buffer


def test_each_row_is_one_item_with_its_neighbours(two_streams):
    offsets = {"obs": [-2, 0], "action": range(4), "reward": range(4)}
    data = mmbuf.Dataset(two_streams, offsets=offsets, fields=["next_obs", "_step"])
    numbers = [*range(15, 45), *range(100, 125)]
    assert len(data) == len(numbers)
    for index, number in enumerate(numbers):
        episode = [n for n in numbers if n // 10 == number // 10]
        item, every = data[index], steps(0, 125)
        for name, distances in offsets.items():
            wanted = number + np.array(distances)
            assert_same(item[name], every[name][wanted.clip(episode[0], episode[-1])])
            assert item["_mask"][name].tolist() == np.isin(wanted, episode).tolist()
        assert_same(item["next_obs"], every["next_obs"][number])
        assert item["_step"] == number % 10
        assert two_streams.get(item["_id"])["action"] == number
        assert_same(item, row(data[:], index))
    assert data[-1]["action"][0] == 124
    assert data[np.zeros((2, 3), int)]["obs"].shape == (2, 3, 2, 3)
    with pytest.raises(IndexError, match="55 items"):
        data[55]


def test_a_subset_a_transform_and_a_pickle(two_streams):
    table = two_streams.episodes()
    data = mmbuf.Dataset(
        two_streams, episodes=table["_episode"][table["_complete"]], transform=plain
    )
    two_streams.close()
    data = pickle.loads(pickle.dumps(data))
    assert [item["action"] for item in data] == [*range(20, 40), *range(100, 120)]
    assert_same(data[np.arange(20)], steps(20, 40))


def test_nested_and_variable_fields_keep_their_places(folder):
    schema = {"obs": {"points": ((None,), "i8"), "pair": ("i8", "i8")}, "task": str}
    with mmbuf.ReplayBuffer(folder, 9, schema=schema) as buffer:
        for n in range(3):
            buffer.add(obs={"points": [n] * n, "pair": (n, -n)}, task="t" * n)
    item = mmbuf.Dataset(folder, offsets={"obs/points": [0, 1], "obs/pair/1": [-1]})[1]
    assert item["obs"]["points"].tolist() == [[1, 0], [2, 2]]
    assert item["_length"]["obs"]["points"].tolist() == [1, 2]
    assert (item["obs"]["pair"][0], item["obs"]["pair"][1].tolist(), item["task"]) == (1, [0], "t")
    assert item["_mask"]["obs"]["pair"][1].tolist() == [True]


def test_rows_that_have_gone_are_never_replaced_by_others(two_streams):
    data = mmbuf.Dataset(two_streams)
    two_streams.clear(1, since=20)
    two_streams.extend(steps(500, 505), stream=1)
    assert data[0]["action"] == 15
    with pytest.raises(errors.MissingRowError, match="dropped"):
        data[-1]
    two_streams.clear(0)
    with pytest.raises(errors.MissingRowError, match="evicted"):
        data[0]
    with pytest.raises(errors.MissingRowError, match="evicted"):
        list(data)


def test_only_the_rows_asked_for_are_read_and_in_one_gather(two_streams, monkeypatch):
    offsets = {"obs": [-3, 0], "action": [0, 1, 50], "reward": [0, 1, 50]}
    data, read, gathers = mmbuf.Dataset(two_streams, offsets=offsets, fields=[]), Reader.read, []

    def noting(reader, ids, projection, verify):
        gathers.append((ids.tolist(), len(projection.table)))
        return read(reader, ids, projection, verify)

    monkeypatch.setattr(Reader, "read", noting)
    data.__getitems__([6, 20])
    assert gathers == [([20, 21, 32, 35], 1), ([21, 22, 29, 35, 36, 39], 2), ([21, 35], 0)]


def test_images_and_odd_names_keep_their_places(folder):
    frames = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype="u1")
    with mmbuf.ReplayBuffer(folder, 9, compress={"cams/top": "png"}) as buffer:
        buffer.extend({"cams/top": frames, "empty": {}})
    item = mmbuf.Dataset(folder, offsets={"cams/top": [-2, -1, 0, 1]})[1]
    assert_same(item["cams/top"], frames[[0, 0, 1, 2]])
    assert (list(item["_mask"]), item["empty"]) == (["cams/top"], {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": {"action": 16}}, "range"),
        ({"offsets": [0, 1]}, "dict"),
        ({"offsets": {"action": [0.5]}}, "integers"),
        ({"offsets": {"actions": [0]}}, "unknown field"),
        ({"fields": ["_stepp"]}, "unknown field"),
        ({"episodes": [0]}, "episode 0 is not held"),
        ({"episodes": [True, False]}, "mask"),
    ],
)
def test_mistakes_are_named(two_streams, options, message):
    with pytest.raises(errors.Error, match=message):
        mmbuf.Dataset(two_streams, **options)


def test_a_file_must_be_converted_first():
    with pytest.raises(errors.FormatError, match="convert"):
        mmbuf.Dataset(__file__)
