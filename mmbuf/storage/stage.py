"""Checking the user's values, and laying them out as records for the append kernel."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import dtypes
from ..forms import Form
from ..schema import END_FLAGS, Leaf
from ..values import Array, fit
from .kernels.tables import END_FLAG, FLAGS_AT, Records
from .layout import Layout, Spot

_STAGE_BYTES = 512 * 1024  # small enough to stay in the processor's cache


class Stage:
    """Room for `rows` transitions. Nothing that is staged reaches the disk until it is appended."""

    def __init__(self, layout: Layout) -> None:
        self._forms = layout.forms
        self.rows = max(1, min(_STAGE_BYTES // layout.row_bytes, layout.waiting_rows, 1 << 14))
        strides = [log.parts * log.frame_bytes for log in layout.logs]
        outgoing = [
            (log.kind == "frames") * log.row_records * log.record_bytes for log in layout.logs
        ]
        edges = np.cumsum([0, *strides, *outgoing], dtype=np.int64) * self.rows
        self.starts = edges[:-1].reshape(2, -1).T.copy()
        self.memory = np.zeros(edges[-1], np.uint8)

        def column(spot: Spot, form: Form) -> Array:
            """A leaf's place in each row. That of a stack has the axes of `form.split_shape`."""
            frame_bytes, dtype, shape = (
                layout.logs[spot.log].frame_bytes,
                form.dtype,
                form.leaf.shape,
            )
            if not form.leaf.nbytes:
                return np.empty((self.rows, *shape), dtype)
            start = self.starts[spot.log, 0] + spot.part * form.depth * frame_bytes + spot.offset
            steps = list(np.ndarray(form.frame_shape, dtype, self.memory, start).strides)
            if form.depth > 1:
                shape = form.split_shape
                steps.insert(form.axis, frame_bytes)
            steps.insert(0, strides[spot.log])
            return np.ndarray((self.rows, *shape), dtype, self.memory, start, steps)

        self.flags = column(Spot(0, 0, FLAGS_AT), Form.plain((), np.dtype(np.uint8)))
        self.steps = column(Spot(0, 0, 0), Form.plain((strides[0],), np.dtype(np.uint8)))
        self.priorities = np.empty(self.rows, np.int64)  # as `PRIORITY` records
        if layout.priority_log is not None:
            spot = Spot(layout.priority_log, 0, 0)
            self.priorities = column(spot, Form.plain((), np.dtype(np.int64)))
        self.rewards = np.zeros(self.rows)  # summed over the agents
        self._columns = [
            column(layout.spots.get(number, Spot(0, 0, 0)), form)
            for number, form in enumerate(self._forms)
        ]
        self._rewards = [(self._forms[n], self._columns[n]) for n in layout.schema.under("reward")]
        kinds = [(each.ndim, each.dtype.kind) for _, each in self._rewards]
        self._lone_reward = self._rewards[0][1] if kinds == [(1, "f")] else None
        self._first_row: list[tuple[Form, Array, dtypes.DType, Any, Any]] = []
        for form, each in zip(self._forms, self._columns, strict=True):
            is_direct = form.narrowing is None and each.shape[1:] == form.leaf.shape
            shape, ranges = (
                (form.leaf.shape, _scalar_ranges(form.leaf)) if is_direct else (None, {})
            )
            self._first_row.append((form, each[0, ...], form.leaf.dtype, shape, ranges))

    def put_one(self, values: Sequence[Any]) -> None:
        """Check and stage one transition. The two shortcuts make `add` several times faster."""
        for value, (form, view, dtype, shape, ranges) in zip(values, self._first_row, strict=False):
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
            leaf = form.leaf
            view[...] = form.encode(fit(leaf.array(value), dtype, leaf.path)).reshape(view.shape)
        if self._lone_reward is not None:
            self.rewards[0] = self._lone_reward.item(0)
        else:
            self._sum_rewards(1)

    def put_many(self, arrays: Sequence[Array], start: int, stop: int) -> None:
        """Stage a range of the rows of arrays that `checked_arrays` returned."""
        for form, column, array in zip(self._forms, self._columns, arrays, strict=True):
            place = column[: stop - start]
            place[...] = _stored(form, array[start:stop]).reshape(place.shape)
        self._sum_rewards(stop - start)

    def _sum_rewards(self, rows: int) -> None:
        if self._rewards:
            self.rewards[:rows] = summed([form.decode(each[:rows]) for form, each in self._rewards])


def _stored(form: Form, rows: Array) -> Array:
    return form.encode(fit(rows, form.leaf.dtype, form.leaf.path))


def summed(rewards: Sequence[Array]) -> Array:
    """Each row's rewards, added up in float64."""
    with np.errstate(all="ignore"):
        sums = [dtypes.widened(array).reshape(len(array), -1).sum(axis=1) for array in rewards]
        return np.asarray(sum(sums))


def checked_arrays(forms: Sequence[Form], values: Sequence[Any], rows: int) -> list[Array]:
    """The values as arrays of `rows` rows, every element of which can be stored."""
    arrays = [form.leaf.array(value, (rows,)) for form, value in zip(forms, values, strict=True)]
    for index, (form, array) in enumerate(zip(forms, arrays, strict=True)):
        leaf = form.leaf
        if array.dtype == leaf.dtype and form.narrowing is None:
            continue
        # A large array is cast in pieces, and again when it is staged, to bound the memory.
        piece = max(1, _STAGE_BYTES // max(1, leaf.nbytes, array[:1].nbytes))
        if rows <= piece:
            array = arrays[index] = fit(array, leaf.dtype, leaf.path)
        for start in range(0, rows, piece):
            _stored(form, array[start : start + piece])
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
