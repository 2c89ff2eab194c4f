"""Dealing a source's episodes out to another number of streams."""

import heapq
from array import array
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from ...fields.values import Array
from ..source import PLAIN, Accepts, MemoryPlan, Progress, RowBatches, Source, reported
from .merging import starting_episode
from .regroup import Placed, regrouped

# Where there may be more episodes than this, short ones that are adjacent are dealt together.
_MOST_HANDS = 50_000


class Dealt:
    """From the newest episode back, each goes whole to the stream that has the fewest rows.

    With `most_rows` for a stream, an episode that fits none is split, and only what is older than
    all the streams can hold is dropped. `origins` orders the source's streams by age, where they
    did not run side by side. Making this reads the source once, to find its episodes.
    """

    def __init__(
        self,
        source: Source,
        streams: int,
        most_rows: int | None,
        origins: Sequence[int] | None,
        plan: MemoryPlan,
        progress: Progress | None,
    ) -> None:
        self._source, self.format, self.schema = source, source.format, source.schema
        self.capacity, self.alpha, self.packing = source.capacity, source.alpha, source.packing
        # Rows are numbered through the whole source, one stream after another.
        bounds = np.cumsum([0, *source.lengths])
        starts = _starts(source, plan, progress)
        stops = np.append(starts[1:], bounds[-1])[: len(starts)]
        own = np.searchsorted(bounds, starts, "right") - 1
        share = (stops - bounds[own]) / np.diff(bounds)[own]  # of its stream, when it ended
        by_age = np.lexsort((share, np.array(origins or [0] * len(source.lengths))[own]))[::-1]
        self._hands, self.lengths = _deal(starts[by_age], stops[by_age], streams, most_rows)
        self.attributes = source.attributes

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        _, sizes, streams, positions = self._hands.T
        order = np.argsort(streams, kind="stable") if accepts.interleaved else slice(None)
        places = np.cumsum([0, *self.lengths])[streams] + positions
        if (np.diff(places[order]) == sizes[order][:-1]).all():
            return self._as_read(plan)
        return regrouped(self._placed(plan), self, plan)

    def close(self) -> None:
        """Whoever opened the source closes it."""

    def _as_read(self, plan: MemoryPlan) -> RowBatches:
        with closing(self._placed(plan)) as placed:
            for batch, _ in placed:
                yield batch

    def _placed(self, plan: MemoryPlan) -> Placed:
        row, hand = 0, 0
        with closing(self._source.batches(plan)) as batches:
            for batch in batches:
                end = row + len(batch.first)
                while hand < len(self._hands) and self._hands[hand, 0] < end:
                    start, size, stream, position = self._hands[hand].tolist()
                    low, high = max(start, row), min(start + size, end)
                    part = batch.slice(low - row, high - row)._replace(stream=stream)
                    is_seam = low == start and position > 0
                    yield starting_episode(part) if is_seam else part, position + low - start
                    if high < start + size:
                        break
                    hand += 1
                row = end


def _starts(source: Source, plan: MemoryPlan, progress: Progress | None) -> Array:
    """The first row of each stream, and of the episodes in it."""
    total = sum(source.lengths)
    grain = total // _MOST_HANDS + 1
    starts = array("q")
    row, stream = 0, -1
    with closing(source.batches(plan)) as batches:
        for batch in reported(batches, total, progress):
            if batch.stream != stream:
                starts.append(row)
                stream = batch.stream
            firsts = row + np.flatnonzero(batch.first)
            firsts = firsts[np.diff(firsts // grain, prepend=starts[-1] // grain) > 0]
            starts.extend(firsts.tolist())
            row += len(batch.first)
    return np.array(starts, np.int64)


def _deal(starts: Array, stops: Array, streams: int, most: int | None) -> tuple[Array, list[int]]:
    """The start, size, stream and position of each hand, in the source's order, and lengths."""
    held = [(0, stream) for stream in range(streams)]
    dealt = array("q")
    for start, stop in zip(map(int, starts), map(int, stops), strict=True):
        while start < stop and (most is None or held[0][0] < most):
            rows, stream = held[0]
            size = stop - start if most is None else min(stop - start, most - rows)
            stop -= size
            dealt.extend((stop, size, stream, rows + size))
            heapq.heapreplace(held, (rows + size, stream))
    lengths = [rows for rows, _ in sorted(held, key=lambda entry: entry[1])]
    hands = np.array(dealt, np.int64).reshape(-1, 4)
    hands[:, 3] = np.array(lengths)[hands[:, 2]] - hands[:, 3]  # They were counted from the end.
    return hands[np.argsort(hands[:, 0])], lengths
