"""From the options to a job, and from its results to the screen and the files."""

import argparse
import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from ... import __version__
from ...arguments import parse_size, real_number, whole_number
from ...errors import disk_errors
from ...storage.budget import Budget
from .. import plot
from . import report
from .stages import Job, Result, measure
from .workloads import PRESETS, Preset, Rollout, parse_obs

_MOST_ROWS = 1_000_000  # by default


def run(options: argparse.Namespace, packing: dict[str, Any]) -> None:
    figure = options.plot and plot.new_figure(Path(options.plot))
    name = "custom" if options.obs else options.workload or "wide"
    job = _job(
        options, Preset(parse_obs(options.obs), 256) if options.obs else PRESETS[name], packing
    )
    screen = sys.stderr if options.json else sys.stdout
    print(report.title(name, job), flush=True, file=screen)
    results: dict[str, Result | None] = {}
    with closing(measure(Path(options.folder), job)) as stages:
        for stage, result in stages:
            if not results:
                print(f"\n{report.HEADING}", file=screen)
            print(report.line(stage, result), flush=True, file=screen)
            results[stage] = result
    print(f"\n{report.legend(job)}", file=screen)
    if options.json:
        print(json.dumps(_facts(name, job, results), indent=2))
    if figure:
        report.draw(figure, name, job, results)
        with disk_errors(options.plot):
            figure.savefig(options.plot)


def _job(options: argparse.Namespace, preset: Preset, packing: dict[str, Any]) -> Job:
    memory = Budget.parse(options.memory).total
    batch = preset.batch if options.batch is None else whole_number("--batch", options.batch, 1)
    seconds, rollout = real_number("--seconds", options.seconds), Rollout(preset.obs)
    rows = parse_size("--size", options.size or "2GB") // rollout.row_bytes
    if packing["frame_stack"] is None:
        packing = {**packing, "frame_stack": preset.frame_stack}
    capacity = max(1, rows if options.size else min(rows, _MOST_ROWS))
    return Job(rollout, capacity, batch, memory, packing, seconds)


def _facts(name: str, job: Job, results: dict[str, Result | None]) -> dict[str, Any]:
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
