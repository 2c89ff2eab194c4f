"""From starting Python to the first batch, against importing Numba and running a cached kernel"""

import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import mmbuf

from .measure import alternate, require_disk, verdict

_BASELINE = """
import os, numba, numpy
numba.njit(cache=True)(lambda values: values.sum())(numpy.zeros(1))
os._exit(0)
"""
_OURS = "import os, sys, mmbuf; mmbuf.open(sys.argv[1]).sample(256); os._exit(0)"


def run(folder: Path, scale: float) -> None:
    largest = int(1e8 * scale)
    require_disk(folder, 12 * largest)
    (folder / "baseline.py").write_text(_BASELINE)
    commands = {"Numba alone": [folder / "baseline.py"]}
    for rows in (1000, largest):
        with mmbuf.ReplayBuffer(folder / str(rows), rows) as buffer:
            for start in range(0, rows, 10**6):
                buffer.extend(reward=np.zeros(min(10**6, rows - start), np.float32))
        commands[f"{rows:,} rows"] = ["-c", _OURS, buffer.path]
    calls = {
        name: partial(subprocess.run, [sys.executable, *arguments], check=True)
        for name, arguments in commands.items()
    }
    alternate(calls, 1)
    times = {name: statistics.median(each) for name, each in alternate(calls, 11).items()}
    baseline = times.pop("Numba alone")
    print(f"  {'Numba alone':20}{baseline:6.2f} s")
    for name, seconds in times.items():
        more = seconds - baseline
        print(
            f"  {name:20}{seconds:6.2f} s, {more:.2f} s more; target 0.5 s {verdict(more <= 0.5)}"
        )
