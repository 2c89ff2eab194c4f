"""A handle's priority tree, kept in step with the priorities on disk."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError, MissingRowError
from ..storage.kernels.jit import bound
from ..storage.kernels.tables import (
    ERA,
    GONE,
    OK,
    POSITION_MASK,
    PRIORITY,
    STREAM_SHIFT,
    UNKNOWN_BLOCK,
    Int64s,
)
from ..storage.reader import Columns, Reader
from ..storage.state import IGNORED_UPDATES, UPDATES
from . import tree as kernels

Floats = NDArray[np.float64]

_NO_STREAMS = np.empty(0, np.int64)
_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


def encode(priorities: Floats, alpha: float) -> Int64s:
    """Checked priorities, one-dimensional, as `PRIORITY` records. Only zero gives no mass."""
    most = min(_HUGE, (_HUGE / 2) ** (1 / alpha)) if alpha > 1 else _HUGE
    if len(priorities) and not 0 <= priorities.min() <= priorities.max() <= most:
        wrong = priorities[~((priorities >= 0) & (priorities <= most))][0]
        raise ArgumentError(f"a priority must be from 0 to {most:.3g}, not {wrong}")
    records, is_positive = np.empty(len(priorities), PRIORITY), priorities > 0
    records["priority"] = stored = (np.maximum(priorities, _TINY) * is_positive).astype(np.float32)
    records["mass"] = np.maximum(stored.astype(np.float64) ** alpha, _TINY) * is_positive
    return records.view(np.int64)


class Priorities:
    """Not thread-safe. Its first use reads every priority once; a draw or update is O(log n)."""

    def __init__(self, reader: Reader, alpha: float) -> None:
        self._reader, self._files, self._alpha = reader, reader.files, alpha
        self._header, self._disk = reader.files.state.header, reader.files.disk
        bucket, ring, leaves = reader.layout.tree_shape()
        self._tree = kernels.Tree(
            np.empty(2 * leaves, kernels.NODE),
            np.empty((reader.layout.streams, 2), np.int64),
            bucket.bit_length() - 1,
            ring.bit_length() - 1,
        )
        self._first_root = leaves // ring
        self._updates: int | None = None  # the folder's count when the tree was last sound
        self._default = (0.0, 0)
        self._kernels: dict[Any, Callable[..., int]] = {}
        self._nothing = Columns(reader.layout, [])

    def default(self, streams: Int64s) -> int:
        """The record for a new row of `streams`: the greatest priority that stays live, or 1."""
        self._catch_up(streams)
        greatest = self._tree.nodes.item(1)[2] or 1.0
        if greatest != self._default[0]:
            self._default = greatest, encode(np.array([greatest]), self._alpha).item()
        return self._default[1]

    def draw(self, n: int, stream: int, random: Int64s) -> tuple[Int64s, Floats] | None:
        """Ids and masses from a stream, or from all if that is -1. None if nothing has a mass."""
        ids, masses = np.empty(n, np.int64), np.empty(n)
        root = 1 if stream < 0 else self._first_root + stream
        while True:
            self._catch_up()
            if self._tree.nodes.item(root)[0] == 0:
                return None
            if self._succeeds(kernels.descend, self._tree, random, root, ids, masses):
                return ids, masses

    def weights(self, masses: Floats, beta: float) -> NDArray[np.float32]:
        """The importance weights of the last draw."""
        least = min(self._tree.nodes.item(1)[1], _HUGE)
        weights: NDArray[np.float32] = ((least / masses) ** beta).astype(np.float32)
        return weights

    def update(self, ids: Int64s, priorities: Floats) -> None:
        records = encode(priorities, self._alpha)
        if (row := self._call(kernels.first_unknown, ids)) >= 0:
            raise MissingRowError(f"the transition with id {ids[row]} was never stored")
        if self._disk.counters[:, ERA].any():
            ids = self._without_lost(ids)
        self._catch_up()
        self._header[UPDATES] += 1  # Until the tree is sound again, it does not match this.
        ignored = self._header[IGNORED_UPDATES:]
        nodes = np.empty(len(ids), np.int64)
        status = self._call(kernels.update, self._tree, ids, records, nodes, ignored)
        self._header[UPDATES] += 1  # A reader that began to rebuild meanwhile does so again.
        if status != OK:
            raise self._files.fault(status, "a priority")
        self._updates = self._header.item(UPDATES)

    def _without_lost(self, ids: Int64s) -> Int64s:
        """Put -1 for each id whose row a crash lost, and whose position another row now has."""
        oldest, _ = self._files.state.bounds()
        held = np.flatnonzero((ids >= 0) & (ids & POSITION_MASK >= oldest[ids >> STREAM_SHIFT]))
        found, kept = ids[held], ids.copy()
        self._reader.read(found, self._nothing)
        lost = held[found != ids[held]]
        kept[lost] = -1
        self._header[IGNORED_UPDATES] += len(lost)
        return kept

    def _catch_up(self, adding: Int64s = _NO_STREAMS) -> None:
        while True:
            updates = self._header.item(UPDATES)
            if updates != self._updates:
                self._tree.nodes[:], self._tree.seen[:] = (0, np.inf, 0), 0
                self._updates = updates
            if self._succeeds(kernels.catch_up, self._tree, adding):
                return

    def _succeeds(self, kernel: Callable[..., int], *arguments: Any) -> bool:
        """Run a kernel. If a writer outran it, the tree is left to be built again."""
        status = self._call(kernel, *arguments)
        if status == OK:
            return True
        self._updates = None
        if status == GONE or (status == UNKNOWN_BLOCK and self._files.refresh()):
            return False
        raise self._files.fault(status, "a priority")

    def _call(self, kernel: Callable[..., int], *arguments: Any) -> int:
        if kernel not in self._kernels:
            self._kernels[kernel] = bound(kernel, self._disk, *arguments)
        return self._kernels[kernel](self._disk, *arguments)
