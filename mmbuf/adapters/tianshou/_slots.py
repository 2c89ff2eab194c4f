"""Tianshou's indices and columns, over the streams of an mmbuf buffer."""

import mmap
import os
import tempfile
from collections.abc import ItemsView, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from tianshou.data import Batch

from ...errors import ArgumentError, disk_errors
from ..common import (
    Array,
    Folder,
    LazyArray,
    Ring,
    at,
    chunks,
    give_roles,
    refuse_rewrite,
    roles_of,
    trees,
)
from ._steps import ADAPTER_FIELD, FIELDS, FLAGS, KEYS, REQUIRED, Tree, batch_of

MIRRORED = ("rew", *FLAGS, "done")
_CHUNK_BYTES, _CHUNK_ROWS = 1_000_000, 8192  # which is little beside any budget


class Slots:
    """Stream `s` is a ring over the `size` indices from `s * size` on. Not thread-safe.

    Tianshou hands whole columns to Numba, so `arrays` mirrors those few in mapped files, beside any
    keys of the user's own. The files have no names and are rebuilt on opening, so that a crash
    cannot leave them out of step.

    `cuts` is mapped likewise. It is set for each row that is not done, and that its episode does
    not go on from. To call that row done would tell CQL and BCQ that the episode ended. The folder
    has a cut as the `restart` of the following row. Its `_first` would not do: that is also set
    wherever observations do not chain, and there Tianshou's episodes go on.
    """

    # These two come with the schema.
    cuts: Array
    _done: Array

    def __init__(self, folder: Folder, size: int, streams: int) -> None:
        self._folder, self.size, self.total = folder, size, size * streams
        self.offsets = np.arange(streams) * size
        self.schema: Tree | None = None  # less the adapter's own field
        self.arrays: dict[str, Array] = {}
        self._has_restarts = True  # A folder that was imported, or is of format 1, has none.
        self._newest_nans: Array | None = None  # a serial number for each stream, once known
        self._set_ring(Ring.empty(size, streams))

    @property
    def user_keys(self) -> list[str]:
        return [key for key in self.arrays if key not in MIRRORED]

    def indices(self, serials: Array, streams: Any) -> Array:
        """Of rows that are held."""
        found: Array = self.offsets[streams] + self.ring.slots(serials, streams)
        return found

    def span(self, stream: int) -> slice:
        """The indices that hold a stream's rows."""
        return slice(self.offsets[stream], self.offsets[stream] + self.lengths[stream])

    def before(self, slots: Any, streams: Any) -> Any:
        """The slot of the step before each, or the same one at the start of an episode."""
        lengths = np.maximum(self.lengths, 1)[streams]
        previous = (slots - 1) % lengths
        return (previous + self._is_last(previous, streams)) % lengths

    def after(self, slots: Any, streams: Any) -> Any:
        """The slot of the step after each, or the same one at the end of an episode."""
        return (slots + ~self._is_last(slots, streams)) % np.maximum(self.lengths, 1)[streams]

    def read(self, indices: Array, fields: list[str], blank: int = 0) -> Tree:
        """The rows at checked indices, with `blank` throughout a slot that holds none."""
        streams, slots = np.divmod(indices, self.size)
        serials = self.ring.serials(slots, streams)
        is_held = serials >= self.ring.oldest[streams]
        if is_held.all():
            return self._folder.buffer.take(serials, stream=streams, fields=fields)

        def spread(_: trees.Keys, held: Array) -> Array:
            array = np.full(indices.shape + held.shape[1:], blank, held.dtype)
            array[is_held] = held
            return array

        rows = self._folder.buffer.take(serials[is_held], stream=streams[is_held], fields=fields)
        return dict(trees.transform(rows, spread))

    def columns(self, start: int, count: int) -> Any:
        """`buffer.obs` and its siblings, for `count` indices from `start` on."""

        def read(path: str, indices: Array) -> Any:
            return at(self.read(start + indices, [path]), path)

        def column(keys: trees.Keys, field: Any) -> LazyArray:
            return LazyArray(partial(read, trees.path_of(keys)), (count, *field.shape), field.dtype)

        lazy = trees.transform(self.schema or {}, column)
        found = {KEYS.get(name, name): node for name, node in lazy.items()}
        for key, array in self.arrays.items():
            found[key] = array[start : start + count]
            found[key].flags.writeable = False
        return batch_of(found, LazyBatch)

    def add(self, rows: Tree, streams: Array) -> Array:
        """Store a row in each of some streams, and return their indices."""
        flagged = self._flagged(rows, self._starts_episode(streams))
        self._folder.write(self._folder.buffer.add_batch, flagged, streams=streams)
        return self._note(rows, self.ring.ends[streams], streams)

    def extend(self, rows: Tree, stream: int) -> None:
        """Store at most `size` rows in one stream."""
        steps = np.arange(len(rows["reward"]))
        flagged = self._flagged(rows, self._starts_episode(stream) & (steps == 0))
        self._folder.write(self._folder.buffer.extend, flagged, stream=stream)
        self._note(rows, self.ring.ends[stream] + steps, np.full(len(steps), stream))

    def chunk_rows(self, row_bytes: int) -> int:
        """How many rows to read or to store at a time."""
        return min(max(1, _CHUNK_BYTES // max(1, row_bytes)), _CHUNK_ROWS, self.size)

    def cut_newest(self, streams: Any = slice(None)) -> None:
        """Let the next row of each of these streams start an episode."""
        if len(indices := self.newest[streams][self.lengths[streams] > 0]):
            self._cut(indices)

    def new_array(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Zeros, in a mapped file on the buffer's disk."""
        size, folder = max(1, prod(shape) * np.dtype(dtype).itemsize), self._folder.buffer.path
        with disk_errors(folder), tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):  # A full disk under a map ends the process.
                os.posix_fallocate(file.fileno(), 0, size)
            return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), size))

    def is_behind(self) -> bool:
        """Whether the buffer has changed other than through `add` and `extend`."""
        oldest, ends = self._folder.buffer.bounds()
        return bool((ends != self.ring.ends).any() or (oldest != self.ring.oldest).any())

    def rescan(self, cursors: Sequence[int] | None = None) -> None:
        """Start again from what the buffer holds. A full ring may be rotated to any cursor."""
        self._learn_schema()
        oldest, ends = self._folder.buffer.bounds()
        unchanged = np.flatnonzero(ends == self.ring.ends)
        still_cut = unchanged[self._starts_episode(unchanged)]
        if self.schema is not None:
            for stream in np.flatnonzero(oldest >= self.ring.ends).tolist():  # No old row is left.
                for array in (*self.arrays.values(), self.cuts):
                    array[self.span(stream)] = 0
        origins = self.ring.origins if cursors is None else ends - cursors
        self._set_ring(Ring.of(oldest, ends, self.size, origins))

        restart = f"{ADAPTER_FIELD}/restart" if self._has_restarts else "_first"
        for stream, serials, rows in self._scan(["reward", *FLAGS, restart]):
            self._mirror(rows, self.indices(serials, stream))
            follows_cut = at(rows, restart) & (serials > oldest[stream])
            self._cut(self.indices(serials[follows_cut] - 1, stream))
        if not self._has_restarts:
            for stream in range(len(ends)):  # Several in a row are steps that do not chain.
                cuts = self.cuts[self.span(stream)]
                cuts &= ~(np.roll(cuts, 1) | np.roll(cuts, -1))
        self.cut_newest(still_cut)
        self._newest_nans = None if self.lengths.any() else np.full(len(ends), -1)

    def has_nan(self) -> bool:
        """Rows are checked as they are added. Those that were there before are read once."""
        streams = len(self.lengths)
        if self._newest_nans is None:
            leaves = trees.walk(self.schema)
            floats = [trees.path_of(keys) for keys, field in leaves if field.dtype.kind in "fc"]
            newest = np.full(streams, -1)
            for stream, serials, rows in self._scan(floats):
                newest[stream] = serials[_nan_rows(rows)].max(initial=newest[stream])
            self._newest_nans = newest
        return bool((self._newest_nans >= self.ring.oldest).any()) or any(
            _nan_rows(self.arrays[key][self.span(stream)]).any()
            for key in self.user_keys
            for stream in range(streams)
        )

    def open_episode(self, stream: int) -> tuple[Any, int]:
        """The return and length of a stream's unfinished episode, as far as it is held."""
        if not self.lengths[stream]:
            return 0.0, 0
        span, cursor = self.span(stream), self.ring.cursors[stream]
        ends_newest_first = np.roll(self._done[span] | self.cuts[span], -cursor)[::-1]
        length = int(np.append(ends_newest_first, True).argmax())
        rewards, start = self.arrays["rew"][span], cursor - length
        wrapped = rewards[len(rewards) + min(start, 0) :]
        return (rewards[max(start, 0) : cursor].sum(0) + wrapped.sum(0) if length else 0.0), length

    def _set_ring(self, ring: Ring) -> None:
        self.ring, self.lengths = ring, ring.lengths
        self.newest = self.offsets + (ring.cursors - 1) % np.maximum(self.lengths, 1)  # as indices

    def _is_last(self, slots: Any, streams: Any) -> Any:
        indices = self.offsets[streams] + slots
        return self._done[indices] | self.cuts[indices] | (indices == self.newest[streams])

    def _starts_episode(self, streams: Any) -> Any:
        """Whether each stream is empty or cut. After a row that is done, the core knows."""
        is_empty = self.lengths[streams] == 0
        return is_empty if self.schema is None else is_empty | self.cuts[self.newest[streams]]

    def _cut(self, indices: Array) -> None:
        self.cuts[indices] = ~self._done[indices]

    def _flagged(self, rows: Tree, is_first: Array) -> Tree:
        """New rows as the buffer takes them. The first ones also decide its roles."""
        if self.schema is None:
            give_roles(self._folder.buffer, roles_of(rows))
        flags: Tree = {"_first": is_first} if is_first.any() else {}
        if self._has_restarts:
            flags[ADAPTER_FIELD] = {"restart": is_first}
        return rows | flags

    def _note(self, rows: Tree, serials: Array, streams: Array) -> Array:
        """Take account of rows that have just been stored, and return their indices."""
        self._learn_schema()
        self._set_ring(Ring.of(*self._folder.buffer.bounds(), self.size, self.ring.origins))
        indices = self.indices(serials, streams)
        self._mirror(rows, indices)
        for key in self.user_keys:
            self.arrays[key][indices] = 0
        if self._newest_nans is not None and (has_nan := _nan_rows(rows)).any():
            np.maximum.at(self._newest_nans, streams[has_nan], serials[has_nan])
        return indices

    def _mirror(self, rows: Tree, indices: Array) -> None:
        self.arrays["rew"][indices] = rows["reward"]
        for flag in FLAGS:
            self.arrays[flag][indices] = rows[flag]
        self.arrays["done"][indices] = np.logical_or(rows["terminated"], rows["truncated"])
        self.cuts[indices] = False

    def _learn_schema(self) -> None:
        if self.schema is not None or (schema := self._folder.buffer.schema) is None:
            return
        required = [FIELDS.get(key, key) for key in REQUIRED]
        if not schema.keys() >= set(required) or "done" in schema:
            raise ArgumentError(
                f"the buffer in {self._folder.buffer.path} has the fields {', '.join(schema)}, but "
                f"Tianshou needs {', '.join(required)}, and derives done"
            )
        if ragged := [keys for keys, field in trees.walk(schema) if None in field.shape]:
            raise ArgumentError(
                f"the length of {trees.path_of(ragged[0])} varies, which Tianshou's columns cannot "
                "show; make a copy without it, with mmbuf.convert(..., fields=[...])"
            )
        self._has_restarts = schema.pop(ADAPTER_FIELD, None) is not None
        for flag in (*FLAGS, "done"):
            self.arrays[flag] = self.new_array((self.total, *schema["terminated"].shape), bool)
        self.arrays["rew"] = self.new_array((self.total, *schema["reward"].shape), float)
        self.cuts, self._done = self.new_array((self.total,), bool), self.arrays["done"].ravel()
        self.schema = schema

    def _scan(self, fields: list[str]) -> Iterator[tuple[int, Array, Tree]]:
        """Some fields of all rows, a few at a time, with their stream and serial numbers."""
        leaves = trees.walk(trees.prune(self.schema or {}, fields) or {})
        count = self.chunk_rows(sum(prod(each.shape) * each.dtype.itemsize for _, each in leaves))
        buffer = self._folder.buffer
        for stream, (oldest, end) in enumerate(zip(self.ring.oldest, self.ring.ends, strict=True)):
            for serials in chunks(oldest, end, count):
                yield stream, serials, buffer.take(serials, stream=stream, fields=fields)


class LazyBatch(Batch):  # type: ignore[misc]
    """What Tianshou knows as `_meta`: a read-only column for each key."""

    __setitem__ = refuse_rewrite

    def __setattr__(self, key: str, value: Any) -> None:
        if key != "rew":  # Multi-agent algorithms swap in each agent's rewards for a moment.
            refuse_rewrite()
        super().__setattr__(key, value)

    def items(self) -> ItemsView[str, Any]:
        """A stock buffer's `update` allocates like these, and objects for what is not an array."""
        members = dict(vars(self))
        for key, node in members.items():
            if isinstance(node, LazyArray):
                members[key] = _PosingAsArray(node._read, node.shape, node.dtype)
        return members.items()


class _PosingAsArray(LazyArray):
    """Passes `isinstance(it, np.ndarray)`. A true subclass would let NumPy read empty memory."""

    __class__ = np.ndarray  # type: ignore[assignment]


def _nan_rows(tree: Any) -> Array:
    """Which rows have a NaN, or a lone False if the tree has no floats."""
    found = np.zeros((), bool)
    for _, array in trees.walk(tree):
        if array.dtype.kind in "fc":
            found = found | np.isnan(array).any(axis=tuple(range(1, array.ndim)))
    return found
