"""The lists, deques and object arrays that people keep steps and episodes in."""

import pickle
import re
from collections import deque, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same
from helpers.rollouts import (
    FIELDS,
    Read,
    cut,
    ends,
    episodes,
    marked,
    rollout,
    with_final,
    without,
    without_finals,
    wrapped,
)

from mmbuf import errors
from mmbuf.fields import trees

ROWS = rollout((4, 2, 7, 3))
DONE = ROWS | {"terminated": ends(ROWS)}
FIVE = FIELDS[:5]
Transition = namedtuple("Transition", FIELDS)


@dataclass(slots=True)
class Step:
    obs: object
    action: object
    reward: object
    next_obs: object
    terminated: object
    truncated: object


def steps(rows=ROWS, names=FIELDS):
    count = len(rows["action"])
    return [tuple(trees.rows_of(rows[name], at) for name in names) for at in range(count)]


def objects(items):
    array = np.empty(len(items), object)
    for at, item in enumerate(items):
        array[at] = item
    return array


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "x.pkl").write_bytes(pickle.dumps(content))
        return Read(tmp_path / "x.pkl", **options)

    return read


def advice(read, content, cause, **options):
    """Each `rename` that the refusal offers."""
    with pytest.raises(errors.FormatError, match=cause) as caught:
        read(content, **options)
    offers = re.findall(r"--rename ([\w/=,]+)", str(caught.value))
    return [dict(pair.split("=") for pair in offer.split(",")) for offer in offers]


@pytest.mark.parametrize(
    "content",
    [
        steps(),
        tuple(steps()),
        deque(map(list, steps()), 99),
        np.array(steps(), object),
        [Transition(*step) for step in steps()] + [None] * 5,
        objects([Step(*step) for step in steps()] + [0] * 5),
        {"memory": [dict(zip(FIELDS, step, strict=True)) for step in steps()], "gamma": 0.9},
        SimpleNamespace(state=ROWS["obs"][0], replay=SimpleNamespace(data=steps(), done=True)),
        (steps(), 0.9),
        dict(enumerate(steps())),
        {name: list(array) for name, array in ROWS.items()},
        [ROWS[name] for name in FIELDS],
        [steps(episode) for episode in episodes(ROWS)] + [[]],
        [{"steps": steps(episode)} for episode in episodes(ROWS)],
        [episode | {"images": np.zeros(0)} for episode in episodes(ROWS)],
        [{name: list(rows) for name, rows in episode.items()} for episode in episodes(ROWS)],
        [tuple(episode.values()) for episode in episodes(ROWS)],
        {name: [episode[name] for episode in episodes(ROWS)] for name in FIELDS},
    ],
)
def test_each_way_to_keep_a_rollout(read, content):
    assert_same(read(content).rows, marked(ROWS))


def test_python_numbers_and_nested_observations(read):
    rows = trees.transform(ROWS, lambda _, array: np.array(array.tolist()))
    for name in "obs", "next_obs":
        rows[name] = {"arm": {"joints": rows[name]}, "grip": rows[name][:, 0]}
    items = trees.transform(tuple(steps(rows)), lambda _, value: value.tolist())
    items = [(s, [a] if a % 2 else a, r or 0, *rest) for s, a, r, *rest in items]
    assert_same(read(items).rows, marked(rows))


def test_a_list_that_is_a_ring(read):
    items = steps()
    ring = SimpleNamespace(memory=items[-9:] + items[:-9], position=9, capacity=16)
    assert_same(read(ring).rows, wrapped(marked(ROWS)))
    ring = SimpleNamespace(memory=items + [None] * 4, position=16, capacity=20)
    assert_same(read(ring).rows, marked(ROWS))


def test_object_arrays_in_numpy_files(tmp_path):
    np.save(tmp_path / "x.npy", np.array(steps(), object))
    ragged = {name: objects([own[name] for own in episodes(ROWS)]) for name in FIELDS}
    ragged = without(ragged, "next_obs") | {"obs": objects([*map(with_final, episodes(ROWS))])}
    np.savez_compressed(tmp_path / "x.npz", **ragged, words=objects([[1], [2, 3], [4], [5]]))
    for name in "x.npy", "x.npz":
        assert_same(Read(tmp_path / name).rows, marked(ROWS))


def test_imitation_trajectories(read):
    trajectories = [
        SimpleNamespace(
            obs=with_final(own),
            acts=own["action"],
            infos=None,
            terminal=bool(own["terminated"][-1]),
            rews=own["reward"],
        )
        for own in episodes(ROWS)
    ]
    assert_same(read(trajectories).rows, marked(ROWS))


def test_items_of_one_length_are_episodes_or_steps_of_environments(read):
    rows = rollout((3, 3, 3))
    bare = [without(own, "next_obs") for own in episodes(rows)]
    assert_same(read(episodes(rows)).rows, marked(rows))
    assert_same(read(bare).rows, without_finals(rows))
    envs = [rollout((2, 3), start) for start in (0, 50, 100)]
    items = [
        {name: np.stack([own[name][at] for own in envs]) for name in FIELDS} for at in range(5)
    ]
    for content in items, [without(item, "next_obs") for item in items]:
        with pytest.raises(errors.FormatError, match="--axes steps,environments"):
            read(content)
    assert_same(tuple(read(items, axes="steps,environments").streams), tuple(map(marked, envs)))


def test_a_step_with_as_many_actions_as_observations_is_no_episode(read):
    found = read([{"obs": obs, "action": -obs} for obs in ROWS["obs"]]).rows
    assert_same(found["action"], -ROWS["obs"])


