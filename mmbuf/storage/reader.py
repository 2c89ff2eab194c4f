"""Reading transitions by id."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..errors import Error, MissingRowError, disk_errors
from ..values import Array
from .files import Files
from .kernels.gather import NUMBERS, VERIFY, gather
from .kernels.jit import bound
from .kernels.tables import (
    COLUMN,
    FLAGS_AT,
    GONE,
    OK,
    POINTER_BYTES,
    POINTERS_AT,
    POSITION_MASK,
    STREAM_SHIFT,
    UNKNOWN_BLOCK,
    Int64s,
)
from .layout import Layout, Spot

_ROWS_AT_ONCE = 4096  # The disk is told of this many at a time.
_NO_BYTES = np.empty(0, np.uint8)


class Columns:
    """What to read: some leaves and then, if asked for, the flags and the frame pointers."""

    def __init__(
        self, layout: Layout, leaves: Iterable[int], *, flags: bool = False, pointers: bool = False
    ) -> None:
        every = layout.schema.leaves
        wanted = [
            (layout.spots.get(number, Spot(0, 0, 0)), every[number].shape, every[number].dtype)
            for number in leaves
        ]
        # Only a read of whole transitions has all the bytes that the checksum covers.
        self.checks = VERIFY if len(wanted) == len(every) else 0
        if flags:
            wanted.append((Spot(0, 0, FLAGS_AT), (), np.dtype(np.uint8)))
        if pointers:
            pointers_shape = (len(layout.logs) - 1, POINTER_BYTES)
            wanted.append((Spot(0, 0, POINTERS_AT), pointers_shape, np.dtype(np.uint8)))

        # Frames get an allocation apart, so that keeping a batch's rewards does not keep its
        # observations. In order of falling alignment, each array starts aligned for any rows.
        self.row_bytes = [0, 0]
        table = []
        views: dict[int, tuple[tuple[int, ...], Any, bool, int]] = {}
        for index in sorted(range(len(wanted)), key=lambda index: -wanted[index][2].alignment):
            spot, shape, dtype = wanted[index]
            is_wide, size = spot.log > 0, int(np.prod(shape)) * dtype.itemsize
            views[index] = (shape, dtype, is_wide, self.row_bytes[is_wide])
            if size:
                table.append((spot.log, spot.part, spot.offset, size, self.row_bytes[is_wide]))
            self.row_bytes[is_wide] += size
        self.table = np.array(table, COLUMN)
        self._views = [views[index] for index in range(len(wanted))]
        self._rows = -1
        self._sized: list[tuple[tuple[int, ...], Any, bool, int]] = []

    def split(self, rows: int, memory: Sequence[Any]) -> list[Array]:
        """The arrays within the narrow and the wide allocation."""
        if rows != self._rows:
            self._sized = [
                ((rows, *shape), dtype, is_wide, rows * start)
                for shape, dtype, is_wide, start in self._views
            ]
            self._rows = rows
        return [
            np.ndarray(shape, dtype, memory[is_wide], offset)
            for shape, dtype, is_wide, offset in self._sized
        ]


class Reader:
    """Not thread-safe: it owns the kernel's work table."""

    def __init__(self, files: Files) -> None:
        self._files, self._disk = files, files.disk
        self.layout = files.layout
        self._work = np.empty((NUMBERS + len(files.layout.logs), 2 * _ROWS_AT_ONCE), np.int64)
        columns = np.empty(0, COLUMN)
        self._gather = bound(
            gather, self._disk, self._work, ids_of(0, 0, 0), columns, _NO_BYTES, _NO_BYTES, 0
        )

    def attempt(self, ids: Int64s, columns: Columns, checks: int) -> tuple[int, int, list[Array]]:
        """Gather `ids`, setting their eras. Returns a status, the row it concerns, and arrays.

        `ids` must be a contiguous, one-dimensional int64 array.
        """
        rows = len(ids)
        narrow_bytes, wide_bytes = columns.row_bytes
        narrow = np.empty(rows * narrow_bytes, np.uint8)
        wide = np.empty(rows * wide_bytes, np.uint8) if wide_bytes else _NO_BYTES
        while True:
            status, row = self._gather(
                self._disk, self._work, ids, columns.table, narrow, wide, checks
            )
            if status == OK:
                return OK, 0, columns.split(rows, (narrow, wide))
            with disk_errors(self._files.folder):
                if status != UNKNOWN_BLOCK or not self._files.refresh():
                    return status, row, []

    def read(self, ids: Int64s, columns: Columns) -> list[Array]:
        """Gather `ids`, setting their eras, and verify them if the columns are whole rows."""
        status, row, arrays = self.attempt(ids, columns, columns.checks)
        if status != OK:
            raise self.fault(status, int(ids[row]))
        return arrays

    def fault(self, status: int, row_id: int) -> Error:
        subject = f"transition {row_id & POSITION_MASK} of stream {row_id >> STREAM_SHIFT}"
        if status == GONE:
            return MissingRowError(f"{subject} was evicted while it was being read")
        return self._files.fault(status, subject)


def ids_of(stream: int, start: int, stop: int) -> Int64s:
    """The ids, less their eras, of a range of a stream's positions."""
    base = stream << STREAM_SHIFT
    return np.arange(base + start, base + stop, dtype=np.int64)
