"""How much of a cold sample(256), wide, batches() hides behind a training step of equal length"""

import hashlib
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from mmbuf.cli.meter import make_cold

from .measure import verdict
from .workloads import wide_buffer

_STEPS = 20


def run(folder: Path, scale: float) -> None:
    def mean_wait(
        fetch: Callable[[], object], train: Callable[[float], None], step: float
    ) -> float:
        """The seconds of each turn of the loop that are not the step."""
        make_cold(folder)
        fetch()
        start = time.perf_counter()
        for _ in range(_STEPS):
            train(step)
            fetch()
        return (time.perf_counter() - start) / _STEPS - step

    with wide_buffer(folder, int(200_000 * scale)) as buffer:
        buffer.sample(256)
        for name, train in (("waiting, as for a GPU", time.sleep), ("busy on one core", _compute)):
            reads, hidden = [], []
            for _ in range(15):
                reads.append(mean_wait(lambda: buffer.sample(256), train, 0))
                batches = buffer.batches(256)
                hidden.append(1 - mean_wait(batches.__next__, train, reads[-1]) / reads[-1])
                batches.close()
                time.sleep(0.2)
            share = statistics.median(hidden)
            print(
                f"  a step {name:22} read {statistics.median(reads) * 1e3:.1f} ms, "
                f"{share:.1%} hidden ({min(hidden):.0%} to {max(hidden):.0%}); "
                f"target 80% {verdict(share >= 0.8)}"
            )


def _compute(seconds: float) -> None:
    """Like a tensor library, hashing works with the GIL released."""
    end, data = time.perf_counter() + seconds, bytes(100_000)
    while time.perf_counter() < end:
        hashlib.sha256(data)
