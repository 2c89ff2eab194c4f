"""Measuring how far the process's resident memory rises, mapped file pages included."""

import ctypes
import gc
import re
import sys
import threading
import weakref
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
