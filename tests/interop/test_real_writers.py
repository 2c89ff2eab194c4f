"""Archives that the real libraries write here and now, from a known rollout."""

import collections
import pickle

import gymnasium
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
    without_finals,
    wrapped,
)

from mmbuf import errors
from mmbuf.fields import trees

LENGTHS = [(5, 9, 3, 13), (11, 2, 10, 7), (1, 17, 6, 6)]  # 30 steps in each environment
ENVS = [rollout(lengths, 100 * env) for env, lengths in enumerate(LENGTHS)]
BOX = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float32)
# Part-filled, exactly full, and wrapped.
RINGS = pytest.mark.parametrize("slots", [40, 30, 19])


def at(step, envs=ENVS):
    """One step of every environment."""
    return join([cut(rows, step, step + 1) for rows in envs])


def newest(slots, envs=ENVS):
    return [cut(rows, max(0, 30 - slots)) for rows in envs]


def with_dict_observations(rows):
    return rows | {
        name: {"arm": rows[name], "mode": rows[name][:, 0].astype(np.int64)}
        for name in ("obs", "next_obs")
    }


def assert_streams(read, expected, slots=31):
    assert_same(tuple(read.streams), tuple(wrapped(rows, slots <= 30) for rows in expected))


@RINGS
@pytest.mark.parametrize("kind", ["plain", "dict", "optimized"])
def test_stable_baselines3(tmp_path, slots, kind):
    from stable_baselines3.common import buffers, save_util

    envs, space, actions = ENVS, BOX, gymnasium.spaces.Discrete(1000)
    if kind == "dict":
        envs = list(map(with_dict_observations, ENVS))
        space = gymnasium.spaces.Dict(arm=BOX, mode=actions)
    buffer = (buffers.DictReplayBuffer if kind == "dict" else buffers.ReplayBuffer)(
        3 * slots,
        space,
        actions,
        n_envs=3,
        optimize_memory_usage=kind == "optimized",
        handle_timeout_termination=kind != "optimized",
    )
    for step in (at(number, envs) for number in range(30)):
        infos = [{"TimeLimit.truncated": flag} for flag in step["truncated"]]
        values = (step[name] for name in ("obs", "next_obs", "action", "reward"))
        buffer.add(*values, ends(step), infos)
    save_util.save_to_pkl(tmp_path / "buffer.pkl", buffer)
    expected = [marked(rows) for rows in newest(slots, envs)]
    if kind == "optimized":
        expected = [
            marked(rows, np.append(ends(rows)[:-1], False))
            | {"terminated": ends(rows), "truncated": rows["action"] < 0}
            for rows in newest(slots - 1)
        ]
    assert_streams(Read(tmp_path / "buffer.pkl"), expected, slots - (kind == "optimized"))


@RINGS
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("kind", ["hdf5", "pickle", "no next"])
def test_tianshou(tmp_path, slots, count, kind):
    from tianshou import data

    envs, options = list(map(with_dict_observations, ENVS[:count])), {}
    options["ignore_obs_next"] = kind == "no next"
    if count == 1:
        buffer = data.ReplayBuffer(slots, **options)
    else:
        buffer = data.PrioritizedVectorReplayBuffer(3 * slots, 3, alpha=1, beta=1, **options)
    names = {"action": "act", "reward": "rew", "next_obs": "obs_next"}
    for number in range(30):
        step = {names.get(name, name): node for name, node in at(number, envs).items()}
        step["info"] = {"note": np.array([None] * count)}
        buffer.add(data.Batch(step), buffer_ids=list(range(count)))
    if kind == "pickle":
        (tmp_path / "buffer").write_bytes(pickle.dumps(buffer))
    else:
        buffer.save_hdf5(str(tmp_path / "buffer"), compression="gzip")
    mark = without_finals if kind == "no next" else marked
    expected = [
        mark(rows) | {"reward": rows["reward"].astype(float)} for rows in newest(slots, envs)
    ]
    read = Read(tmp_path / "buffer")
    assert_streams(read, expected, slots)
    assert "info/note" in read.notes


@RINGS
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("storage", ["LazyTensorStorage", "LazyMemmapStorage"])
def test_torchrl(tmp_path, slots, count, storage):
    import torch
    import torchrl.data
    from tensordict import TensorDict

    held = getattr(torchrl.data, storage)(count * slots, ndim=1 + (count > 1))
    buffer = torchrl.data.TensorDictReplayBuffer(storage=held)
    for start in range(0, 30, 6):
        parts = [cut(rows, start, start + 6) for rows in ENVS[:count]]
        steps = {name: torch.tensor(np.stack([rows[name] for rows in parts])) for name in parts[0]}
        outcome = {name: steps[name][..., None] for name in ("reward", "terminated", "truncated")}
        outcome |= {"done": outcome["terminated"] | outcome["truncated"]}
        fields = {"observation": steps["obs"], "action": steps["action"], "a/b": steps["reward"]}
        fields |= {"done": torch.zeros_like(outcome["done"])}
        batch = TensorDict(
            fields | {"next": outcome | {"observation": steps["next_obs"]}}, [count, 6]
        )
        buffer.extend(batch if count > 1 else batch[0])
    buffer.dumps(tmp_path)
    expected = [marked(rows) | {"a/b": rows["reward"]} for rows in newest(slots)[:count]]
    assert_streams(Read(tmp_path), expected, slots)


