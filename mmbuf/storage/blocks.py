"""Handing one log's blocks to streams as they need them, and taking them back."""

import numpy as np

from .files import Files
from .kernels.tables import Int64s
from .recovery import live_blocks, used_slots

_AHEAD_SHARE, _AHEAD_MOST_BYTES = 32, 1 << 22


class Blocks:
    """A free block is a hole in its file. The lowest is used first, as those are mapped."""

    def __init__(self, files: Files, number: int, tails: Int64s, heads: Int64s) -> None:
        self._log, self._segments = files.layout.logs[number], files.segments[number]
        self._ring = files.rings[number]
        self._least_ahead = 32 * 1024 // len(files.layout.logs)
        self._is_free = np.ones(self._segments.blocks, bool)
        self._is_free[used_slots(files, number, tails, heads)] = False
        self._tails = tails[:, number].copy()

        # A writer that died may have left blocks that hold no live row.
        ring_blocks = self._log.ring_blocks
        firsts, counts = live_blocks(self._log.block_records, self._tails, heads[:, number])
        for stream in np.flatnonzero(np.count_nonzero(self._ring, axis=1) > counts):
            dead = np.arange(firsts[stream] + counts[stream], firsts[stream] + ring_blocks)
            self._ring[stream, dead % ring_blocks] = 0
        self._punch(np.flatnonzero(self._is_free))

    def fits(self, stream: int, wanted: int) -> bool:
        """Whether a stream's ring can reach record `wanted` without releasing a block first."""
        per_block = self._log.block_records
        return bool(
            (wanted - 1) // per_block - self._tails[stream] // per_block < self._log.ring_blocks
        )

    def reserve(self, stream: int, start: int, wanted: int) -> int:
        """Take disk space for a stream's records from `start` to at least `wanted`.

        Returns how far it went: a little further where the stream is large, to need fewer calls.
        """
        per_block, record_bytes = self._log.block_records, self._log.record_bytes
        held_bytes = (wanted - int(self._tails[stream])) * record_bytes
        ahead = max(self._least_ahead, min(held_bytes // _AHEAD_SHARE, _AHEAD_MOST_BYTES))
        stop = min(wanted + ahead // record_bytes, -(-wanted // per_block) * per_block)
        for block in range(start // per_block, -(-stop // per_block)):
            entry, base = block % self._log.ring_blocks, block * per_block
            if self._ring[stream, entry] == 0:
                self._ring[stream, entry] = self._take() + 1
            slot = int(self._ring[stream, entry]) - 1
            self._segments.reserve(slot, max(start - base, 0), min(stop - base, per_block))
        return stop

    def release(self, tails: Int64s, emptied: Int64s) -> None:
        """Free the blocks before each stream's new tail, and all those of `emptied` streams."""
        per_block, ring_blocks = self._log.block_records, self._log.ring_blocks
        firsts, stops = self._tails // per_block, tails // per_block
        stops[emptied] = firsts[emptied] + ring_blocks
        freed = [np.empty(0, np.int32)]
        for stream in np.flatnonzero(stops > firsts):
            entries = np.arange(firsts[stream], stops[stream]) % ring_blocks
            slots = self._ring[stream, entries] - 1
            self._ring[stream, entries] = 0
            freed.append(slots[slots >= 0])
            self._is_free[freed[-1]] = True
        self._tails[:] = tails
        self._punch(np.concatenate(freed))

    def _take(self) -> int:
        if not self._is_free.any():
            self._segments.grow()
            added = self._segments.blocks - len(self._is_free)
            self._is_free = np.append(self._is_free, np.ones(added, bool))
        slot = int(self._is_free.argmax())
        self._is_free[slot] = False
        return slot

    def _punch(self, slots: Int64s) -> None:
        """Punch out each run of free slots that has one of `slots`.

        Blocks do not end on page boundaries, and a shared page goes only with both its blocks.
        """
        edges = np.flatnonzero(np.diff(self._is_free, prepend=False, append=False))
        for run in np.unique(np.searchsorted(edges, slots, side="right") // 2):
            self._segments.release(int(edges[2 * run]), int(edges[2 * run + 1]))
