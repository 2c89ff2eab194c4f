"""Adding transitions, making them durable, and reusing the space of evicted ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import DiskError, disk_errors
from ..values import Array
from .blocks import Blocks
from .episodes import first_episodes
from .files import Files
from .kernels.append import append
from .kernels.jit import bound
from .kernels.pen import (
    CLOSED_EPISODE,
    CURSORS,
    HEAD,
    LAST_LINK,
    LAST_RECORDS,
    NOTHING,
    OPEN_EPISODE,
    RESERVED,
    WANTED,
    Pen,
    what_follows,
)
from .kernels.tables import (
    COMMITTED,
    DURABLE,
    DURABLE_EPISODES,
    EPISODE_FLOOR,
    EPISODES,
    FLOOR,
    NO_ROOM,
    OK,
    POSITION_MASK,
    STREAM_SHIFT,
    Bytes,
    Int64s,
)
from .layout import waiting_allowance
from .links import ShiftWatch, links_of
from .reader import Columns, Reader
from .recovery import record_numbers
from .stage import Stage, end_flag_table

_NO_STREAMS = np.empty(0, np.int64)
_WEIGH_EVERY_BYTES = 512 * 1024
_UNSYNCED_BYTES = 2 * 10**9  # as added. Opening after a crash has to verify them.


class Writer:
    """Not thread-safe. `tails` and `heads` are from `recovery.survey`.

    A priority is a `PRIORITY` record as an int64, and is ignored if the buffer keeps none.
    """

    def __init__(self, files: Files, reader: Reader, tails: Int64s, heads: Int64s) -> None:
        self._files, self._reader, self._state, self._disk = files, reader, files.state, files.disk
        self._layout = layout = files.layout
        self.schema, self.forms = layout.schema, layout.forms
        self._blocks = [Blocks(files, number, tails, heads) for number in range(len(layout.logs))]
        self._unweighed_bytes = 0  # reserved since the waiting rows were last counted
        self._watch = ShiftWatch(layout)
        self._stage = stage = Stage(layout)
        self._pen = Pen(
            stage.memory,
            stage.starts,
            end_flag_table(layout),
            np.repeat(heads[:, :, np.newaxis], CURSORS, axis=2),
            np.full(layout.streams, NOTHING, np.uint8),
            np.full(layout.streams, np.nan),
            stage.rewards,
            np.zeros(stage.rows, np.int64),
            np.zeros(stage.rows, np.int64),
        )
        self._resume(tails[:, 0], heads[:, 0])
        self._kernel = bound(append, self._disk, self._pen, 0, 0, 0)

    def add(self, values: Sequence[Any], flags: int, priority: int, stream: int) -> int:
        """Check and append one transition, and return its id."""
        stage, pen = self._stage, self._pen
        stage.put_one(values)
        stage.flags[0], pen.streams[0] = flags, stream
        stage.priorities[0] = priority
        status, _ = self._kernel(self._disk, pen, 0, 1, 1)
        if status != OK:
            self._append(1, 1)
        if self._watch.is_watching:
            self._watch.see(stage.steps[:1], stacklevel=3)
        row_id: int = pen.ids.item(0)
        return row_id

    def add_rows(
        self, arrays: Sequence[Array], flags: Bytes, priorities: Int64s, streams: int | Int64s
    ) -> Int64s:
        """Append checked arrays to one stream, or a row to each of several. Returns the ids."""
        stage, pen = self._stage, self._pen
        ids = np.empty(len(flags), np.int64)
        for start in range(0, len(ids), stage.rows):
            stop = min(start + stage.rows, len(ids))
            count = stop - start
            stage.put_many(arrays, start, stop)
            stage.flags[:count], stage.priorities[:count] = (
                flags[start:stop],
                priorities[start:stop],
            )
            if isinstance(streams, int):
                pen.streams[0] = streams
                self._append(1, count, start)
            else:
                pen.streams[:count] = streams[start:stop]
                self._append(count, 1, start)
            ids[start:stop] = pen.ids[:count]
            if self._watch.is_watching:
                self._watch.see(stage.steps[:count], stacklevel=4)
        return ids

    def flush(self, cleared: Int64s = _NO_STREAMS) -> None:
        """Make every row durable, then free the evicted ones, and all of the `cleared` streams."""
        counters, cursors = self._state.counters, self._pen.cursors
        floors, ends = self._state.bounds()
        floors[cleared] = ends[cleared]
        tails = record_numbers(self._reader, floors, floors < ends)
        frames, episodes = slice(1, self._layout.episode_log), self._layout.episode_log
        tails[floors == ends, frames] = cursors[floors == ends, frames, HEAD]
        tails[:, episodes] = first_episodes(self._files, floors, counters[:, EPISODES])
        # Each step reaches the disk before the next relies on it.
        if self._layout.priority_log is not None or (counters[:, DURABLE] != ends).any():
            self._files.sync()
        self._pen.follows[cleared] = NOTHING
        cursors[cleared, :, RESERVED] = 0
        counters[:, DURABLE_EPISODES] = counters[:, EPISODES]
        counters[:, DURABLE] = ends
        counters[:, FLOOR] = floors
        counters[:, EPISODE_FLOOR] = tails[:, episodes]
        self._state.file.sync()
        for number, blocks in enumerate(self._blocks):
            blocks.release(tails[:, number], cleared)

    def _append(self, runs: int, rows: int, stored: int = 0) -> None:
        run = 0
        while True:
            status, run = self._kernel(self._disk, self._pen, run, runs, rows)
            if status == OK:
                return
            stream = int(self._pen.streams[run])
            try:
                if status != NO_ROOM:
                    raise self._files.fault(status, f"the end of stream {stream}")
                with disk_errors(self._files.folder):
                    self._make_room(stream)
            except DiskError as error:
                if stored + run:
                    error.strerror = f"{error.strerror}, after storing {stored + run:,} of the rows"
                raise

    def _make_room(self, stream: int) -> None:
        cursors = self._pen.cursors[stream].tolist()
        if cursors[0][WANTED] > POSITION_MASK - self._layout.waiting_rows:
            raise DiskError(f"stream {stream} has used up its {POSITION_MASK + 1:,} positions")
        if self._must_flush(stream, cursors):
            self.flush()
        try:
            self._reserve(stream, cursors)
        except OSError:  # Evicted rows may hold the space that is lacking.
            self.flush()
            self._reserve(stream, cursors)

    def _reserve(self, stream: int, cursors: list[list[int]]) -> None:
        for number, cursor in enumerate(cursors):
            if cursor[WANTED] > cursor[RESERVED]:
                start = max(cursor[HEAD], cursor[RESERVED])
                reserved = self._blocks[number].reserve(stream, start, cursor[WANTED])
                self._pen.cursors[stream, number, RESERVED] = reserved
                self._unweighed_bytes += (reserved - start) * self._layout.logs[number].record_bytes

    def _must_flush(self, stream: int, cursors: list[list[int]]) -> bool:
        """Whether this stream's rings would overflow, or too many rows wait for a sync."""
        layout, counters = self._layout, self._state.counters
        if cursors[0][WANTED] - counters[stream, FLOOR] > layout.stream_rows + layout.waiting_rows:
            return True
        if not all(
            blocks.fits(stream, cursor[WANTED])
            for blocks, cursor in zip(self._blocks, cursors, strict=True)
        ):
            return True
        if self._unweighed_bytes < _WEIGH_EVERY_BYTES:  # What follows looks at every stream.
            return False
        self._unweighed_bytes = 0
        unsynced = int((counters[:, COMMITTED] - counters[:, DURABLE]).sum())
        if unsynced * layout.row_bytes > _UNSYNCED_BYTES:
            return True
        held = counters[:, COMMITTED] - counters[:, FLOOR]
        live = int(np.minimum(held, layout.stream_rows).sum())
        return int(held.sum()) - live > waiting_allowance(layout.row_bytes, live)

    def _resume(self, floors: Int64s, ends: Int64s) -> None:
        """Only a next observation can show that an episode goes on after reopening."""
        streams, pen = np.flatnonzero(floors < ends), self._pen
        newest = streams << STREAM_SHIFT | ends[streams] - 1
        flags, steps = self._reader.read(newest, Columns(self._layout, [], flags=True, steps=True))
        least = OPEN_EPISODE if self._disk.logs["is_observation"].any() else CLOSED_EPISODE
        pen.follows[streams] = [max(least, what_follows(each)) for each in flags.tolist()]
        for number in range(1, self._layout.episode_log):
            links, cursors = links_of(self._layout, number, steps), pen.cursors[:, number]
            cursors[streams, LAST_LINK], cursors[streams, LAST_RECORDS] = links.words, links.records
