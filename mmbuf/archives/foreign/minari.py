"""Minari: a group for each episode, with one observation more than it has actions."""

import json
from pathlib import Path
from typing import Any

from ...arguments import counted
from ...errors import FormatError
from ..containers import datasets
from ..containers.datasets import decoded
from .common import naming
from .common.reading import Archive, Reading, Trajectories, Trajectory

MAIN_FILE, METADATA_FILE = "main_data.hdf5", "metadata.json"
_FIELDS = {
    "observations": "obs",
    "actions": "action",
    "rewards": "reward",
    "terminations": "terminated",
    "truncations": "truncated",
}


def read(reading: Reading) -> Archive | None:
    path = main_file(reading.path)
    if path is None and reading.has("episode_0/terminations", "episode_0/observations"):
        path = reading.path
    if path is not None:
        return Archive("Minari", lambda: _episodes(path, reading))
    for folder in (reading.path / "data", reading.path):
        if (folder / METADATA_FILE).is_file() and (kind := _metadata(folder).get("data_format")):
            if kind == "hdf5":
                raise ValueError(f"{MAIN_FILE} is missing")
            raise FormatError(f"{reading.path} is in Minari's {kind} format; only its hdf5 is read")
    return None


def main_file(path: Path) -> Path | None:
    """Of a data set's folder, or of the `data` folder in it."""
    files = (path / "data" / MAIN_FILE, path / MAIN_FILE)
    return next((file for file in files if file.is_file()), None)


def _metadata(folder: Path) -> dict[str, Any]:
    """Version 0.4 has no such file."""
    path = folder / METADATA_FILE
    found = json.loads(path.read_bytes()) if path.is_file() else {}
    return found if type(found) is dict else {}


def _episodes(path: Path, reading: Reading) -> Trajectories:
    with reading.open_hdf5(path) as file:
        names = datasets.numbered(file, "episode_")
        declared = _metadata(path.parent) if path.name == MAIN_FILE else {}
        count = declared.get("total_episodes", file.attrs.get("total_episodes", len(names)))
        if count != len(names):
            reading.note(f"it holds {counted(len(names), 'episode')}, and declares {count}")
        for name in names:
            found = _decoded(reading.datasets_in(file[name]))
            fields = naming.translated(found, _FIELDS)
            rows = naming.counting_column(fields).rows
            longer = [key for key in fields if key == "obs" or key not in naming.STANDARD]
            yield Trajectory(naming.per_step(fields, rows, reading, longer, name), rows)


def _decoded(node: Any) -> Any:
    if type(node) is not dict:
        return decoded(node)
    members = [f"_index_{index}" for index in range(len(node))]
    if node and set(node) == set(members):
        return tuple(_decoded(node[member]) for member in members)
    return {key: _decoded(child) for key, child in node.items()}
