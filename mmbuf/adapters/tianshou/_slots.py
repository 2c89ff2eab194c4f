"""Tianshou's indices, over the streams of an mmbuf buffer."""

import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from ...arguments import PathArgument
from ...errors import ArgumentError, disk_errors
from ...fields import trees
from .._backing import Arguments, open_buffer
from ..common import at, give_roles, roles_of
from ._rows import FIELDS, FLAGS, OWN, REQUIRED, Array, Tree, nan_rows

DERIVED = ("rew", *FLAGS, "done")
_RESTART = f"{OWN}/restart"
_SLAB_BYTES, _SLAB_ROWS = 1_000_000, 8192


def slabs(start: int, stop: int, row_bytes: int) -> Iterator[slice]:
    """Pieces of a range that are small beside any budget."""
    step = min(max(1, _SLAB_BYTES // max(1, row_bytes)), _SLAB_ROWS)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


class Slots:
    """Stream `s` is a ring over the `size` indices from `s * size` on. Not thread-safe.

    Tianshou hands whole columns to Numba, so `arrays` mirrors those few in mapped files. They have
    no names and are rebuilt on opening, so that a crash cannot leave them out of step.

    `cuts` is mapped likewise. It marks each row that is not done, and that its episode does not go
    on from. The folder has this as the `restart` of the following row. Its `_first` would not do:
    that is also set wherever observations do not chain, and there Tianshou's episodes go on.
    """

    cuts: Array  # It comes with the schema.

    def __init__(
        self,
        path: PathArgument | None,
        size: int,
        count: int,
        *,
        resume: bool,
        arguments: Arguments,
        **options: Any,
    ) -> None:
        self.mmbuf = open_buffer(
            self, path, size * count, resume=resume, arguments=arguments, streams=count, **options
        )
        self.size, self.total = size, size * count
        self.schema: Tree | None = None  # less the adapter's own field
        self._has_restarts = True  # A folder that was imported, or is of format 1, has none.
        self.arrays: dict[str, Array] = {}
        self.oldest, self.ends, self._origins = np.zeros((3, count), np.int64)
        self._newest_nans: Array | None = None  # a serial number for each stream, once known

    @property
    def lengths(self) -> Array:
        return self.ends - self.oldest

    @property
    def cursors(self) -> Array:
        """Where in its ring each stream's next row goes."""
        return (self.ends - self._origins) % self.size

    def is_behind(self) -> bool:
        """Whether the buffer has changed other than through `note`."""
        oldest, ends = self.mmbuf.bounds()
        return bool((ends != self.ends).any() or (oldest != self.oldest).any())

    def survey(self, cursors: Sequence[int] | None = None) -> None:
        """Start again from what the buffer holds. A full ring may be turned to any cursor."""
        self._learn_schema()
        oldest, ends = self.mmbuf.bounds()
        unchanged = np.flatnonzero(ends == self.ends)
        still_cut = unchanged[self.starts_episode(unchanged)]
        for stream in np.flatnonzero(oldest >= self.ends).tolist():  # No known row is left.
            for array in (*self.arrays.values(), self.cuts) if self.schema else ():
                array[self._span(stream)] = 0
        origins = self._origins if cursors is None else ends - cursors
        self._origins = np.where(ends - oldest == self.size, origins, oldest)
        mark = _RESTART if self._has_restarts else "_first"
        for stream, serials, rows in self._scan(["reward", *FLAGS, mark], oldest, ends):
            self._mirror(self.indices(stream, serials), rows)
            self._cut(stream, serials[at(rows, mark) & (serials > oldest[stream])] - 1)
        self.oldest, self.ends = oldest, ends
        for stream in () if self._has_restarts else range(len(ends)):
            cuts = self.cuts[self._span(stream)]  # Several in a row are steps that do not chain.
            cuts &= ~(np.roll(cuts, 1) | np.roll(cuts, -1))
        self.cut_newest(still_cut)
        self._newest_nans = None if self.lengths.any() else np.full(len(ends), -1)

    def cut_newest(self, streams: Array) -> None:
        """Let the next row of each of these streams start an episode."""
        if len(held := streams[self.lengths[streams] > 0]):
            self._cut(held, self.ends[held] - 1)

    def starts_episode(self, streams: Array) -> Array:
        """Whether each stream is empty or cut. After a row that is done, the core knows."""
        is_empty: Array = self.lengths[streams] == 0
        if self.schema is None:
            return is_empty
        return np.asarray(is_empty | self.cuts[self.indices(streams, self.ends[streams] - 1)])

    def marked(self, rows: Tree, is_first: Array) -> Tree:
        """New rows as the buffer takes them. `is_first` tells those that `starts_episode`."""
        marks: Tree = {OWN: {"restart": is_first}} if self._has_restarts else {}
        if self.schema is None:
            give_roles(self.mmbuf, roles_of(rows))
        return rows | marks | ({"_first": is_first} if is_first.any() else {})

    def _cut(self, streams: Any, serials: Array) -> None:
        indices = self.indices(streams, serials)
        self.cuts[indices] = ~self.arrays["done"][indices].ravel()

    def _learn_schema(self) -> None:
        if self.schema is not None or (schema := self.mmbuf.schema) is None:
            return
        required = [FIELDS.get(key, key) for key in REQUIRED]
        if not schema.keys() >= set(required) or "done" in schema:
            raise ArgumentError(
                f"the buffer in {self.mmbuf.path} has the fields {', '.join(schema)}, but Tianshou "
                f"needs {', '.join(required)}, and derives done"
            )
        self._has_restarts = schema.pop(OWN, None) is not None
        self.arrays = {key: self.new_array(schema["terminated"].shape, bool) for key in DERIVED[1:]}
        self.arrays["rew"] = self.new_array(schema["reward"].shape, float)
        self.cuts, self.schema = self.new_array((), bool), schema

    def new_array(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Zeros for each slot, on the buffer's disk."""
        size = max(1, self.total * prod(shape) * np.dtype(dtype).itemsize)
        with disk_errors(self.mmbuf.path), tempfile.TemporaryFile(dir=self.mmbuf.path) as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # A full disk under a map ends the process.
                os.posix_fallocate(file.fileno(), 0, size)
            return np.ndarray((self.total, *shape), dtype, mmap.mmap(file.fileno(), size))

    def note(self, streams: Array, serials: Array, rows: Tree) -> Array:
        """Take account of rows that have just been added, and return their indices."""
        self._learn_schema()
        indices = self.indices(streams, serials)
        self._mirror(indices, rows)
        for key in self.arrays.keys() - DERIVED:
            self.arrays[key][indices] = 0
        if self._newest_nans is not None and (has_nan := nan_rows(rows)).any():
            np.maximum.at(self._newest_nans, streams[has_nan], serials[has_nan])
        np.maximum.at(self.ends, streams, serials + 1)
        self.oldest = np.maximum(self.oldest, self.ends - self.size)
        return indices

    def indices(self, streams: Any, serials: Array) -> Array:
        found: Array = streams * self.size + (serials - self._origins[streams]) % self.size
        return found

    def read(self, indices: Array, fields: list[str], blank: int = 0) -> Tree:
        """The rows at checked indices, with `blank` throughout a slot that holds none."""
        streams, places = np.divmod(indices, self.size)
        newest = self.ends[streams] - 1
        serials = newest - (newest - self._origins[streams] - places) % self.size
        is_held = serials >= self.oldest[streams]
        if is_held.all():
            return self.mmbuf.take(serials, stream=streams, fields=fields)

        def spread(_: trees.Keys, held: Array) -> Array:
            array = np.full(indices.shape + held.shape[1:], blank, held.dtype)
            array[is_held] = held
            return array

        rows = self.mmbuf.take(serials[is_held], stream=streams[is_held], fields=fields)
        return dict(trees.transform(rows, spread))

    def _scan(
        self, fields: list[str], oldest: Array, ends: Array
    ) -> Iterator[tuple[int, Array, Tree]]:
        """Some fields of all rows, a slab at a time, with their stream and serial numbers."""
        leaves = trees.walk(trees.prune(self.schema or {}, fields) or {})
        row_bytes = sum(prod(field.shape) * field.dtype.itemsize for _, field in leaves)
        for stream in range(len(ends)):
            for slab in slabs(oldest[stream], ends[stream], row_bytes):
                serials = np.arange(slab.start, slab.stop)
                yield stream, serials, self.mmbuf.take(serials, stream=stream, fields=fields)

    def has_nan(self) -> bool:
        """Rows are checked as they are added. Those that were there before are read once."""
        if self._newest_nans is None:
            leaves = trees.walk(self.schema)
            floats = [trees.path_of(keys) for keys, field in leaves if field.dtype.kind in "fc"]
            newest = np.full(len(self.ends), -1)
            for stream, serials, rows in self._scan(floats, self.oldest, self.ends):
                newest[stream] = serials[nan_rows(rows)].max(initial=newest[stream])
            self._newest_nans = newest
        return bool((self._newest_nans >= self.oldest).any()) or any(
            nan_rows({key: self.arrays[key][self._span(stream)]}).any()
            for key in self.arrays.keys() - DERIVED
            for stream in range(len(self.ends))
        )

    def open_episode(self, stream: int) -> tuple[Any, int]:
        """The return and length of a stream's unfinished episode, as far as it is held."""
        if not self.lengths[stream]:
            return 0.0, 0
        span, cursor = self._span(stream), self.cursors[stream]
        rewards, done = self.arrays["rew"][span], self.arrays["done"][span]
        newest_first = np.append(np.roll(done.ravel() | self.cuts[span], -cursor)[::-1], True)
        length = int(newest_first.argmax())
        start = cursor - length
        wrapped = rewards[len(rewards) + min(start, 0) :]
        return (rewards[max(start, 0) : cursor].sum(0) + wrapped.sum(0) if length else 0.0), length

    def _span(self, stream: int) -> slice:
        """The slots that hold the stream's rows."""
        start = stream * self.size
        return slice(start, start + self.ends[stream] - self.oldest[stream])

    def _mirror(self, indices: Array, rows: Tree) -> None:
        terminated, truncated = (rows[flag] for flag in FLAGS)
        values = rows["reward"], terminated, truncated, np.logical_or(terminated, truncated)
        for key, value in zip(DERIVED, values, strict=True):
            self.arrays[key][indices] = value
        self.cuts[indices] = False
