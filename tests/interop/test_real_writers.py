"""Archives that the real libraries write here and now, against the rollout that went into them.

Some tests fill a library's buffer by hand, to reach each state of its ring. Those named
`collected` let its own loop drive an environment, and so meet whatever that loop adds or changes.
"""

import collections
import pickle
import re
import warnings

import gymnasium
import h5py
import numpy as np
import pytest
from helpers import SHARED, assert_same
from helpers.environments import BOX, Scripted, as_dict, as_image, as_nested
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
    wrapped,
)

import mmbuf
from mmbuf import errors
from mmbuf.fields import trees

LENGTHS = [(5, 9, 3, 13), (11, 2, 10, 7), (1, 17, 6, 6)]  # 30 steps in each environment
ENVS = [rollout(lengths, 100 * env) for env, lengths in enumerate(LENGTHS)]
# Part-filled, exactly full, and wrapped.
RINGS = pytest.mark.parametrize("slots", [40, 30, 19])
RUNS = pytest.mark.parametrize(
    ("count", "slots", "options"),
    [(1, 40, {}), (3, 19, {}), (1, 19, {"view": as_image}), (2, 40, {"is_continuous": True})],
    ids=["part-filled", "wrapped", "images", "continuous"],
)


def at(step, envs=ENVS):
    """One step of every environment."""
    return join([cut(rows, step, step + 1) for rows in envs])


def newest(slots, envs=ENVS):
    return [cut(rows, max(0, 30 - slots)) for rows in envs]


def with_dict_observations(rows):
    return rows | {name: as_dict(rows[name]) for name in ("obs", "next_obs")}


def terminated_or_else_truncated(rows):
    """For formats that cannot say that a step is both."""
    return rows | {"truncated": rows["truncated"] & ~rows["terminated"]}


def assert_streams(read, expected, slots=31):
    assert_same(tuple(read.streams), tuple(wrapped(rows, slots <= 30) for rows in expected))


@pytest.fixture
def read_and_convert(tmp_path_factory):
    """Reads an archive of this format, and checks that every kind of target holds the same."""

    def read(path, format):
        found, targets = Read(path), tmp_path_factory.mktemp("targets")
        assert found.format == format
        for layout in (None, "flat", "compact", "minari"):
            with warnings.catch_warnings():
                for note in found.notes.splitlines():
                    warnings.filterwarnings("ignore", re.escape(note))
                mmbuf.convert(path, targets / str(layout), layout=layout)
            assert_same(tuple(Read(targets / str(layout)).streams), tuple(found.streams))
        return found

    return read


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


@RUNS
def test_collected_by_stable_baselines3(tmp_path, read_and_convert, count, slots, options):
    from stable_baselines3 import DQN, SAC
    from stable_baselines3.common.vec_env import DummyVecEnv

    envs = [Scripted(100 * number, **options) for number in range(count)]
    model = (SAC if "is_continuous" in options else DQN)(
        "MlpPolicy",
        DummyVecEnv([lambda env=env: env for env in envs]),
        buffer_size=count * slots,
        learning_starts=1000,
        train_freq=1,
        policy_kwargs={"net_arch": []},
        seed=0,
    )
    model.learn(30 * count).save_replay_buffer(tmp_path / "x.pkl")
    read = read_and_convert(tmp_path / "x.pkl", "Stable-Baselines3")
    expected = [terminated_or_else_truncated(env.rollout()) for env in envs]
    for rows, found in zip(expected, read.streams, strict=True):
        if "view" in options:  # Its wrapper puts the channels first.
            rows |= {name: rows[name].transpose(0, 3, 1, 2) for name in ("obs", "next_obs")}
        if "is_continuous" in options:
            assert "scaled to [-1, 1]" in read.notes
            np.testing.assert_allclose(found["action"], rows["action"] / 2, atol=1e-6)
            rows["action"] = found["action"]
    assert_streams(read, [marked(rows) for rows in newest(slots, expected)], slots)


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


@RUNS
def test_collected_by_tianshou(tmp_path, read_and_convert, count, slots, options):
    from tianshou.algorithm.algorithm_base import Policy
    from tianshou.data import Batch, Collector, VectorReplayBuffer
    from tianshou.env import DummyVectorEnv

    class RandomPolicy(Policy):
        def forward(self, batch, state=None):
            return Batch(act=np.array([self.action_space.sample() for _ in batch.obs]))

    envs = [Scripted(100 * number, **options) for number in range(count)]
    policy = RandomPolicy(envs[0].action_space, action_bound_method=None)
    buffer = VectorReplayBuffer(count * slots, count)
    collector = Collector(policy, DummyVectorEnv([lambda env=env: env for env in envs]), buffer)
    collector.collect(n_step=30 * count, reset_before_collect=True)
    buffer.save_hdf5(str(tmp_path / "x.h5"))
    expected = [
        marked(rows)
        | {"reward": rows["reward"].astype(float)}
        | {"info": {"env_id": np.full(len(rows["reward"]), number)}}
        for number, rows in enumerate(newest(slots, [env.rollout() for env in envs]))
    ]
    assert_streams(read_and_convert(tmp_path / "x.h5", "Tianshou"), expected, slots)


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


