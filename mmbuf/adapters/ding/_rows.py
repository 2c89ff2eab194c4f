"""Dealing interleaved transitions out to streams, and finding their order again.

DI-engine does not say how many environments there are, only which episode a step belongs to. So
each running episode borrows a stream. It moves on once it has used up that stream's free or old
rows, which makes the streams together fill and evict as one queue would.
"""

import heapq
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import ReplayBuffer
from ...errors import warn
from .._columns import chunks, column, search
from ._items import OWN

NUMBER, RUN = f"{OWN}/number", f"{OWN}/run"
_MOST_STREAMS, _LEAST_STREAM_ROWS = 32, 64
_MERGE_BYTES = 4_000_000


def stream_count(size: int) -> int:
    """Enough for the usual collectors, and if possible a divisor, so that no row is wasted."""
    most = min(_MOST_STREAMS, max(1, size // _LEAST_STREAM_ROWS))
    return next((count for count in range(most, most // 2, -1) if size % count == 0), most)


class Rows:
    """A row's `number` counts the pushes before it. Its `run` changes on resuming and loading,
    because a new collector uses the same episode ids again."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer, self.stream_rows = buffer, buffer.capacity // buffer.streams
        self.is_crowded = False  # More episodes have run at once than there are streams.
        self.restart()

    def restart(self) -> None:
        """Forget the running episodes, and go on from the rows that are held."""
        self._running: dict[Any, int] = {}  # their streams, the longest idle first
        self._displaced: deque[Any] = deque(maxlen=1024)
        self._left = [0] * self.buffer.streams  # the rows to write to each before moving on
        self._written_at = [0] * self.buffer.streams
        self._number = self.run = 0
        oldest, ends = self.buffer.bounds()
        if len(used := np.flatnonzero(oldest < ends)):
            self._number = int(column(self.buffer, NUMBER, ends[used] - 1, used).max()) + 1
            self.run = int(column(self.buffer, RUN, ends[used] - 1, used).max()) + 1

    def add(self, fields: dict[str, Any], mass: float, run: int | None = None) -> int:
        own, run = fields[OWN], self.run if run is None else run
        name = own["meta"].get("env", fields.get("env_data_id"))
        episode = run, str(name.tolist() if isinstance(name, np.ndarray) else name)
        stream = before = self._running.get(episode)
        if stream is None or not self._left[stream]:
            stream = self._choose(episode)
        own["number"], own["run"] = np.int64(self._number), np.int32(run)
        row_id = self.buffer.add(fields, stream=stream, _first=stream != before, _priority=mass)
        self._left[stream] -= 1
        self._written_at[stream] = self._number = self._number + 1
        self._running.pop(episode, None)
        if not np.all(fields.get("done", False)):
            self._running[episode] = stream
        return row_id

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
            if episode in self._displaced and not self.is_crowded:
                self.is_crowded = True
                warn(
                    f"more than {self.buffer.streams} episodes run at once, so some observations "
                    "are stored twice; pass streams= with the number of environments"
                )
        if begun := [stream for stream in free if self._left[stream]]:
            return min(begun, key=self._left.__getitem__)
        oldest, ends = (each[free] for each in self.buffer.bounds())
        room = self.stream_rows - (ends - oldest)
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
