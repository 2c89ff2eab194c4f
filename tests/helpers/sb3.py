import multiprocessing

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from helpers import IS_LINUX, assert_same
from mmbuf.adapters.sb3 import ReplayBuffer
from mmbuf.fields import trees

BOX = spaces.Box(-1, 1, (3,))
DICT = spaces.Dict({"position": BOX, "room": spaces.Discrete(4)})
IMAGE = spaces.Box(0, 255, (84, 84, 1), np.uint8)
CHOICE = spaces.Discrete(3)
PROCESSES = multiprocessing.get_context("fork" if IS_LINUX else "spawn")


class Noise(gymnasium.Env):
    """Short episodes of random observations, of which some end and some time out."""

    longest, end_chance = 6, 0.1

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self._steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self._steps += 1
        reward = self.np_random.normal() + float(np.sum(action))
        ends = self.np_random.random() < self.end_chance, self._steps == self.longest
        return self.observation_space.sample(), reward, *ends, {}


def model_of(
    algorithm=DQN,
    space=BOX,
    n_envs=1,
    is_normalized=False,
    kind=ReplayBuffer,
    options=None,
    buffer_size=31,
    **settings,
):
    env = make_vec_env(lambda: Noise(space, CHOICE if algorithm is DQN else BOX), n_envs)
    keys = ["position"] if space is DICT else None
    return algorithm(
        "MultiInputPolicy" if space is DICT else "MlpPolicy",
        VecNormalize(env, norm_obs_keys=keys) if is_normalized else env,
        buffer_size=buffer_size,
        learning_starts=10,
        batch_size=16,
        train_freq=1 if "optimize_memory_usage" in settings else 2,
        policy_kwargs={"net_arch": [8]},
        replay_buffer_class=kind,
        replay_buffer_kwargs=options,
        seed=0,
        **settings,
    )


def pair(space=BOX, action_space=CHOICE, path=None, resume=False, **options):
    """The adapter and the buffer that it stands in for, with ten slots for two environments."""
    arguments = 21, space, action_space, "cpu", 2
    ours = ReplayBuffer(*arguments, path=path, resume=resume, **options)
    if isinstance(space, spaces.Dict):
        return ours, buffers.DictReplayBuffer(*arguments)
    kind = buffers.NStepReplayBuffer if "n_steps" in options else buffers.ReplayBuffer
    return ours, kind(*arguments, **options)


def fill(filled, count, seed=0):
    """With steps that go on from the newest."""
    first = filled[0]
    env = make_vec_env(lambda: Noise(first.observation_space, first.action_space), 2, seed)
    env.action_space.seed(seed)
    obs = env.reset()
    if first.size() and not isinstance(obs, dict):
        obs = first.next_observations[first.pos - 1].reshape(obs.shape)
    for _ in range(count):
        actions = np.array([env.action_space.sample() for _ in range(2)])
        next_obs, *outcome = env.step(actions)
        for buffer in filled:
            buffer.add(obs, next_obs, actions, *outcome)
        obs = next_obs


def cut(stock):
    """Make the original's n-step returns stop at its newest step, as at a timeout."""
    newest = stock.pos - 1
    stock.timeouts[newest] = np.maximum(stock.timeouts[newest], 1 - stock.dones[newest])


def assert_same_draws(ours, theirs):
    assert (ours.size(), ours.pos) == (theirs.size(), theirs.pos)
    drawn = []
    for buffer in (ours, theirs):
        np.random.seed(0)
        batch = buffer.sample(200)
        given = {name: value for name, value in batch._asdict().items() if value is not None}
        arrays = trees.transform(given, lambda _, tensor: tensor.numpy())
        drawn.append((type(batch), np.random.random(), arrays))
    assert drawn[0][:2] == drawn[1][:2]
    assert_same(drawn[0][2], drawn[1][2])
