"""Choosing the first rows of a batch's windows, uniformly or by priority.

A transition is a window of one row. Candidates are drawn from all rows, and those whose window
does not fit are rejected. Where chance finds too few, the episode log lists the ones that fit.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import NotEnoughDataError
from ..fields.values import Floats, Int64s
from ..storage.format.ids import Ranges
from ..storage.kernels.jit import bound
from ..storage.kernels.random import empty_set
from ..storage.kernels.tables import GONE, OK, RECLAIMED_BEFORE, SERIAL_MASK, STREAM_SHIFT
from ..storage.kernels.uniform import draw, draw_ranks
from ..storage.priorities import Priorities
from ..storage.read import episodes
from ..storage.read.reader import Projection, Reader
from .request import Window

_NO_SET = np.empty(0, np.int64)
CANDIDATES = 1 << 15  # at a time


class Choice(NamedTuple):
    """The first row of each window, less its era; how many rows it has; and its mass."""

    starts: Int64s
    counts: Int64s
    masses: Floats

    def only(self, which: NDArray[np.bool_] | Int64s | slice) -> "Choice":
        return Choice(self.starts[which], self.counts[which], self.masses[which])

    def joined(self, other: "Choice") -> "Choice":
        return Choice._make(np.concatenate(pair) for pair in zip(self, other, strict=True))


NOTHING = Choice(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))


class Chooser:
    """Not thread-safe. A `stream` of -1 means all of them."""

    def __init__(self, reader: Reader, random: Int64s, priorities: Priorities | None) -> None:
        self._reader, self._files = reader, reader.files
        self._random, self._priorities = random, priorities
        fixed = reader.files.view, random, np.empty((2, reader.layout.streams), np.int64)
        self._draw = partial(bound(draw, *fixed, 0, 0, _NO_SET, _NO_SET), *fixed)

    def uniform(self, n: int, replace: bool, stream: int, trim: int = 0) -> Int64s | None:
        """Any rows but each stream's newest `trim`. None if there are too few."""
        ids = np.empty(n, np.int64)
        total = self._draw(stream, trim, _NO_SET if replace else empty_set(n), ids)
        return ids if total >= (1 if replace else max(1, n)) else None

    def ranks(self, n: int, total: int, replace: bool = True) -> Int64s:
        ranks = np.empty(n, np.int64)
        draw_ranks(self._random, total, _NO_SET if replace else empty_set(n), ranks)
        return ranks

    def counts(self, starts: Int64s, window: Window) -> Int64s:
        """How many rows the window from each of `starts` would have."""
        if not window.cross_episodes:
            return episodes.reaches(self._files, starts, window.length)
        streams, serials = starts >> STREAM_SHIFT, starts & SERIAL_MASK
        counts: Int64s = self._files.state.bounds()[1][streams] - serials
        return counts.clip(max=window.length)

    def fitting(self, starts: Int64s, masses: Floats, window: Window) -> Choice:
        """Those of `starts` whose windows fit."""
        counts = self.counts(starts, window)
        fits = counts >= window.least_rows
        choice = Choice(starts, counts, masses)
        return choice if fits.all() else choice.only(fits)

    def choose(self, n: int, window: Window, replace: bool, stream: int) -> Choice:
        state, wanted = self._files.state, max(1, n)
        while len((chosen := self._choose_by_chance(n, window, replace, stream)).starts) < wanted:
            floors = state.view[:, RECLAIMED_BEFORE].copy()
            chosen = self._complete_from_list(chosen, wanted, window, replace, stream)
            if (floors != state.view[:, RECLAIMED_BEFORE]).any():  # A writer overtook the list.
                continue
            if len(chosen.starts) >= wanted:
                break
            # With replacement, an empty list means that those found by chance are now evicted.
            priority = "" if self._priorities is None else " with a priority above zero"
            raise too_few(n, 0 if replace else len(chosen.starts), stream, window.name + priority)
        return chosen.only(slice(n))

    def fits_any(self, window: Window, stream: int) -> bool:
        """Whether some window fits, whatever its priority."""
        return next(self.listed(window, stream), None) is not None

    def _choose_by_chance(self, n: int, window: Window, replace: bool, stream: int) -> Choice:
        """Reject candidates until there are `n`, or listing the windows would cost less."""
        chosen, tried, size = NOTHING, 0, max(1, n + (n // 4 if window.length > 1 else 0))
        patience = None
        while (more := self._candidates(size, window, replace, stream)) is not None:
            chosen, tried = chosen.joined(more) if tried else more, tried + size
            if not replace:
                chosen = chosen.only(np.sort(np.unique(chosen.starts, return_index=True)[1]))
            found = len(chosen.starts)
            if found >= max(1, n):
                break
            if tried >= 4 * n:
                if patience is None:
                    patience = self.patience(found > 0 or self.fits_any(window, stream), stream)
                if tried >= patience:
                    break
            size = min(2 * (n - found) * tried // (found + 1) + 16, CANDIDATES, 4 * tried + 16)
        return chosen

    def _candidates(self, size: int, window: Window, replace: bool, stream: int) -> Choice | None:
        if self._priorities is None:
            starts = self.uniform(size, True, stream, window.least_rows - 1)
            return None if starts is None else self.fitting(starts, np.ones(size), window)
        drawn = self._priorities.draw(size, stream, self._random, replace)
        if drawn is not None and window == Window():  # A row with a mass may be drawn.
            return Choice(drawn[0], np.ones(len(drawn[0]), np.int64), drawn[1])
        return None if drawn is None else self.fitting(*drawn, window)

    def patience(self, fits_any: bool, stream: int) -> int:
        """How many candidates cost about as much as listing every window that fits."""
        held = episodes.held_episodes(self._files, stream)
        if self._priorities is None:
            return fits_any * int((held.high - held.low).sum()) // 8
        return fits_any * int((held.ends - held.oldest).sum()) // 4

    def _complete_from_list(
        self, chosen: Choice, n: int, window: Window, replace: bool, stream: int
    ) -> Choice:
        """Draw the rest, as far as there are any, in one pass over the windows that fit."""
        random = np.random.default_rng(self.ranks(1, 1 << 62))
        wanted = n - len(chosen.starts)
        rest, keys, total = NOTHING, np.empty(0), 0.0
        for listed in self.listed(window, stream):
            listed = listed._replace(masses=self.masses(listed.starts))
            if not (listed := listed.only(listed.masses > 0)).starts.size:
                continue
            if replace:  # Each place goes to this part of the list by its share of the mass.
                sums = np.cumsum(listed.masses)
                total += sums[-1]
                kept = random.random(len(rest.starts)) * total >= sums[-1]
                picks = np.searchsorted(
                    sums, random.random(wanted - kept.sum()) * sums[-1], "right"
                )
                rest = rest.only(kept).joined(listed.only(np.minimum(picks, len(sums) - 1)))
            else:  # The least exponential keys are a draw without replacement.
                listed = listed.only(~np.isin(listed.starts, chosen.starts))
                keys = np.append(keys, random.exponential(size=len(listed.starts)) / listed.masses)
                order = np.argsort(keys)[:wanted]
                rest, keys = rest.joined(listed).only(order), keys[order]
        if replace:
            rest = rest.only(random.permutation(len(rest.starts)))
        return chosen.joined(rest)

    def listed(self, window: Window, stream: int) -> Iterator[Choice]:
        """Every window that fits, some at a time."""
        held = episodes.held_episodes(self._files, stream)
        ranges: Iterable[tuple[Int64s, Int64s]] = (
            (each.stream << STREAM_SHIFT | each.starts, each.stops - each.starts)
            for each in episodes.spans(self._files, held, complete=False)
        )
        if window.cross_episodes:
            ranges = [(held.streams << STREAM_SHIFT | held.oldest, held.ends - held.oldest)]
        for firsts, lengths in ranges:
            counts = np.maximum(lengths - window.least_rows + 1, 0)
            for starts in Ranges(firsts, counts).pieces():
                if (listed := self.fitting(starts, np.ones(len(starts)), window)).starts.size:
                    yield listed

    def masses(self, ids: Int64s) -> Floats:
        if self._priorities is None:
            return np.ones(len(ids))
        columns = Projection(self._reader.layout, [], priorities=True)
        status, row, arrays = self._reader.attempt(ids.copy(), columns, 0)
        if status not in (OK, GONE):
            raise self._reader.fault(status, int(ids[row]))
        return arrays[0]["mass"].astype(np.float64) if status == OK else np.zeros(len(ids))


def too_few(n: int, total: int, stream: int, what: str = "transition{s}") -> NotEnoughDataError:
    what = what.format(s="s" * (total != 1))
    place = "the buffer" if stream < 0 else f"stream {stream}"
    if total == 0:
        return NotEnoughDataError(f"cannot sample: {place} holds no {what}")
    return NotEnoughDataError(
        f"cannot sample {n:,} without replacement: {place} holds {total:,} {what}"
    )
