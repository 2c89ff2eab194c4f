"""A key that the user chose is only data, whatever the core would make of its name."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same
from helpers.own_keys import KEYS, each_release, own_values, released
from tensordict import TensorDict
from tianshou.data import Batch
from torchrl.data import ReplayBuffer

import mmbuf
from mmbuf import errors
from mmbuf.adapters import pymarl, tianshou, torchrl

COUNT = 9


def assert_one_episode(buffer, reward="reward"):
    """Of rewards of one, with `obs` counting the steps."""
    assert buffer.read()["_first"].tolist() == [True] + [False] * (COUNT - 1)
    batch = buffer.sample(99, n_step=3, gamma=1)
    rewards = batch[reward]["agents"]["reward"] if reward != "reward" else batch[reward]
    assert (np.minimum(COUNT - batch["obs"].ravel(), 3) == rewards.reshape(99, -1).T).all()
    return batch


def rollout(reward_key="reward", dtype=torch.float32):
    data = TensorDict(own_values(COUNT), COUNT)
    data["observation"] = torch.arange(COUNT)
    data["next", "observation"] = data["next", "hint"] = data["observation"] + 1
    data["next", reward_key] = torch.ones(COUNT, 1, dtype=dtype)
    return data


def sliced(**options):
    sampler = torchrl.SliceSampler(slice_len=4)
    return ReplayBuffer(storage=torchrl.Storage(20, **options), sampler=sampler)


@each_release
@pytest.mark.parametrize("way", ["resume", "loads", "loads, packed"])
def test_torchrl(tmp_path, folder, release, way):
    with released(release):
        buffer = sliced(path=folder)
        buffer.extend(rollout())
        buffer.dumps(tmp_path / "saved")
        buffer.storage.close()
    if way == "resume":
        buffer = sliced(path=folder, resume=True)
    else:
        buffer = sliced(compress="lz4" if "packed" in way else None)
        buffer.loads(tmp_path / "saved")
    assert_same(buffer[:COUNT].numpy(), rollout().numpy())
    assert set(buffer.sample(400)["observation"][::4].tolist()) == set(range(6))
    assert_one_episode(buffer.storage.mmbuf)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("key", ["reward", ("agents", "reward")])
def test_torchrls_n_step_rows_sum_the_reward_and_end_with_next(tmp_path, key, dtype):
    buffer = sliced()
    buffer.extend(rollout(key, dtype))
    assert_same(buffer[:COUNT].numpy(), rollout(key, dtype).numpy())
    mmbuf.export_hdf5(buffer.storage.mmbuf, tmp_path / "flat.h5")
    with mmbuf.import_archive(tmp_path / "flat.h5", tmp_path / "copy") as copy:
        for each in (buffer.storage.mmbuf, copy):
            batch = assert_one_episode(each, "reward" if key == "reward" else "next_rewards")
            assert (batch["next"]["hint"] == batch["next_obs"]).all()


@each_release
@pytest.mark.parametrize("way", ["resume", "pickle"])
def test_tianshou(folder, release, way):
    numbers, flags = np.arange(COUNT), np.zeros(COUNT, bool)
    steps = Batch(own_values(COUNT), obs=numbers, act=numbers, rew=np.ones(COUNT))
    steps.update(obs_next=numbers + 1, terminated=flags, truncated=flags)
    with released(release):
        buffer = tianshou.ReplayBuffer(20, path=folder)
        for step in steps:
            buffer.add(step)
        saved = pickle.dumps(buffer)
        buffer.close()
    resumed = tianshou.ReplayBuffer(20, path=folder, resume=True)
    buffer = resumed if way == "resume" else pickle.loads(saved)
    assert_same({key: buffer[:][key] for key in KEYS}, own_values(COUNT))
    assert buffer.unfinished_index().tolist() == [COUNT - 1]
    assert_one_episode(buffer.mmbuf)


@each_release
def test_pymarl(folder, release):
    values = own_values(COUNT) | {"obs": np.arange(COUNT), "reward": np.ones(COUNT)}
    if release is None:
        values |= {"next_obs": np.zeros(COUNT, bool)}
    tensors = {key: torch.tensor(array).reshape(1, COUNT, 1) for key, array in values.items()}
    scheme = {key: {"vshape": 1, "dtype": tensor.dtype} for key, tensor in tensors.items()}
    tensors["filled"] = torch.ones(1, COUNT, 1, dtype=torch.long)

    class EpisodeBatch:
        def __init__(self, *_, data, device=None):
            self.data = data

    with released(release):
        buffer = pymarl.ReplayBuffer(scheme, {}, 2, COUNT, path=folder)
        data = SimpleNamespace(transition_data=tensors, episode_data={})
        buffer.insert_episode_batch(EpisodeBatch(data=data))
        buffer.close()
    buffer = pymarl.ReplayBuffer(scheme, {}, 2, COUNT, path=folder, resume=True)
    assert_one_episode(buffer.mmbuf)
    buffer.insert_episode_batch(EpisodeBatch(data=data))
    torch.testing.assert_close(buffer[:1].data.transition_data, tensors, rtol=0, atol=0)
    assert buffer.mmbuf.read(COUNT)["_first"].sum() == 1


def test_a_warning_of_mmbufs_fails_a_test():
    with pytest.raises(UserWarning, match="heed"):
        errors.warn("heed this")
