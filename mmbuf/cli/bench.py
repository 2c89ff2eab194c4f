"""`mmbuf bench`: timing each thing that a buffer does, and watching the memory meanwhile."""

import argparse
import itertools
import json
import shutil
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import ReplayBuffer, __version__, export_hdf5, import_archive
from ..archives.source import require_disk
from ..arguments import format_size, parse_size, real_number, whole_number
from ..errors import disk_errors
from ..fields.packing import Packing
from ..storage import system
from ..storage.budget import Budget
from ..storage.files.temporary import scratch_folder
from .meter import PeakMemory, disk_bytes_read, make_cold
from .pictures import new_figure
from .terminal import progress_bar
from .workloads import PRESETS, Preset, Rollout, parse_obs

_MOST_CALLS = 1 << 17
_ADDED_ROWS = 1000  # the transitions that `add` is given in turn


class Benchmark(NamedTuple):
    rollout: Rollout
    capacity: int
    batch: int
    memory: int | None
    packing: dict[str, Any]  # frame_stack, store_as and compress
    seconds: float  # for each stage that could go on for ever


class StageResult(NamedTuple):
    """Of one stage. The times of a call are None where there is only one, or it varies in size."""

    rows_per_second: float
    bytes_per_second: float  # as added
    median_seconds: float | None
    slowest_percent_seconds: float | None
    peak_memory_bytes: int
    disk_bytes: int


Timing = tuple[str, int, list[float], Path]  # the stage, its rows, each call's time, and its files


def _measure(folder: Path, job: Benchmark) -> Generator[tuple[str, StageResult | None], None, None]:
    """Run each stage in a folder of its own within `folder`, and then delete that.

    A stage that cannot be run here has no result.
    """
    # The buffer is deleted before its copy is made. At worst, nothing is shared or compressed.
    needed = 2 * job.capacity * (job.rollout.row_bytes + 32) + 16_000_000
    with disk_errors(folder):
        require_disk(folder, needed, folder, "; lower --size")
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
            yield stage, StageResult(rate, rate * job.rollout.row_bytes, middle, slow, growth, size)


def _stages(folder: Path, job: Benchmark, added: list[dict[str, Any]]) -> Iterator[Timing]:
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


def _check(job: Benchmark, batch: dict[str, Any]) -> None:
    if job.packing["store_as"] or "jpeg" in Packing(**job.packing).codecs:  # These are lossy.
        batch = {name: batch[name] for name in ("action", "reward")}
    job.rollout.check(batch)


_MOST_ROWS = 1_000_000  # by default


def run(options: argparse.Namespace, packing: dict[str, Any]) -> None:
    figure = options.plot and new_figure(Path(options.plot))
    name = "custom" if options.obs else options.workload or "wide"
    job = _job(
        options, Preset(parse_obs(options.obs), 256) if options.obs else PRESETS[name], packing
    )
    screen = sys.stderr if options.json else sys.stdout
    print(_title(name, job), flush=True, file=screen)
    results: dict[str, StageResult | None] = {}
    with closing(_measure(Path(options.folder), job)) as stages:
        for stage, result in stages:
            if not results:
                print(f"\n{_HEADING}", file=screen)
            print(_line(stage, result), flush=True, file=screen)
            results[stage] = result
    print(f"\n{_legend(job)}", file=screen)
    if options.json:
        print(json.dumps(_facts(name, job, results), indent=2))
    if figure:
        _draw(figure, name, job, results)
        with disk_errors(options.plot):
            figure.savefig(options.plot)


def _job(options: argparse.Namespace, preset: Preset, packing: dict[str, Any]) -> Benchmark:
    memory = Budget.parse(options.memory).total
    batch = preset.batch if options.batch is None else whole_number("--batch", options.batch, 1)
    seconds, rollout = real_number("--seconds", options.seconds), Rollout(preset.obs)
    rows = parse_size("--size", options.size or "2GB") // rollout.row_bytes
    if packing["frame_stack"] is None:
        packing = {**packing, "frame_stack": preset.frame_stack}
    capacity = max(1, rows if options.size else min(rows, _MOST_ROWS))
    return Benchmark(rollout, capacity, batch, memory, packing, seconds)


def _facts(name: str, job: Benchmark, results: dict[str, StageResult | None]) -> dict[str, Any]:
    return {
        "version": __version__,
        "workload": name,
        "transitions": job.capacity,
        "transition_bytes": job.rollout.row_bytes,
        "batch": job.batch,
        "memory_bytes": job.memory,
        **job.packing,
        "stages": {stage: result and result._asdict() for stage, result in results.items()},
    }


_HEADING = (
    f"{'':17}{'rows/s':>11}{'MB/s':>8}{'a call':>10}{'slowest 1%':>12}{'memory':>11}{'on disk':>10}"
)


def _title(name: str, job: Benchmark) -> str:
    budget = "no budget" if job.memory is None else f"a budget of {format_size(job.memory)}"
    return (
        f"{name}: {job.capacity:,} transitions of {format_size(job.rollout.row_bytes)}, "
        f"batches of {job.batch:,}, {budget}"
    )


def _line(stage: str, result: StageResult | None) -> str:
    if result is None:
        return f"{stage:17}  not measured: the files cannot be dropped from the cache here"
    return (
        f"{stage:17}{result.rows_per_second:11,.0f}{result.bytes_per_second / 1e6:8,.0f}"
        f"{_duration(result.median_seconds):>10}{_duration(result.slowest_percent_seconds):>12}"
        f"{'+' + format_size(result.peak_memory_bytes):>11}{format_size(result.disk_bytes):>10}"
    )


def _legend(job: Benchmark) -> str:
    batch = format_size(job.batch * job.rollout.row_bytes)
    return (
        "MB/s counts transitions as added. Memory is the growth of the peak, with a batch of "
        f"{batch}.\nextend includes the last sync. Batches were checked against what was added."
    )


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    for unit, scale in (("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def _draw(figure: Any, name: str, job: Benchmark, results: dict[str, StageResult | None]) -> None:
    measured = {stage: result for stage, result in results.items() if result is not None}
    figure.set_size_inches(11, 3.6)
    figure.suptitle(_title(name, job))
    speed, memory = figure.subplots(1, 2, sharey=True)
    rates = [result.rows_per_second for result in measured.values()]
    speed.bar_label(speed.barh(list(measured), rates), fmt="{:,.0f}", padding=3)
    speed.set(xlabel="transitions a second", xscale="log", xlim=(min(rates) / 4, max(rates) * 4))
    speed.invert_yaxis()
    peaks = [result.peak_memory_bytes / 1e6 for result in measured.values()]
    memory.bar_label(memory.barh(list(measured), peaks, color="C2"), fmt="{:,.0f}", padding=3)
    memory.set(xlabel="growth of peak memory, MB")
    memory.margins(x=0.1)
    if job.memory is not None:
        memory.axvline(job.memory / 1e6, color="C3", linestyle="--", label="budget")
        memory.legend(frameon=False, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
    for axes in (speed, memory):
        axes.spines[["top", "right"]].set_visible(False)
