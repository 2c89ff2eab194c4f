"""`ReplayBuffer`: the front door."""

import copy
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import trees
from .arguments import PathArgument, whole_number
from .errors import ArgumentError, MissingRowError, NotEnoughDataError
from .handle import Handle, absolute, checked_seed, create_or_resume
from .sampling.uniform import Uniform, too_few
from .schema import Schema
from .steps import MARKS, Batch, Selection, field_names, merged, pop_marks, row_count
from .storage import system
from .storage.budget import Budget
from .storage.kernels.tables import POSITION_MASK, STREAM_SHIFT, Int64s
from .storage.reader import Reader, ids_of
from .storage.stage import checked_arrays
from .storage.store import Store
from .storage.writer import Writer
from .values import Array, to_array

_MOST_SELECTIONS = 64
_MOST_ROWS = 1 << 31  # in one batch; with the largest rows, its size still fits an int64


class ReplayBuffer:
    """A replay buffer in the folder `path`, which is created or resumed, and never truncated.

    Each of `streams` environments keeps its newest `capacity // streams` transitions. Resident
    memory grows by at most `memory`, plus the batches in flight. On resuming, an omitted setting
    means the stored one. Threads may share a handle; their calls take turns.
    """

    def __init__(
        self,
        path: PathArgument,
        capacity: int | None = None,
        *,
        streams: int | None = None,
        memory: int | str | None = "auto",
        schema: Any = None,
        seed: int | None = None,
    ) -> None:
        budget, seed = Budget.parse(memory), checked_seed(seed)
        declared = None if schema is None else Schema.declare(schema)
        self._adopt(create_or_resume(absolute(path), budget, capacity, streams, declared), seed)

    def _adopt(self, store: Store, seed: int | None) -> None:
        self._handle = Handle(store, seed)
        self._capacity, self._streams = store.manifest.capacity, store.manifest.streams
        self._uniform: Uniform | None = None
        self._selections: dict[tuple[tuple[str, ...] | None, bool], Selection] = {}
        weakref.finalize(self, self._handle.close)

    @property
    def path(self) -> Path:
        """The buffer's folder."""
        return self._handle.folder

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def streams(self) -> int:
        return self._streams

    @property
    def schema(self) -> dict[str, Any] | None:
        """The fields as nested (shape, dtype) pairs, or None before the first transition."""
        with self._handle.lock:
            layout = self._handle.store.layout
            return None if layout is None else copy.deepcopy(layout.schema.tree)

    def __len__(self) -> int:
        with self._handle.lock:
            oldest, ends = self._handle.store.state.bounds()
            return int((ends - oldest).sum())

    def add(
        self, step: Mapping[str, Any] | None = None, /, *, stream: int = 0, **fields: Any
    ) -> int:
        """Store one transition, given as for `dict()`, and return its id."""
        if step is not None:
            fields = merged(step, fields)
        if type(stream) is not int or not 0 <= stream < self._streams:
            stream = self._stream(stream)
        flags = 0 if MARKS.isdisjoint(fields) else int(pop_marks(fields, ()))
        with self._handle.lock:
            writer = self._handle.store.writer or self._first_writer(fields, None)
            return writer.add(writer.schema.flatten(fields), flags, stream)

    def add_batch(
        self,
        steps: Mapping[str, Any] | None = None,
        /,
        *,
        streams: Sequence[int] | Array | None = None,
        **fields: Any,
    ) -> Int64s:
        """Store one transition for each stream, or for each listed one, and return the ids."""
        numbers = np.arange(self._streams) if streams is None else self._stream_list(streams)
        return self._add_rows(merged(() if steps is None else steps, fields), numbers)

    def extend(
        self, steps: Mapping[str, Any] | None = None, /, *, stream: int = 0, **fields: Any
    ) -> Int64s:
        """Store consecutive transitions of one stream, and return their ids."""
        return self._add_rows(merged(() if steps is None else steps, fields), self._stream(stream))

    def sample(
        self,
        n: int,
        *,
        replace: bool = True,
        stream: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """Draw `n` transitions uniformly, from the whole buffer or from one stream."""
        if type(n) is not int or not 0 <= n <= _MOST_ROWS:
            n = whole_number("n", n, 0, _MOST_ROWS)
        stream = -1 if stream is None else self._stream(stream)
        with self._handle.lock:
            if self._uniform is None:
                store = self._handle.store
                if store.layout is None:
                    raise too_few(n, 0, stream)
                self._uniform = Uniform(store.state, self._reader(), self._handle.random)
            selection = self._selection(fields, False)
            ids, arrays = self._uniform.sample(n, replace, stream, selection.columns)
            return selection.batch(ids, arrays)

    def read(
        self,
        start: int = 0,
        stop: int | None = None,
        *,
        stream: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """A stream's transitions, oldest first. `start` and `stop` work as in a slice."""
        if stream is None and self._streams > 1:
            raise ArgumentError(f"the buffer has {self._streams} streams; say which with stream=")
        stream = self._stream(0 if stream is None else stream)
        start = whole_number("start", start, None)
        stop = None if stop is None else whole_number("stop", stop, None)
        with self._handle.lock:
            selection = self._selection(fields, True)
            oldest, ends = self._handle.store.state.bounds()
            positions = range(oldest[stream], ends[stream])[start:stop]
            ids = ids_of(stream, positions.start, positions.stop)
            return selection.batch(ids, self._reader().read(ids, selection.columns))

    def get(self, ids: Any, *, fields: Iterable[str] | None = None) -> Batch:
        """The transitions with these ids. The shape of `ids` leads that of each array."""
        asked = _integers("ids", ids)
        wanted = asked.ravel()
        with self._handle.lock:
            oldest, ends = self._handle.store.state.bounds()
            streams, positions = wanted >> STREAM_SHIFT, wanted & POSITION_MASK
            is_known = (wanted >= 0) & (streams < self._streams)
            streams[~is_known] = 0
            _require(wanted, is_known & (positions < ends[streams]), "was never stored")
            _require(wanted, positions >= oldest[streams], "has been evicted")
            selection, found = self._selection(fields, True), wanted.copy()
            arrays = self._reader().read(found, selection.columns)
        _require(wanted, found == wanted, "was never stored, or was lost in a crash")
        batch: Batch = trees.transform(
            selection.batch(found, arrays),
            lambda _, array: array.reshape(asked.shape + array.shape[1:]),
        )
        return batch

    def stats(self) -> dict[str, Any]:
        """Counts and sizes, in plain numbers."""
        with self._handle.lock:
            store = self._handle.store
            layout, (oldest, ends) = store.layout, store.state.bounds()
            return {
                "transitions": int((ends - oldest).sum()),
                "capacity": self._capacity,
                "streams": self._streams,
                "stream_lengths": (ends - oldest).tolist(),
                "added": int(ends.sum()),
                "evicted": int(oldest.sum()),
                "transition_bytes": layout.schema.row_bytes if layout else 0,
                "disk_bytes": system.disk_usage(store.folder),
                "memory_bytes": store.budget.total,
            }

    def clear(self, stream: int | None = None) -> None:
        """Drop the transitions of one stream or of all, and give their disk space back."""
        cleared = np.arange(self._streams) if stream is None else np.array([self._stream(stream)])
        with self._handle.lock:
            self._handle.store.require_writable()
            self._handle.store.flush(cleared)

    def flush(self) -> None:
        """Wait until every transition, and the random state, would survive a power loss."""
        with self._handle.lock:
            self._handle.flush()

    def close(self) -> None:
        """Flush, and let go of the folder. Batches stay valid. Closing twice is harmless."""
        with self._handle.lock:
            self._uniform = None
            self._handle.close()

    def __enter__(self) -> "ReplayBuffer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"ReplayBuffer({str(self.path)!r}, {self._capacity}, streams={self._streams})"

    def _add_rows(self, fields: dict[str, Any], streams: int | Int64s) -> Int64s:
        rows = row_count(fields) if isinstance(streams, int) else len(streams)
        flags = pop_marks(fields, (rows,))
        with self._handle.lock:
            store = self._handle.store
            store.require_writable()
            if store.writer is None and rows == 0:
                return np.empty(0, np.int64)
            writer = store.writer or self._first_writer(fields, rows)
            arrays = checked_arrays(writer.schema.leaves, writer.schema.flatten(fields), rows)
            return writer.add_rows(arrays, flags, streams)

    def _first_writer(self, fields: dict[str, Any], rows: int | None) -> Writer:
        """Take the schema from the first transitions, provided that they then fit it."""
        store = self._handle.store
        store.require_writable()
        schema = Schema.infer(fields, 0 if rows is None else 1)
        values = schema.flatten(fields)
        if rows is None:
            leaves = zip(schema.leaves, values, strict=True)
            values = [leaf.array(value)[np.newaxis] for leaf, value in leaves]
        checked_arrays(schema.leaves, values, 1 if rows is None else rows)
        return store.set_schema(store.manifest.with_schema(schema))

    def _reader(self) -> Reader:
        store = self._handle.store
        if store.layout is None or store.reader is None:
            raise NotEnoughDataError("the buffer is empty, and has no schema yet")
        return store.reader

    def _selection(self, fields: Iterable[str] | None, marks: bool) -> Selection:
        key = (None if fields is None else field_names(fields), marks)
        if key not in self._selections:
            if len(self._selections) >= _MOST_SELECTIONS:
                self._selections.clear()
            self._selections[key] = Selection(self._reader().layout, *key)
        return self._selections[key]

    def _stream(self, stream: Any) -> int:
        return whole_number("stream", stream, 0, self._streams - 1)

    def _stream_list(self, streams: Any) -> Int64s:
        numbers = _integers("streams", streams)
        if numbers.ndim != 1 or ((numbers < 0) | (numbers >= self._streams)).any():
            raise ArgumentError(f"streams must be a list of numbers from 0 to {self._streams - 1}")
        if len(set(numbers.tolist())) < len(numbers):
            raise ArgumentError("streams lists a stream twice; use extend for consecutive steps")
        return numbers


def open(
    path: PathArgument,
    mode: str = "r",
    *,
    memory: int | str | None = "auto",
    seed: int | None = None,
) -> ReplayBuffer:
    """Open an existing buffer: to read with "r", or to write as well with "r+"."""
    if mode not in ("r", "r+"):
        raise ArgumentError(f'mode must be "r" or "r+", not {mode!r}')
    budget, seed = Budget.parse(memory), checked_seed(seed)
    buffer = ReplayBuffer.__new__(ReplayBuffer)
    buffer._adopt(Store(absolute(path), budget, writable=mode == "r+"), seed)
    return buffer


def _integers(name: str, values: Any) -> Int64s:
    try:
        array = to_array(values, name)
    except ValueError as error:
        raise ArgumentError(f"{name} must be integers") from error
    if array.size and array.dtype.kind not in "iu":
        hint = "; np.flatnonzero turns a mask into numbers" if array.dtype.kind == "b" else ""
        raise ArgumentError(f"{name} must be integers, not {array.dtype}{hint}")
    return array.astype(np.int64)


def _require(ids: Int64s, is_fine: Array, fault: str) -> None:
    if not is_fine.all():
        raise MissingRowError(f"the transition with id {ids[np.argmin(is_fine)]} {fault}")
