"""Arrays that stay in their archive, and views of them. Each is read forward, piece by piece."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np

from ...fields import dtypes, trees
from ...fields.ends import has_ended
from ...fields.roles import END_FLAGS
from ...fields.schema import Field, Schema
from ...fields.values import Array, Bools, fit
from ..source import MemoryPlan, spans
from .hdf5_reader import ChunkReader, Pieces, RowReader

Tree = dict[str, Any]  # of columns, in dicts and tuples

BOOL, OBJECT = np.dtype(bool), np.dtype(object)
_is_storable = lru_cache(64)(dtypes.is_storable)


class Column:
    """As it is, something that was found and cannot be read. Subclasses can."""

    inputs: Sequence["Column"] = ()  # those that it reads side by side
    dataset: Any = None  # the HDF5 dataset whose chunks it needs memory for
    is_computed = False  # whether its values may differ from those of the array of its name

    def __init__(
        self, name: str, shape: tuple[int, ...] = (), dtype: dtypes.DType = OBJECT
    ) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 0

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def has_rows(self, *counts: int) -> bool:
        """Whether it has one of these numbers of rows, and they are of a fixed size."""
        return bool(self.shape) and self.rows in counts and _is_storable(self.dtype)

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        """Rows `start` to `stop`. A piece is valid only until the next is asked for."""
        raise ValueError(f"{self.name} is not an array")

    def steps(self, reader: ChunkReader, start: int, stop: int) -> Iterator[slice]:
        """The rows of each piece, for a column that is free to choose."""
        widest = max(1, self.row_bytes, *(column.row_bytes for column in self.inputs))
        rows = max(1, reader.piece_bytes // widest)
        return (slice(at, min(at + rows, stop)) for at in range(start, stop, rows))

    def parts(self) -> Iterator["Column"]:
        yield self
        for column in self.inputs:
            yield from column.parts()

    def at_index(self, number: int) -> "Column":
        """`self[:, number]`."""
        return Derived(lambda rows: rows[:, number], [self], self.shape[2:], self.dtype)

    def squeezed(self) -> "Column":
        """Without the second axis of `(N, 1)`."""
        return self.at_index(0) if self.shape[1:] == (1,) else self

    def __str__(self) -> str:
        kind = "not an array" if type(self) is Column else f"{self.dtype} of shape {self.shape}"
        return f"{self.name} ({kind})"


class InMemory(Column):
    """An array that is in memory already."""

    def __init__(self, name: str, array: Array) -> None:
        super().__init__(name, array.shape, array.dtype)
        self._array = array

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        yield self._array[start:stop]


class SparseFlags(Column):
    """Flags that are set in a few rows, whose numbers are given in order."""

    is_computed = True

    def __init__(self, name: str, rows: int, marked: Sequence[int] | Array) -> None:
        super().__init__(name, (rows,), BOOL)
        self._marked = np.asarray(marked, np.int64)

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        for rows in self.steps(reader, start, stop):
            piece = np.zeros(rows.stop - rows.start, bool)
            low, high = np.searchsorted(self._marked, [rows.start, rows.stop])
            piece[self._marked[low:high] - rows.start] = True
            yield piece


class RowRanges(Column):
    """Some ranges of a column's rows, one after another."""

    def __init__(self, column: Column, ranges: Sequence[tuple[int, int]]) -> None:
        if not all(0 <= start <= stop <= column.rows for start, stop in ranges):
            raise ValueError(f"{column} has too few rows")
        rows = sum(stop - start for start, stop in ranges)
        super().__init__(column.name, (rows, *column.shape[1:]), column.dtype)
        self.inputs, self._ranges = [column], [(column, *each) for each in ranges]

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        for column, low, high in self._ranges:
            if max(start, 0) < min(stop, high - low):
                yield from column.pieces(reader, low + max(start, 0), min(low + stop, high))
            start, stop = start - (high - low), stop - (high - low)


class Joined(RowRanges):
    """Columns end to end. None may be an HDF5 dataset, for which memory is planned beforehand."""

    def __init__(self, columns: Sequence[Column]) -> None:
        first = columns[0]
        for column in columns:
            if (column.shape[1:], column.dtype) != (first.shape[1:], first.dtype):
                raise ValueError(f"{first} goes on as {column}")
        super().__init__(first, [])
        self.shape = (sum(column.rows for column in columns), *first.shape[1:])
        self._ranges = [(column, 0, column.rows) for column in columns]


