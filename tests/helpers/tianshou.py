"""Feeding Tianshou's stock buffers and ours alike, and comparing them."""

import gymnasium
import numpy as np
import pytest
import tianshou.data as stock
import torch
from tianshou.algorithm import DQN, TD3
from tianshou.algorithm.modelfree.ddpg import ContinuousDeterministicPolicy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, Collector
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorDeterministic, ContinuousCritic

KINDS = {
    "ReplayBuffer": {"size": 11},
    "VectorReplayBuffer": {"total_size": 22, "buffer_num": 3},
    "PrioritizedVectorReplayBuffer": {"total_size": 22, "buffer_num": 3, "alpha": 0.6, "beta": 0.4},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def uncompiled_reference(monkeypatch):
    """The stock buffers' loops are the same in plain Python, and take ten seconds to compile."""
    for module in (stock.buffer.manager, stock.utils.segtree):
        for name, function in list(vars(module).items()):
            if hasattr(function, "py_func"):
                monkeypatch.setattr(module, name, function.py_func)


def make(module, kind, **options):
    return getattr(module, kind)(**KINDS[kind], **options)


def random_steps(random, count):
    def obs():
        pixels = random.integers(256, size=(count, 4, 3), dtype=np.uint8)
        return Batch(pixels=pixels, arm=Batch(joints=random.random((count, 4), np.float32)))

    return Batch(
        obs=obs(),
        act=random.integers(5, size=count),
        rew=random.random(count, np.float32),
        terminated=random.random(count) < 0.2,
        truncated=random.random(count) < 0.2,
        obs_next=obs(),
        info=Batch(lives=random.integers(3, size=count)),
        policy=Batch(),
    )


def add_to_all(buffers, random, times=1, is_chained=False):
    """The same steps for a random subset of the environments, which give the same results.

    If `is_chained`, each `obs` is the `obs_next` before it, as from a collector.
    """
    count = getattr(buffers[0], "buffer_num", 1)
    for _ in range(times):
        ids = random.permutation(count)[: random.integers(1, count + 1)]
        steps = random_steps(random, len(ids))
        if is_chained and len(buffers[0]):
            steps.obs = buffers[0].obs_next[buffers[0].last_index[ids]]
        arguments = (steps[0],) if count == 1 and random.random() < 0.5 else (steps, ids)
        first, *others = (buffer.add(*arguments) for buffer in buffers)
        for result in others:
            np.testing.assert_allclose(result, first, rtol=1e-6)


def step(number=0, **changes):
    fields = {"obs": [number, 0.5], "act": number, "rew": 1, "terminated": 0, "truncated": 0}
    return Batch(fields | changes)


def assert_batches(actual, expected):
    assert actual.get_keys() == expected.get_keys()
    for key, value in expected.items():
        if isinstance(value, Batch):
            assert_batches(actual[key], value)
        elif key == "weight":
            np.testing.assert_allclose(actual[key], value, rtol=1e-5)
        else:
            np.testing.assert_array_equal(actual[key], value, strict=True)


def restart(reference):
    """End a stock buffer's episodes by `done` alone, which `assert_alike` takes for a cut."""
    reference.done[reference.unfinished_index()] = True
    for ring in getattr(reference, "buffers", [reference]):
        ring._ep_return, ring._ep_len, ring._ep_start_idx = 0.0, 0, ring._insertion_idx


def assert_alike(actual, expected):
    assert (len(actual), actual.maxsize) == (len(expected), expected.maxsize)
    assert actual.options == expected.options
    indices = expected.sample_indices(0)
    for name, arguments in {"sample_indices": [0], "prev": [indices], "next": [indices]}.items():
        assert (getattr(actual, name)(*arguments) == getattr(expected, name)(*arguments)).all()
    cuts = np.flatnonzero(expected.done & ~expected.terminated & ~expected.truncated)
    assert actual.unfinished_index().tolist() == sorted([*expected.unfinished_index(), *cuts])
    assert actual.last_index.tolist() == expected.last_index.tolist()
    for index in (slice(None), indices[::-2], int(indices[0])) if len(indices) else ():
        batch = expected[index]
        batch.done = batch.terminated | batch.truncated
        assert_batches(actual[index], batch)


def reprioritize(buffers, random):
    if hasattr(buffers[0], "update_weight"):
        indices = random.choice(buffers[0].sample_indices(0), 4)
        errors = torch.tensor(random.normal(size=4) * 3, dtype=torch.float32)
        for buffer in buffers:
            buffer.update_weight(indices, errors)


def environments(name, count=2):
    envs = DummyVectorEnv([lambda: gymnasium.make(name, max_episode_steps=15)] * count)
    envs.seed(0)
    return envs


def dqn():
    net = Net(state_shape=4, action_shape=2, hidden_sizes=[8])
    space = gymnasium.spaces.Discrete(2)
    policy = DiscreteQLearningPolicy(model=net, action_space=space, eps_training=0.3)
    return DQN(policy=policy, optim=AdamOptimizerFactory(), n_step_return_horizon=3)


def td3():
    def critic():
        net = Net(state_shape=3, action_shape=1, hidden_sizes=[8], concat=True)
        return ContinuousCritic(preprocess_net=net)

    net, optim = Net(state_shape=3, hidden_sizes=[8]), AdamOptimizerFactory()
    policy = ContinuousDeterministicPolicy(
        actor=ContinuousActorDeterministic(preprocess_net=net, action_shape=1),
        action_space=gymnasium.spaces.Box(-2, 2, (1,)),
        exploration_noise="default",
    )
    return TD3(policy=policy, policy_optim=optim, critic=critic(), critic_optim=optim)


def train(build, envs, buffer, start_up=lambda collector: None):
    np.random.seed(0)
    torch.manual_seed(0)
    algorithm = build()
    collector = Collector(algorithm, envs, buffer, exploration_noise=True)
    start_up(collector)
    result = algorithm.run_training(
        OffPolicyTrainerParams(
            training_collector=collector,
            max_epochs=1,
            epoch_num_steps=200,
            collection_step_num_env_steps=10,
            update_step_num_gradient_steps_per_sample=0.2,
            batch_size=16,
            show_progress=False,
            verbose=False,
        )
    )
    assert result.update_step > 0
    return torch.cat([weights.ravel() for weights in algorithm.parameters()])
