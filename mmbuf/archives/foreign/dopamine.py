"""Dopamine's checkpoints and the DQN Replay Dataset: gzipped `.npy` rings of single frames."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...fields.values import Array
from ..containers import npy
from ..containers.columns import (
    Column,
    Joined,
    SparseFlags,
    Tree,
    but_not,
    episode_ends,
    ring,
    scan,
    values,
)
from ..containers.listing import files_in
from ..containers.pickles.arrays import number
from ..containers.pickles.files import parsed_from
from ..containers.pickles.nodes import entries
from ..containers.raw import in_gzip
from .common import naming
from .common.reading import Archive, Reading, Trajectory

_FILE = re.compile(r"(.+)_ckpt\.(\d+)\.gz")
_STORE = "$store$_"
_FIELDS = {"observation": "obs", "terminal": "terminated"}
_USUAL_STACK = 4


class _NewRows(NamedTuple):
    """The rows of one checkpoint that the one before it lacks."""

    fields: Tree
    added: int
    is_adjacent: bool
    padding: int  # zero rows at the start of each episode


def read(reading: Reading) -> Archive | None:
    path = reading.path
    named = _FILE.fullmatch(path.name) if path.is_file() else None
    if named is None and not path.is_dir():
        return None
    checkpoints: dict[int, dict[str, Path]] = {}
    for file in files_in(path.parent if named else path, ".gz"):
        if (found := _FILE.fullmatch(file.name)) and (not named or found[2] == named[2]):
            checkpoints.setdefault(int(found[2]), {})[found[1]] = file
    if not any(name.startswith(_STORE) for files in checkpoints.values() for name in files):
        return None
    groups: list[list[_NewRows]] = []
    for suffix in sorted(checkpoints):
        part = _new_rows(
            checkpoints[suffix], suffix, groups[-1][-1].added if groups else None, reading
        )
        if part.is_adjacent:
            groups[-1].append(part)
        else:
            groups.append([part])
    reading.note("its observations are single frames, as stored, and not stacks")
    trajectories = [_joined(group, reading) for group in groups]
    trajectories[0].is_wrapped = groups[0][0].added > groups[0][0].fields["reward"].rows
    return Archive.of("Dopamine", trajectories)


def _new_rows(
    files: dict[str, Path], suffix: int, added_before: int | None, reading: Reading
) -> _NewRows:
    needed = [f"{_STORE}{name}" for name in ("observation", "action", "reward", "terminal")]
    for name in (*needed, "add_count"):
        if name not in files:
            raise ValueError(f"{name}_ckpt.{suffix}.gz is missing")
    stores = {name.removeprefix(_STORE): files[name] for name in files if name.startswith(_STORE)}
    fields = {_FIELDS.get(name, name): _array(file, name) for name, file in stores.items()}
    slots, added = fields["reward"].rows, int(_array(files["add_count"], "add_count").item())
    fields = naming.per_step(fields, slots, reading)
    if "sum_tree" in files:
        reading.note("its priorities are left out")
    if "episode_end_indices" in files:
        with ExitStack() as resources:
            workspace = reading.workspace._replace(resources=resources)
            pickle = parsed_from(in_gzip(files["episode_end_indices"]), 0, workspace)
        slots_of_ends = entries(pickle.root) or {}
        ends = SparseFlags(
            "episode_end_indices", slots, sorted(map(number, slots_of_ends.values()))
        )
        fields["truncated"] = but_not(ends, fields["terminated"])
    rows = min(added, slots)
    # Checkpoints of one run overlap, unless the ring has gone round between them.
    is_adjacent = added_before is not None and 0 < added - added_before <= rows
    if added_before is not None and is_adjacent:
        rows = added - added_before
    fields = ring(fields, slots, (added - rows) % max(1, slots), rows)
    return _NewRows(fields, added, is_adjacent, _stack_size(files, added, slots, reading) - 1)


def _stack_size(files: dict[str, Path], added: int, slots: int, reading: Reading) -> int:
    """The invalid range runs from one update horizon before the cursor to one stack after it."""
    if "invalid_range" not in files or not added:
        return _USUAL_STACK
    invalid = values(_array(files["invalid_range"], "invalid_range"), reading.plan)
    stack = len(invalid) - (added - int(invalid[0])) % slots
    return stack if stack > 0 else _USUAL_STACK


def _array(path: Path, name: str) -> Any:
    return npy.array_in(in_gzip(path), name)


def _joined(parts: list[_NewRows], reading: Reading) -> Trajectory:
    fields: Tree = {name: Joined([part.fields[name] for part in parts]) for name in parts[0].fields}
    rows = fields["reward"].rows
    padding = _padding(list(fields.values()), episode_ends(fields, rows), parts[0].padding, reading)
    return Trajectory(fields, rows, skipped=SparseFlags("padding", rows, padding))


def _padding(columns: list[Column], ends: Column, most: int, reading: Reading) -> Array:
    """The rows that are all zeros, up to `most` of them at the start of each episode."""
    found, row, left = [], 0, most
    for ended, *arrays in scan([ends, *columns], reading.plan) if most else ():
        starts = [0, *(np.flatnonzero(ended) + 1).tolist()]
        for start in starts:
            at, left = start, most if start else left
            while left and at < len(ended):
                if any(array[at].any() for array in arrays):
                    left = 0
                else:
                    found.append(row + at)
                    at, left = at + 1, left - 1
        row += len(ended)
    return np.array(found, np.int64)
