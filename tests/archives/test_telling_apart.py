"""Files that would pass for plainer ones, and plain ones that must not pass for those."""

import json
import pickle

import numpy as np
import pytest
from helpers import assert_same
from helpers.rollouts import (
    Read,
    cut,
    ends,
    episodes,
    join,
    marked,
    rollout,
    with_final,
    without,
    without_finals,
)

from mmbuf import errors
from mmbuf.cli.main import main

FLAGS = ("terminated", "truncated")


def walk(lengths=(6, 4, 9, 5, 7), seed=0):
    """Small steps from starts that lie far apart."""
    rows, random = rollout(lengths), np.random.default_rng(seed)
    paths = [random.normal(0, 20, 3) + random.normal(size=(n + 1, 3)).cumsum(0) for n in lengths]
    obs, next_obs = (np.concatenate([p[span] for p in paths]) for span in (np.s_[:-1], np.s_[1:]))
    action = random.normal(size=(len(obs), 2))
    return rows | {"obs": obs, "next_obs": next_obs, "action": action, "reward": rows["reward"] + 1}


ROWS = walk()
PARTS = episodes(ROWS)
ENDED = without(ROWS, "truncated") | {"terminated": ends(ROWS)}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "x.pkl").write_bytes(pickle.dumps(content))
        return Read(tmp_path / "x.pkl", **options)

    return read


def padded(tree, before=0, after=0, value=0):
    def pad(array):
        widths = [(before, after)] + [(0, 0)] * (array.ndim - 1)
        return np.pad(array, widths, constant_values=0 if array.dtype == bool else value)

    return {name: pad(array) for name, array in tree.items()}


def stacked(parts, axis=0):
    return {name: np.stack([part[name] for part in parts], axis) for name in parts[0]}


def test_a_first_row_of_zeros_is_no_step(read):
    assert_same(read(padded(ROWS, 1)).rows, marked(ROWS))
    assert_same(read(padded(without(ROWS, "next_obs"), 1)).rows, without_finals(ROWS))
    assert len(read(padded(ROWS, 1), rows=32).rows["obs"]) == 32
    at_the_origin = padded(ROWS, 1)
    at_the_origin["obs"][1] = 0
    assert len(read(at_the_origin).rows["obs"]) == 32


def test_zeros_for_each_episode_s_first_action_and_reward(read):
    led_to = join([padded(without(p, "next_obs"), 1) | {"obs": with_final(p)} for p in PARTS])
    assert_same(read(led_to).rows, marked(ROWS))
    assert_same(read(led_to, rename={"action": "action"}).rows["action"], led_to["action"])
    led_to["action"][2] = led_to["reward"][2] = 0  # So zeros mean nothing here.
    assert_same(read(led_to).rows["action"], led_to["action"])


@pytest.mark.parametrize("action_comes_next", [False, True])
def test_step_types(read, action_comes_next):
    def time_steps(own):
        led_to = padded({"actions": own["action"], "rewards": own["reward"]}, 1)
        if action_comes_next:
            led_to["actions"] = np.roll(led_to["actions"], -1, 0)
        kinds = np.array([0] + [1] * (len(own["obs"]) - 1) + [2])
        discounts = np.append(1.0, ~own["terminated"])
        return led_to | {"obs": with_final(own), "step_types": kinds, "discounts": discounts}

    assert_same(without(read(join(list(map(time_steps, PARTS)))).rows, "discounts"), marked(ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("value", [0, -1])
@pytest.mark.parametrize("axes", [None, "episodes,steps"])
@pytest.mark.parametrize("joined", [stacked, list])
def test_padded_episodes(read, joined, axes, value):
    parts = [padded(own, 0, 9 - len(own["obs"]), value) for own in PARTS]
    assert_same(read(joined(parts), axes=axes).rows, marked(ROWS))


def test_a_list_of_rollouts_of_several_environments(read):
    streams = [walk((6, 4, 8), seed) for seed in range(2)]
    rollouts = [cut(stacked(streams, 1), start, start + 6) for start in (0, 6, 12)]
    with pytest.raises(errors.FormatError, match="--axes steps,environments for 2 "):
        read(rollouts)
    found = read(rollouts, axes="steps,environments").streams
    assert_same(tuple(found), tuple(map(marked, streams)))


def test_a_wrapped_ring_of_episodes(read):
    parts = episodes(rows := walk([4] * 5))
    ring = stacked(parts[3:] + parts[:3]) | {"ptr": 2, "size": 5}
    assert_same(read(ring).rows, marked(rows))


def test_environments_that_take_turns(read):
    streams = [walk(seed=seed) for seed in range(3)]
    rows = {name: a.reshape(-1, *a.shape[2:]) for name, a in stacked(streams, 1).items()}
    assert_same(tuple(read(rows).streams), tuple(map(marked, streams)))


def test_n_step_transitions_are_not_of_several_environments(read):
    def n_step(own):
        return own | {"next_obs": own["next_obs"][np.minimum(np.arange(30) + 2, 29)]}

    with pytest.warns(UserWarning, match="most rows"):
        assert len(read(cut(n_step(walk([30])), 0, 29)).streams) == 1


@pytest.mark.parametrize("name", ["mask", "not_done", "4"])
def test_a_mask_with_a_discount(read, name):
    tree = without(ENDED, "terminated") | {name: 0.99 * ~ends(ROWS)}
    order = ("obs", "action", "reward", "next_obs", "4")
    content = list(zip(*map(tree.get, order), strict=True)) if name == "4" else tree
    assert_same(without(read(content).rows, "mask"), without(marked(ROWS), "truncated") | ENDED)


def test_a_whole_reward_before_a_whole_action(read):
    action, reward = np.arange(31) % 3, -np.ones(31, int)
    steps = list(zip(ROWS["obs"], reward, action, ROWS["next_obs"], ends(ROWS), strict=True))
    with pytest.raises(errors.FormatError, match="--rename 2=action"):
        read(steps)
    rows = read(steps, rename={"2": "action"}).rows
    assert (rows["action"].tolist(), set(rows["reward"])) == (action.tolist(), {-1})


@pytest.mark.parametrize("names", [["next_obs"], []])
def test_dones_in_the_row_after_the_end(read, names):
    tree, is_end = without(ROWS, *FLAGS, *names), np.append(ends(ROWS)[:-1], False)
    for dones in is_end, np.roll(is_end, 1):
        assert_same(read(tree | {"dones": dones}).rows["terminated"], is_end)
    told = read(tree | {"dones": dones}, rename={"dones": "terminated"})
    assert_same(told.rows["terminated"], dones)


def test_a_repeated_final_observation_is_no_sign_of_late_dones(read):
    rows, is_end = without(walk([40]), "next_obs", *FLAGS), np.arange(40) % 8 == 3
    rows["obs"][4::8] = rows["obs"][3::8]
    assert_same(read(rows | {"dones": is_end}).rows["terminated"], is_end)


def test_info_counts_a_last_episode_that_ends_as_the_others_do(tmp_path, capsys):
    for tree, count in (without(ROWS, *FLAGS), 5), (cut(ROWS, 0, -1), 4):
        np.savez(tmp_path / "x.npz", **tree)
        assert main(["info", str(tmp_path / "x.npz"), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["episodes"] == count
