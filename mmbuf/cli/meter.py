"""Measuring how far resident memory rises, mapped file pages included, and what the disk gives."""

import ctypes
import gc
import mmap
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

_HAS_MARK = sys.platform == "linux"


class PeakMemory:
    """On Linux it reads the kernel's own high-water mark, so no short peak is missed.

    Elsewhere that mark cannot be reset, so a thread looks every few milliseconds.
    """

    def __init__(self) -> None:
        gc.collect()
        if _HAS_MARK:
            with suppress(AttributeError):  # Reusing memory freed earlier would hide growth.
                ctypes.CDLL(None).malloc_trim(0)
        self._baseline: int = _status("VmRSS") if _HAS_MARK else psutil.Process().memory_info().rss
        self._peak = [0]
        self._reset()
        if not _HAS_MARK:
            done = threading.Event()
            weakref.finalize(self, done.set)
            threading.Thread(target=_watch, args=(self._peak, done), daemon=True).start()

    def growth(self) -> int:
        """The peak since the last call, above the level at which this meter was made."""
        peak = _status("VmHWM") if _HAS_MARK else self._peak[0]
        self._reset()
        return max(0, peak - self._baseline)

    def _reset(self) -> None:
        self._peak[0] = 0
        if _HAS_MARK:
            with suppress(OSError):  # Without this the peak is that of the whole run.
                Path("/proc/self/clear_refs").write_text("5")


def _watch(peak: list[int], done: threading.Event) -> None:
    process = psutil.Process()
    while not done.wait(0.005):
        peak[0] = max(peak[0], process.memory_info().rss)


def _status(name: str) -> int:
    [kibibytes] = re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def make_cold(folder: Path) -> None:
    """Drop a folder's files from the page cache, which only Linux lets a user do.

    Mapped pages would stay in the cache, so this process's maps let go of theirs first.
    """
    if sys.platform == "linux":
        madvise = ctypes.CDLL(None).madvise
        for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
            if f" {folder.resolve()}/" in line:
                start, stop = (int(address, 16) for address in line.split()[0].split("-"))
                madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
        for path in filter(Path.is_file, folder.rglob("*")):
            with path.open("rb") as file:
                os.fdatasync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bytes_read(folder: Path, call: Callable[[], object]) -> int:
    """What one call fetches from the disk when nothing is cached. Zero if that cannot be done."""
    fetched = 0
    if sys.platform == "linux" and os.path.exists("/proc/self/io"):
        make_cold(folder)
        fetched -= psutil.Process().io_counters().read_bytes
        call()
        fetched += psutil.Process().io_counters().read_bytes
    return fetched
