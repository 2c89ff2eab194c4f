"""sample(256, n_step=3) against one step, wide, in a budget of 64 MB"""

import statistics
from pathlib import Path

from mmbuf.cli.meter import disk_bytes_read, make_cold

from .measure import alternate, verdict
from .workloads import wide_buffer


def run(folder: Path, scale: float) -> None:
    with wide_buffer(folder, int(100_000 * scale)) as buffer:
        calls = {"one": lambda: buffer.sample(256), "three": lambda: buffer.sample(256, n_step=3)}
        alternate(calls, 1, 50)
        measured = {"cached, ms": (alternate(calls, 21, 20), 1e3)}
        measured["cold, ms"] = alternate(calls, 31, before=lambda: make_cold(folder)), 1e3
        read = {
            name: [disk_bytes_read(folder, call) for _ in range(9)] for name, call in calls.items()
        }
        measured["from the disk, MB"] = read, 1e-6
    for label, (values, unit) in measured.items():
        one, three = (statistics.median(values[name]) * unit for name in calls)
        print(
            f"  {label:20}{three:7.2f} against {one:.2f}: {three / one:.2f}x; "
            f"target at most 2.2x {verdict(three <= 2.2 * one)}"
        )
