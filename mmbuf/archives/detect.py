"""Telling from its content what a file or folder is, and opening it as a source."""

import errno
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

import h5py

from .. import trees
from ..arguments import whole_number
from ..errors import ArgumentError, FormatError, NotFoundError, disk_errors
from ..sampling.selection import field_names
from ..schema import Schema
from ..storage.budget import Budget
from ..storage.folder import holds_buffer
from .checkpoint_reader import CheckpointSource
from .checkpoint_record import is_checkpoint
from .d4rl import D4rlSource
from .export_reader import ExportSource, is_export
from .folders import BufferSource
from .source import Room, Slabs, Source


def open_source(
    path: Path,
    budget: Budget,
    fields: Iterable[str] | None = None,
    max_episode_steps: int | None = None,
    allow_external: bool = False,
) -> Source:
    names = None if fields is None else field_names(fields)
    with disk_errors(path):
        source = _open(path, budget, max_episode_steps, allow_external)
    try:
        budget.require(source.schema)
        return source if names is None else _Selected(source, names)
    except BaseException:
        source.close()
        raise


def _open(path: Path, budget: Budget, limit: int | None, allow_external: bool) -> Source:
    if not path.exists():
        raise NotFoundError(errno.ENOENT, "there is no such file or folder", str(path))
    if holds_buffer(path) or is_checkpoint(path) or is_export(path):
        if limit is not None:
            raise ArgumentError(f"{path} records its episodes, so max_episode_steps does not apply")
        if is_checkpoint(path):
            return CheckpointSource(path, budget)
        return BufferSource(path, budget) if holds_buffer(path) else ExportSource(path)
    if path.is_file() and h5py.is_hdf5(path):
        limit = None if limit is None else whole_number("max_episode_steps", limit, 1)
        return D4rlSource(path, limit, allow_external)
    raise FormatError(f"{path} is not an mmbuf buffer, an mmbuf export, or a D4RL HDF5 file")


class _Selected:
    """Some of another source's fields."""

    def __init__(self, source: Source, names: Iterable[str]) -> None:
        self.format, self.lengths, self.capacity = source.format, source.lengths, source.capacity
        self._source, self.alpha, whole = source, source.alpha, source.schema
        self.schema = Schema.declare(
            trees.transform(whole.select(names), lambda _, number: whole.leaves[number][2:])
        )
        self.packing = source.packing.within(self.schema)
        self._numbers = [whole.numbers[leaf.path] for leaf in self.schema.leaves]

    def slabs(self, room: Room) -> Slabs:
        with closing(self._source.slabs(room)) as slabs:
            for slab in slabs:
                yield slab._replace(arrays=[slab.arrays[number] for number in self._numbers])

    def close(self) -> None:
        self._source.close()
