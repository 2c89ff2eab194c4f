"""Handing blocks to streams as they need them, and taking them back.

A free block is a hole in its file, or zeros in the priority log, and no table on the disk still
lists it. Until that is so, its owner is negated. The lowest is used first, as those are mapped.
"""

import numpy as np

from ..errors import damaged
from ..fields.values import Int64s
from .files.locks import BLOCKS, PRIORITIES, Locks
from .files.logs import LogFiles
from .read.extents import LiveExtents

_AHEAD_SHARE, _AHEAD_MOST_BYTES = 32, 1 << 22
_SPARE_BYTES = 32 * 1024  # for each stream: space taken ahead, and as much not yet given back


class Blocks:
    """For this handle's claimed streams. One thread may reserve while another releases."""

    def __init__(self, files: LogFiles, locks: Locks) -> None:
        self._files, self._locks, self._logs = files, locks, files.layout.logs
        self._spare_bytes = _SPARE_BYTES // len(self._logs)
        self.tails = np.zeros((files.layout.streams, len(self._logs)), np.int64)
        self._punched = self.tails.copy()

    def adopt(self, found: LiveExtents) -> None:
        self.tails[found.streams] = self._punched[found.streams] = found.tails

    def fits(self, stream: int, wanted: list[int]) -> bool:
        """Whether a stream's rings can reach these records without releasing a block first."""
        return all(
            (head - 1) // log.block_records - tail // log.block_records < log.ring_blocks
            for log, tail, head in zip(self._logs, self.tails[stream].tolist(), wanted, strict=True)
        )

    def reserve(self, number: int, stream: int, start: int, wanted: int) -> int:
        """Take disk space for a stream's records in a log, from `start` to at least `wanted`.

        Returns how far it went: a little further where the stream is large, to need fewer calls.
        """
        log, ring = self._logs[number], self._files.rings[number][stream]
        per_block = log.block_records
        held_bytes = (wanted - int(self.tails[stream, number])) * log.record_bytes
        ahead = max(self._spare_bytes, min(held_bytes // _AHEAD_SHARE, _AHEAD_MOST_BYTES))
        stop = min(wanted + ahead // log.record_bytes, -(-wanted // per_block) * per_block)
        for block in range(start // per_block, -(-stop // per_block)):
            entry, base = block % log.ring_blocks, block * per_block
            if ring[entry] == 0:
                self._locks.run(BLOCKS, self._take, number, stream, entry)
            shift = (int(ring[entry]) - 1) * per_block - base
            self._files.segments[number].reserve(
                max(start, base) + shift, min(stop, base + per_block) + shift
            )
        return stop

    def release(self, streams: Int64s, tails: Int64s) -> None:
        """Free what lies before the streams' new tails, once RECLAIMED_BEFORE is durable."""
        for number, log in enumerate(self._logs):
            firsts, stops = (
                each[:, number] // log.block_records for each in (self.tails[streams], tails)
            )
            for at in np.flatnonzero(stops > firsts):
                self._unlist(number, streams[at], np.arange(firsts[at], stops[at]))
        self._free(streams)
        self.tails[streams] = tails
        for number, log in enumerate(self._logs):  # and the start of each oldest block
            dead = (tails - self._punched[streams])[:, number] * log.record_bytes
            for stream in streams[dead > self._spare_bytes].tolist():
                block, count = divmod(int(self.tails[stream, number]), log.block_records)
                slot = int(self._files.rings[number][stream, block % log.ring_blocks]) - 1
                start = slot * log.block_records
                self._files.segments[number].release(start, start + count * (slot >= 0))
                self._punched[stream, number] = self.tails[stream, number]

    def recount(self, found: LiveExtents, has_crashed: bool) -> None:
        """Set every owner from the extents of all streams. After a crash, `reclaim` must follow."""
        for number, segments in enumerate(self._files.segments):
            (slots, streams), owners = found.slots(self._files, number), self._files.owners[number]
            if not has_crashed:
                self._forget_dead(found, number)
            owners[:] = 0
            owners[: segments.blocks] = has_crashed
            owners[slots] = streams + 1
            if has_crashed:
                segments.drop_strays()

    def reclaim(self, found: LiveExtents) -> None:
        """Free every block of these streams that holds no live record."""
        for number in range(len(self._logs)):
            owners = self._files.owners[number]
            is_dead = np.isin(owners, found.streams + 1)
            is_dead[found.slots(self._files, number)[0]] = False
            self._forget_dead(found, number)
            owners[is_dead] *= -1
        if (priority_log := self._files.layout.priority_log) is not None:
            self._wipe_past_heads(found, priority_log)
        self._free(found.streams, always=True)

    def _wipe_past_heads(self, found: LiveExtents, number: int) -> None:
        log, rings = self._logs[number], self._files.rings[number]
        for stream, head in zip(found.streams, found.heads[:, number].tolist(), strict=True):
            block, used = divmod(head, log.block_records)
            slot = int(rings[stream, block % log.ring_blocks]) - 1
            if used and slot >= 0:
                start = slot * log.block_records
                self._files.segments[number].wipe(start + used, start + log.block_records)

    def _forget_dead(self, found: LiveExtents, number: int) -> None:
        ring, (firsts, counts) = self._files.rings[number], found.blocks(self._files, number)
        for at in np.flatnonzero(np.count_nonzero(ring[found.streams], axis=1) > counts):
            dead = np.arange(firsts[at] + counts[at], firsts[at] + ring.shape[1])
            ring[found.streams[at], dead % ring.shape[1]] = 0

    def _unlist(self, number: int, stream: int, blocks: Int64s) -> None:
        ring = self._files.rings[number][stream]
        listed = ring[blocks % len(ring)]
        self._files.owners[number][listed[listed > 0] - 1] = -1 - stream
        ring[blocks % len(ring)] = 0

    def _free(self, streams: Int64s, always: bool = False) -> None:
        files, freed = self._files, []
        for owners, segments in zip(files.owners, files.segments, strict=False):
            slots = np.flatnonzero(owners[: segments.blocks] < 0)
            freed.append(slots[np.isin(-1 - owners[slots], streams)])
        if not (always or any(map(len, freed))):
            return
        wiped, number = [], files.layout.priority_log  # Its free blocks are zeros, not holes.
        if number is not None and (always or len(freed[number]) > 0):
            self._locks.run(PRIORITIES, bool)  # An update that began earlier may store there.
            size, wiped = self._logs[number].block_records, [files.segments[number]]
            for slot in freed[number].tolist():
                files.segments[number].wipe(slot * size, (slot + 1) * size)
        files.sync(wiped)
        self._locks.run(BLOCKS, self._disown, freed)

    def _disown(self, freed: list[Int64s]) -> None:
        for number, slots in enumerate(freed):
            self._files.owners[number][slots] = 0
        for number, slots in enumerate(freed):
            self._punch(number, slots)

    def _take(self, number: int, stream: int, entry: int) -> None:
        segments, owners = self._files.segments[number], self._files.owners[number]
        ring = self._files.rings[number][stream]
        with self._files.refreshing:
            if owners[: segments.blocks].all():
                segments.refresh()
            slot = int((owners[: segments.blocks + 1] == 0).argmax())
            if owners[slot] != 0:
                raise damaged(self._files.folder, "no block is free; close every writer to mend it")
            if slot == segments.blocks:
                segments.grow()
                segments.refresh()
            owners[slot], ring[entry] = stream + 1, slot + 1  # with no call for Ctrl-C to land in

    def _punch(self, number: int, slots: Int64s) -> None:
        """Punch out each run of free slots that has one of `slots`.

        Blocks do not end on page boundaries, and a shared page goes only with both its blocks.
        """
        segments, size = self._files.segments[number], self._logs[number].block_records
        if len(slots):
            is_free = self._files.owners[number][: segments.blocks] == 0
            edges = np.flatnonzero(np.diff(is_free, prepend=False, append=False))
            for run in np.unique(np.searchsorted(edges, slots, side="right") // 2):
                segments.release(int(edges[2 * run]) * size, int(edges[2 * run + 1]) * size)
