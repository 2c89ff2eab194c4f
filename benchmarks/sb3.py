"""Stable-Baselines3's DQN on Pong with a full buffer, each contender in a process of its own"""

import hashlib
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ale_py
import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from mmbuf.adapters.sb3 import ReplayBuffer
from mmbuf.cli.meter import PeakMemory

from .measure import alternate, require_disk, settle, verdict

BUDGET = 256_000_000
_PEER = "in RAM"
_CONTENDERS = {_PEER: None, "mmbuf": {}, "mmbuf, frame_stack=4": {"frame_stack": 4}}
_STACK_BYTES = 4 * 84 * 84
_ROUNDS, _ROUND_STEPS = 15, 100

_trainer: "_Trainer"  # in each contender's process


def run(folder: Path, scale: float) -> None:
    rows = int(120_000 * scale)
    require_disk(folder, 1.6 * rows * _STACK_BYTES)
    with ExitStack() as stack:
        context, processes = multiprocessing.get_context("spawn"), {}
        for number, (name, options) in enumerate(_CONTENDERS.items()):
            options = None if options is None else {**options, "path": folder / str(number)}
            processes[name] = stack.enter_context(
                ProcessPoolExecutor(1, context, _start, (rows, options))
            )

        def ask(name: str, method: str) -> Any:
            return processes[name].submit(_perform, method).result()

        filling = {name: ask(name, "fill") for name in processes}
        settle(folder)
        calls = {name: lambda name=name: ask(name, "learn") for name in processes}
        seconds = alternate(calls, _ROUNDS)
        ends = {name: ask(name, "finish") for name in processes}
        for name in processes:
            _report(name, seconds, filling[name], ends[name], ends[_PEER]["weights"])


def _report(
    name: str, seconds: dict[str, list[float]], filling: list[int], end: Any, weights: str
) -> None:
    speed = _ROUND_STEPS / statistics.median(seconds[name])
    growth = ", ".join(f"{each / 1e6:,.0f}" for each in filling)
    print(f"  {name}: {end['bytes'] / 1e9:.2f} GB, {speed:.1f} steps a second")
    print(f"    memory grew by {growth} MB as each quarter was filled")
    print(f"    and by {end['growth'] / 1e6:,.0f} MB in training", flush=True)
    if name == _PEER:
        return
    # Every contender does the same work in a round, so the rounds are compared in pairs.
    ratio = statistics.median(np.divide(seconds[_PEER], seconds[name]))
    allowed, most = BUDGET + end["own"], max(*filling, end["growth"], end["saving"])
    print(f"    and by {end['saving'] / 1e6:,.0f} MB in saving, which took {end['seconds']:.1f} s")
    print(
        f"    target {allowed / 1e6:.0f} MB, the budget and what torch takes with an empty buffer, "
        f"{verdict(most <= allowed)}\n"
        f"    {ratio:.1%} of the speed in RAM; target 95% {verdict(ratio >= 0.95)}\n"
        f"    the same weights: {verdict(end['weights'] == weights)}"
    )


def _start(rows: int, options: dict[str, Any] | None) -> None:
    global _trainer
    _trainer = _Trainer(rows, options)


def _perform(method: str) -> Any:
    return getattr(_trainer, method)()


def _pong() -> VecFrameStack:
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return VecFrameStack(make_atari_env("PongNoFrameskip-v4", seed=0), 4)


class _Trainer:
    def __init__(self, rows: int, options: dict[str, Any] | None) -> None:
        torch.set_num_threads(1)
        self._options = options
        self._model = DQN(
            "CnnPolicy",
            _pong(),
            buffer_size=rows,
            learning_starts=50,
            replay_buffer_class=options and ReplayBuffer,
            replay_buffer_kwargs=options and {**options, "memory": BUDGET},
            seed=0,
        )
        self._played = self._play(min(rows, 1000))
        self.learn()
        self._meter = PeakMemory()
        self.learn()
        self._own = self._meter.growth()

    def _play(self, steps: int) -> list[tuple[Any, ...]]:
        env, played = self._model.env, []
        obs = env.reset().copy()
        for _ in range(steps):
            action = np.array([env.action_space.sample()])
            next_obs, reward, done, infos = env.step(action)
            next_obs = next_obs.copy()
            final = infos[0]["terminal_observation"][np.newaxis] if done[0] else next_obs
            played.append((obs, final, action, reward, done, infos))
            obs = next_obs
        return played

    def fill(self) -> list[int]:
        """With the same real steps over and over, since playing them all would take minutes."""
        buffer, growth = self._model.replay_buffer, []
        for quarter in np.array_split(np.arange(buffer.buffer_size), 4):
            for step in quarter:
                buffer.add(*self._played[step % len(self._played)])
            growth.append(self._meter.growth())
        return growth

    def learn(self) -> None:
        self._model.learn(_ROUND_STEPS, reset_num_timesteps=False)

    def finish(self) -> dict[str, Any]:
        model, buffer = self._model, self._model.replay_buffer
        end = {"growth": self._meter.growth(), "own": self._own}
        if self._options is None:
            end["bytes"] = 2 * buffer.observations.nbytes
        else:
            start = time.perf_counter()
            model.save_replay_buffer(self._options["path"].with_suffix(".pkl"))
            end |= {"seconds": time.perf_counter() - start, "saving": self._meter.growth()}
            end["bytes"] = buffer.mmbuf.stats()["disk_bytes"]
            buffer.close()
        return end | {"weights": hashlib.sha256(model.policy.parameters_to_vector()).hexdigest()}
