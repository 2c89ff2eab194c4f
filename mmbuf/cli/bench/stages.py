"""Timing each thing that a buffer does, and watching the memory meanwhile."""

import errno
import itertools
import shutil
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import ReplayBuffer, export_hdf5, import_archive
from ...arguments import format_size
from ...errors import DiskError, disk_errors
from ...storage import system
from ...storage.files.temporary import scratch_folder
from ..meter import PeakMemory, disk_bytes_read, make_cold
from ..progress import progress_bar
from .workloads import Rollout

_MOST_CALLS = 1 << 17
_ADDED_ROWS = 1000  # the transitions that `add` is given in turn


class Job(NamedTuple):
    rollout: Rollout
    capacity: int
    batch: int
    memory: int | None
    packing: dict[str, Any]  # frame_stack, store_as and compress
    seconds: float  # for each stage that could go on for ever


class Result(NamedTuple):
    """Of one stage. The times of a call are None where there is only one, or it varies in size."""

    rows_per_second: float
    bytes_per_second: float  # as added
    median_seconds: float | None
    slowest_percent_seconds: float | None
    peak_memory_bytes: int
    disk_bytes: int


Timing = tuple[str, int, list[float], Path]  # the stage, its rows, each call's time, and its files


def measure(folder: Path, job: Job) -> Generator[tuple[str, Result | None], None, None]:
    """Run each stage in a folder of its own within `folder`, and then delete that.

    A stage that cannot be run here has no result.
    """
    # The buffer is deleted before its copy is made. At worst, nothing is shared or compressed.
    needed = 2 * job.capacity * (job.rollout.row_bytes + 32) + 16_000_000
    with disk_errors(folder):
        free = shutil.disk_usage(folder).free
        if free < needed:
            why = f"this needs {format_size(needed)}, and {format_size(free)} is free; lower --size"
            raise DiskError(errno.ENOSPC, why, str(folder))
    with scratch_folder(folder) as scratch:
        added = [job.rollout.at(row) for row in range(min(_ADDED_ROWS, job.rollout.rows))]
        with warnings.catch_warnings():  # The budget counts from the level after compilation.
            warnings.simplefilter("ignore")
            trial = job._replace(capacity=2, batch=1, seconds=0)
            for _ in _stages(scratch / "warm-up", trial, added[:2]):
                pass
        meter = PeakMemory()
        for stage, rows, times, files in _stages(scratch / "run", job, added):
            growth = meter.growth()
            if not times:
                yield stage, None
                continue
            rate, is_repeated = rows / sum(times), stage.startswith(("add", "sample"))
            middle, slow = np.percentile(times, [50, 99]).tolist() if is_repeated else (None, None)
            size = system.disk_usage(files)
            yield stage, Result(rate, rate * job.rollout.row_bytes, middle, slow, growth, size)


def _stages(folder: Path, job: Job, added: list[dict[str, Any]]) -> Iterator[Timing]:
    rollout, archive, path = job.rollout, folder / "replay.h5", folder / "replay"
    create = partial(ReplayBuffer, path, job.capacity, memory=job.memory, seed=0, **job.packing)
    with create() as buffer:
        buffer.add(added[-1])
        steps = itertools.islice(itertools.cycle(added), job.capacity)
        times = _repeat((partial(buffer.add, step) for step in steps), job.seconds)
        yield "add", len(times), times, path
    shutil.rmtree(path)

    with create() as buffer:
        with progress_bar("filling") as progress:
            start = time.perf_counter()
            for batch in rollout.batches(job.capacity):
                buffer.extend(batch)
                progress(len(buffer), job.capacity)
            buffer.flush()
        yield "extend", job.capacity, [time.perf_counter() - start], path

        sample = partial(buffer.sample, job.batch)
        _repeat(itertools.repeat(sample), job.seconds / 3)
        times = _repeat(itertools.repeat(sample), job.seconds)
        _check(job, sample())
        yield "sample, cached", job.batch * len(times), times, path

        times = []
        if disk_bytes_read(path, sample):
            times = _repeat(itertools.repeat(sample), job.seconds, partial(make_cold, path))
        yield "sample, uncached", job.batch * len(times), times, path

        with progress_bar("exporting") as progress:
            times = _repeat([partial(export_hdf5, buffer, archive, progress=progress)], 0)
        yield "export", job.capacity, times, archive
    shutil.rmtree(path)

    make_cold(folder)
    with progress_bar("importing") as progress:
        start = time.perf_counter()
        buffer = import_archive(archive, path, memory=job.memory, progress=progress, **job.packing)
    with buffer:
        times = [time.perf_counter() - start]
        _check(job, buffer.sample(job.batch))
        yield "import", job.capacity, times, path


def _repeat(
    calls: Iterable[Callable[[], object]], seconds: float, before: Callable[[], None] | None = None
) -> list[float]:
    """How long each call took: at least one, and more until `seconds` have passed."""
    times, deadline = [], time.perf_counter() + seconds
    for call in itertools.islice(calls, _MOST_CALLS):
        if before is not None:
            before()
        start = time.perf_counter()
        call()
        end = time.perf_counter()
        times.append(end - start)
        if end > deadline:
            break
    return times


def _check(job: Job, batch: dict[str, Any]) -> None:
    if job.packing["store_as"]:  # which changes the observations
        batch = {name: batch[name] for name in ("action", "reward")}
    job.rollout.check(batch)
