import numpy as np
import pytest
from helpers import serials

import mmbuf


def firsts(buffer):
    return buffer.read()["_first"].astype(int).tolist()


def test_a_truncation_keeps_its_final_observation(buffer):
    buffer.add(obs=98, next_obs=99, terminated=False, truncated=True)
    buffer.add(obs=0, next_obs=1, terminated=False, truncated=False)
    batch = buffer.read()
    assert (batch["next_obs"].tolist(), batch["terminated"].tolist()) == ([99, 1], [False] * 2)
    assert firsts(buffer) == [1, 1]


def test_a_reset_without_a_flag_is_a_break(buffer):
    buffer.extend(obs=[0, 1, 7, 8], next_obs=[1, 2, 8, 9])
    assert buffer.read()["next_obs"].tolist() == [1, 2, 8, 9]
    assert firsts(buffer) == [1, 0, 1, 0]


def test_sharing_goes_by_bytes_not_by_value(buffer):
    buffer.extend(obs=[1.0, -0.0, np.nan], next_obs=[0.0, np.nan, 2.0])
    assert np.signbit(buffer.read()["obs"][1])
    assert firsts(buffer) == [1, 1, 0]


def test_only_the_observation_makes_breaks(buffer):
    buffer.extend(obs=[0, 1, 2], next_obs=[1, 2, 3], state=[0, 5, 6], next_state=[1, 6, 7])
    assert buffer.read()["next_state"].tolist() == [1, 6, 7]
    assert firsts(buffer) == [1, 0, 0]


def test_a_break_in_any_log_of_the_observation_counts(buffer):
    camera = np.zeros((3, 20_000), np.uint8)
    moved = camera.copy()
    moved[1, -1] = 1
    buffer.extend(
        obs={"eye": camera, "arm": [0, 9, 10]}, next_obs={"eye": moved, "arm": [1, 10, 11]}
    )
    assert firsts(buffer) == [1, 1, 1]


@pytest.mark.parametrize("name", ["terminated", "truncated", "done"])
@pytest.mark.parametrize("dtype", ["?", "i1", ">i4", "f2", "<f4", ">f4", "<f8", ">f8"])
def test_end_flags_of_any_numeric_dtype(buffer, name, dtype):
    buffer.extend({name: np.array([0, 1, -0.0, 0]).astype(dtype)})
    assert firsts(buffer) == [1, 0, 1, 0]


def test_an_episode_ends_when_every_agent_has(buffer):
    buffer.extend(
        terminated={"a": [True, True, True, False], "b": [False, False, True, False]},
        truncated={"b": [False, True, False, False], "a": [False, False, False, False]},
    )
    assert firsts(buffer) == [1, 0, 1, 1]


def test_a_lone_flag_stands_for_all_agents(buffer):
    buffer.extend(terminated=[[1, 0], [0, 0], [0, 0]], truncated=[0, 1, 0])
    assert firsts(buffer) == [1, 0, 1]


def test_marks(buffer):
    buffer.add(obs=0, _first=False)
    buffer.add(obs=1, _first=True, _id=77)
    buffer.add(obs=2, _has_next=False)
    buffer.add(obs=3, _first=False)
    assert firsts(buffer) == [0, 1, 0, 1]
    assert buffer.read()["_has_next"].tolist() == [True, True, False, True]
    assert serials(buffer, buffer.read()).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(("paired", "expected"), [(True, [1, 0]), (False, [1, 1])])
def test_reopening_is_a_break_only_without_next_observations(folder, paired, expected):
    for number in range(2):
        with mmbuf.ReplayBuffer(folder, 9) as buffer:
            buffer.add({"obs": number, **({"next_obs": number + 1} if paired else {})})
    with mmbuf.open(folder) as buffer:
        assert firsts(buffer) == expected
