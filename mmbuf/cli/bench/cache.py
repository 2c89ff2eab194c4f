"""Dropping a folder's files from the page cache, which only Linux lets a user do."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable
from pathlib import Path

import psutil


def make_cold(folder: Path) -> None:
    """Mapped pages would stay in the cache, so this process's maps let go of theirs first."""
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
