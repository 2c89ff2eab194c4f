"""Rows that cannot be read in place, such as text or Python objects, in a temporary file."""

import array
import itertools
import math

import numpy as np

from ...fields import dtypes, trees
from ...fields.schema import MAX_LEAVES
from ...fields.values import Array
from .columns import Column, Tree
from .hdf5_reader import ChunkReader, Pieces
from .listing import Workspace
from .raw import ScratchFile

_WAITING_BYTES = 1 << 21
_ARRAY_BYTES = 160  # that NumPy takes beside an array's items


class Spool:
    """Each column grows at its own pace, and has the least dtype that holds all its rows."""

    def __init__(self, workspace: Workspace) -> None:
        self._file = ScratchFile("the spool", workspace.plan.spill_folder, workspace.resources)
        self._columns: dict[trees.Keys, _Spooled] = {}
        self._waiting_bytes = 0

    def append(self, keys: trees.Keys, rows: Array) -> None:
        """Some more rows of the column at `keys`. The caller must not change them."""
        if (column := self._columns.get(keys)) is None:
            if len(self._columns) >= MAX_LEAVES:
                raise ValueError(f"it has more than {MAX_LEAVES:,} fields")
            column = self._columns[keys] = _Spooled(trees.path_of(keys), rows, self._file)
        column.append(rows)
        self._waiting_bytes += rows.nbytes + _ARRAY_BYTES
        if self._waiting_bytes > _WAITING_BYTES:
            self._write()

    def columns(self) -> Tree:
        """One whose rows are not all alike cannot be read."""
        self._write()
        return trees.nest(
            (keys, column if column.is_regular else Column(column.name, (column.rows,)))
            for keys, column in self._columns.items()
        )

    def _write(self) -> None:
        for column in self._columns.values():
            column.write()
        self._waiting_bytes = 0


class _Spooled(Column):
    def __init__(self, name: str, rows: Array, file: ScratchFile) -> None:
        super().__init__(name, (0, *rows.shape[1:]), rows.dtype)
        self.is_regular = not rows.dtype.hasobject
        self._file = file
        self._waiting: list[Array] = []
        self._offsets, self._counts = array.array("q"), array.array("q")  # of each run in the file
        self._dtypes: list[dtypes.DType] = []

    def append(self, rows: Array) -> None:
        dtype = dtypes.common(self.dtype, rows.dtype)
        self.shape = (self.rows + len(rows), *self.shape[1:])
        if dtype is None or rows.shape[1:] != self.shape[1:]:
            self.is_regular = False
        elif self.is_regular:
            if dtype != self.dtype:  # One long text would widen all the rows that wait.
                self.write()
            self.dtype = dtype
            self._waiting.append(rows)

    def write(self) -> None:
        if self._waiting and self.is_regular:
            rows = np.concatenate(self._waiting, dtype=self.dtype)
            self._offsets.append(self._file.append(rows.tobytes()))
            self._counts.append(len(rows))
            self._dtypes.append(self.dtype)
        self._waiting = []

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        firsts = itertools.accumulate(self._counts, initial=0)
        runs = zip(firsts, self._offsets, self._counts, self._dtypes, strict=False)
        for first, offset, length, dtype in runs:
            for rows in self.steps(reader, max(start, first), min(stop, first + length)):
                count, size = rows.stop - rows.start, math.prod(self.shape[1:]) * dtype.itemsize
                data = self._file.read_at(offset + (rows.start - first) * size, count * size)
                piece = np.ndarray((count, *self.shape[1:]), dtype, data)
                yield piece.astype(self.dtype, copy=False)
