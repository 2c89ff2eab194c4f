"""Sources that have only some of others' episodes. Whoever opened the others closes them."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from .criteria import Census, Criteria
from .numbering import EpisodeCounter
from .source import (
    PLAIN,
    SKIMMED,
    Accepts,
    MemoryPlan,
    Progress,
    RowBatches,
    Source,
    reported,
)

_MOST_CELLS = 1 << 16


def curated(
    sources: Sequence[Source], criteria: Criteria, plan: MemoryPlan, progress: Progress | None
) -> list[Source]:
    """Each is read once, to count what it keeps. The episodes of several are numbered through."""
    census, number, results = Census(criteria), 0, list[Source]()
    for source in sources:
        kept = _Curated(source, criteria, number if len(sources) > 1 else None)
        number = kept.count_rows(census, plan, progress)
        results.append(kept)
    census.require(has_match=any(any(each.lengths) for each in results))
    return results


class _Curated(Source):
    """It judges each episode again as it reads, and so needs no index of them.

    It only notes which *cells* of the source's rows have any to keep, and skims the others.
    """

    def __init__(self, source: Source, criteria: Criteria, first_number: int | None) -> None:
        self.describe_as(source)
        self._source, self._criteria, self._first_number = source, criteria, first_number
        self.lengths, self.numbering = [0] * len(source.lengths), None
        self._bounds = np.cumsum([0, *source.lengths])
        self._cell_rows = int(self._bounds[-1]) // _MOST_CELLS + 1
        self._needed = self._bounds[-1:]  # the first row of each such cell, and the end

    def count_rows(self, census: Census, plan: MemoryPlan, progress: Progress | None) -> int:
        """Returns the number after that of the last episode."""
        counter, row, is_needed = self._counter(), 0, np.zeros(_MOST_CELLS, bool)
        with closing(self._source.batches(plan, SKIMMED)) as batches:
            for batch in reported(batches, sum(self._source.lengths), progress):
                numbers = counter.numbers(batch)
                census.take(numbers, batch.attributes)
                kept = np.flatnonzero(self._criteria.met(numbers, batch.attributes))
                is_needed[(row + kept) // self._cell_rows] = True
                self.lengths[batch.stream] += len(kept)
                row += len(numbers)
        self._needed = np.append(np.flatnonzero(is_needed) * self._cell_rows, row)
        return counter.next

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        counter, left = self._counter(), sum(self.lengths)
        with closing(self._source.batches(plan, Accepts(unneeded=self._unneeded))) as batches:
            while left and (batch := next(batches, None)) is not None:
                is_kept = self._criteria.met(counter.numbers(batch), batch.attributes)
                if is_kept.any():
                    left -= int(is_kept.sum())
                    yield batch if is_kept.all() else batch.only(is_kept)

    def _counter(self) -> EpisodeCounter:
        if self._first_number is None:
            return EpisodeCounter(self._source.numbering)
        return EpisodeCounter(None, self._first_number)

    def _unneeded(self, stream: int, offset: int) -> int:
        row = int(self._bounds[stream]) + offset
        return max(
            0, int(self._needed[self._needed.searchsorted(row - row % self._cell_rows)]) - row
        )
