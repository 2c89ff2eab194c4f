"""Twelve million transitions, as wide as the disk allows: filling, a checkpoint, and restoring"""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

import mmbuf
from mmbuf.cli.meter import PeakMemory
from mmbuf.cli.workloads import PRESETS, Rollout
from mmbuf.fields import trees
from mmbuf.storage.system import disk_usage

from .workloads import WIDE_BYTES

_ROWS, _MEMORY = 12_000_000, "256MB"
_SHARE_OF_DISK = 0.44  # for the buffer, and as much for its checkpoint


def run(folder: Path, scale: float) -> None:
    share = min(1, _SHARE_OF_DISK * shutil.disk_usage(folder).free / _ROWS / WIDE_BYTES)
    obs = {
        name: field._replace(shape=(4, max(1, int(field.shape[1] * share))))
        for name, field in PRESETS["wide"].obs.items()
    }
    rollout, rows = Rollout(obs), int(_ROWS * scale)
    _cycle(folder / "warm-up", rollout, 100, [])
    shapes = " and ".join(str(field.shape) for field in obs.values())
    width = sum(array[0].nbytes for _, array in trees.walk(rollout.steps["obs"]))
    print(f"  {rows:,} rows of {shapes} float32: {width:,} bytes, {width / WIDE_BYTES:.1%} of wide")
    lines: list[str] = []
    _cycle(folder / "run", rollout, rows, lines)
    print(*lines, "  The restored buffer drew the same 25,600 rows as the original.", sep="\n")


def _cycle(folder: Path, rollout: Rollout, rows: int, lines: list[str]) -> None:
    path, saved = folder / "replay", folder / "saved"

    @contextmanager
    def stage(name: str, files: Path) -> Iterator[None]:
        # Each has a baseline of its own: the page cache soon evicts the libraries' idle pages.
        meter, before = PeakMemory(), psutil.Process().memory_info().rss
        start = time.perf_counter()
        yield
        lines.append(
            f"  {name:22}{time.perf_counter() - start:7.1f} s{disk_usage(files) / 1e9:7.1f} GB; "
            f"memory grew by {meter.growth() / 1e6:.0f} MB, from {before / 1e6:.0f} MB"
        )

    with mmbuf.ReplayBuffer(path, rows, memory=_MEMORY, seed=0) as buffer:
        for name, count in (("fill", rows), ("add 1% more", rows // 100)):
            with stage(name, path):
                for piece in rollout.batches(count):
                    buffer.extend(piece)
                buffer.flush()
            with stage("checkpoint", saved):
                mmbuf.checkpoint(buffer, saved)
        drawn = [buffer.sample(256, fields=["reward"]) for _ in range(100)]
    shutil.rmtree(path)
    with stage("restore", path):
        restored = mmbuf.import_archive(saved, path, memory=_MEMORY)
    with restored:
        for expected in drawn:
            batch = restored.sample(256)
            rollout.check(batch)
            for name, array in expected.items():
                np.testing.assert_array_equal(batch[name], array)
