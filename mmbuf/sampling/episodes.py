"""Choosing whole episodes, and their statistics."""

from typing import Any

import numpy as np

from ..storage.files.logs import LogFiles
from ..storage.format.ids import Ranges, ids_of
from ..storage.kernels.tables import CORRUPT, GONE, OK, STREAM_SHIFT
from ..storage.read import episodes
from ..storage.read.reader import Projection, Reader
from ..storage.write.stage import summed
from .choice import CANDIDATES, Choice, Chooser, too_few


def choose_episodes(
    files: LogFiles, chooser: Chooser, n: int, replace: bool, stream: int
) -> Choice:
    """Uniformly among the episodes whose first and last rows are both held."""
    while True:
        held = episodes.held_episodes(files, stream)
        counts = held.complete - held.low
        total = int(counts.sum())
        if total < (1 if replace else max(1, n)):
            raise too_few(n, total, stream, "complete episode{s}")
        which, numbers = Ranges(held.low, counts).at(chooser.ranks(n, total, replace))
        streams, is_newest = held.streams[which], numbers + 1 == held.high[which]
        starts = episodes.starts_of(files, streams, numbers)
        stops = episodes.starts_of(files, streams, numbers + ~is_newest)
        stops[is_newest] = held.ends[which][is_newest]
        if ((held.oldest[which] <= starts) & (starts < stops) & (stops <= held.ends[which])).all():
            return Choice(streams << STREAM_SHIFT | starts, stops - starts, np.ones(n))
        if (episodes.held_episodes(files, stream).low == held.low).all():  # Nothing was evicted.
            raise files.fault(CORRUPT, "the episode log")


def episode_stats(reader: Reader | None) -> dict[str, Any]:
    """The number of complete episodes, and the least, mean and greatest length and return."""
    count, lengths, returns = 0, _Summary(), _Summary()
    if reader is not None:
        rewards = reader.layout.schema.playing("reward")
        held = episodes.held_episodes(reader.files, -1)
        for span in episodes.spans(reader.files, held, complete=True):
            count += len(span.starts)
            lengths.take(span.stops - span.starts)
            if rewards:
                # The log lacks the return of a stream's last episode, and of one that was resumed.
                for at in np.flatnonzero(np.isnan(span.returns)):
                    rows = range(span.starts[at], span.stops[at])
                    span.returns[at] = _return(reader, rewards, span.stream, rows)
                returns.take(span.returns)
    return {
        "episodes": count,
        "episode_length": lengths.result(),
        "episode_return": returns.result(),
    }


def _return(reader: Reader, rewards: list[int], stream: int, rows: range) -> float:
    columns, total = Projection(reader.layout, rewards), 0.0
    for start in rows[::CANDIDATES]:
        ids = ids_of(stream, start, min(start + CANDIDATES, rows.stop))
        status, row, arrays = reader.attempt(ids, columns, 0)
        if status not in (OK, GONE):
            raise reader.fault(status, int(ids[row]))
        total += sum(summed(arrays).tolist()) if status == OK else np.nan
    return total


class _Summary:
    def __init__(self) -> None:
        self._count, self._total = 0, 0.0
        self._extremes: Any = np.empty(0, np.int64)

    def take(self, values: Any) -> None:
        if len(values):
            with np.errstate(all="ignore"):
                self._count, self._total = self._count + len(values), self._total + values.sum()
            both = np.append(self._extremes, [values.min(), values.max()])
            self._extremes = np.array([both.min(), both.max()])

    def result(self) -> dict[str, float] | None:
        if not self._count:
            return None
        least, greatest = self._extremes.tolist()
        return {"min": least, "mean": float(self._total / self._count), "max": greatest}
