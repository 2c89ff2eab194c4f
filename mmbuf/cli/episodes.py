"""Reading a source through, for what `mmbuf info` says and draws of its episodes."""

import math
from contextlib import closing
from typing import Any

import numpy as np

from ..archives.source import MemoryPlan, Progress, RowBatch, Source, reported
from ..fields import dtypes
from ..fields.ends import has_ended
from ..fields.schema import Leaf
from ..fields.values import Array

_MOST_POINTS = 20_000
_STRIP_FRAMES, _STRIPS = 8, 3
LEAST_SIDE = 16


class Episodes:
    """A source's complete episodes. Of very many, `points` has evenly spaced ones."""

    def __init__(self, source: Source, plan: MemoryPlan, progress: Progress) -> None:
        self._schema, total = source.schema, sum(source.lengths)
        self.count = self.without_successor = 0
        self.has_rewards = bool(source.schema.playing("reward"))
        # For each: its number, how far through its stream it ended, its length and its return.
        self.points: Array = np.empty((0, 4))
        self._every = 1
        self._least, self._most = np.full(2, np.inf), np.full(2, -np.inf)
        self._sums = np.zeros(2)
        observed = source.schema.playing("obs")
        images = [number for number in observed if is_image(source.schema.leaves[number])]
        self.frames: dict[str, dict[int, Array]] = {
            source.schema.leaves[number].path: {} for number in images[:_STRIPS]
        }
        wanted = np.unique(np.linspace(0, total - 1, _STRIP_FRAMES).astype(int)).tolist()
        row = position = 0
        open_episode = np.full(2, np.nan)
        with closing(source.batches(plan)) as batches:
            for batch in reported(batches, total, progress):
                rows = len(batch.first)
                for path, frames in self.frames.items():
                    array = batch.arrays[source.schema.numbers[path]]
                    frames.update(
                        {at: array[at - row].copy() for at in wanted if 0 <= at - row < rows}
                    )
                is_last = position + rows == source.lengths[batch.stream]
                open_episode = self._take(batch, position, open_episode, is_last)
                row, position = row + rows, 0 if is_last else position + rows

    def _take(self, batch: RowBatch, position: int, before: Array, is_last: bool) -> Array:
        """Takes and returns the open episode's length and return, NaN if it has no start."""
        rows = len(batch.first)
        rewards = np.zeros(rows)
        with np.errstate(all="ignore"):
            for number in self._schema.playing("reward"):
                rewards += dtypes.widened(batch.arrays[number]).reshape(rows, -1).sum(axis=1)
            groups, stops = np.cumsum(batch.first), np.append(np.flatnonzero(batch.first), rows)
            totals = np.stack([np.bincount(groups), np.bincount(groups, rewards)], axis=1)
            totals[0] += before
        is_whole = ~np.isnan(totals[:, 0])
        is_whole[-1] &= is_last and (
            not batch.has_next[-1] or has_ended(self._schema, batch.arrays)[-1]
        )
        self._add(position + stops[is_whole], totals[is_whole])
        self.without_successor += int((~batch.has_next).sum())
        return np.full(2, np.nan) if is_last else np.asarray(totals[-1])

    def _add(self, stops: Array, totals: Array) -> None:
        if not len(totals):
            return
        with np.errstate(all="ignore"):
            self._sums += totals.sum(axis=0)
        self._least = np.minimum(self._least, totals.min(axis=0))
        self._most = np.maximum(self._most, totals.max(axis=0))
        numbers = self.count + np.arange(len(totals))
        self.count += len(totals)
        while self.count > _MOST_POINTS * self._every:
            self._every *= 2
        points = np.vstack([self.points, np.column_stack([numbers, stops, totals])])
        self.points = points[points[:, 0] % self._every == 0]

    def facts(self) -> dict[str, Any]:
        """As `stats()` gives them for a buffer."""

        def spread(column: int, kind: type) -> dict[str, Any]:
            least, most = kind(self._least[column]), kind(self._most[column])
            return {"min": least, "mean": float(self._sums[column]) / self.count, "max": most}

        return {
            "episodes": self.count,
            "episode_length": spread(0, int) if self.count else None,
            "episode_return": spread(1, float) if self.count and self.has_rewards else None,
        }


def is_image(leaf: Leaf) -> bool:
    """Bytes with two long axes; or any numbers with those, and short axes for colour or a stack."""
    sides = [size for size in leaf.shape if size >= LEAST_SIDE]
    has_pixels = leaf.dtype == np.uint8 or (leaf.dtype.kind in "iuf" and len(leaf.shape) > 2)
    return has_pixels and len(sides) == 2 and math.prod(leaf.shape) > 0
