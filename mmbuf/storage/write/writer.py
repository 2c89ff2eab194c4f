"""Adding transitions to the streams that a handle has claimed, and making room for them."""

import errno
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from ...errors import BusyError, DiskError, disk_errors, stated
from ...fields import trees
from ...fields.values import Array, Batch, Int64s
from ..blocks import Blocks
from ..files.episode_attributes import EpisodeAttributes, key_of
from ..files.locks import GATE, STREAMS, UPDATES, Locks
from ..files.state import CLAIMED
from ..format.layout import MANY_STREAMS, waiting_allowance
from ..kernels.append import (
    CURSORS,
    HEAD,
    LAST_LINK,
    LAST_RECORDS,
    RESERVED,
    WANTED,
    WriteState,
    append,
    expect_rows,
)
from ..kernels.jit import bound
from ..kernels.records import what_follows, write_from
from ..kernels.tables import (
    CHECKSUM,
    CLOSED_EPISODE,
    COMMITTED,
    DURABLE,
    DURABLE_EPISODES,
    EPISODES,
    EPISODES_RECLAIMED,
    NO_ROOM,
    NOTHING,
    OK,
    OPEN_EPISODE,
    RECLAIMED_BEFORE,
    RECOVERY_COUNT,
    STEP_LOG,
    STREAM_SHIFT,
    UNKNOWN_BLOCK,
)
from ..priorities import Priorities
from ..read.episodes import first_episodes
from ..read.extents import LiveExtents, live_extents
from ..read.reader import Projection, Reader
from ..recovery import repair
from .flusher import Flusher
from .rows import checked_rows
from .stage import ShiftWatch, Stage, end_flag_table
from .updates import Updater
from .variable import VariableStage

_WEIGH_EVERY_BYTES = 256 * 1024
_UNSYNCED_BYTES = 2 * 10**9  # as added. Opening after a crash has to verify them.
# Of what may wait for a sync, the share at which one starts in the background.
_WAKING_SHARE = 0.4


