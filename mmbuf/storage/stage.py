"""Checking the user's values, and laying them out as records for the append kernel."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import dtypes
from ..schema import END_FLAGS, Leaf
from ..values import Array, fit
from .kernels.tables import END_FLAG, FLAGS_AT, Records
from .layout import Layout, Spot

_STAGE_BYTES = 512 * 1024  # small enough to stay in the processor's cache


class Stage:
    """Room for `rows` transitions. Nothing that is staged reaches the disk until it is appended."""

    def __init__(self, layout: Layout) -> None:
        self._leaves = layout.schema.leaves
        self.rows = max(1, min(_STAGE_BYTES // layout.row_bytes, layout.waiting_rows, 1 << 14))
        strides = [log.parts * log.record_bytes for log in layout.logs]
        self.starts = np.cumsum([0, *strides[:-1]], dtype=np.int64) * self.rows
        self.memory = np.zeros(self.rows * layout.row_bytes, np.uint8)

        def column(spot: Spot, shape: tuple[int, ...], dtype: dtypes.DType) -> Array:
            start = self.starts[spot.log] + spot.part * layout.logs[spot.log].record_bytes
            row = np.ndarray(shape, dtype, self.memory, start + spot.offset)
            steps = (strides[spot.log], *row.strides)
            return np.ndarray((self.rows, *shape), dtype, self.memory, start + spot.offset, steps)

        self.flags = column(Spot(0, 0, FLAGS_AT), (), np.dtype(np.uint8))
        self.priorities = np.empty(self.rows, np.int64)  # as `PRIORITY` records
        if layout.priority_log is not None:
            self.priorities = column(Spot(layout.priority_log, 0, 0), (), np.dtype(np.int64))
        self.rewards = np.zeros(self.rows)  # summed over the agents
        self._columns = [
            column(layout.spots[number], leaf.shape, leaf.dtype)
            if leaf.nbytes
            else np.empty((self.rows, *leaf.shape), leaf.dtype)
            for number, leaf in enumerate(self._leaves)
        ]
        self._rewards = [self._columns[number] for number in layout.schema.under("reward")]
        self._has_one_reward = [(each.ndim, each.dtype.kind) for each in self._rewards] == [
            (1, "f")
        ]
        self._first_row = [
            (leaf, column[0, ...], leaf.dtype, leaf.shape, _scalar_ranges(leaf))
            for leaf, column in zip(self._leaves, self._columns, strict=True)
        ]

    def put_one(self, values: Sequence[Any]) -> None:
        """Check and stage one transition. The two shortcuts make `add` several times faster."""
        for value, (leaf, view, dtype, shape, ranges) in zip(values, self._first_row, strict=False):
            kind = type(value)
            if kind is np.ndarray:
                if value.dtype == dtype and value.shape == shape:
                    view[...] = value
                    continue
            elif kind in ranges:
                limits = ranges[kind]
                if limits is None or limits[0] <= value <= limits[1]:
                    view[()] = value
                    continue
            view[...] = fit(leaf.array(value), dtype, leaf.path)
        if self._has_one_reward:
            self.rewards[0] = self._rewards[0].item(0)
        elif self._rewards:
            self.rewards[:1] = summed([column[:1] for column in self._rewards])

    def put_many(self, arrays: Sequence[Array], start: int, stop: int) -> None:
        """Stage a range of the rows of arrays that `checked_arrays` returned."""
        for leaf, column, array in zip(self._leaves, self._columns, arrays, strict=True):
            column[: stop - start] = fit(array[start:stop], leaf.dtype, leaf.path)
        if self._rewards:
            self.rewards[: stop - start] = summed([each[: stop - start] for each in self._rewards])


def summed(rewards: Sequence[Array]) -> Array:
    """Each row's rewards, added up in float64."""
    with np.errstate(all="ignore"):
        sums = [dtypes.widened(array).reshape(len(array), -1).sum(axis=1) for array in rewards]
        return np.asarray(sum(sums))


def checked_arrays(leaves: Sequence[Leaf], values: Sequence[Any], rows: int) -> list[Array]:
    """The values as arrays of `rows` rows, every element of which fits its leaf."""
    arrays = [leaf.array(value, (rows,)) for leaf, value in zip(leaves, values, strict=True)]
    for index, (leaf, array) in enumerate(zip(leaves, arrays, strict=True)):
        if array.dtype == leaf.dtype:
            continue
        # A large array is cast in pieces, and again when it is staged, to bound the memory.
        piece = max(1, _STAGE_BYTES // max(1, leaf.nbytes, array[:1].nbytes))
        if rows <= piece:
            arrays[index] = fit(array, leaf.dtype, leaf.path)
        else:
            for start in range(0, rows, piece):
                fit(array[start : start + piece], leaf.dtype, leaf.path)
    return arrays


def _scalar_ranges(leaf: Leaf) -> dict[type, tuple[float, float] | None]:
    """For types of scalar, the values that are sure to fit `leaf`; None where all do."""
    dtype = leaf.dtype
    if leaf.shape or dtype.kind not in "biuf" or dtypes.is_small_float(dtype.name):
        return {}
    ranges: dict[type, tuple[float, float] | None] = {bool: None, np.bool_: None}
    if dtype.kind == "f":
        info = np.finfo(dtype)
        largest = min(float(info.max), sys.float_info.max) if dtype.itemsize <= 8 else 0.0
        ranges[float] = ranges[np.float64] = (-largest, largest)
        ranges[int] = (-(2 ** min(info.nmant, 52)), 2 ** min(info.nmant, 52))
    elif dtype.kind != "b":
        ranges[int] = (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if dtype.isnative:
        ranges[dtype.type] = None
    return ranges


def end_flag_table(layout: Layout) -> Records:
    """Where each agent's end flags are in the step record. A lone flag stands for all agents."""
    schema = layout.schema
    kinds = []
    for name in END_FLAGS:
        elements = []
        # Sorted, so that dicts of agents line up whatever the order of their keys.
        for number in sorted(schema.under(name), key=lambda number: schema.leaves[number].path):
            leaf, mask = schema.leaves[number], -1
            size = leaf.dtype.itemsize
            if dtypes.is_float(leaf.dtype):  # Without its sign bit, -0.0 is not set either.
                sign_bit = 7 if leaf.dtype.byteorder == ">" else 8 * size - 1
                mask = (1 << 63) - 1 if sign_bit == 63 else ~(1 << sign_bit)
            for at in range(0, leaf.nbytes, size):
                elements.append((layout.spots[number].offset + at, size, mask))
        kinds.append(np.array(elements, END_FLAG))
    agents = max(map(len, kinds))
    return np.stack([np.resize(elements, agents) for elements in kinds], axis=1)
