"""Adding transitions to the streams that a handle has claimed, and making room for them."""

import errno
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from ...errors import BusyError, DiskError, disk_errors
from ...fields.values import Array, Bytes, Int64s
from ..files.blocks import Blocks
from ..files.locks import GATE, STREAMS, Locks
from ..files.state import CLAIMED
from ..format.layout import waiting_allowance
from ..format.links import ShiftWatch, links_of
from ..kernels.append import append
from ..kernels.jit import bound
from ..kernels.tables import CHECKSUM, COMMITTED, DURABLE, EPISODES, NO_ROOM, OK, STREAM_SHIFT
from ..kernels.write_state import (
    CLOSED_EPISODE,
    CURSORS,
    HEAD,
    LAST_LINK,
    LAST_RECORDS,
    NOTHING,
    OPEN_EPISODE,
    RESERVED,
    WANTED,
    WriteState,
    what_follows,
)
from ..priorities import encode
from ..read.reader import Projection, Reader
from ..recovery import repair
from ..recovery.extents import LiveExtents, live_extents
from .flusher import Flusher
from .stage import Stage, checked_arrays, end_flag_table, staged_flags

_WEIGH_EVERY_BYTES = 256 * 1024
_UNSYNCED_BYTES = 2 * 10**9  # as added. Opening after a crash has to verify them.
# Of what may wait for a sync, the share at which one starts in the background.
_WAKING_SHARE = 0.4


