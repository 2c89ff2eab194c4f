"""add_batch with 4,096 streams in step: 48 + 12 floats, 128 rows each, on the full buffer"""

import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import mmbuf

from .measure import verdict

ROWS, ENDING = 128, 0.005  # of each stream; and the chance that a step ends its episode

Step = dict[str, np.ndarray]


def steps(streams: int) -> Iterator[Step]:
    """Episodes end at different times, as a simulator's do."""
    random = np.random.default_rng(0)
    pool = random.random((16, streams, 48), np.float32)
    fixed = {"action": random.random((streams, 12), "f4"), "reward": random.random(streams, "f4")}
    obs = pool[-1]
    for number in itertools.count():
        following, ends = pool[number % 16], random.random(streams) < ENDING
        yield {"obs": obs, "next_obs": following, "terminated": ends, **fixed}
        obs = np.where(ends[:, np.newaxis], pool[(number + 5) % 16], following)


def timed(add: Callable[[Step], object], source: Iterator[Step], calls: int) -> list[float]:
    times = []
    for step in itertools.islice(source, calls):
        start = time.perf_counter()
        add(step)
        times.append(1e3 * (time.perf_counter() - start))
    return times


def run(folder: Path, scale: float) -> None:
    streams = int(4096 * scale)
    source, slots = steps(streams), itertools.cycle(range(ROWS))
    first = next(source)
    ring = {name: np.zeros((streams, ROWS, *a.shape[1:]), a.dtype) for name, a in first.items()}
    by_time = {name: np.zeros((ROWS, *array.shape), array.dtype) for name, array in first.items()}

    def add_to_ring(step: Step) -> None:
        slot = next(slots)
        for name, array in step.items():
            ring[name][:, slot] = array

    def add_by_time(step: Step) -> None:
        slot = next(slots)
        for name, array in step.items():
            by_time[name][slot] = array

    with mmbuf.ReplayBuffer(folder / "replay", streams * ROWS, streams=streams) as buffer:
        buffer.add_batch(first)
        filling = timed(buffer.add_batch, source, ROWS - 1)
        calls = {
            "mmbuf": buffer.add_batch,
            "ring, streams first": add_to_ring,
            "ring, time first": add_by_time,
        }
        times: dict[str, list[float]] = {name: [] for name in calls}
        for call in calls.values():
            timed(call, source, ROWS)
        for _, name in itertools.product(range(5), calls):
            times[name] += timed(calls[name], source, 2 * ROWS)
        start = time.perf_counter()
        disk_bytes = buffer.stats()["disk_bytes"]
        stats_ms = 1e3 * (time.perf_counter() - start)

    own = np.array(times.pop("mmbuf"))
    print(f"  {'mmbuf, filling':24}{np.mean(filling):7.2f} ms")
    print(f"  {'mmbuf, full':24}{own.mean():7.2f} ms; stats() takes {stats_ms:.0f} ms")
    for name, peer in times.items():
        ratio = own.mean() / np.mean(peer)
        print(
            f"  {name:24}{np.mean(peer):7.2f} ms; mmbuf takes {ratio:.1f}x; "
            f"target at most 8x {verdict(ratio <= 8)}"
        )
    worst = own.max() / np.median(own)
    print(f"  the slowest call: {worst:.1f}x the median; target at most 30x {verdict(worst <= 30)}")
    size = disk_bytes / ROWS / sum(a.nbytes for name, a in first.items() if name != "next_obs")
    print(
        f"  disk: {size:.2f}x the rows, with each observation once; "
        f"target at most 1.3x {verdict(size <= 1.3)}"
    )
