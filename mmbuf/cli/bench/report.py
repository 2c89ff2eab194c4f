"""The results as a table, and as a picture."""

from typing import Any

from ...arguments import format_size
from .stages import Job, Result

HEADING = (
    f"{'':17}{'rows/s':>11}{'MB/s':>8}{'a call':>10}{'slowest 1%':>12}{'memory':>11}{'on disk':>10}"
)


def title(name: str, job: Job) -> str:
    budget = "no budget" if job.memory is None else f"a budget of {format_size(job.memory)}"
    return (
        f"{name}: {job.capacity:,} transitions of {format_size(job.rollout.row_bytes)}, "
        f"batches of {job.batch:,}, {budget}"
    )


def line(stage: str, result: Result | None) -> str:
    if result is None:
        return f"{stage:17}  not measured: the files cannot be dropped from the cache here"
    return (
        f"{stage:17}{result.rows_per_second:11,.0f}{result.bytes_per_second / 1e6:8,.0f}"
        f"{_duration(result.median_seconds):>10}{_duration(result.slowest_percent_seconds):>12}"
        f"{'+' + format_size(result.peak_memory_bytes):>11}{format_size(result.disk_bytes):>10}"
    )


def legend(job: Job) -> str:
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


def draw(figure: Any, name: str, job: Job, results: dict[str, Result | None]) -> None:
    measured = {stage: result for stage, result in results.items() if result is not None}
    figure.set_size_inches(11, 3.6)
    figure.suptitle(title(name, job))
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
