"""MADDPG teaches a speaker to guide a listener to a landmark, from a buffer on disk.

The two differ in size: one sees 3 values and has 3 actions, and the other 11 and 5.

pip install . torch mpe2
python docs/adapters/maddpg_mpe.py [STEPS]
"""

import copy
import random
import sys

import numpy as np
import torch
from mpe2 import simple_speaker_listener_v4
from torch import nn
from torch.nn import functional

from mmbuf.adapters.maddpg import Buffer

GAMMA, TAU, UPDATE_EVERY, REPORTS = 0.95, 0.02, 10, 10


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def choose(logits: torch.Tensor) -> torch.Tensor:
    """A random one-hot action that gradients pass through."""
    return functional.gumbel_softmax(logits, hard=True)


class Agent:
    """The actor sees its own observation, and the critic what all agents saw and did."""

    def __init__(self, obs_size: int, action_size: int, joint_size: int) -> None:
        self.actor, self.critic = network(obs_size, action_size), network(joint_size, 1)
        self.target_actor, self.target_critic = copy.deepcopy((self.actor, self.critic))
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), 1e-3)
        self.critic_optimizer = torch.optim.Adam(self.critic.parameters(), 3e-3)

    @torch.no_grad()
    def act(self, obs: np.ndarray, explores: bool) -> np.ndarray:
        logits = self.actor(torch.from_numpy(obs))
        return (choose(logits) if explores else logits).numpy()

    @torch.no_grad()
    def move_targets(self) -> None:
        for target, own in ((self.target_actor, self.actor), (self.target_critic, self.critic)):
            for behind, ahead in zip(target.parameters(), own.parameters(), strict=True):
                behind.lerp_(ahead, TAU)


def descend(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def update(agents: list[Agent], buffer: Buffer) -> None:
    obs, actions, rewards, dones, next_obs = (
        [torch.from_numpy(own).float() for own in field] for field in buffer.sample()
    )
    with torch.no_grad():
        next_actions = [choose(a.target_actor(o)) for a, o in zip(agents, next_obs, strict=True)]
    for number, agent in enumerate(agents):
        with torch.no_grad():
            following = agent.target_critic(torch.cat(next_obs + next_actions, 1)).squeeze(1)
            goal = rewards[number] + GAMMA * (1 - dones[number]) * following
        values = agent.critic(torch.cat(obs + actions, 1)).squeeze(1)
        descend(agent.critic_optimizer, functional.mse_loss(values, goal))

        logits = agent.actor(obs[number])
        tried = [*actions[:number], choose(logits), *actions[number + 1 :]]
        value = agent.critic(torch.cat(obs + tried, 1)).mean()
        descend(agent.actor_optimizer, 1e-3 * logits.square().mean() - value)
        agent.move_targets()


def play(env, agents: list[Agent], seed: int, buffer: Buffer | None = None) -> float:
    """One episode's return. With a buffer, the agents explore and learn."""
    names, total = env.possible_agents, 0.0
    seen, _ = env.reset(seed=seed)
    while env.agents:
        obs = [seen[name] for name in names]
        actions = [a.act(o, buffer is not None) for a, o in zip(agents, obs, strict=True)]
        seen, *outcome, _, _ = env.step(dict(zip(names, map(np.argmax, actions), strict=True)))
        next_obs, rewards, dones = ([each[name] for name in names] for each in (seen, *outcome))
        total += np.mean(rewards)
        if buffer is not None:
            buffer.store(obs, actions, rewards, dones, next_obs)
            if buffer.over_batch_size and buffer.position % UPDATE_EVERY == 0:
                update(agents, buffer)
    return total


def train(buffer: Buffer, steps: int, trials: int = 50) -> list[Agent]:
    env = simple_speaker_listener_v4.parallel_env(max_cycles=25)
    sizes = [
        (env.observation_space(name).shape[0], env.action_space(name).n)
        for name in env.possible_agents
    ]
    agents = [Agent(*own, int(np.sum(sizes))) for own in sizes]
    episodes = max(1, steps // 25 // REPORTS)
    for report in range(REPORTS + 1):
        for _ in range(episodes if report else 0):
            play(env, agents, random.randrange(trials, 2**31), buffer)
        score = np.mean([play(env, agents, seed) for seed in range(trials)])
        print(f"step {report * episodes * 25:7,}: mean return {score:6.1f}", flush=True)
    return agents


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    train(Buffer(100_000, 256, memory="32MB"), int(sys.argv[1]) if len(sys.argv) > 1 else 50_000)