@pytest.mark.parametrize("added", [3, 4, 6, 8])
def test_torchrl_with_whole_trajectories_as_items_is_refused(tmp_path, added):
    import torch
    import torchrl.data
    from tensordict import TensorDict

    buffer = torchrl.data.TensorDictReplayBuffer(storage=torchrl.data.LazyTensorStorage(4))
    for _ in range(added):
        steps = {"observation": torch.ones(2, 3)}
        buffer.add(TensorDict(steps | {"next": steps}, [2]))
    buffer.dumps(tmp_path)
    with pytest.raises(errors.FormatError, match="only single steps"):
        Read(tmp_path)


@RINGS
@pytest.mark.parametrize("next_of", [None, "obs"])
def test_cpprb(tmp_path, slots, next_of):
    import cpprb

    fields = {"obs": {"shape": 3}, "act": {"dtype": np.int64}, "rew": {}, "done": {}, "timeout": {}}
    fields |= {} if next_of else {"next_obs": {"shape": 3}}
    buffer = cpprb.ReplayBuffer(slots, fields, next_of=next_of)
    rows = cut(rollout((5, 9, 3, 20)), 0, 30)  # Only inside an episode does the cursor show.
    for own in [*episodes(rows), cut(rows, 17)]:
        names = ["obs", "act", "rew", "next_obs", "done", "timeout"]
        buffer.add(**dict(zip(names, own.values(), strict=True)))
        buffer.on_episode_end()
    buffer.save_transitions(str(tmp_path / "x.npz"))
    # Its file does not say whether the ring is full.
    assert_streams(Read(tmp_path / "x.npz"), [marked(*newest(slots, [rows]))], slots + 1)
    if next_of:
        buffer.save_transitions(str(tmp_path / "x.npz"), safe=False)
        with pytest.raises(errors.FormatError, match="safe=True"):
            Read(tmp_path / "x.npz")


@pytest.mark.parametrize("is_tuple", [False, True])
def test_d3rlpy(tmp_path, is_tuple):
    import d3rlpy

    rows = rollout([3, 2, 4] * 4)
    if is_tuple:
        rows |= {name: (rows[name], -rows[name]) for name in ("obs", "next_obs")}
    obs = list(rows["obs"]) if is_tuple else rows["obs"]
    flags = (rows[name].astype(np.float32) for name in ("terminated", "truncated"))
    with (tmp_path / "x.h5").open("w+b") as file:
        d3rlpy.dataset.MDPDataset(obs, rows["action"], rows["reward"], *flags).dump(file)
    assert_streams(Read(tmp_path / "x.h5"), [without_finals(rows)])


@pytest.mark.parametrize("jpeg", [False, True])
def test_minari(tmp_path, jpeg):
    import minari
    from minari.data_collector import EpisodeBuffer

    rows, spaces = rollout([3, 2, 4] * 4), gymnasium.spaces
    space = spaces.Dict(
        parts=spaces.Tuple([BOX, spaces.Box(0, 255, (32, 40, 3), np.uint8)]), word=spaces.Text(9)
    )
    storage = minari.dataset.minari_storage.MinariStorage.new(
        tmp_path / "data", space, spaces.Discrete(99), jpeg_encoding=jpeg
    )
    for own in episodes(rows):
        obs = with_final(own)
        frames = (np.arange(32 * 40 * 3).reshape(32, 40, 3) // 40 * obs[:, :1, None, None]) % 256
        storage.update_episodes(
            [
                EpisodeBuffer(
                    observations={
                        "parts": (obs, frames.astype(np.uint8)),
                        "word": [f"步{int(value)}" for value in obs[:, 0]],
                    },
                    actions=own["action"],
                    rewards=own["reward"],
                    terminations=own["terminated"],
                    truncations=own["truncated"],
                )
            ]
        )
    loaded = [
        trees.transform(each["observations"], lambda _, rows: np.asarray(rows))
        for each in storage.get_episodes(range(12))
    ]
    loaded = [each | {"word": each["word"].astype("U3")} for each in loaded]
    rows["obs"], rows["next_obs"] = (
        join([cut(obs, *span) for obs in loaded]) for span in ((0, -1), (1,))
    )
    assert_streams(Read(tmp_path), [marked(rows)])


class BufferedData:
    def __init__(self, data):
        self.data, self.index, self.meta = data, "", {}


def test_hickle_of_torch_tensors(tmp_path):
    """DI-engine pins an old NumPy, so this makes the call that its `save_data` makes."""
    import hickle
    import torch

    rows = rollout((300, 200, 100), width=400)
    tensors = {name: torch.tensor(array) for name, array in rows.items()}
    steps = collections.deque(maxlen=1000)
    for step in range(600):
        data = {name: tensor[step].clone() for name, tensor in tensors.items()}
        data["obs"] = torch.stack([data["obs"] * 0, data["obs"]], dim=1)[:, 1]  # A strided view.
        steps.append(BufferedData(data))
    hickle.dump((steps, [], {}), tmp_path / "x.hkl")
    assert_streams(Read(tmp_path / "x.hkl"), [marked(rows)])


def test_ogbench_reads_the_same_transitions(tmp_path):
    from ogbench.utils import load_dataset

    terminals = np.arange(40) % 8 == 7
    arrays = {"observations": rollout((40,))["obs"], "actions": -rollout((40,))["obs"]}
    np.savez_compressed(tmp_path / "x.npz", **arrays, terminals=terminals)
    theirs = load_dataset(tmp_path / "x.npz")
    ours = Read(tmp_path / "x.npz").rows
    names = ["observations", "actions", "next_observations", "terminals"]
    for field, name in zip(["obs", "action", "next_obs", "truncated"], names, strict=True):
        np.testing.assert_array_equal(ours[field], theirs[name])