def test_what_only_some_steps_have(read):
    items = [dict(zip(FIVE, step, strict=True)) for step in steps(DONE, FIVE)]
    for item, is_truncated in zip(items, ROWS["truncated"], strict=True):
        item["done"] = item.pop("terminated")
        item["info"] = {"TimeLimit.truncated": True, "score": 1.5} if is_truncated else {}
    found = read(items)
    assert_same(without(found.rows, "info"), marked(ROWS))
    assert "info/score" in found.notes
    items[3]["reward"] = None
    with pytest.raises(errors.FormatError, match=r"reward \(missing or None in some steps"):
        read(items)


def test_one_of_several_lists_is_chosen(read):
    nested = ROWS | {name: {"x": ROWS[name]} for name in ("obs", "next_obs")}
    for rows in ROWS, nested:
        content = {"n_step": steps(cut(rows, 0, 3)), "memory": steps(rows)}
        [rename] = advice(read, content, "several lists of steps")
        assert_same(read(content, rename=rename).rows, marked(rows))


@pytest.mark.parametrize(
    "names",
    [
        FIVE,
        ("obs", "action", "next_obs", "reward", "terminated"),
        ("obs", "action", "reward", "float", "next_obs"),
        ("obs", "action", "reward", "next_obs", "mask"),
    ],
)
def test_members_are_told_by_their_data(read, names):
    rows = DONE | {"float": ends(ROWS) * 1.0, "mask": 1.0 - ends(ROWS)}
    assert_same(read(steps(rows, names)).rows, without(marked(DONE), "truncated"))


def test_what_comes_before_the_observation_or_may_be_the_reward(read):
    ones = DONE | {"reward": np.ones(16), "value": ROWS["reward"]}
    for items in (
        steps(ones, ("value", *FIVE)),
        list(zip(ones["value"], steps(ones, FIVE), strict=True)),
    ):
        assert_same(read(items).rows["reward"], ones["reward"])
    items = steps(ones, ("obs", "action", "value", *FIVE[2:]))
    _, rename = advice(read, items, "whether 2 or 3 is the reward")
    assert_same(read(items, rename=rename).rows["reward"], ones["reward"])


def test_an_action_before_the_observation(read):
    items = steps(DONE, ("action", "obs", *FIVE[2:]))
    rename, _ = advice(read, items, "before the observation, is the action")
    assert_same(read(items, rename=rename).rows, without(marked(DONE), "truncated"))


def test_states_that_are_whole_numbers(read):
    rows = DONE | {name: DONE[name][:, 0].astype(int) for name in ("obs", "next_obs")}
    assert_same(read(steps(rows, FIVE)).rows, without(marked(rows), "truncated"))


def test_a_reward_that_often_equals_the_following_state_is_no_next_state(read):
    items = [(int(state), 1, 0, False) for state in "0010004000200100"]
    [rename] = advice(read, items, "which is the observation")
    assert not read(items, rename=rename).rows["reward"].any()


def test_episodes_of_one_or_two_steps(read):
    rows = rollout((1, 2, 1, 1, 2, 1, 2))
    rows = without(rows, "truncated") | {"terminated": ends(rows)}
    assert_same(without(read(steps(rows, FIVE)).rows, "_first", "_has_next"), rows)


def test_a_member_that_changes_its_shape_is_named(read):
    items = steps()
    items[4] = ((items[4][0], {}), *items[4][1:])  # all that Gymnasium's `reset` returns
    with pytest.raises(errors.FormatError, match="member 0 of its tuples differs in shape"):
        read(items)


def test_without_a_flag_the_observations_or_none_show_the_ends(read):
    items = steps(ROWS, ("obs", "action", "next_obs", "reward"))
    assert_same(read(items).rows, without(marked(ROWS), "terminated", "truncated"))
    for at in np.flatnonzero(ROWS["terminated"]):
        items[at] = (*items[at][:2], None, items[at][3])
    expected = without(marked(ROWS, ROWS["terminated"]), "truncated", "_has_next")
    assert_same(without(read(items).rows, "_has_next"), expected)


@pytest.mark.parametrize(
    ("names", "cause", "offer"),
    [
        ("obs action value reward next_obs terminated truncated", "2 or 3 is the reward", 1),
        ("obs reward action next_obs terminated truncated", "1 or 2 is the action", 1),
        ("obs action reward next_obs done terminated", "which kind of end 5", 0),
        ("obs action reward next_obs truncated done", "which kind of end 4", 1),
        ("obs action reward cost next_obs terminated truncated", "what the flag 3 means", 3),
        ("obs action reward next_obs terminated truncated goal", "whether 1 or 6 is the action", 0),
    ],
)
def test_what_is_ambiguous_is_refused_with_a_rename_that_works(read, names, cause, offer):
    others = {"value": -ROWS["reward"], "done": ends(ROWS), "cost": ROWS["action"] == 1}
    items = steps(ROWS | others | {"goal": -ROWS["obs"]}, names.split())
    found = read(items, rename=advice(read, items, cause)[offer]).rows
    assert_same({name: found[name] for name in marked(ROWS)}, marked(ROWS))


@pytest.mark.filterwarnings("ignore:.*an episode of its own")
def test_shuffled_steps_do_not_show_their_next_observations(read):
    items = steps(DONE, FIVE)[::-1]
    rename, _ = advice(read, items, "whether 3 is the next observation")
    found = read(items, rename=rename).rows
    assert_same({name: found[name][::-1] for name in FIVE}, without(DONE, "truncated"))