class Derived(Column):
    """A function of the same rows of some columns."""

    def __init__(
        self,
        function: Callable[..., Array],
        inputs: Sequence[Column],
        row_shape: tuple[int, ...],
        dtype: dtypes.DType,
    ) -> None:
        for column in inputs:
            if not column.has_rows(inputs[0].rows):
                raise ValueError(f"{column} does not match {inputs[0]}")
        super().__init__(inputs[0].name, (inputs[0].rows, *row_shape), dtype)
        self.inputs, self._function = inputs, function

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        with ExitStack() as stack:
            inputs = [_opened(column, reader, start, stop, stack) for column in self.inputs]
            for rows in self.steps(reader, start, stop):
                yield self._function(*(each.take(rows.stop - rows.start) for each in inputs))


def flags(function: Callable[..., Bools], *columns: Column) -> Column:
    """A function of flags, which the archive may hold as numbers, or as `(N, 1)`."""
    inputs = [column.squeezed() for column in columns]

    def apply(*arrays: Array) -> Bools:
        pairs = zip(arrays, inputs, strict=True)
        return function(*(fit(array, BOOL, column.name) for array, column in pairs))

    computed = Derived(apply, inputs, inputs[0].shape[1:], BOOL)
    computed.is_computed = True
    return computed


def as_flag(column: Column) -> Column:
    return flags(np.asarray, column)


def inverted(tree: Any) -> Any:
    return each(tree, lambda column: flags(np.logical_not, column))


def but_not(flag: Column, other: Column) -> Column:
    return flags(lambda first, second: first & ~second, flag, other)


def episode_ends(fields: Tree, rows: int) -> Column:
    """The rows in which the end flags among `fields` end an episode."""
    tree = each({name: fields[name] for name in END_FLAGS if name in fields}, as_flag)
    if not tree:
        return SparseFlags("ends", rows, [])
    schema = Schema.declare(trees.transform(tree, lambda _, flag: Field(flag.shape[1:], BOOL)))
    inputs = [column for _, column in trees.walk(tree)]
    return Derived(lambda *arrays: has_ended(schema, arrays), inputs, (), BOOL)


def ending(rows: int, is_terminated: bool) -> Tree:
    """The end flags of one whole episode."""
    ended, never = SparseFlags("the last step", rows, [rows - 1]), SparseFlags("no step", rows, [])
    if is_terminated:
        return {"terminated": ended, "truncated": never}
    return {"terminated": never, "truncated": ended}


def each(tree: Any, change: Callable[[Column], Column]) -> Any:
    return trees.transform(tree, lambda _, column: change(column))


def cut(tree: Any, start: int, stop: int) -> Any:
    return each(tree, lambda column: RowRanges(column, [(start, stop)]))


def of_environment(tree: Any, number: int) -> Any:
    """Of arrays whose second axis is that of environments."""
    return each(tree, lambda column: column.at_index(number))


def ring(tree: Any, slots: int, oldest: int, count: int, base: int = 0) -> Any:
    """`count` rows of a ring of `slots` rows that lies from row `base` on, oldest first."""
    if not (0 <= count <= slots and 0 <= oldest < max(1, slots)):
        raise ValueError(f"a ring of {slots:,} slots cannot hold {count:,} rows from {oldest:,} on")
    before_wrap = min(count, slots - oldest)
    ranges = [(base + oldest, base + oldest + before_wrap), (base, base + count - before_wrap)]
    return each(tree, lambda column: RowRanges(column, ranges))


@contextmanager
def read_columns(columns: Sequence[Column], plan: MemoryPlan) -> Iterator[list[RowReader]]:
    parts = [part for column in columns for part in column.parts()]
    datasets = [part.dataset for part in parts if part.dataset is not None]
    with ExitStack() as stack:
        reader = ChunkReader(datasets, len(parts) - len(datasets), plan, stack)
        yield [_opened(column, reader, 0, column.rows, stack) for column in columns]


def scan(columns: Sequence[Column], plan: MemoryPlan) -> Iterator[list[Array]]:
    """The same rows of each column, through all that the first has."""
    most = max(1, min(plan.batch_bytes, 1_000_000) // (sum(c.row_bytes for c in columns) + 32))
    with read_columns(columns, plan) as readers:
        for count in spans(columns[0].rows, most):
            yield [rows.take(count) for rows in readers]


def values(column: Column, plan: MemoryPlan, most: int = 1 << 16) -> Array:
    """The whole of a short column."""
    if not column.has_rows(column.rows) or math.prod(column.shape) > most:
        raise ValueError(f"{column} should be a few numbers")
    with read_columns([column], plan) as [rows]:
        return rows.take(column.rows)


def _opened(
    column: Column, reader: ChunkReader, start: int, stop: int, stack: ExitStack
) -> RowReader:
    return RowReader(column, stack.enter_context(closing(column.pieces(reader, start, stop))))
