"""Timing contenders in turn, making files cold, and reporting ratios."""

import ctypes
import mmap
import os
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import psutil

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
        line = f"  {name:26}{middle * scale:9.2f} {unit}"
        line += f"  ({min(times) * scale:.2f} to {max(times) * scale:.2f})"
        if not name.startswith("mmbuf"):
            ratio = middle / statistics.median(seconds["mmbuf"])
            line += f"  mmbuf is {ratio:.1f}x as fast"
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


def make_cold(folder: Path) -> None:
    """Drop a folder's files from the page cache. Mapped pages stay there unless unmapped first."""
    madvise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(folder) in line:
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bytes_read(folder: Path, call: Call) -> int:
    """What one call fetches from the disk when nothing is cached."""
    make_cold(folder)
    before = psutil.Process().io_counters().read_bytes
    call()
    return psutil.Process().io_counters().read_bytes - before


def require_disk(folder: Path, size: float) -> None:
    if shutil.disk_usage(folder).free < size:
        raise SystemExit(f"this benchmark needs {size / 1e9:.0f} GB free; try --scale or --folder")