class Writer:
    """Not thread-safe. A stream is claimed when a row is first added to it.

    A priority is a `PRIORITY` record as an int64, and is ignored if the buffer keeps none.
    """

    def __init__(self, reader: Reader, locks: Locks, alpha: float | None) -> None:
        self._alpha = alpha
        self._files, self._reader, self._locks = (files := reader.files), reader, locks
        self._state, self._view = files.state, files.view
        self._layout = layout = files.layout
        self.schema, self.encodings = layout.schema, layout.encodings
        self._is_claimed = np.zeros(layout.streams, bool)
        self.blocks = Blocks(files, locks)
        self.flusher = Flusher(files, locks, self.blocks, self._is_claimed)
        self._unweighed_bytes = 0  # reserved since the waiting rows were last counted
        self._watch = ShiftWatch(layout)
        self._stage = stage = Stage(layout)
        self._write_state = WriteState(
            stage.memory,
            stage.starts,
            end_flag_table(layout),
            np.zeros((layout.streams, len(layout.logs), CURSORS), np.int64),
            np.full(layout.streams, NOTHING, np.uint8),
            np.full(layout.streams, np.nan),
            stage.rewards,
            np.zeros(stage.rows, np.int64),
            np.zeros(stage.rows, np.int64),
            np.zeros((len(layout.logs), 2 * max(log.parts for log in layout.logs)), np.int64),
        )
        self._kernel = bound(append, self._view, self._write_state, 0, 0, 0)
        # One element of a memoryview takes a third of the time that one of an array does.
        arrays = self._is_claimed, stage.flags, self._write_state.streams, self._write_state.ids
        self._views = tuple(array.data for array in arrays)

    def add(self, fields: dict[str, Any], flags: int, priority: int, stream: int) -> int:
        """Check and append one transition, and return its id."""
        self._stage.put(fields)
        is_claimed, own_flags, streams, ids = self._views
        if not is_claimed[stream]:
            self.claim(np.array([stream]))
        own_flags[0], streams[0] = flags, stream
        if priority:  # A record is never zero, so zero means that the buffer keeps none.
            self._stage.priorities[0] = priority
        if self._kernel(self._view, self._write_state, 0, 1, 1)[0] != OK:
            self._append(1, 1)
        if self._watch.is_watching:
            self._watch.see(self._stage.steps[:1])
        return ids[0]

    def add_fields(
        self, fields: dict[str, Any], flags: Bytes, priorities: Int64s, streams: int | Int64s
    ) -> Int64s:
        """Check all the rows, and then do as `add_rows` does. The next call may reuse the ids."""
        if not 0 < len(flags) <= self._stage.rows:
            arrays = checked_arrays(self.encodings, self.schema.flatten(fields), len(flags))
            return self.add_rows(arrays, flags, priorities, streams)
        self._stage.put(fields, len(flags))
        self._require_claims(streams)
        return self._add_staged(flags, priorities, streams)

    def add_arrays(
        self,
        stream: int,
        arrays: Sequence[Array],
        first: Array,
        has_next: Array,
        priorities: Array | None,
    ) -> None:
        """Append an array for each leaf, as an archive gives them. A priority defaults to 1."""
        priorities = np.ones(len(first)) if priorities is None else priorities.astype(np.float64)
        flags = staged_flags(first.shape, first, has_next)
        self.add_rows(arrays, flags, encode(priorities, self._alpha or 0), stream)

    def add_rows(
        self, arrays: Sequence[Array], flags: Bytes, priorities: Int64s, streams: int | Int64s
    ) -> Int64s:
        """Append checked arrays to one stream, or a row to each of several. Returns the ids."""
        ids = np.empty(len(flags), np.int64)
        if len(ids):
            self._require_claims(streams)
        for start in range(0, len(ids), self._stage.rows):
            rows = slice(start, min(start + self._stage.rows, len(ids)))
            self._stage.put_many(arrays, rows.start, rows.stop)
            own = streams if isinstance(streams, int) else streams[rows]
            ids[rows] = self._add_staged(flags[rows], priorities[rows], own, start)
        return ids

    def claim(self, streams: Int64s) -> None:
        """Become the writer of all of these streams, or of no more than before."""
        with disk_errors(self._files.folder):
            self._files.require_undeleted()
            self._locks.run(GATE, self._claim, streams[~self._is_claimed[streams]])
        self.flusher.start()

    def clear(self, streams: Int64s) -> None:
        """Drop the streams' rows, free their blocks, and leave them unclaimed."""
        self.claim(streams)
        counters = self._state.counters
        with disk_errors(self._files.folder), self.flusher.turn:
            self.flusher.flush()
            ends, episodes = counters[streams, COMMITTED], counters[streams, EPISODES]
            try:
                raising = partial(self._state.raise_floors, streams, ends, episodes)
                self._locks.unless_leased(raising, patient=True)
                self._state.note_clearing()
                self._files.sync_state()
                self.blocks.reclaim(live_extents(self._reader, streams, ends, episodes))
                self._state.mark_closed(streams)
            finally:  # Unsealed, they are repaired by whoever claims them next.
                self._disclaim(streams)

    def clear_before(self, stream: int, serial: int) -> None:
        """Drop a stream's rows before a position, in the way that evicted ones are freed."""
        streams, least = np.array([stream]), np.zeros(self._layout.streams, np.int64)
        self.claim(streams)
        if serial >= self._state.view[stream, COMMITTED]:
            self.clear(streams)
            return
        least[stream] = serial
        with disk_errors(self._files.folder):
            self.flusher.flush(patient=True, least=least)
        self._state.note_clearing()

    def finish(self) -> None:
        """Flush, and mark the claimed streams as closed in good order."""
        self.flusher.stop()
        self.flusher.flush(everything=True)
        self._state.mark_closed(np.flatnonzero(self._is_claimed))
        self._disclaim(np.flatnonzero(self._is_claimed))

    def _claim(self, streams: Int64s) -> None:
        try:
            for stream in streams.tolist():
                if not self._locks.take(STREAMS + stream):
                    why = f"another handle is writing to stream {stream}; close it first"
                    raise BusyError(errno.EWOULDBLOCK, why, str(self._files.folder))
            is_lost = (self._state.view[streams, CHECKSUM] == CLAIMED).any()
            with self.flusher.turn if is_lost else nullcontext():
                self._adopt(repair.resume(self._reader, self.blocks, streams))
            self._state.counters[streams, CHECKSUM] = CLAIMED
        except BaseException:
            self._disclaim(streams)
            raise
        self._is_claimed[streams] = True

    def _require_claims(self, streams: int | Int64s) -> None:
        if np.count_nonzero(~self._is_claimed[streams]):
            self.claim(np.atleast_1d(streams))

    def _add_staged(
        self, flags: Bytes, priorities: Int64s, streams: int | Int64s, stored: int = 0
    ) -> Int64s:
        """Returns the ids, in memory that the next call reuses."""
        stage, writer, count = self._stage, self._write_state, len(flags)
        stage.flags[:count], stage.priorities[:count] = flags, priorities
        if isinstance(streams, int):
            writer.streams[0] = streams
            self._append(1, count, stored)
        else:
            writer.streams[:count] = streams
            self._append(count, 1, stored)
        if self._watch.is_watching:
            self._watch.see(stage.steps[:count])
        return writer.ids[:count]

    def _disclaim(self, streams: Int64s) -> None:
        self._is_claimed[streams] = False
        for stream in streams.tolist():
            self._locks.drop(STREAMS + stream)

    def _adopt(self, found: LiveExtents) -> None:
        writer, streams, ends = self._write_state, found.streams, found.heads[:, 0]
        self.blocks.adopt(found)
        writer.cursors[streams] = found.heads[:, :, np.newaxis]
        writer.follows[streams], writer.returns[streams] = NOTHING, np.nan
        held = found.tails[:, 0] < ends
        streams, newest = streams[held], streams[held] << STREAM_SHIFT | ends[held] - 1
        flags, steps = self._reader.read(
            newest, Projection(self._layout, [], flags=True, steps=True)
        )
        # Only a next observation can show that an episode goes on after reopening.
        least = OPEN_EPISODE if self._view.logs["is_observation"].any() else CLOSED_EPISODE
        writer.follows[streams] = [max(least, what_follows(each)) for each in flags.tolist()]
        for number in range(1, self._layout.episode_log):
            links, cursors = links_of(self._layout, number, steps), writer.cursors[:, number]
            cursors[streams, LAST_LINK], cursors[streams, LAST_RECORDS] = links.words, links.records

    def _append(self, runs: int, rows: int, stored: int = 0) -> None:
        run, freed_at = 0, -1
        while True:
            status, run = self._kernel(self._view, self._write_state, run, runs, rows)
            if status == OK:
                return
            stream = int(self._write_state.streams[run])
            try:
                with disk_errors(self._files.folder):
                    if status == NO_ROOM:
                        self._make_room(stream)
                    elif status == -errno.ENOSPC and freed_at < run:  # where none can be reserved
                        freed_at = run
                        self.flusher.flush()
                    else:
                        raise self._files.fault(status, f"the end of stream {stream}")
            except DiskError as error:
                if stored + run:
                    error.strerror = f"{error.strerror}, after storing {stored + run:,} of the rows"
                raise

    def _make_room(self, stream: int) -> None:
        self._files.require_sound()
        cursors, layout = self._write_state.cursors[stream].tolist(), self._layout
        wanted = [cursor[WANTED] for cursor in cursors]
        if wanted[0] >= (serials := self._state.ids.serials) - layout.waiting_rows:
            raise DiskError(f"stream {stream} has used up its {serials:,} positions")
        evicted = wanted[0] - int(self.blocks.tails[stream, 0]) - layout.stream_rows
        waiting, unsynced = self._weigh()
        waiting = max(waiting, evicted / layout.waiting_rows)
        if evicted > layout.most_rows - layout.stream_rows or not self.blocks.fits(stream, wanted):
            self.flusher.flush(patient=True)
        elif max(waiting, unsynced) > _WAKING_SHARE:
            waiting *= not self._locks.is_leased()
            if max(waiting, unsynced) > 1:
                self.flusher.catch_up()
            elif max(waiting, unsynced) > _WAKING_SHARE:
                self.flusher.wake()
        try:
            self._reserve(stream, cursors)
        except OSError:  # Evicted rows may hold the space that is lacking.
            self.flusher.flush()
            self._reserve(stream, cursors)

    def _reserve(self, stream: int, cursors: list[list[int]]) -> None:
        for number, cursor in enumerate(cursors):
            if cursor[WANTED] > cursor[RESERVED]:
                start = max(cursor[HEAD], cursor[RESERVED])
                reserved = self.blocks.reserve(number, stream, start, cursor[WANTED])
                self._write_state.cursors[stream, number, RESERVED] = reserved
                self._unweighed_bytes += (reserved - start) * self._layout.logs[number].record_bytes

    def _weigh(self) -> tuple[float, float]:
        """The evicted rows and the unsynced ones, each as a share of what is allowed."""
        if self._unweighed_bytes < _WEIGH_EVERY_BYTES:  # What follows looks at every stream.
            return 0, 0
        self._unweighed_bytes = 0
        layout, counters = self._layout, self._state.view[self._is_claimed]
        unsynced = int((counters[:, COMMITTED] - counters[:, DURABLE]).sum())
        held = counters[:, COMMITTED] - self.blocks.tails[self._is_claimed, 0]
        live = int(np.minimum(held, layout.stream_rows).sum())
        waiting = (int(held.sum()) - live) / waiting_allowance(layout.row_bytes, live)
        return waiting, unsynced * layout.row_bytes / _UNSYNCED_BYTES
