"""Dealing interleaved transitions out to streams, and finding their order again.

DI-engine does not say how many environments there are, only which episode a step belongs to. So
each running episode borrows a stream. It moves on once it has used up that stream's free or old
rows, which makes the streams together fill and evict as one queue would.
"""

import functools
import heapq
import math
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import ReplayBuffer
from ...errors import warn
from ..common import chunks, column, give_roles, roles_of, search
from ._items import OWN

NUMBER, RUN, POWER = f"{OWN}/number", f"{OWN}/run", f"{OWN}/power"
_MOST_STREAMS, _LEAST_STREAM_ROWS = 32, 64
_MERGE_BYTES = 4_000_000
_LOST_WINDOWS = 8  # One in this many may be left out.


def stream_count(size: int) -> int:
    """Enough for the usual collectors, and if possible a divisor, so that the size is exact."""
    most = min(_MOST_STREAMS, max(1, size // _LEAST_STREAM_ROWS))
    return next((count for count in range(most, most // 2, -1) if size % count == 0), most)


class Rows:
    """A row's `number` counts the pushes before it. Its `run` changes on resuming and loading,
    because a new collector uses the same episode ids again. Its `power` is the exponent of the
    priority that it was pushed with, or NaN."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer, self.stream_rows = buffer, buffer.capacity // buffer.streams
        self._has_fields = buffer.schema is not None
        self._has_power = not self._has_fields or has_power(buffer)
        self._is_crowded = False  # More episodes have run at once than there are streams.
        self._cuts = self._cut_at = 0  # of episodes, beside the usual moves; and the last's number
        self.restart()
        self.resumed = self._number  # Rows of lower numbers were in the folder when it was opened.

    def restart(self) -> None:
        """Forget the running episodes, and go on from the rows that are held."""
        self._running: dict[Any, int] = {}  # their streams, the longest idle first
        self._displaced: deque[Any] = deque(maxlen=1024)
        self._left = [0] * self.buffer.streams  # the rows to write to each before moving on
        self._written_at = [0] * self.buffer.streams
        self._number, self._run = (newest(self.buffer, path) + 1 for path in (NUMBER, RUN))

    @functools.cached_property
    def is_weighted(self) -> bool:
        """Whether rows may differ in priority. Whoever changes one sets this."""
        return any((masses != 1).any() for masses in scan(self.buffer, "_priority"))

    def count_resumed(self) -> int:
        return int((self._resumed_ends() - self.buffer.bounds()[0]).sum())

    def longest_window(self) -> int:
        """That can be drawn within streams, and leave few out where an episode has moved."""
        if self._is_crowded:
            return 0
        moves, span = self.buffer.streams, 2 * self.buffer.capacity
        if self._number - self._cut_at < span:
            moves += self._cuts
        if self._number - self.resumed < span:
            moves += self._resumed_cuts
        return self.buffer.capacity // moves // _LOST_WINDOWS

    @functools.cached_property
    def _resumed_cuts(self) -> int:
        """How many more than the usual moves an earlier run made. Its rows show each."""
        buffer, count = self.buffer, 0
        has_done = "done" in (buffer.schema or ())
        for stream, span in enumerate(zip(buffer.bounds()[0], self._resumed_ends(), strict=True)):
            for serials in chunks(span[0] + 1, span[1]):
                before = serials[column(buffer, "_first", serials, stream)] - 1
                if has_done and len(before):
                    done = column(buffer, "done", before, stream)
                    before = before[~done.reshape(len(before), -1).all(axis=1)]
                count += len(before)
        return max(0, count - buffer.streams)

    def _resumed_ends(self) -> Any:
        return search(self.buffer, NUMBER, self.resumed, np.arange(self.buffer.streams))

    def _note_cut(self) -> None:
        self._cuts, self._cut_at = self._cuts + 1, self._number

    def add(self, fields: dict[str, Any], mass: float, power: float | None) -> int:
        own = fields[OWN]
        own["run"] = np.int32(self._run)
        if self._has_power:
            own["power"] = np.float32(math.nan if power is None else power)
        name = own["meta"].get("env", fields.get("env_data_id"))
        episode = self._run, str(name.tolist() if isinstance(name, np.ndarray) else name)
        stream = before = self._running.get(episode)
        if stream is None or not self._left[stream]:
            stream = self._choose(episode)
        own["number"] = np.int64(self._number)
        if not self._has_fields:
            give_roles(self.buffer, roles_of(fields))
        row_id = self.buffer.add(fields, stream=stream, _first=stream != before, _priority=mass)
        self._has_fields = True
        self._left[stream] -= 1
        self._written_at[stream] = self._number = self._number + 1
        self._running.pop(episode, None)
        if not np.all(fields.get("done", False)):
            self._running[episode] = stream
            if any(np.all(fields[flag]) for flag in ("terminated", "truncated") if flag in fields):
                self._note_cut()  # The core ends an episode there, and DI-engine does not.
        if mass != 1:
            self.is_weighted = True
        return row_id

    def restore(self, fields: dict[str, Any], mass: float) -> None:
        """Add a saved row under its own number and run. After the last, `restart`."""
        own = fields[OWN]
        self._number, self._run = int(own["number"]), int(own["run"])
        self.add(fields, mass, own.pop("power", None))

    def _choose(self, episode: Any) -> int:
        abandoned = self._number - self.buffer.capacity
        self._running = {
            other: stream
            for other, stream in self._running.items()
            if self._written_at[stream] > abandoned
        }
        taken = {stream for other, stream in self._running.items() if other != episode}
        free = [stream for stream in range(self.buffer.streams) if stream not in taken]
        if not free:
            self._displaced.append(next(iter(self._running)))
            free = [self._running.pop(self._displaced[-1])]
            if episode in self._displaced and not self._is_crowded:
                self._is_crowded = True
                warn(
                    f"more than {self.buffer.streams} episodes run at once, so some observations "
                    "are stored twice; pass streams= with the number of environments"
                )
        oldest, ends = self.buffer.bounds()
        room = self.stream_rows - (ends - oldest)
        if room.any() and not room[free].any():  # Nothing is evicted until the buffer is full.
            free = [min(np.flatnonzero(room).tolist(), key=room.item)]
            self._running = {other: at for other, at in self._running.items() if at != free[0]}
            self._note_cut()
        if begun := [stream for stream in free if self._left[stream]]:
            return min(begun, key=self._left.__getitem__)
        oldest, room = oldest[free], room[free]
        if room.any():
            at = int(np.argmin(np.where(room > 0, room, self.stream_rows + 1)))
            left = room[at]
        else:
            at = int(np.argmin(column(self.buffer, NUMBER, oldest, free)))
            older_half = self._number - self.buffer.capacity // 2
            left = max(1, search(self.buffer, NUMBER, older_half, free[at])[0] - oldest[at])
        self._left[free[at]] = int(left)
        return free[at]

    def edges(self, position: int) -> Any:
        """For each stream, the serial number just past its share of the oldest `position` rows."""
        buffer, streams = self.buffer, np.arange(self.buffer.streams)
        oldest, ends = buffer.bounds()
        count, used = int((ends - oldest).sum()), np.flatnonzero(oldest < ends)
        if not 0 < position < count:
            return oldest if position <= 0 else ends
        # The numbers that are held may have gaps, so this brackets the one that is sought.
        low = int(column(buffer, NUMBER, oldest[used], used).min()) + position
        high = self._number - (count - position)
        while low < high:
            middle = (low + high) // 2
            if (search(buffer, NUMBER, middle, streams) - oldest).sum() < position:
                low = middle + 1
            else:
                high = middle
        return search(buffer, NUMBER, low, streams)


def has_power(buffer: ReplayBuffer) -> bool:
    """Rows of format 1 have none."""
    return "power" in (buffer.schema or {}).get(OWN, ())


def newest(buffer: ReplayBuffer, path: str) -> int:
    """The newest row's number or run, or -1 if there are no rows."""
    oldest, ends = buffer.bounds()
    used = np.flatnonzero(oldest < ends)
    return int(column(buffer, path, ends[used] - 1, used).max()) if len(used) else -1


def scan(buffer: ReplayBuffer, path: str) -> Iterator[Any]:
    """One array of all rows, a piece at a time."""
    for stream, span in enumerate(zip(*buffer.bounds(), strict=True)):
        yield from (column(buffer, path, serials, stream) for serials in chunks(*span))


def in_order(buffer: ReplayBuffer) -> Iterator[tuple[dict[str, Any], int]]:
    """Each row, oldest first, as a batch and its place there."""
    row_bytes = buffer.stats()["transition_bytes"]
    rows = max(1, _MERGE_BYTES // max(1, row_bytes * buffer.streams))

    def of(stream: int, oldest: int, end: int) -> Iterator[tuple[int, dict[str, Any], int]]:
        for serials in chunks(oldest, end, rows):
            batch = buffer.get(column(buffer, "_id", serials, stream))
            yield from ((number, batch, row) for row, number in enumerate(batch[OWN]["number"]))

    streams = map(of, range(buffer.streams), *buffer.bounds())
    return ((batch, row) for _, batch, row in heapq.merge(*streams, key=lambda each: each[0]))
