"""Timing contenders in turn, making files cold, and reporting ratios."""

import os
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

Call = Callable[[], object]


def alternate(
    calls: dict[str, Call], rounds: int, repeats: int = 1, before: Call = lambda: None
) -> dict[str, list[float]]:
    """Seconds for each call in each round. Taking turns spreads the machine's moods evenly."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            before()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            seconds[name].append((time.perf_counter() - start) / repeats)
    return seconds


def report(seconds: dict[str, list[float]], unit: str, targets: dict[str, float]) -> None:
    """Print medians and ranges, and how many times faster than each peer mmbuf was."""
    scale = {"µs": 1e6, "ms": 1e3, "s": 1}[unit]
    for name, times in seconds.items():
        middle = statistics.median(times)
        line = f"  {name:26}{middle * scale:9,.2f} {unit}"
        line += f"  ({min(times) * scale:.2f} to {max(times) * scale:.2f})"
        if not name.startswith("mmbuf"):
            ratio = middle / statistics.median(seconds["mmbuf"])
            line += f"  mmbuf is {ratio:.3g}x as fast"
            if name in targets:
                line += f"; target {targets[name]}x {verdict(ratio >= targets[name])}"
        print(line, flush=True)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def settle(folder: Path) -> None:
    """Finish writing a folder's files, so that the disk is quiet."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fdatasync(file)


def require_disk(folder: Path, size: float) -> None:
    if shutil.disk_usage(folder).free < size:
        raise SystemExit(f"this benchmark needs {size / 1e9:.0f} GB free; try --scale or --folder")
