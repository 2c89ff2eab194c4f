"""How likely each row is to start a window: all alike, or by priority.

`Chooser` makes transitions, sequences and draws across shards out of a `Selector`. Whole episodes
and epochs are uniform, and use none. `docs/internals.md` lists what a new one needs.
"""

from typing import Protocol

import numpy as np

from ..fields.values import Array, Floats, Int64s
from ..storage.index import Index, Priorities, Streams

# Rows in the order drawn, the mass of each, and the total mass that each was drawn from.
# A single number stands for all the rows.
Candidates = tuple[Int64s, Floats | float, Floats | float]


class Selector(Protocol):
    """Draws rows in proportion to their masses. It need not be thread-safe."""

    skips_undrawable: bool  # whether it never draws a row that lacks its next observation

    def draw(self, n: int, replace: bool, stream: Streams, trim: int) -> Candidates | None:
        """`n` rows, or without replacement as many as there are. None if there are none.

        Each stream's newest `trim` rows would be rejected, and may be left out.
        """

    def masses(self, ids: Int64s) -> Floats:
        """The mass of each of these rows."""

    def weights(self, masses: Floats | float, beta: float) -> Array | None:
        """The importance weights for masses that were just drawn, if batches should have any."""

    def most_draws(self, stream: Streams) -> int:
        """How many rows can be drawn in the time that it takes to list every window."""


class Uniform:
    """Every row has a mass of one. A draw costs O(1), and reads nothing."""

    skips_undrawable = False

    def __init__(self, index: Index) -> None:
        self._index = index

    def draw(self, n: int, replace: bool, stream: Streams, trim: int) -> Candidates | None:
        ids, total = self._index.draw_rows(n, replace, stream, trim)
        if total == 0:
            return None
        if replace:
            return ids, 1.0, total
        if total < n:
            return self.draw(total, replace, stream, trim)
        return ids, 1.0, np.arange(total, total - n, -1.0)

    def masses(self, ids: Int64s) -> Floats:
        return np.ones(len(ids))

    def weights(self, masses: Floats | float, beta: float) -> None:
        return None

    def most_draws(self, stream: Streams) -> int:
        return self._index.episode_count(stream, complete=False) // 8


class Prioritized:
    """A row's mass is `priority ** alpha`. A draw costs O(log capacity)."""

    skips_undrawable = True

    def __init__(self, index: Index, priorities: Priorities) -> None:
        self._index, self._priorities = index, priorities

    def draw(self, n: int, replace: bool, stream: Streams, trim: int) -> Candidates | None:
        return self._priorities.draw(n, replace, stream, self._index.random.state)

    def masses(self, ids: Int64s) -> Floats:
        return self._priorities.masses(ids)

    def weights(self, masses: Floats | float, beta: float) -> Array:
        return self._priorities.weights(np.asarray(masses), beta)

    def most_draws(self, stream: Streams) -> int:
        return self._index.rows(stream).total // 4