class Writer:
    """Not thread-safe. A stream is claimed when a row is first added to it."""

    def __init__(self, reader: Reader, locks: Locks, priorities: Priorities | None) -> None:
        self._priorities, self._alpha = priorities, priorities.alpha if priorities else None
        self._files, self._reader, self._locks = (files := reader.files), reader, locks
        self._state, self._view = files.state, files.view
        self._layout = layout = files.layout
        self._is_claimed = np.zeros(layout.streams, bool)
        self.blocks = Blocks(files, locks)
        self.flusher = Flusher(files, locks, self.blocks, self._is_claimed)
        self._unweighed_bytes = 0  # reserved since the waiting rows were last counted
        self._watch = ShiftWatch(layout)
        self._stage = stage = Stage(layout, self._alpha)
        self._variable = None if layout.byte_log is None else VariableStage(reader, stage)
        self.updater = None if layout.values_log is None else Updater(reader, locks)
        self._run_rows = min(stage.rows, layout.waiting_rows)  # of one stream
        self._row_records = np.array(
            [log.row_records * (log.kind != "bytes") for log in layout.logs]
        )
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
        self._kernel = bound(append, self._view, self._write_state, 0, 0, 0, False)
        # One element of a memoryview takes a third of the time that one of an array does.
        arrays = self._is_claimed, self._write_state.streams, self._write_state.ids
        self._elements = tuple(array.data for array in arrays)

    def add(self, fields: dict[str, Any], stream: int) -> int:
        """Check and append one transition, and return its stored id."""
        if self._variable is not None:
            return int(self._add_in_pieces(self._checked(fields, ()), 1, stream)[0])
        if not self._stage.put(fields) and self._priorities is not None:
            self._stage.priorities[0] = self._priorities.default(np.array([stream]))
        is_claimed, streams, ids = self._elements
        if not is_claimed[stream]:
            self.claim(np.array([stream]))
        streams[0] = stream
        self._append(1, 1)
        return ids[0]

    def add_rows(self, fields: dict[str, Any], rows: int, streams: int | Int64s) -> Int64s:
        """Append rows to one stream, or a row to each of several, unless any is refused.

        Returns their stored ids.
        """
        if 0 < rows <= self._most_rows(streams) and self._variable is None:  # Staging checks them.
            return self._add_piece(fields, rows, streams, 0).copy()
        return self._add_in_pieces(self._checked(fields, (rows,)), rows, streams)

    def add_arrays(
        self,
        stream: int,
        arrays: Sequence[Array],
        first: Array,
        has_next: Array,
        priorities: Array | None,
    ) -> None:
        """Append an array for each leaf, as an archive gives them. A priority defaults to 1.

        The archive has found its own breaks, so no row that is not `first` is taken for one.
        """
        fields = trees.fill(self._layout.schema.template, arrays)
        fields |= {"_first": first, "_has_next": has_next}
        if self._alpha is not None:
            fields["_priority"] = np.ones(len(first)) if priorities is None else priorities
        if self._variable is not None:
            fields = self._checked(fields, first.shape)
        if len(first) and not first[0] and self._state.view[stream, EPISODES] == 0:
            self.number_episodes_from(np.array([stream]), np.array([1]))  # The cut-off one is 0.
        self._add_in_pieces(fields, len(first), stream, finds_breaks=False)

    def number_episodes_from(self, streams: Int64s, numbers: Int64s) -> None:
        """In a new buffer, number the next episode of those streams that have no rows yet."""
        counters = self._state.counters
        self._require_claims(streams)
        is_empty = counters[streams, COMMITTED] == counters[streams, RECLAIMED_BEFORE]
        streams, numbers, log = streams[is_empty], numbers[is_empty], self._layout.episode_log
        with self.flusher.lock:
            for column in (EPISODES, DURABLE_EPISODES, EPISODES_RECLAIMED):
                counters[streams, column] = numbers
            self._write_state.cursors[streams, log] = numbers[:, np.newaxis]
            self.blocks.tails[streams, log] = numbers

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
        with disk_errors(self._files.folder), self.flusher.lock:
            self.flusher.flush()
            ends, episodes = counters[streams, COMMITTED], counters[streams, EPISODES]
            try:
                reclaiming = partial(self._state.reclaim_before, streams, ends, episodes)
                self._locks.unless_leased(reclaiming, patient=True)
                self._state.note_clearing()
                self._files.sync_state()
                self.blocks.reclaim(live_extents(self._reader, streams, ends, episodes))
                EpisodeAttributes(self._files.folder).forget_before(key_of(streams, episodes))
                self._state.mark_closed(streams)
            finally:  # If still marked as claimed, they are repaired by whoever claims them next.
                self._disclaim(streams)

    def clear_before(self, stream: int, serial: int) -> None:
        """Drop a stream's rows before a serial number, in the way that evicted ones are freed."""
        streams, least = np.array([stream]), np.zeros(self._layout.streams, np.int64)
        self.claim(streams)
        if serial >= self._state.view[stream, COMMITTED]:
            self.clear(streams)
            return
        least[stream] = serial
        with disk_errors(self._files.folder):
            self.flusher.flush(patient=True, least=least)
        self._state.note_clearing()

    def clear_since(self, stream: int, serial: int) -> int:
        """Drop a stream's rows from a serial number on, as recovery drops those that are not whole.

        Returns how many there were, and leaves the stream unclaimed.
        """
        streams, counters = np.array([stream]), self._state.counters[stream]
        self.claim(streams)
        if serial >= counters[COMMITTED]:
            return 0
        with disk_errors(self._files.folder), self.flusher.lock:
            self.flusher.flush(patient=True)  # or evicted rows would come back
            ends, heads = np.array([max(serial, counters[RECLAIMED_BEFORE])]), counters[[EPISODES]]
            episodes = first_episodes(self._reader, streams, ends, heads)
            dropped = int(counters[COMMITTED] - ends[0])
            try:
                cut = partial(self._cut, stream, int(ends[0]), int(episodes[0]))
                self._locks.unless_leased(partial(self._locks.run, UPDATES, cut), patient=True)
                self._files.sync_state()
                attributes = EpisodeAttributes(self._files.folder)
                attributes.drop_from(key_of(streams, episodes), int(heads[0] - episodes[0]))
                found = live_extents(self._reader, streams, ends, episodes)
                self.blocks.adopt(found)
                self.blocks.reclaim(found)
                self._state.mark_closed(streams)
            finally:
                self._disclaim(streams)
        return dropped

    def _cut(self, stream: int, end: int, episodes: int) -> None:
        """Recovery can finish this from any step."""
        counters = self._state.counters[stream]
        counters[DURABLE_EPISODES] = episodes
        counters[DURABLE] = end
        counters[RECOVERY_COUNT] += 1
        counters[COMMITTED] = end
        counters[EPISODES] = episodes
        self._state.note_drop()

    def flush(self) -> None:
        """Make every handle's rows and updates durable."""
        self.flusher.flush(everything=True)
        if self.updater is not None:
            self.updater.flush()

    def drain(self) -> None:
        """Write out the claimed streams' tails. Safe inside any call."""
        self._files.drain(np.flatnonzero(self._is_claimed))

    def finish(self) -> None:
        """Flush, and mark the claimed streams as closed in good order."""
        self.flusher.stop()
        self.flush()
        streams = np.flatnonzero(self._is_claimed)
        evicted = key_of(streams, self._state.view[streams, EPISODES_RECLAIMED] - 1)
        EpisodeAttributes(self._files.folder).forget_before(evicted)
        self._state.mark_closed(streams)
        self.disclaim_all()

    def disclaim_all(self) -> None:
        self._disclaim(np.flatnonzero(self._is_claimed))

    def _claim(self, streams: Int64s) -> None:
        try:
            for stream in streams.tolist():
                if not self._locks.take(STREAMS + stream):
                    raise stated(
                        BusyError,
                        "another handle is writing to stream {stream}; close it first",
                        errno=errno.EWOULDBLOCK,
                        folder=self._files.folder,
                        stream=stream,
                    )
            is_lost = (self._state.view[streams, CHECKSUM] == CLAIMED).any()
            with self.flusher.lock if is_lost else nullcontext():
                self._adopt(repair.resume(self._reader, self.blocks, streams))
            self._state.counters[streams, CHECKSUM] = CLAIMED
        except BaseException:
            self._disclaim(streams)
            raise
        self._is_claimed[streams] = True

    def _require_claims(self, streams: int | Int64s) -> None:
        if np.count_nonzero(~self._is_claimed[streams]):
            self.claim(np.atleast_1d(streams))

    def _checked(self, fields: dict[str, Any], lead: tuple[int, ...]) -> Batch:
        return checked_rows(fields, lead, self._layout.schema, self._layout.encodings, self._alpha)

    def _most_rows(self, streams: int | Int64s) -> int:
        return self._run_rows if isinstance(streams, int) else self._stage.rows

    def _add_in_pieces(
        self, arrays: Batch, rows: int, streams: int | Int64s, finds_breaks: bool = True
    ) -> Int64s:
        ids, default = np.empty(rows, np.int64), None
        if rows:
            self._require_claims(streams)
        if self._priorities is not None and "_priority" not in arrays:
            default = self._priorities.default(np.atleast_1d(streams))
        most = self._most_rows(streams)
        pieces: Iterable[slice] = (slice(at, min(at + most, rows)) for at in range(0, rows, most))
        for piece in pieces if self._variable is None else self._variable.pieces(arrays, most):
            own = streams if isinstance(streams, int) else streams[piece]
            fields = trees.rows_of(arrays, piece)
            count = piece.stop - piece.start
            ids[piece] = self._add_piece(fields, count, own, piece.start, default, finds_breaks)
        return ids

    def _add_piece(
        self,
        fields: dict[str, Any],
        rows: int,
        streams: int | Int64s,
        stored: int,
        default: int | None = None,
        finds_breaks: bool = True,
    ) -> Int64s:
        """Rows that fit the stage, after `stored` others. The next call reuses the ids' memory."""
        if not self._stage.put(fields, rows) and self._priorities is not None:
            default = default or self._priorities.default(np.atleast_1d(streams))
            self._stage.priorities[:rows] = default
        if not finds_breaks:
            self._stage.cancel_breaks(rows)
        self._require_claims(streams)
        if self._variable is not None:
            with disk_errors(self._files.folder):
                self._write_variable(self._variable, fields, np.atleast_1d(streams))
        if isinstance(streams, int):
            self._write_state.streams[0] = streams
            self._append(1, rows, stored)
        else:
            self._write_state.streams[:rows] = streams
            if rows >= MANY_STREAMS:
                with suppress(DiskError):  # The append meets the same fault.
                    self._files.drain(self._write_state.streams[:rows], only_full=True)
            self._append(rows, 1, stored)
        return self._write_state.ids[:rows]

    def _write_variable(self, stage: VariableStage, fields: Batch, streams: Int64s) -> None:
        """Before their rows, which commit them. If those fail, the bytes stay as a gap."""
        cursors = self._write_state.cursors[:, -1]
        runs = stage.put(fields, streams, heads := cursors[streams, HEAD])
        cursors[streams, WANTED] = heads + list(map(len, runs))
        if (cursors[streams, WANTED] > cursors[streams, RESERVED]).any():
            self._make_room(streams)
        for stream, head, run in zip(streams.tolist(), heads.tolist(), runs, strict=True):
            source = np.frombuffer(run, np.uint8)
            self._files.run(write_from, self._layout.byte_log, stream, head, source)
        cursors[streams, HEAD] = cursors[streams, WANTED]

    def _disclaim(self, streams: Int64s) -> None:
        self._is_claimed[streams] = False
        for stream in streams.tolist():
            self._locks.drop(STREAMS + stream)

    def _adopt(self, found: LiveExtents) -> None:
        writer, streams, ends = self._write_state, found.streams, found.heads[:, STEP_LOG]
        self.blocks.adopt(found)
        writer.cursors[streams] = found.heads[:, :, np.newaxis]
        writer.follows[streams], writer.returns[streams] = NOTHING, np.nan
        held = found.tails[:, STEP_LOG] < ends
        streams, newest = streams[held], streams[held] << STREAM_SHIFT | ends[held] - 1
        flags, steps = self._reader.read(
            newest, Projection(self._layout, [], flags=True, steps=True)
        )
        # Only a next observation can show that an episode goes on after reopening.
        shows_breaks = self._variable is not None and self._variable.shows_breaks
        shows_breaks |= bool(self._view.logs["is_observation"].any())
        least = OPEN_EPISODE if shows_breaks else CLOSED_EPISODE
        writer.follows[streams] = [max(least, what_follows(each)) for each in flags.tolist()]
        for number in self._layout.frame_logs:
            links, cursors = self._layout.links(number, steps), writer.cursors[:, number]
            cursors[streams, LAST_LINK], cursors[streams, LAST_RECORDS] = links.words, links.records

    def _append(self, runs: int, rows: int, stored: int = 0) -> None:
        """Append the stage, as `runs` of `rows` rows, each for one stream."""
        status, run = self._kernel(self._view, self._write_state, 0, runs, rows, False)
        freed_at = known = -1
        while status != OK:
            stream = int(self._write_state.streams[run])
            try:
                with disk_errors(self._files.folder):
                    if status == NO_ROOM:
                        self._make_room(self._expecting(run, runs))
                    elif status == -errno.ENOSPC and freed_at < run:  # where none can be reserved
                        freed_at = run
                        self.flusher.flush()
                    elif status == UNKNOWN_BLOCK and self._files.refresh(known):
                        known = self._files.known_blocks  # Another handle's table had grown.
                    else:
                        raise self._files.fault(status, "the end of stream {stream}", stream=stream)
            except DiskError as error:
                if stored + run:
                    error.strerror = f"{error.strerror}, after storing {stored + run:,} of the rows"
                raise
            arguments = run, runs, rows, status == NO_ROOM
            status, run = self._kernel(self._view, self._write_state, *arguments)
        if self._watch.is_watching:
            self._watch.see(self._stage.steps[: runs * rows])

    def _expecting(self, run: int, runs: int) -> Int64s:
        """The streams from a run on that may lack room. Each later one has one row to come."""
        streams, cursors = self._write_state.streams[run:runs], self._write_state.cursors
        if len(streams) == 1:
            return streams
        short = streams.copy()
        return short[: 1 + expect_rows(cursors, streams[1:], self._row_records, short[1:])]

    def _make_room(self, streams: Int64s) -> None:
        """Reserve up to the streams' WANTED cursors, once enough evicted rows have been freed."""
        self._files.require_sound()
        wanted, layout = self._write_state.cursors[streams, :, WANTED], self._layout
        ends = wanted[:, STEP_LOG]
        if ends.max() >= (serials := self._state.ids.serials) - layout.waiting_rows:
            template = "stream {stream} has used up its {serials:,} serial numbers"
            raise stated(DiskError, template, stream=int(streams[ends.argmax()]), serials=serials)
        evicted = int((ends - self.blocks.tails[streams, STEP_LOG]).max()) - layout.stream_rows
        waiting, unsynced = self._weigh()
        waiting = max(waiting, evicted / layout.waiting_rows)
        if evicted > layout.most_rows - layout.stream_rows:
            self.flusher.flush(patient=True)
        elif max(waiting, unsynced) > _WAKING_SHARE:
            waiting *= not self._locks.is_leased()
            if max(waiting, unsynced) > 1:
                self.flusher.catch_up()
            elif max(waiting, unsynced) > _WAKING_SHARE:
                self.flusher.wake()
        try:
            self._reserve(streams, wanted)
        except OSError:  # Evicted rows may hold the space that is lacking.
            self.flusher.flush()
            self._reserve(streams, wanted)

    def _reserve(self, streams: Int64s, wanted: Int64s) -> None:
        self.blocks.widen(streams, wanted)
        cursors = self._write_state.cursors[streams]
        starts = np.maximum(cursors[..., HEAD], cursors[..., RESERVED])
        is_short = wanted > starts
        for number in np.flatnonzero(is_short.any(axis=0)).tolist():
            some = is_short[:, number]
            own, start = streams[some], starts[some, number]
            reserved = self.blocks.reserve(number, own, start, wanted[some, number])
            self._write_state.cursors[own, number, RESERVED] = reserved
            size = self._layout.logs[number].record_bytes
            self._unweighed_bytes += int((reserved - start).sum()) * size

    def _weigh(self) -> tuple[float, float]:
        """The evicted rows and the unsynced ones, each as a share of what is allowed."""
        if self._unweighed_bytes < _WEIGH_EVERY_BYTES:  # What follows looks at every stream.
            return 0, 0
        self._unweighed_bytes = 0
        layout, counters, streams = self._layout, self._state.view, np.flatnonzero(self._is_claimed)
        ends, tails = counters[streams, COMMITTED], self.blocks.tails
        unsynced = int((ends - counters[streams, DURABLE]).sum())
        held = ends - tails[streams, STEP_LOG]
        live, row_bytes = int(np.minimum(held, layout.stream_rows).sum()), layout.row_bytes
        if layout.byte_log is not None:
            sizes = self._write_state.cursors[streams, -1, HEAD] - tails[streams, -1]
            row_bytes += int(sizes.sum() // max(1, held.sum()))
        waiting = (int(held.sum()) - live) / waiting_allowance(row_bytes, live, len(streams))
        return waiting, unsynced * row_bytes / _UNSYNCED_BYTES
