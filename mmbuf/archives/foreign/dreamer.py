"""Folders of `.npz` files: DrQ-v2's, ExORL's and DreamerV2's episodes, and DreamerV3's chunks.

In all of them a row holds an observation and the reward for reaching it. In DreamerV3 its action
is the one taken next; in the others, the one that led there.
"""

import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...errors import FormatError
from ...fields import trees
from ...fields.roles import END_FLAGS
from ..containers import npy
from ..containers.columns import (
    Column,
    Joined,
    SparseFlags,
    Tree,
    but_not,
    cut,
    ending,
    flags,
    values,
)
from ..containers.hdf5 import read_errors
from ..containers.listing import natural
from .common import naming
from .common.reading import Archive, Reading, Trajectories, Trajectory
from .episodes import is_numbered

_DRQ_KEYS = {"observation", "action", "reward", "discount"}
_DREAMER_FLAGS = ("is_first", "is_last", "is_terminal")
_NOT_OBSERVED = re.compile(
    r"discount|reset|logprob|(step)?id|consec|deter|stoch|dyn|enc|dec|log(_.*)?"
)
_EPISODE_NAME = re.compile(r"\d+T\d+-\w+-\d+")
_DRQ_NAME = re.compile(r"\w+_\d+_\d+")
_CHUNK_NAME = re.compile(r"\d+T\w+-\w+-\w+-\d+")


class _ChunkFile(NamedTuple):
    path: Path
    successor: str
    rows: int


def read(reading: Reading) -> Archive | None:
    return None if reading.npz is None else _archive([reading.path], reading.npz, reading)


def read_files(names: list[str], reading: Reading) -> Archive | None:
    """`names` are those of all the files in a folder."""
    names = [name for name in names if name.lower().endswith(".npz")]
    paths = [reading.path / name for name in names if is_numbered(Path(name).stem)]
    strays = [name for name in names if paths and not is_numbered(Path(name).stem)]
    paths = paths or [reading.path / name for name in names]
    if not paths or not zipfile.is_zipfile(paths[0]):
        return None
    archive = _archive(paths, npy.members(paths[0]), reading)
    if archive is not None:
        reading.leave_out(*strays)
    return archive


def _archive(paths: list[Path], found: Tree, reading: Reading) -> Archive | None:
    keys = set(found)
    is_named = all(_EPISODE_NAME.fullmatch(path.stem) for path in paths)
    is_dreamer = "reward" in keys and ("is_first" in keys or (is_named and "discount" in keys))
    if naming.is_named_by_user(keys, reading):
        return None
    if is_dreamer and all(_CHUNK_NAME.fullmatch(path.stem) for path in paths):
        return Archive("DreamerV3", lambda: _chunks(paths, reading))
    if is_dreamer and is_named:
        return Archive("DreamerV2", lambda: (_dreamer_episode(path, reading) for path in paths))
    if is_dreamer and keys & {"is_last", "is_terminal", "discount"}:
        raise FormatError(
            f"{reading.path} has Dreamer's keys, but not the file names that tell which step a "
            "reward belongs to: TIME-UUID-LENGTH.npz, or TIME-UUID-SUCCESSOR-LENGTH.npz. To read "
            "a file row by row, give rename (--rename NAME=obs)"
        )
    if not keys >= _DRQ_KEYS or "step_type" in keys:
        return None
    others = {name: node for name, node in found.items() if name not in _DRQ_KEYS}
    if naming.standard_fields(others, reading).keys() & {"next_obs", *END_FLAGS}:
        return None
    if all(_DRQ_NAME.fullmatch(path.stem) for path in paths):
        # Clocks can go back.
        paths.sort(key=lambda path: (natural(str(path.parent)), int(path.stem.split("_")[-2])))
    else:
        reading.note(
            "read as DrQ-v2, where row 0 has a dummy action and reward; to read a file row by row, "
            "give rename (--rename observation=obs)"
        )
    return Archive("DrQ-v2", lambda: (_drq_episode(path, reading) for path in paths))


