"""Flat export, wide, with memory="64MB"; and reading the file back"""

import os
import shutil
from pathlib import Path

import h5py
import numpy as np

import mmbuf

from .measure import alternate, report, require_disk, verdict
from .workloads import WIDE, WIDE_BYTES, nested, pieces


def run(folder: Path, scale: float) -> None:
    rows = int(10_000 * scale)
    require_disk(folder, 10 * rows * WIDE_BYTES)
    [data] = pieces(WIDE, rows, rows)
    ours, theirs = folder / "mmbuf.h5", folder / "h5py.h5"

    def write_with_h5py() -> None:
        with h5py.File(theirs, "w") as file:
            for path, array in data.items():
                file.create_dataset(path, data=array, compression="gzip")
        with theirs.open("rb") as written:
            os.fsync(written)

    with mmbuf.ReplayBuffer(folder / "replay", rows, memory="64MB") as buffer:
        buffer.extend(nested(data))
        mmbuf.export_hdf5(buffer, ours)
        calls = {"mmbuf": lambda: mmbuf.export_hdf5(buffer, ours), "h5py gzip": write_with_h5py}
        report(alternate(calls, 3), "s", {"h5py gzip": 6})
    sizes = ours.stat().st_size, theirs.stat().st_size
    print(
        f"  {sum(array.nbytes for array in data.values()) / 1e6:.0f} MB became "
        f"{sizes[0] / 1e6:.0f} MB, and {sizes[1] / 1e6:.0f} MB with h5py; "
        f"target no larger {verdict(sizes[0] <= sizes[1])}"
    )

    def read_with_h5py() -> None:
        with h5py.File(ours) as file:
            for name in ("observations", "next_observations"):
                for key in WIDE:
                    file[name][key][:]

    calls = {
        "h5py, into RAM": read_with_h5py,
        "mmbuf": lambda: mmbuf.import_archive(ours, folder / "copy", memory="64MB").close(),
    }
    report(alternate(calls, 3, before=lambda: shutil.rmtree(folder / "copy", True)), "s", {})
    with mmbuf.open(folder / "copy") as copy:
        stored = copy.read()["next_obs"]["global_state"]
        np.testing.assert_array_equal(stored, data["next_obs/global_state"])
