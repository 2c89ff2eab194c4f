"""Uniform sampling over the rows that may be drawn."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ..errors import NotEnoughDataError
from ..storage.kernels.gather import DRAWABLE_ONLY
from ..storage.kernels.jit import bound
from ..storage.kernels.tables import GONE, NO_NEXT, OK, TERMINAL, UNDRAWABLE, Int64s
from ..storage.reader import Columns, Reader, ids_of
from ..storage.state import State
from ..values import Array
from .draws import draw, draw_ranks

_NO_SET = np.empty(0, np.int64)
_REDRAWS, _CANDIDATES = 16, 1 << 15


class Uniform:
    """Not thread-safe. A draw costs O(n + streams), unless nearly all rows lack a successor."""

    def __init__(self, state: State, reader: Reader, random: Int64s) -> None:
        self._state, self._reader, self._random = state, reader, random
        work = np.empty((2, len(state.view)), np.int64)
        fixed = (state.view, state.hidden, state.stream_rows, random, work)
        self._kernel = partial(bound(draw, *fixed, 0, _NO_SET, _NO_SET), *fixed)
        self._flags = Columns(reader.layout, [], flags=True)

    def sample(
        self, n: int, replace: bool, stream: int, columns: Columns
    ) -> tuple[Int64s, list[Array]]:
        """Draw and gather `n` rows from a stream or, if that is -1, from all of them."""
        while True:
            ids = self._draw(n, replace, stream)
            status, row, arrays = self._reader.attempt(ids, columns, DRAWABLE_ONLY)
            if status == UNDRAWABLE:
                ids = self._redraw(ids, replace, stream)
                status, row, arrays = self._reader.attempt(ids, columns, DRAWABLE_ONLY)
            if status == OK:
                return ids, arrays
            if status not in (GONE, UNDRAWABLE):  # These two mean that a writer lapped the draw.
                raise self._reader.fault(status, int(ids[row]))

    def _draw(self, n: int, replace: bool, stream: int) -> Int64s:
        ids = np.empty(n, np.int64)
        total = self._kernel(stream, _NO_SET if replace else _empty_set(n), ids)
        if total < (1 if replace else max(1, n)):
            raise too_few(n, total, stream)
        return ids

    def _redraw(self, ids: Int64s, replace: bool, stream: int) -> Int64s:
        """Keep the rows that may be drawn, and draw others in the place of the rest."""
        n, chosen = len(ids), ids[self._drawable(ids)]
        for attempt in range(_REDRAWS):
            if len(chosen) >= n:
                return chosen[:n]
            more = self._draw(min((n - len(chosen)) << (attempt + 1), _CANDIDATES), True, stream)
            chosen = np.concatenate([chosen, more[self._drawable(more)]])
            if not replace:
                chosen = chosen[np.sort(np.unique(chosen, return_index=True)[1])]
        return self._draw_by_scanning(n, replace, stream)

    def _draw_by_scanning(self, n: int, replace: bool, stream: int) -> Int64s:
        """Count the rows that may be drawn, which chance has failed to find, and pick by rank."""
        bounds = self._state.bounds()
        total = sum(map(len, self._scan(bounds, stream)))
        if total < (1 if replace else n):
            raise too_few(n, total, stream, " that have a successor or are terminated")
        ranks = np.empty(n, np.int64)
        draw_ranks(self._random, total, _NO_SET if replace else _empty_set(n), ranks)
        ids = np.full(n, -1, np.int64)  # Any left like this were lapped, and read as gone.
        for drawable in self._scan(bounds, stream):
            here = (ranks >= 0) & (ranks < len(drawable))
            ids[here] = drawable[ranks[here]]
            ranks -= len(drawable)
        return ids

    def _scan(self, bounds: tuple[Int64s, Int64s], stream: int) -> Iterator[Int64s]:
        oldest, ends = bounds
        for each in range(len(ends)) if stream < 0 else [stream]:
            for start in range(oldest[each], ends[each], _CANDIDATES):
                ids = ids_of(each, start, min(start + _CANDIDATES, int(ends[each])))
                yield ids[self._drawable(ids)]

    def _drawable(self, ids: Int64s) -> NDArray[np.bool_]:
        status, row, arrays = self._reader.attempt(ids, self._flags, 0)
        if status == GONE:
            return np.zeros(len(ids), bool)
        if status != OK:
            raise self._reader.fault(status, int(ids[row]))
        drawable: NDArray[np.bool_] = arrays[0] & (NO_NEXT | TERMINAL) != NO_NEXT
        return drawable


def _empty_set(n: int) -> Int64s:
    return np.full(n + n // 2 + 1, -1, np.int64)


def too_few(n: int, total: int, stream: int, which: str = "") -> NotEnoughDataError:
    place = "the buffer" if stream < 0 else f"stream {stream}"
    if total == 0:
        return NotEnoughDataError(f"cannot sample: {place} holds no transitions{which}")
    return NotEnoughDataError(
        f"cannot sample {n:,} without replacement: {place} holds {total:,} transitions{which}"
    )