def _members(path: Path, reading: Reading, observation: str | None = None) -> Tree:
    """Those with as many rows as `reward`."""
    with read_errors(path):
        found = npy.members(path)
        if "reward" not in found or "action" not in found or not found["reward"].rows:
            raise ValueError("it has no rewards or no actions")
        if observation is not None:
            found = {"obs": found.pop(observation), **found}
        return naming.per_step(found, found["reward"].rows, reading, (), path.name)


def _drq_episode(path: Path, reading: Reading) -> Trajectory:
    fields = _members(path, reading, "observation")
    rows = fields["reward"].rows - 1
    for name in ("action", "reward", "discount"):
        fields[name] = cut(fields[name], 1, rows + 1)
    fields["discount"] = fields["discount"].squeezed()
    return Trajectory(fields | _ending(fields["discount"], reading), rows)


def _ending(discount: Column, reading: Reading) -> Tree:
    """An episode's flags, by whether its last discount is zero."""
    rows = discount.rows
    return ending(rows, rows > 0 and not values(cut(discount, rows - 1, rows), reading.plan).any())


def _dreamer_episode(path: Path, reading: Reading) -> Trajectory:
    found = _members(path, reading)
    rows = found["reward"].rows - 1
    fields = _dreamer_fields(found, rows, 1)
    if "terminated" not in fields:
        fields |= _ending(fields["discount"], reading)
    return Trajectory(fields, rows, keeps_finals=True)


def _dreamer_fields(found: Tree, rows: int, action_row: int) -> Tree:
    """The transitions between `rows + 1` rows."""

    def part(name: str, start: int) -> Any:
        return cut(found[name], start, start + rows)

    names = [name for name in found if name not in ("action", "reward", *_DREAMER_FLAGS)]
    observed = {name: found[name] for name in names if not _NOT_OBSERVED.fullmatch(name)}
    fields: Tree = {"obs": next(iter(observed.values())) if len(observed) == 1 else observed}
    fields |= {"action": part("action", action_row), "reward": part("reward", 1)}
    if "is_terminal" in found:
        fields["terminated"] = part("is_terminal", 1)
        ended = (
            part("is_last", 1) if "is_last" in found else SparseFlags("is_last", rows, [rows - 1])
        )
        fields["truncated"] = but_not(ended, fields["terminated"])
    for name in names:
        if name not in observed:
            fields[name] = part(name, 1 if name == "discount" else action_row)
    return fields


def _chunks(paths: list[Path], reading: Reading) -> Trajectories:
    """Each chain of chunks is one environment's steps, from a start of the program on."""
    chunks: dict[str, _ChunkFile] = {}
    for path in paths:
        name, successor, rows = path.stem.split("-")[1:]
        # A chunk is saved again as it grows.
        if int(rows) > (chunks[name].rows if name in chunks else 0):
            chunks[name] = _ChunkFile(path, successor, int(rows))
    followers = {chunk.successor for chunk in chunks.values()}
    for stream, name in enumerate([name for name in chunks if name not in followers]):
        chunk: _ChunkFile | None = chunks.pop(name)
        while chunk is not None:
            following = chunks.pop(chunk.successor, None)
            yield _chunk_trajectory(chunk, following, stream, reading)
            chunk = following
    if chunks:
        raise ValueError("its chunks follow each other in a circle")


def _chunk_trajectory(
    chunk: _ChunkFile, following: _ChunkFile | None, stream: int, reading: Reading
) -> Trajectory:
    found = cut(_members(chunk.path, reading), 0, chunk.rows)
    rows = chunk.rows - (following is None)
    if following is not None:
        after = dict(trees.walk(_members(following.path, reading)))
        found = trees.transform(found, lambda keys, own: Joined([own, cut(after[keys], 0, 1)]))
    restarts = cut(found["is_first"], 1, rows + 1)
    is_final = cut(found["is_last"], 0, rows) if "is_last" in found else restarts
    return Trajectory(
        _dreamer_fields(found, rows, 0),
        rows,
        stream,
        skipped=flags(np.logical_or, is_final, restarts),
        keeps_finals=True,
        goes_on=following is not None,
    )
