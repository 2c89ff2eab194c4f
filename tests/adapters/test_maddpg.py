import pickle
import random
import runpy

import numpy as np
import pytest
import torch
from helpers import ROOT

from mmbuf import errors
from mmbuf.adapters.maddpg import Buffer

ALIKE, UNLIKE = ((16, 16, 16), (5, 5, 5)), ((3, 11), (3, 5))


def step(number, sizes=ALIKE):
    """Every value tells its step and its agent."""
    obs, actions = ([np.full(n, number + a / 10) for a, n in enumerate(each)] for each in sizes)
    following = [np.full(n, number + 1 + a / 10) for a, n in enumerate(sizes[0])]
    agents = range(len(obs))
    rewards, done = [-number - a / 3 for a in agents], [number % 7 == a for a in agents]
    return obs, actions, rewards, done, following


@pytest.mark.parametrize("sizes", [ALIKE, UNLIKE, ((4, 4), (2, 3))])
def test_all_agents_rows_come_from_the_step_that_a_plain_ring_gives(sizes):
    buffer, ring = Buffer(20, 8), [None] * 20
    for number in range(55):
        assert (len(buffer), buffer.position) == (min(number, 20), number % 20)
        assert buffer.over_batch_size == (number >= 8)
        ring[number % 20] = step(number, sizes)
        buffer.store(*ring[number % 20])
        if not buffer.over_batch_size:
            continue
        random.seed(number)
        batch = buffer.sample()
        random.seed(number)
        drawn = random.sample(ring[: len(buffer)], 8)
        for place, field in enumerate(batch):
            is_alike = len({np.shape(entry) for entry in drawn[0][place]}) == 1
            assert isinstance(field, np.ndarray if is_alike else list)
            assert len(field) == len(sizes[0])
            for agent, rows in enumerate(field):
                expected = np.array([each[place][agent] for each in drawn], np.float64)
                np.testing.assert_array_equal(rows, expected, strict=True)


def test_a_folder_is_resumed(folder):
    buffer = Buffer(20, 20, path=folder)
    for number in range(25):
        buffer.store(*step(number, UNLIKE))
    buffer.close()
    with pytest.raises(errors.ExistsError, match=r"20 transitions.*resume=True.*another path"):
        Buffer(20, 20, path=folder)
    with pytest.raises(errors.ArgumentError, match="max_size=20, not max_size=19"):
        Buffer(19, 10, path=folder, resume=True)
    buffer = Buffer(20, 20, path=folder, resume=True, memory="32MB")
    assert (len(buffer), buffer.position, buffer.over_batch_size) == (20, 5, True)
    buffer.store(*step(25, UNLIKE))
    assert sorted(-buffer.sample()[2][0]) == list(range(6, 26))
    buffer.close()
    buffer = Buffer(23, 23, path=folder, resume=True)
    for number in range(26, 30):
        assert (len(buffer), buffer.position) == (number - 6, (number - 6) % 23)
        buffer.store(*step(number, UNLIKE))
    assert sorted(-buffer.sample()[2][0]) == list(range(7, 30))


def test_an_episode_does_not_go_on_after_a_restart(folder):
    for _ in range(2):
        buffer = Buffer(20, 1, path=folder, resume=True)
        for _ in range(2):
            buffer.store([[0]], [[0]], [1], [False], [[0]])
        starts = buffer.mmbuf.read()["_first"].tolist()
        buffer.close()
    assert starts == [True, False, True, False]


def test_observations_are_stored_once_and_in_their_own_type():
    buffer, frames = Buffer(500, 4), np.random.default_rng(0).random((501, 2, 2500), np.float32)
    for number in range(500):
        buffer.store(frames[number], [0, 1], [0, 0], [False, False], frames[number + 1])
    assert buffer.mmbuf.stats()["disk_bytes"] < 1.3 * frames.nbytes


def test_whole_numbers_in_the_first_step_do_not_narrow_the_later_ones():
    buffer = Buffer(2, 2)
    buffer.store([[0, 0]], [[1]], [0], [0], [[0, 1]])
    buffer.store([[0.1, 0.2]], torch.tensor([[0.5]], requires_grad=True), [0.3], [1.0], [[1, 1]])
    assert [field.max() for field in buffer.sample()] == [0.2, 1, 0.3, 1, 1]


@pytest.mark.parametrize(
    ("place", "wrong", "why"),
    [
        (2, [0.0, 0.0], "one entry for each agent"),
        (2, 1.0, "for each agent"),
        (2, {"a": 0, "b": 0, "c": 0}, "dict"),
        (2, [None] * 3, "real numbers"),
        (3, step(0)[4], "single number"),
        (3, [0.95, 0, 0.95], "true or false"),
        (0, np.zeros((3, 15)), "shape"),
    ],
)
def test_a_wrong_step_is_refused_whole(place, wrong, why):
    buffer, given = Buffer(5, 2), list(step(1))
    buffer.store(*step(0))
    given[place] = wrong
    with pytest.raises(errors.SchemaError, match=why):
        buffer.store(*given)
    with pytest.raises(errors.NotEnoughDataError, match="holds 1;"):
        buffer.sample()


def test_a_batch_must_fit():
    with pytest.raises(errors.ArgumentError, match="batch_size"):
        Buffer(5, 6)


def test_the_example_trains_both_agents():
    example = runpy.run_path(str(ROOT / "docs/adapters/maddpg_mpe.py"))
    buffer = Buffer(200, 32)
    for agent in example["train"](buffer, 250, trials=1):
        for own, target in zip(
            agent.actor.parameters(), agent.target_actor.parameters(), strict=True
        ):
            assert own.isfinite().all()
            assert not torch.equal(own, target)
    assert (len(buffer), buffer.position) == (200, 50)
    assert [obs.shape for obs in buffer.sample()[0]] == [(32, 3), (32, 11)]


def test_a_pickle_that_would_hold_no_steps_is_refused():
    with pytest.raises(errors.UnsupportedError, match="checkpoint"):
        pickle.dumps(Buffer(20, 8))
