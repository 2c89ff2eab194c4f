"""ALOHA and ACT: an HDF5 file for each episode, alone or in a folder."""

from functools import partial
from pathlib import Path

import h5py

from ..containers import datasets
from ..containers.columns import each
from ..containers.datasets import decoded
from .common import naming
from .common.reading import Archive, Probe, Request, Run, Runs, files_in

_NAMES = ("action", "observations/qpos")
_FLAT_NAMES = ("terminals", "dones", "done", "terminated", "next_observations")


def read(probe: Probe, request: Request) -> Archive | None:
    if request.path.is_dir():
        paths = files_in(request.path, ".hdf5", ".h5")
        if not any(_is_episode(path, request) for path in paths[:2]):
            return None
    elif probe.hdf5 is not None and _is_episode(request.path, request):
        paths = [request.path]
    else:
        return None
    return Archive("ALOHA", lambda: _episodes(paths, request))


def _is_episode(path: Path, request: Request) -> bool:
    """A file with end flags may hold many episodes, and is read as a flat one."""
    if not h5py.is_hdf5(path):
        return False
    with datasets.opened(path, request.allow_external) as file:
        return all(name in file for name in _NAMES) and not any(
            name in file for name in _FLAT_NAMES
        )


def _episodes(paths: list[Path], request: Request) -> Runs:
    for path in paths:
        with datasets.opened(path, request.allow_external) as file:
            if not all(name in file for name in _NAMES):
                raise ValueError(f"it lacks {' or '.join(_NAMES)}, unlike the other episodes")
            found = datasets.datasets_in(file, request.allow_external)
            found.pop("compress_len", None)  # A JPEG frame shows its own end.
            fields = naming.standard_fields(each(found, partial(decoded, is_bgr=True)), request)
            rows = naming.step_count(fields)
            yield Run(naming.per_step(fields, rows, request, ["obs"], path.name), rows)
