"""Growth of peak resident memory, wide, with memory="64MB", each stage in a process of its own"""

import multiprocessing
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import mmbuf
from mmbuf.cli.meter import PeakMemory

from .measure import require_disk, verdict
from .workloads import WIDE, WIDE_BYTES, nested, pieces

BUDGET = 64_000_000
_FILL_ROWS, _BATCH_ROWS = 32, 256
# Filling holds the piece that is being added and the one that is being made.
_IN_FLIGHT = {"fill": 2 * _FILL_ROWS, "sample": _BATCH_ROWS, "export": 0, "import": 0}


def run(folder: Path, scale: float) -> None:
    require_disk(folder, 2.8 * 20e9 * scale)
    for size in (2e9 * scale, 20e9 * scale):
        rows = int(size / WIDE_BYTES)
        for stage in ("fill", "sample", "np.memmap", "export", "import"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                growth, seconds = process.submit(_measure, stage, folder, rows).result()
            line = f"  {size / 1e9:4g} GB  {stage:10}{growth / 1e6:9.1f} MB{seconds:8.1f} s"
            if stage in _IN_FLIGHT:
                allowed = BUDGET + _IN_FLIGHT[stage] * 2 * WIDE_BYTES
                line += f"  target {allowed / 1e6:.1f} MB {verdict(growth <= allowed)}"
            print(line, flush=True)
            if stage == "export":
                shutil.rmtree(folder / "replay")
        shutil.rmtree(folder / "copy")
        (folder / "replay.h5").unlink()


def _measure(stage: str, folder: Path, rows: int) -> tuple[int, float]:
    for each in _IN_FLIGHT:  # The promise counts from the level after compilation.
        _perform(each, folder / "warm-up", 2)
    shutil.rmtree(folder / "warm-up")
    meter, start = PeakMemory(), time.perf_counter()
    _perform(stage, folder, rows)
    return meter.growth(), time.perf_counter() - start


def _perform(stage: str, folder: Path, rows: int) -> None:
    batches = min(rows, 1000)
    if stage == "fill":
        with mmbuf.ReplayBuffer(folder / "replay", rows, memory=BUDGET) as buffer:
            for piece in pieces(WIDE, rows, _FILL_ROWS):
                buffer.extend(nested(piece))
    elif stage == "sample":
        with mmbuf.open(folder / "replay", memory=BUDGET) as buffer:
            for _ in range(batches):
                buffer.sample(_BATCH_ROWS if rows > 2 else 1)
    elif stage == "np.memmap":  # The peer: the same draws from plain maps of the same files.
        files = sorted((folder / "replay/segments").glob("frames*"))
        maps = [np.load(file, mmap_mode="r").reshape(-1, WIDE_BYTES) for file in files]
        random = np.random.default_rng(0)
        for _ in range(batches):
            for frames in maps:
                frames[random.integers(len(frames), size=_BATCH_ROWS * len(frames) // rows)]
    elif stage == "export":
        mmbuf.export_hdf5(folder / "replay", folder / "replay.h5", memory=BUDGET)
    else:
        with mmbuf.import_archive(folder / "replay.h5", folder / "copy", memory=BUDGET) as copy:
            np.testing.assert_array_equal(copy.read(-1)["reward"], [rows - 1])
