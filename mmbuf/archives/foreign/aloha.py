"""ALOHA and ACT: an HDF5 file for each episode, alone or in a folder."""

from functools import partial
from pathlib import Path

import h5py

from ..containers.columns import each
from ..containers.datasets import decoded
from ..containers.listing import files_in
from .common import naming
from .common.reading import Archive, Reading, Trajectories, Trajectory

_NAMES = ("action", "observations/qpos")
_FLAT_NAMES = ("terminals", "dones", "done", "terminated", "next_observations")


def read(reading: Reading) -> Archive | None:
    if reading.path.is_dir():
        paths = files_in(reading.path, ".hdf5", ".h5")
        if not any(_is_episode(path, reading) for path in paths[:2]):
            return None
    elif reading.hdf5 is not None and _is_episode(reading.path, reading):
        paths = [reading.path]
    else:
        return None
    return Archive("ALOHA", lambda: _episodes(paths, reading))


def _is_episode(path: Path, reading: Reading) -> bool:
    """A file with end flags may hold many episodes, and is read as a flat one."""
    if not h5py.is_hdf5(path):
        return False
    with reading.open_hdf5(path) as file:
        return all(name in file for name in _NAMES) and not any(
            name in file for name in _FLAT_NAMES
        )


def _episodes(paths: list[Path], reading: Reading) -> Trajectories:
    for path in paths:
        with reading.open_hdf5(path) as file:
            if not all(name in file for name in _NAMES):
                raise ValueError(f"it lacks {' or '.join(_NAMES)}, unlike the other episodes")
            found = reading.datasets_in(file)
            found.pop("compress_len", None)  # A JPEG frame shows its own end.
            fields = naming.standard_fields(each(found, partial(decoded, is_bgr=True)), reading)
            rows = naming.counting_column(fields).rows
            yield Trajectory(naming.per_step(fields, rows, reading, ["obs"], path.name), rows)
