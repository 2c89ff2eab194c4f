"""DQN with priorities and 3-step returns learns CartPole from a buffer on disk.

pip install ".[gymnasium]" torch
python docs/dqn_cartpole.py
"""

import copy
import sys
import tempfile

import gymnasium
import numpy as np
import torch
from torch import nn

import mmbuf
from mmbuf.adapters.gymnasium import Record

MOST_STEPS, WARM_UP, GOAL = 200_000, 1000, 475


def act(network: nn.Module, obs: np.ndarray) -> int:
    with torch.no_grad():
        return int(network(torch.from_numpy(obs)).argmax())


def evaluate(network: nn.Module, episodes: int = 10) -> float:
    env, total = gymnasium.make("CartPole-v1"), 0.0
    for seed in range(episodes):
        (obs, _), ended = env.reset(seed=seed), False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(act(network, obs))
            total, ended = total + float(reward), terminated or truncated
    return total / episodes


def td_errors(
    network: nn.Module, target: nn.Module, batch: dict[str, torch.Tensor]
) -> torch.Tensor:
    with torch.no_grad():
        best = network(batch["next_obs"]).argmax(1, keepdim=True)
        following = target(batch["next_obs"]).gather(1, best).squeeze(1)
        goal = batch["reward"] + batch["_discount"] * ~batch["terminated"] * following
    return network(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1) - goal


def train(buffer: mmbuf.ReplayBuffer, seed: int) -> bool:
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    network = nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 5e-4)
    env = Record(gymnasium.make("CartPole-v1"), buffer)
    obs, _ = env.reset(seed=seed)
    # Nothing is read until the first next(). With prefetch=0 a seed repeats the run exactly.
    batches = buffer.batches(
        128, n_step=3, beta=lambda number: min(1, 0.4 + number / 50_000), device="cpu", prefetch=0
    )
    for step in range(1, MOST_STEPS + 1):
        explores = random.random() < max(0.05, 1 - step / 5000)
        action = int(random.integers(2)) if explores else act(network, obs)
        obs, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            obs, _ = env.reset()
        if step > WARM_UP and step % 2 == 0:
            batch = next(batches)
            errors = td_errors(network, target, batch)
            optimizer.zero_grad()
            (batch["_weight"] * errors**2).mean().backward()
            optimizer.step()
            buffer.update_priorities(batch["_id"], errors.abs() + 0.01)
        if step % 200 == 0:
            target.load_state_dict(network.state_dict())
        if step % 1000 == 0:
            score = evaluate(network)
            print(f"step {step:6,}: mean return {score:3.0f}", flush=True)
            if score >= GOAL:
                return True
    return False


if __name__ == "__main__":
    torch.set_num_threads(1)
    seed = int(sys.argv[1]) if len(sys.argv) > 1 else 0
    with (
        tempfile.TemporaryDirectory(prefix="cartpole-", dir=".") as folder,
        mmbuf.ReplayBuffer(folder, 50_000, alpha=0.6, memory="32MB", seed=seed) as replay,
    ):
        sys.exit(0 if train(replay, seed) else f"not solved in {MOST_STEPS:,} steps")
