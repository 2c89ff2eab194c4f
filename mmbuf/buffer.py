"""`ReplayBuffer`: the front door."""

import copy
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .arguments import PathArgument, absolute, checked_seed, real_number, whole_number
from .batching import lookup
from .batching.prefetch import Beta, ahead, batch_jobs, beta_schedule
from .batching.selection import MARKS
from .batching.tensors import Device
from .errors import ArgumentError, FormatError
from .fields.packing import Packing
from .fields.roles import checked_roles
from .fields.values import Array, Batch, Int64s, integers, stream_list
from .handle import Handle
from .sampling.episodes import episode_stats
from .sampling.request import Request, Window, optional_window
from .steps import first_schema, merged, pop_marks, priority_updates, row_count
from .storage import system
from .storage.budget import Budget
from .storage.files.state import IGNORED_UPDATES
from .storage.format.ids import serials_and_streams
from .storage.priorities import Priorities
from .storage.settings import create_or_resume
from .storage.store import Store
from .storage.write.writer import Writer


class ReplayBuffer:
    """A replay buffer in the folder `path`, which is created or resumed, and never truncated.

    Each of `streams` environments keeps its newest `capacity // streams` transitions. Resident
    memory grows by at most `memory`, plus the batches in flight. On resuming, an omitted setting
    means the stored one. With `alpha`, a row is drawn in proportion to `priority ** alpha`.
    `roles` names the reward, the end flags and so on, where their spellings are unusual.
    `frame_stack`, `store_as` and `compress` store less, and only `store_as` loses anything.
    Threads may share a handle; their calls take turns. Other processes open or unpickle their own.
    """

    def __init__(
        self,
        path: PathArgument,
        capacity: int | None = None,
        *,
        streams: int | None = None,
        memory: int | str | None = "auto",
        schema: Any = None,
        roles: Mapping[str, str | None] | None = None,
        seed: int | None = None,
        alpha: float | None = None,
        frame_stack: int | Mapping[str, Any] | None = None,
        store_as: Any = None,
        compress: str | None = None,
    ) -> None:
        budget, seed = Budget.parse(memory), checked_seed(seed)
        packing = Packing.parse(frame_stack, store_as, compress)
        store = create_or_resume(
            absolute(path), budget, capacity, streams, alpha, packing, schema, checked_roles(roles)
        )
        self._adopt(store, seed)

    def _adopt(self, store: Store, seed: int | None, is_copy: bool = False) -> None:
        self._handle = Handle(store, seed, is_copy)
        self._capacity, self._streams = store.manifest.capacity, store.manifest.streams
        self._alpha, self._ids = store.manifest.alpha, store.manifest.ids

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
    def alpha(self) -> float | None:
        return self._alpha

    @property
    def schema(self) -> dict[str, Any] | None:
        """The fields as nested (shape, dtype) pairs, or None before the first transition."""
        with self._handle.lock():
            layout = self._handle.store.layout
            return None if layout is None else copy.deepcopy(layout.schema.tree)

    @property
    def attributes(self) -> dict[str, Any]:
        """A copy of the JSON values that are kept with the buffer."""
        with self._handle.lock():
            return self._handle.store.attributes()

    def set_attributes(self, values: Mapping[str, Any]) -> None:
        """Add these JSON values, or replace those of the same names, in one durable step."""
        with self._handle.lock():
            self._handle.store.set_attributes(values)

    def __len__(self) -> int:
        oldest, ends = self.bounds()
        return int((ends - oldest).sum())

    def add(
        self, step: Mapping[str, Any] | None = None, /, *, stream: int = 0, **fields: Any
    ) -> int:
        """Store one transition, given as for `dict()`, and return its id."""
        if step is not None:
            fields = merged(step, fields)
        if type(stream) is not int or not 0 <= stream < self._streams:
            stream = self._stream(stream)
        marks = None if MARKS.isdisjoint(fields) else pop_marks(fields, (), self._alpha)
        with self._handle.lock():
            writer = self._handle.store.writer or self._first_writer(fields, None)
            flags = priority = 0
            if marks is not None:
                flags = marks.flags.item()
            if marks is not None and marks.priorities is not None:
                priority = marks.priorities.item()
            elif self._alpha is not None:
                priority = self._priorities().default(np.array([stream]))
            return self._ids.issue_one(writer.add(fields, flags, priority, stream))

    def add_batch(
        self,
        steps: Mapping[str, Any] | None = None,
        /,
        *,
        streams: Sequence[int] | Array | None = None,
        **fields: Any,
    ) -> Int64s:
        """Store one transition for each stream, or for each listed one, and return the ids."""
        numbers = (
            np.arange(self._streams) if streams is None else stream_list(streams, self._streams)
        )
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
        n_step: int | None = None,
        gamma: float = 0.99,
        beta: float = 0.4,
        replace: bool = True,
        stream: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """Draw `n` transitions, uniformly or by priority, from all streams or from one.

        With `n_step`, each spans up to that many steps, and has a `_discount`.
        """
        stream, beta = self._stream_or_all(stream), real_number("beta", beta)
        request = Request.checked(n, None, n_step, gamma, replace, stream, fields)
        with self._handle.lock():
            sampler = self._handle.drawing(request)
            batch = sampler.quick(request, beta) if n_step is None else None
            return sampler.sample(request, beta) if batch is None else batch

    def sample_sequences(
        self,
        n: int,
        length: int,
        *,
        pad: bool = False,
        cross_episodes: bool = False,
        n_step: int | None = None,
        gamma: float = 0.99,
        beta: float = 0.4,
        replace: bool = True,
        stream: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """Draw `n` windows of consecutive steps, uniformly or by the priority of the first.

        A window lies within one episode, unless `cross_episodes`. With `pad`, any row may start
        one, and `_mask` tells the steps from the zeros after them.
        """
        window, stream = Window(length, pad, cross_episodes), self._stream_or_all(stream)
        request = Request.checked(n, window, n_step, gamma, replace, stream, fields)
        beta = real_number("beta", beta)
        with self._handle.lock():
            return self._handle.drawing(request).sample(request, beta)

    def sample_episodes(
        self,
        n: int,
        *,
        replace: bool = True,
        stream: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """Draw `n` complete episodes uniformly, padded with zeros to the longest, with `_mask`."""
        stream = self._stream_or_all(stream)
        request = Request.checked(n, Window(pad=True), None, 1, replace, stream, fields)
        with self._handle.lock():
            return self._handle.drawing(request).sample_episodes(request)

    def batches(
        self,
        n: int,
        *,
        length: int | None = None,
        epochs: int | None = None,
        prefetch: int = 2,
        device: Any = None,
        pad: bool = False,
        cross_episodes: bool = False,
        n_step: int | None = None,
        gamma: float = 0.99,
        beta: Beta = 0.4,
        replace: bool = True,
        stream: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Generator[Batch, None, None]:
        """Iterate over samples, or over sequences of `length`, read ahead in the background.

        It is endless, unless `epochs` asks for shuffled passes. With `device` it yields tensors.
        """
        window = optional_window(length, pad, cross_episodes)
        n, stream = whole_number("n", n, 1), self._stream_or_all(stream)
        request = Request.checked(n, window, n_step, gamma, replace, stream, fields)
        epochs = None if epochs is None else whole_number("epochs", epochs)
        jobs = batch_jobs(self._handle, request, beta_schedule(beta), epochs)
        depth = whole_number("prefetch", prefetch)
        return ahead(jobs, depth, None if device is None else Device(device))

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set a priority for each id. Evicted rows, and ids of -1, are ignored."""
        if self._alpha is None:
            raise ArgumentError("update_priorities needs a buffer that was created with alpha=")
        ids, priorities = priority_updates(self._ids.resolve(ids), priorities)
        with self._handle.lock():
            store = self._handle.store
            if store.require_writable() is None:  # It has no schema, and so no rows.
                if (ids >= 0).any():
                    raise self._ids.missing(ids.max(), "was never stored in this buffer")
                return
            self._priorities().update(ids, priorities, store.locks)

    def read(
        self,
        start: int = 0,
        stop: int | None = None,
        *,
        stream: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """A stream's transitions, oldest first. `start` and `stop` work as in a slice."""
        stream = self._stream(self._named(stream))
        start = whole_number("start", start, None)
        stop = None if stop is None else whole_number("stop", stop, None)
        with self._handle.lock():
            return lookup.by_slice(self._handle, stream, slice(start, stop), fields)

    def get(self, ids: Any, *, fields: Iterable[str] | None = None) -> Batch:
        """The rows with these ids, and zeros for -1. Their shape leads that of each array."""
        with self._handle.lock():
            return lookup.by_id(self._handle, self._handle.store.state.ids.resolve(ids), fields)

    def take(
        self, serials: Any, *, stream: Any = None, fields: Iterable[str] | None = None
    ) -> Batch:
        """The transitions that a sampler of your own chose, read as `sample` reads them.

        A row's serial number counts the rows that were added to its stream before it. `stream`
        is a number, or an array that broadcasts with `serials`.
        """
        serials, streams = integers("serials", serials), integers("stream", self._named(stream))
        with self._handle.lock():
            return lookup.by_serial(self._handle, serials, streams, fields)

    def bounds(self) -> tuple[Int64s, Int64s]:
        """For each stream, the serial numbers of its oldest row and of the next to be added."""
        with self._handle.lock():
            return self._handle.store.state.bounds()

    def locate(self, ids: Any) -> tuple[Int64s, Int64s]:
        """The serial number and the stream of each id, held or not. Both are -1 for padding."""
        return serials_and_streams(self._ids.resolve(ids))

    def stats(self) -> dict[str, Any]:
        """Counts and sizes, in plain numbers. It reads the episode log, but few steps."""
        with self._handle.lock():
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
                **episode_stats(store.reader),
                "ignored_updates": store.state.header.item(IGNORED_UPDATES),
                "disk_bytes": system.disk_usage(store.folder),
                "memory_bytes": store.budget.total,
            }

    def clear(self, stream: int | None = None, *, before: int | None = None) -> None:
        """Drop the transitions of one stream or of all, and give their disk space back.

        With `before`, only a stream's rows of lower serial numbers go. It waits for a sync.
        """
        if before is not None:
            stream, before = self._named(stream), whole_number("before", before)
        cleared = np.arange(self._streams) if stream is None else np.array([self._stream(stream)])
        with self._handle.lock():
            writer = self._handle.store.require_writable()
            if writer and before is not None:
                writer.clear_before(cleared.item(), before)
            elif writer:
                writer.clear(cleared)

    def flush(self) -> None:
        """Wait until every transition, and the random state, would survive a power loss."""
        self._handle.flush()

    def close(self) -> None:
        """Flush, and let go of the folder. Batches stay valid. Closing twice is harmless."""
        self._handle.close()

    def __enter__(self) -> "ReplayBuffer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle is a handle to the same folder, and holds no rows."""
        store = self._handle.store
        return _reopen, (str(self.path), store.writable, store.budget.total, store.manifest.lineage)

    def __repr__(self) -> str:
        return f"ReplayBuffer({str(self.path)!r}, {self._capacity}, streams={self._streams})"

    def _add_rows(self, fields: dict[str, Any], streams: int | Int64s) -> Int64s:
        rows = row_count(fields) if isinstance(streams, int) else len(streams)
        flags, priorities = pop_marks(fields, (rows,), self._alpha)
        with self._handle.lock():
            store = self._handle.store
            if store.require_writable() is None and rows == 0:
                return np.empty(0, np.int64)
            writer = store.writer or self._first_writer(fields, rows)
            if priorities is None:
                priorities = np.zeros(rows, np.int64)
                if self._alpha is not None:
                    priorities[:] = self._priorities().default(np.atleast_1d(streams))
            return self._ids.issue(writer.add_fields(fields, flags, priorities, streams))

    def _first_writer(self, fields: dict[str, Any], rows: int | None) -> Writer:
        store = self._handle.store
        if writer := store.require_writable():
            return writer
        writer = store.set_schema(first_schema(fields, rows, store.require_in_place()))
        assert writer is not None
        return writer

    def _priorities(self) -> Priorities:
        priorities = self._handle.sampler().priorities
        assert priorities is not None
        return priorities

    def _named(self, stream: Any) -> Any:
        if stream is None and self._streams > 1:
            raise ArgumentError(f"the buffer has {self._streams} streams; say which with stream=")
        return 0 if stream is None else stream

    def _stream(self, stream: Any) -> int:
        return whole_number("stream", stream, 0, self._streams - 1)

    def _stream_or_all(self, stream: Any) -> int:
        return -1 if stream is None else self._stream(stream)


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


def _reopen(path: str, writable: bool, memory: int | None, lineage: str) -> ReplayBuffer:
    """Pickles name this function, so it must stay where and as it is."""
    store = Store(Path(path), Budget(memory), writable=writable)
    if store.manifest.lineage != lineage:
        store.close()
        raise FormatError(f"{path} now holds another buffer than the one that was pickled")
    buffer = ReplayBuffer.__new__(ReplayBuffer)
    buffer._adopt(store, None, is_copy=True)
    return buffer
