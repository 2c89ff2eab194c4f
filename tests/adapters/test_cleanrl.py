"""CleanRL is no package. Its buffer is a copy of Stable-Baselines3's, which serves as the peer."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import run_python
from stable_baselines3.common import buffers

from mmbuf import errors
from mmbuf.adapters.cleanrl import ReplayBuffer


def play(name, n_envs, steps, make_buffers):
    """The loop of a CleanRL script."""
    envs = gymnasium.vector.SyncVectorEnv(
        [lambda: gymnasium.make(name, max_episode_steps=14)] * n_envs,
        autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP,
    )
    envs.single_observation_space.dtype = np.float32
    filled = make_buffers(envs.single_observation_space, envs.single_action_space)
    envs.action_space.seed(0)
    obs, _ = envs.reset(seed=0)
    for _ in range(steps):
        actions = envs.action_space.sample()
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        real_next_obs = next_obs.astype(np.float64)
        for index in np.flatnonzero(truncations):
            real_next_obs[index] = infos["final_obs"][index]
        for buffer in filled:
            buffer.add(obs, real_next_obs, actions, rewards, terminations, infos)
        obs = next_obs
    return filled


@pytest.mark.parametrize(
    ("name", "n_envs", "is_lean"),
    [("CartPole-v1", 1, False), ("Pendulum-v1", 3, False), ("CartPole-v1", 2, True)],
)
def test_batches_match(name, n_envs, is_lean):
    def make_buffers(*both_spaces):
        options = {"n_envs": n_envs, "handle_timeout_termination": False}
        arguments = 100, *both_spaces, torch.device("cpu")
        return [
            ReplayBuffer(*arguments, optimize_memory_usage=is_lean, **options),
            buffers.ReplayBuffer(*arguments, optimize_memory_usage=is_lean, **options),
            buffers.ReplayBuffer(*arguments, **options),
        ]

    ours, theirs, whole = play(name, n_envs, 130, make_buffers)
    np.random.seed(0)
    batch = ours.sample(500)
    np.random.seed(0)
    expected = theirs.sample(500)
    if is_lean:  # That variant has lost each timeout's last observation, and ours has not.
        lost = (batch.next_observations != expected.next_observations).any(dim=1)
        assert 0 < lost.sum() < 50
        expected.next_observations[lost] = batch.next_observations[lost]
    np.testing.assert_array_equal(ours.next_observations, whole.next_observations)
    assert batch._fields == expected._fields[:5]
    for found, wanted in zip(batch, expected[:5], strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_a_truncation_ends_an_episode_and_a_folder_resumes(folder):
    def run(steps, **options):
        def make_buffers(*both_spaces):
            return [ReplayBuffer(100, *both_spaces, path=folder, **options)]

        return play("Pendulum-v1", 1, steps, make_buffers)[0]

    run(30).close()
    with pytest.raises(errors.ExistsError, match=r"30 transitions.*resume=True.*another path"):
        run(1)
    buffer = run(5, resume=True)
    assert (buffer.size(), buffer.dones[:].any()) == (35, False)
    assert np.flatnonzero(buffer.mmbuf.read()["_first"]).tolist() == [0, 14, 28, 30]


@pytest.mark.parametrize("mask", ["_final_obs", "_final_observation"])
def test_episodes_end_though_the_observation_stays_the_same(folder, mask):
    for resume in (False, True):
        both_spaces = [spaces.Discrete(2)] * 2
        buffer = ReplayBuffer(20, *both_spaces, n_envs=2, path=folder, resume=resume)
        for infos in ({}, {mask: np.array([False, True])}, {}):
            buffer.add([0, 0], [0, 0], [0, 0], [0, 0], [False, False], infos)
        firsts = [buffer.mmbuf.read(stream=stream)["_first"] for stream in range(2)]
        buffer.close()
    assert [np.flatnonzero(each).tolist() for each in firsts] == [[0, 3], [0, 2, 3, 5]]


def test_timeouts_in_a_gymnasium_info_are_not_dones():
    buffer = ReplayBuffer(4, spaces.Discrete(2), spaces.Discrete(2), n_envs=2)
    infos = {"TimeLimit.truncated": np.array([False, True])}
    buffer.add([0, 0], [1, 1], [0, 1], [0, 0], [True, True], infos)
    batch = buffer.sample(20)
    assert torch.equal(batch.dones, 1.0 - batch.actions)


SAVE_AND_LOAD = """
    import pickle
    sys.modules["stable_baselines3"] = None  # so that importing it fails
    from gymnasium import spaces
    from mmbuf.adapters.cleanrl import ReplayBuffer
    from mmbuf.cli.meter import PeakMemory

    def save_and_load(rows):
        space, random = spaces.Box(0, 255, (20_000,), np.uint8), np.random.default_rng(0)
        buffer = ReplayBuffer(rows, space, spaces.Discrete(2), memory="32MB")
        frames = [np.zeros(20_000, np.uint8)]
        for _ in range(rows):
            frames = [frames[-1], np.frombuffer(random.bytes(20_000), np.uint8)]
            buffer.add(*frames, 0, 0, False, {})
        buffer.sample(8)
        with open(sys.argv[1], "wb") as file:
            pickle.dump(buffer, file, pickle.HIGHEST_PROTOCOL)
        del buffer
        with open(sys.argv[1], "rb") as file:
            assert (pickle.load(file).next_observations[-1] == frames[1]).all()

    save_and_load(10)
    meter = PeakMemory()
    save_and_load(5000)
    print(meter.growth())
"""


def test_snapshots_stay_within_the_budget_and_nothing_needs_stable_baselines3(tmp_path):
    growth = int(run_python(SAVE_AND_LOAD, tmp_path / "saved.pkl"))
    assert growth < 32_000_000 < 100_000_000 < (tmp_path / "saved.pkl").stat().st_size
