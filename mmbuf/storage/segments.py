"""The segment files of one log: arrays of equal blocks, which grow a block at a time."""

import os
from collections.abc import Iterator
from typing import Any

from . import npy, system
from .kernels.tables import HEADER_BYTES, Records
from .layout import Log

FOLDER = "segments"


class Segments:
    """Keeps a log's `entry` and its `rows` of the segment table true to the files.

    A *slot* numbers a block across all the files. Only a prefix of the slots is mapped.
    `folder` is a descriptor, because by now its path may lead to another buffer.
    """

    def __init__(
        self, folder: int, number: int, log: Log, entry: Any, rows: Records, writable: bool
    ) -> None:
        self._folder, self._prefix = folder, f"frames{number}" if log.kind == "frames" else log.kind
        self._log, self._entry, self._rows, self._writable = log, entry, rows, writable
        # Priorities are updated through the map, so their files must have no hole to fault on.
        self._is_solid = writable and log.kind == "priorities"
        self._descriptors: list[int] = []
        self._maps: list[tuple[int, int]] = []

    @property
    def blocks(self) -> int:
        return int(self._entry["blocks"])

    def name(self, segment: int) -> str:
        return f"{self._prefix}-{segment:04}.npy"

    def refresh(self) -> bool:
        """Take note of blocks that a writer has added. Returns whether there are any."""
        before, log = self.blocks, self._log
        for segment in range(before // log.segment_blocks, len(self._rows)):
            if segment == len(self._descriptors) and not self._open_existing(segment):
                break
            size = os.fstat(self._descriptors[segment]).st_size - HEADER_BYTES
            held = min(max(0, size) // log.block_bytes, log.segment_blocks)
            self._entry["blocks"] = segment * log.segment_blocks + held
            if held < log.segment_blocks:
                break
        return self.blocks > before

    def grow(self) -> None:
        """Add a block."""
        slot = self.blocks
        segment, index = divmod(slot, self._log.segment_blocks)
        if segment == len(self._descriptors):
            self._create(segment)
        descriptor = self._descriptors[segment]
        start = HEADER_BYTES + index * self._log.block_bytes
        if self._is_solid:
            system.reserve(descriptor, start, self._log.block_bytes)
        os.ftruncate(descriptor, start + self._log.block_bytes)
        os.pwrite(descriptor, self._header(index + 1), 0)
        self._entry["blocks"] = slot + 1

    def reserve(self, slot: int, start: int, stop: int) -> None:
        """Take the disk space for a range of a block's records."""
        base, size = slot * self._log.block_bytes, self._log.record_bytes
        for piece in self._pieces(base + start * size, base + stop * size):
            system.reserve(*piece)

    def release(self, start: int, stop: int) -> None:
        """Give back the disk space of a range of slots.

        This also drops their cached pages. Overwriting part of a page that is on the disk but
        not in the cache would have to read it first.
        """
        if self._is_solid:
            return
        for piece in self._pieces(start * self._log.block_bytes, stop * self._log.block_bytes):
            system.release(*piece)

    def sync(self) -> None:
        for descriptor in self._descriptors:
            system.sync(descriptor)

    def close(self) -> None:
        self._entry["blocks"] = 0  # From here on no kernel finds a record.
        while self._maps:
            system.unmap(*self._maps.pop())
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Split a range of the log's bytes into (descriptor, offset, size)."""
        segment_bytes = self._log.segment_blocks * self._log.block_bytes
        while start < stop:
            segment, offset = divmod(start, segment_bytes)
            size = min(stop - start, segment_bytes - offset)
            yield self._descriptors[segment], HEADER_BYTES + offset, size
            start += size

    def _header(self, blocks: int) -> bytes:
        return npy.header("|u1", (blocks, self._log.block_records, self._log.record_bytes))

    def _create(self, segment: int) -> None:
        descriptor = os.open(self.name(segment), os.O_RDWR | os.O_CREAT, 0o666, dir_fd=self._folder)
        with open(descriptor, "r+b") as file:
            file.write(self._header(0))
            file.flush()
            system.sync(descriptor)
        os.fsync(self._folder)
        self._open_existing(segment)

    def _open_existing(self, segment: int) -> bool:
        try:
            descriptor = os.open(
                self.name(segment),
                os.O_RDWR if self._writable else os.O_RDONLY,
                dir_fd=self._folder,
            )
        except FileNotFoundError:
            return False
        if os.fstat(descriptor).st_size < HEADER_BYTES:  # Its creation has not finished.
            os.close(descriptor)
            return False
        records = self._log.segment_blocks * self._log.block_records
        mapped = min(records, int(self._entry["mapped_records"]) - segment * records)
        address = 0
        if mapped > 0:
            size = HEADER_BYTES + mapped * self._log.record_bytes
            try:
                if self._is_solid:  # A copy of the folder may have made it sparse.
                    system.reserve(descriptor, 0, os.fstat(descriptor).st_size)
                address = system.map_file(descriptor, size, self._is_solid)
            except OSError:
                os.close(descriptor)
                raise
            self._maps.append((address, size))
        self._rows[segment] = descriptor, address
        self._descriptors.append(descriptor)
        return True
