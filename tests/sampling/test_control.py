"""Choosing the streams of a draw, reading windows by id, and a row's place in its episode."""

import collections
import dataclasses

import numpy as np
import pytest
from helpers import assert_frequencies, assert_same, assert_uniform, plain, serials, step, steps

import mmbuf
from mmbuf import errors

LENGTHS = [10, 20, 30, 40, 0]
PLACES = ["action", "_episode", "_step", "_steps_left"]


@pytest.fixture
def streams(folder):
    """An action is 100 times its stream, plus its serial number; and its priority is one more."""
    with mmbuf.ReplayBuffer(folder, 500, streams=5, alpha=1, seed=0) as buffer:
        for stream, length in enumerate(LENGTHS):
            rows = steps(100 * stream, 100 * stream + length)
            buffer.extend(rows, _priority=rows["action"] + 1, stream=stream)
        yield buffer


def actions(*listed):
    return [100 * stream + row for stream in listed for row in range(LENGTHS[stream])]


def test_a_list_of_streams_is_drawn_from_as_one(streams):
    drawn = streams.sample(20_000, stream=[3, 1, 4])
    assert_frequencies(drawn["action"].tolist(), {action: action + 1 for action in actions(1, 3)})
    uniform = streams.sample(5000, stream=range(2), prioritized=False)
    assert_uniform(uniform["action"].tolist(), actions(0, 1))
    assert "_weight" in drawn.keys() - uniform.keys()
    for prioritized in (True, False):
        every = streams.sample(60, stream=[1, 3], replace=False, prioritized=prioritized)
        assert sorted(every["action"]) == actions(1, 3)
    [epoch] = streams.batches(99, stream=(0, 2), epochs=1)
    assert sorted(epoch["action"]) == actions(0, 2)
    assert set(streams.sample_episodes(99, stream=[0, 1])["action"][:, 0]) == {0, 100, 110}
    everything = {action: action + 1 for action in actions(0, 1, 2, 3)}
    assert_frequencies(streams.sample(50_000)["action"].tolist(), everything)


def test_weights_fix_each_groups_share(streams):
    halves = {0: 0.5, (1, 2, 3): 0.5}
    assert (streams.sample(256, stream=halves)["action"] < 100).sum() == 128
    assert (streams.sample_sequences(8, 4, stream=halves)["action"] < 100).sum() == 16
    assert (streams.sample_episodes(6, stream=halves)["action"][:, 0] < 100).sum() == 3
    batches = [streams.sample(10, stream={0: 1, 1: 3, 4: 0})["action"] < 100 for _ in range(400)]
    assert_uniform([int(batch.sum()) for batch in batches], [2, 3])
    assert_uniform(np.nonzero(batches)[1].tolist(), range(10))


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        ([], "at least one"),
        ([0, 5], "from 0 to 4"),
        ({0: 0}, "above zero"),
        ({0: -1, 1: 2}, "at least 0"),
        ({0: 1, (0, 1): 1}, "two weights"),
        ({0: 1, 4: 1}, "stream 4 holds no"),
    ],
)
def test_wrong_streams_are_named(streams, stream, message):
    with pytest.raises(errors.Error, match=message):
        streams.sample(4, stream=stream)


@pytest.mark.parametrize("cross_episodes", [False, True])
@pytest.mark.parametrize("n_step", [None, 3])
def test_get_and_take_give_what_a_draw_does(filled, n_step, cross_episodes):
    options = {"n_step": n_step, "gamma": 0.5, "cross_episodes": cross_episodes}
    drawn = filled.sample_sequences(50, 4, pad=True, **options)
    assert_same(filled.get(drawn["_id"][:, 0], length=4, **options), drawn)
    assert_same(filled.take(serials(filled, drawn)[:, 0], length=4, **options), drawn)
    drawn = filled.sample(50, n_step=3)
    assert_same(filled.get(drawn["_id"], n_step=3), drawn)
    padded = filled.get([[drawn["_id"][0], -1]], length=2)
    assert (padded["_id"][0, 1].tolist(), padded["_mask"][0, :, 0].tolist()) == ([-1, -1], [1, 0])
    with pytest.raises(errors.MissingRowError, match="pad=True"):
        filled.take(58, length=3, pad=False)


def test_last_id_is_the_row_to_bootstrap_from(filled):
    batch = filled.sample(200, n_step=3, fields=["action", "next_obs", "_last_id"])
    last = filled.get(batch["_last_id"])
    assert_same(last["action"], np.minimum(batch["action"] + 2, batch["action"] // 10 * 10 + 9))
    assert_same(last["next_obs"], batch["next_obs"])


def test_a_rows_place_outlasts_the_eviction_of_its_episodes_start(folder):
    with mmbuf.ReplayBuffer(folder, 92) as buffer:
        buffer.extend(steps(0, 5005))
    with mmbuf.ReplayBuffer(folder) as buffer:
        for batch in (buffer.read(fields=PLACES), buffer.sample(99, n_step=2, fields=PLACES)):
            numbers = batch["action"]
            assert_same(batch["_episode"], numbers // 10)
            assert_same(batch["_step"], numbers % 10)
            assert_same(batch["_steps_left"], np.minimum(9 - numbers % 10, 5004 - numbers))
        buffer.clear(since=5000)
        buffer.add(step(0))
        [episode] = buffer.read(-1, fields=PLACES)["_episode"]
        assert episode == buffer.episodes()["_episode"][-1] == 501


def test_no_step_is_left_whose_successor_is_unknown(buffer):
    for start in (0, 10):
        buffer.extend(steps(start, start + 4), _has_next=[True, True, True, False])
    assert buffer.read(fields=PLACES)["_steps_left"].tolist() == [2, 1, 0, 0] * 2


def test_a_named_tuple_or_a_dataclass_is_a_transition(buffer):
    rows = steps(0, 4)
    as_tuple = collections.namedtuple("Transition", rows)
    as_class = dataclasses.make_dataclass("Transition", rows)
    buffer.add(as_tuple(**step(0)))
    buffer.add(as_class(**step(1)))
    buffer.extend(as_tuple(**steps(2, 4)))
    assert_same(plain(buffer.read()), rows)
