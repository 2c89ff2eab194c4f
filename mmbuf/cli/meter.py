"""Measuring how far the process's resident memory rises, mapped file pages included."""

import ctypes
import gc
import re
from contextlib import suppress
from pathlib import Path


class PeakMemory:
    """Reads the kernel's own high-water mark, so no short peak is missed."""

    def __init__(self) -> None:
        gc.collect()
        with suppress(AttributeError):  # Reusing memory that was freed earlier would hide growth.
            ctypes.CDLL(None).malloc_trim(0)
        self._baseline = _status("VmRSS")
        self._reset()

    def growth(self) -> int:
        """The peak since the last call, above the level at which this meter was made."""
        peak = _status("VmHWM")
        self._reset()
        return max(0, peak - self._baseline)

    def _reset(self) -> None:
        with suppress(OSError):  # Without this the peak is that of the whole run, which is higher.
            Path("/proc/self/clear_refs").write_text("5")


def _status(name: str) -> int:
    [kibibytes] = re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
