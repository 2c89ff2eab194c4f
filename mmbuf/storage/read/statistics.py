"""The lengths and returns of a buffer's complete episodes."""

from typing import Any

import numpy as np

from ...fields.values import summed
from ..format.ids import ALL_STREAMS, ids_of
from . import episodes
from .reader import Projection, Reader

_ROWS_AT_ONCE = 1 << 15


def episode_stats(reader: Reader | None) -> dict[str, Any]:
    """The number of complete episodes, and the least, mean and greatest length and return."""
    count, lengths, returns = 0, _Summary(), _Summary()
    if reader is not None:
        rewards = reader.layout.schema.playing("reward")
        held = episodes.held_episodes(reader.files, ALL_STREAMS)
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
    projection, total = Projection(reader.layout, rewards), 0.0
    for start in rows[::_ROWS_AT_ONCE]:
        ids = ids_of(stream, start, min(start + _ROWS_AT_ONCE, rows.stop))
        arrays = reader.read_if_held(ids, projection)
        total += np.nan if arrays is None else sum(summed(arrays).tolist())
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