@pytest.mark.parametrize(
    ("slots", "options"),
    [(19, {}), (19, {"view": as_dict}), (40, {"is_continuous": True})],
    ids=["wrapped", "dict", "continuous"],
)
def test_collected_by_torchrl(tmp_path, read_and_convert, slots, options):
    from torchrl.collectors import Collector
    from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer
    from torchrl.envs import GymWrapper

    env = Scripted(0, **options)
    wrapper = GymWrapper(env, categorical_action_encoding=True)
    buffer = TensorDictReplayBuffer(storage=LazyMemmapStorage(slots))
    for steps in Collector(wrapper, frames_per_batch=10, total_frames=30):
        buffer.extend(steps)
    buffer.dumps(tmp_path)
    rows = env.rollout()
    rows["collector"] = {"traj_ids": np.cumsum(marked(rows)["_first"]) - 1}
    assert_streams(read_and_convert(tmp_path, "TorchRL"), map(marked, newest(slots, [rows])), slots)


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


@pytest.mark.parametrize(
    ("slots", "options", "next_of"), [(19, {}, None), (40, {"is_continuous": True}, "obs")]
)
def test_cpprb_step_by_step(tmp_path, read_and_convert, slots, options, next_of):
    import cpprb

    rows = Scripted(0, **options).play(30)
    action = {"shape": 1} if options else {"dtype": np.int64}
    fields = {
        "obs": {"shape": 3},
        "action": action,
        "reward": {},
        "terminated": {},
        "truncated": {},
    }
    fields |= {} if next_of else {"next_obs": {"shape": 3}}
    buffer = cpprb.ReplayBuffer(slots, fields, next_of=next_of)
    for number in range(30):
        buffer.add(**at(number, [rows]))
        if ends(rows)[number]:
            buffer.on_episode_end()
    buffer.save_transitions(str(tmp_path / "x.npz"))
    read = read_and_convert(tmp_path / "x.npz", "cpprb")
    assert_streams(read, map(marked, newest(slots, [rows])), slots)


@pytest.mark.parametrize(
    "view", [np.asarray, as_image, lambda obs: (obs, -obs)], ids=["vector", "images", "tuple"]
)
def test_d3rlpy(tmp_path, read_and_convert, view):
    import d3rlpy

    rows = rollout([3, 2, 4] * 4)
    rows |= {name: view(rows[name]) for name in ("obs", "next_obs")}
    obs = list(rows["obs"]) if isinstance(rows["obs"], tuple) else rows["obs"]
    flags = (rows[name].astype(np.float32) for name in ("terminated", "truncated"))
    with (tmp_path / "x.h5").open("w+b") as file:
        d3rlpy.dataset.MDPDataset(obs, rows["action"], rows["reward"], *flags).dump(file)
    assert_streams(read_and_convert(tmp_path / "x.h5", "d3rlpy 2"), [without_finals(rows)])


@pytest.mark.parametrize(
    ("options", "jpeg"),
    [
        ({"view": as_dict}, False),
        ({"view": as_image}, False),
        ({"view": as_nested}, False),
        ({"view": as_nested}, True),
        ({"is_continuous": True}, False),
    ],
    ids=["dict", "images", "nested", "jpeg", "continuous"],
)
def test_minari(tmp_path, monkeypatch, read_and_convert, options, jpeg):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = Scripted(0, **options)
    rows = env.play(46)  # Twelve episodes, so that their names do not sort as their numbers do.
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=trees.transform(with_final(own), text_as_lists),
            actions=own["action"],
            rewards=own["reward"],
            terminations=own["terminated"],
            truncations=own["truncated"],
        )
        for own in episodes(rows)
    ]
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    dataset = minari.create_dataset_from_buffers("walk-v0", buffers, jpeg_encoding=jpeg, **spaces)
    if jpeg:  # The frames are near the true ones, and exactly those that Minari decodes.
        decoded = [episode.observations["parts"][1] for episode in dataset]
        for name, span in (("obs", slice(-1)), ("next_obs", slice(1, None))):
            vectors, true_frames = rows[name]["parts"]
            frames = np.concatenate([episode[span] for episode in decoded])
            assert 0 < np.abs(frames - true_frames.astype(float)).mean() < 8
            rows[name]["parts"] = vectors, frames
    assert_streams(read_and_convert(tmp_path / "walk-v0", "Minari"), [marked(rows)])


def text_as_lists(_, array):
    return array.tolist() if array.dtype.kind == "U" else array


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


def test_hickle_of_arrays_with_dict_observations(tmp_path, read_and_convert):
    import hickle

    rows = with_dict_observations(without(ENVS[0], "truncated"))
    steps = collections.deque(maxlen=100)
    for number in range(30):
        data = trees.transform(rows, lambda _, array, at=number: np.array(array[at]))
        data |= {"done": bool(ends(ENVS[0])[number]), "reward": data["reward"][None]}
        steps.append(BufferedData(without(data, "terminated")))
    hickle.dump((steps, [], {}), tmp_path / "x.hkl")
    expected = marked(with_dict_observations(ENVS[0])) | {"terminated": ends(ENVS[0])}
    read = read_and_convert(tmp_path / "x.hkl", "DI-engine")
    assert_streams(read, [without(expected, "truncated")])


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


def test_a_published_robosuite_demonstration():
    path = SHARED / "archives/public/robosuite_wipe_demo.hdf5"
    if not path.exists():
        pytest.skip("the published files are not here")
    rows = Read(path).rows
    assert set(rows) == {"action", "states", "joint_torques", "_first", "_has_next"}
    with h5py.File(path) as file:
        np.testing.assert_array_equal(rows["states"], file["data/demo_1/states"])


def test_only_mmbufs_warnings_fail_a_test():
    warnings.warn("a library's own business", stacklevel=1)
    with pytest.raises(UserWarning, match="heed"):
        errors.warn("heed this")
