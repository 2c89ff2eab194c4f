"""Doubling the capacity of a full wide buffer: resize against a copy by convert"""

import time
from pathlib import Path

import mmbuf

from .workloads import wide_buffer


def run(folder: Path, scale: float) -> None:
    rows = int(100_000 * scale)
    with wide_buffer(folder, rows) as buffer:
        buffer.flush()
        before, start = buffer.stats()["disk_bytes"], time.perf_counter()
        mmbuf.convert(buffer, folder / "copy", capacity=2 * rows)
        copied = time.perf_counter()
        buffer.resize(capacity=2 * rows)
        resized, more = time.perf_counter(), buffer.stats()["disk_bytes"] - before
    with mmbuf.open(folder / "copy") as copy:
        print(f"  convert {copied - start:8.3f} s, {copy.stats()['disk_bytes']:15,} bytes more")
    print(f"  resize  {resized - copied:8.3f} s, {more:15,} bytes more")
