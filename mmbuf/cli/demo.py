"""`mmbuf demo`: the whole job on real Atari frames, measured and checked."""

import argparse
import hashlib
import itertools
import math
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import ReplayBuffer, export_hdf5, import_archive
from ..archives.source import require_disk
from ..arguments import format_size, parse_size, whole_number
from ..errors import Error
from ..storage import system
from ..storage.budget import Budget
from ..storage.files.temporary import scratch_folder
from .meter import PeakMemory
from .terminal import progress_bar
from .workloads import STACK_SHAPE, play_atari

_GAME, _BATCH, _BATCHES = "pong", 32, 2000
_STACK_BYTES = math.prod(STACK_SHAPE)


def run(options: argparse.Namespace) -> None:
    folder, memory, steps = Path(options.folder), options.memory, options.steps
    budget = parse_size("memory", memory)
    Budget.parse(budget)
    steps = 21 * budget // 2 // _STACK_BYTES if steps is None else whole_number("steps", steps, 1)
    transitions = play_atari(_GAME)
    require_disk(folder, 5 * steps * _STACK_BYTES // 2, folder, "; lower --steps")

    with scratch_folder(folder) as scratch:
        print("Loading the kernels (the first run compiles them)", flush=True)
        for _ in _stages(scratch / "warm-up", itertools.islice(transitions, 8), 8, budget):
            pass
        print(f"{steps:,} steps of Pong, with memory={memory}\n")
        print(f"{'':8}{'rows/s':>10}{'MB/s':>8}{'on disk':>10}{'peak memory':>13}", flush=True)
        meter, peaks = PeakMemory(), []
        played = itertools.islice(transitions, steps)
        for stage, rows, seconds, disk_bytes in _stages(scratch / "run", played, steps, budget):
            peaks.append(meter.growth())
            print(
                f"{stage:8}{rows / seconds:10,.0f}{rows * 2 * _STACK_BYTES / seconds / 1e6:8,.0f}"
                f"{format_size(disk_bytes):>10}{'+' + format_size(peaks[-1]):>13}",
                flush=True,
            )
    print(
        "\nThe imported transitions are identical to those played, bit for bit.\n"
        f"The buffer was {disk_bytes / budget:.1f} times its budget; memory grew by at most "
        f"{format_size(max(peaks))} of the {format_size(budget)} allowed.\nCleaned up."
    )


def _stages(
    folder: Path, transitions: Iterable[dict[str, Any]], steps: int, budget: int
) -> Iterator[tuple[str, int, float, int]]:
    """Run each stage, and yield its name, rows, seconds in mmbuf, and bytes on disk."""
    played, archive = _Digest(), folder / "replay.h5"
    with ReplayBuffer(folder / "replay", steps, memory=budget, seed=0) as buffer:
        seconds = 0.0
        with progress_bar("playing") as progress:
            for done, transition in enumerate(transitions, 1):
                start = time.perf_counter()
                buffer.add(transition)
                seconds += time.perf_counter() - start
                played.update({**transition, "reward": np.float32(transition["reward"])})
                progress(done, steps)
        yield "add", steps, seconds, system.disk_usage(buffer.path)

        start, batches = time.perf_counter(), min(_BATCHES, steps)
        for _ in range(batches):
            buffer.sample(_BATCH)
        seconds = time.perf_counter() - start
        yield "sample", _BATCH * batches, seconds, system.disk_usage(buffer.path)

        start = time.perf_counter()
        with progress_bar("exporting") as progress:
            export_hdf5(buffer, archive, progress=progress)
        yield "export", steps, time.perf_counter() - start, system.disk_usage(archive)

    start = time.perf_counter()
    with progress_bar("importing") as progress:
        copy = import_archive(archive, folder / "copy", memory=budget, progress=progress)
    with copy:
        yield "import", steps, time.perf_counter() - start, system.disk_usage(copy.path)

        imported, seconds = _Digest(), 0.0
        for at in range(0, len(copy), _BATCH):
            start = time.perf_counter()
            batch = copy.read(at, at + _BATCH)
            seconds += time.perf_counter() - start
            imported.update(batch)
        if imported.finish() != played.finish():
            raise Error("the imported transitions differ from those played; please report this")
        yield "read", steps, seconds, system.disk_usage(copy.path)


class _Digest:
    """A SHA-256 of each field's bytes, in the order of the rows."""

    def __init__(self) -> None:
        self._hashes: dict[str, Any] = {}

    def update(self, rows: dict[str, Any]) -> None:
        for name, value in rows.items():
            if not name.startswith("_"):
                self._hashes.setdefault(name, hashlib.sha256()).update(np.asarray(value).tobytes())

    def finish(self) -> dict[str, bytes]:
        return {name: each.digest() for name, each in self._hashes.items()}
