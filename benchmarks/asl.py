"""Actor-Sharer-Learner's calls, beside a buffer in RAM behind a BaseManager: 128 environments"""

import multiprocessing
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.managers import BaseManager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from mmbuf.adapters.asl import SharedData

from .measure import alternate, report, require_disk, settle

_ENVS, _BATCH, _FRAME = 128, 32, (84, 84)
_ACTOR_PAUSE = 0.02  # about the time that 128 Atari environments take for a step
_PEERS = "manager, sending tensors", "manager, sending arrays"


class InMemory:
    """Whole stacks in a ring. Tensors travel through shared memory, and arrays through a socket."""

    def __init__(self, rows: int) -> None:
        self._stacks = np.zeros((rows, _ENVS, 4, *_FRAME), np.uint8)
        self._columns = [np.zeros((rows, _ENVS, 1), kind) for kind in ("i8", "f4", "?", "?")]
        self._added, self._lock, self._random = 0, threading.Lock(), np.random.default_rng(0)

    def add(self, s: Any, *columns: Any) -> None:
        with self._lock:
            row = self._added % len(self._stacks)
            self._stacks[row] = s
            for ring, column in zip(self._columns, columns, strict=True):
                ring[row, :, 0] = column
            self._added += 1

    def arrays(self) -> tuple[Any, ...]:
        with self._lock:
            size = len(self._stacks)
            times = self._random.integers(max(0, self._added - size), self._added - 1, _BATCH)
            rows, envs = times % size, self._random.integers(_ENVS, size=_BATCH)
            a, r, dw, ct = (ring[rows, envs] for ring in self._columns)
            return self._stacks[rows, envs], a, r, self._stacks[(rows + 1) % size, envs], dw, ct

    def sample(self) -> tuple[Any, ...]:
        return tuple(map(torch.from_numpy, self.arrays()))


class Manager(BaseManager):
    pass


Manager.register("InMemory", InMemory)


def steps() -> Iterator[tuple[Any, ...]]:
    """Endless steps whose stacks shift."""
    frames = np.random.default_rng(0).integers(256, size=(_ENVS, 8, *_FRAME), dtype=np.uint8)
    stacks = [frames.take(range(n, n + 4), axis=1, mode="wrap") for n in range(8)]
    a, r, ct = np.zeros(_ENVS, np.int64), np.zeros(_ENVS, np.float32), np.ones(_ENVS, bool)
    while True:
        yield from ((s, a, r, ~ct, ct) for s in stacks)


def act(shared: Any, ready: Any, stop: Any) -> None:
    for number, step in enumerate(steps()):
        shared.add(*step)
        if number == 2:
            ready.set()
        if stop.is_set():
            return
        time.sleep(_ACTOR_PAUSE)


@contextmanager
def acting(shared: Any) -> Iterator[None]:
    spawn = multiprocessing.get_context("spawn")
    ready, stop = spawn.Event(), spawn.Event()
    actor = spawn.Process(target=act, args=(shared, ready, stop))
    actor.start()
    try:
        if not ready.wait(120):
            raise SystemExit("the actor did not start")
        yield
    finally:
        stop.set()
        actor.join()


def run(folder: Path, scale: float) -> None:
    rows, repeats = max(8, int(800 * scale)), max(10, int(200 * scale))
    require_disk(folder, rows * _ENVS * 10_000)
    opt = SimpleNamespace(
        buffersize=rows * _ENVS, train_envs=_ENVS, batch_size=_BATCH, B_dvc="cpu", L_dvc="cpu"
    )
    with Manager(ctx=multiprocessing.get_context("spawn")) as manager:
        peer = manager.InMemory(rows)
        with SharedData(opt, path=folder / "replay") as shared:
            print(f" add, to {rows * _ENVS:,} transitions")
            own, other = steps(), steps()
            adds = {
                "mmbuf": lambda: shared.add(*next(own)),
                "manager": lambda: peer.add(*next(other)),
            }
            report(alternate(adds, 7, rows // 7 + 1), "ms", {})
        settle(folder)
        # Opened anew, it has no claim on the streams.
        with SharedData(opt, path=folder / "replay", resume=True) as shared:
            ours, targets = {"mmbuf": shared.sample}, dict.fromkeys(_PEERS, 3.0)
            theirs = {
                _PEERS[0]: peer.sample,
                _PEERS[1]: lambda: tuple(map(torch.from_numpy, peer.arrays())),
            }
            alternate(ours | theirs, 1, repeats)
            print(f" sample of {_BATCH}")
            report(alternate(ours | theirs, 7, repeats), "ms", targets)
            print(" the same, while an actor process adds")
            seconds = {}
            for buffer, calls in [(shared, ours), (peer, theirs)]:
                with acting(buffer):
                    seconds |= alternate(calls, 7, repeats)
            report(seconds, "ms", targets)
