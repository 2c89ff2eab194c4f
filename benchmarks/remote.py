"""A contender in a process of its own, which does what it is told when its turn comes."""

import ctypes
import itertools
import multiprocessing
import os
import shutil
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mmbuf.cli.meter import PeakMemory, make_cold
from mmbuf.cli.workloads import PRESETS, Rollout

from .measure import settle
from .peers import Call, Contender

Maker = Callable[[Path, Rollout, int], Contender]
_ADDED_ROWS = 5000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Runner:
    """Its methods return seconds for each call, or bytes."""

    def __init__(self, make: Maker, folder: Path, workload: str) -> None:
        self.make, self.folder, self.batch = make, folder, PRESETS[workload].batch
        self.rollout = Rollout(PRESETS[workload].obs)
        self.fill(1024)  # Memory counts from the level after import and compilation.
        self.contender.sample(1)

    def fill(self, rows: int) -> None:
        """Replace the buffer with a full one of this capacity."""
        self.contender: Any = None
        self.adders: Iterator[Call] | None = None
        self.meter = PeakMemory()
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.contender = self.make(self.folder, self.rollout, rows)
        settle(self.folder)

    def growth(self) -> int:
        return self.meter.growth()

    def sample(self, seconds: float) -> float:
        each = _mean(itertools.repeat(partial(self.contender.sample, self.batch)), seconds)
        self.rollout.check(self.contender.plain(self.contender.sample(self.batch)))
        return each

    def on_one_core(self, method: str, *arguments: Any) -> Any:
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(cores)])
        try:
            return getattr(self, method)(*arguments)
        finally:
            os.sched_setaffinity(0, cores)

    def sample_cold(self, but: str | None = None) -> float | None:
        """With nothing cached `but` the files that match."""
        if not self.contender.is_on_disk:
            return None
        make_cold(self.folder)
        for path in self.folder.rglob(but) if but else ():
            path.read_bytes()
        start = time.perf_counter()
        batch = self.contender.sample(self.batch)
        seconds = time.perf_counter() - start
        self.rollout.check(self.contender.plain(batch))
        return seconds

    def add(self, seconds: float) -> float:
        if self.adders is None:
            places = range(min(self.rollout.rows, _ADDED_ROWS))
            self.adders = itertools.cycle([self.contender.adder(place) for place in places])
        each = _mean(self.adders, seconds)
        settle(self.folder)  # so that the next contender has a quiet disk
        return each


def _mean(calls: Iterator[Call], seconds: float) -> float:
    count, start = 0, time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds:
        for call in itertools.islice(calls, 16):
            call()
        count += 16
    return spent / count


_runner: list[Runner] = []


def _start(*arguments: Any) -> None:
    warnings.simplefilter("ignore")
    os.environ["RL_LOGGING_LEVEL"] = "ERROR"
    # In a fresh process glibc gives each large batch back to the system, and the page faults of the
    # next make some peers several times slower. In a training process it has learned not to.
    for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
        ctypes.CDLL(None).mallopt(option, 1 << 25)
    _runner.append(Runner(*arguments))


def _ask(method: str, *arguments: Any) -> Any:
    return getattr(_runner[0], method)(*arguments)


@contextmanager
def remote(make: Maker, folder: Path, workload: str) -> Iterator[Callable[..., Any]]:
    """Yields a function that takes the name of one of `Runner`'s methods, and its arguments."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_start, make, folder, workload).result()
        yield lambda *arguments: process.submit(_ask, *arguments).result()
    shutil.rmtree(folder)
