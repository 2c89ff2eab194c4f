"""Checking the user's values, and laying them out as records for the append kernel."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...fields import dtypes
from ...fields.encodings import FieldEncoding
from ...fields.roles import FLAGS
from ...fields.values import Array, Bytes, fit
from ..format.layout import FieldLocation, Layout
from ..kernels.objects import ONE
from ..kernels.tables import END_FLAG, FIRST, FLAGS_AT, NO_NEXT, Records
from ..kernels.write_state import NOT_FIRST
from .object_table import Intake

# Each filling costs Python 100 µs, yet the stage should stay in the processor's cache.
_STAGE_BYTES = 1 << 20


class Stage:
    """Room for `rows` transitions. Nothing that is staged reaches the disk until it is appended."""

    def __init__(self, layout: Layout) -> None:
        self._encodings = layout.encodings
        self.rows = max(1, min(_STAGE_BYTES // layout.row_bytes, layout.waiting_rows, 1 << 14))
        strides = [log.parts * log.frame_bytes for log in layout.logs]
        outgoing = [
            (log.kind == "frames") * log.row_records * log.record_bytes for log in layout.logs
        ]
        edges = np.cumsum([0, *strides, *outgoing], dtype=np.int64) * self.rows
        self.starts = edges[:-1].reshape(2, -1).T.copy()
        self.memory = np.zeros(edges[-1], np.uint8)

        def column(location: FieldLocation, encoding: FieldEncoding) -> Array:
            """A leaf's place in each row. That of a stack has the axes of `split_shape`."""
            frame_bytes, dtype, shape = (
                layout.logs[location.log].frame_bytes,
                encoding.dtype,
                encoding.leaf.shape,
            )
            if not encoding.leaf.nbytes:
                return np.empty((self.rows, *shape), dtype)
            start = (
                self.starts[location.log, 0]
                + location.part * encoding.depth * frame_bytes
                + location.offset
            )
            steps = list(np.ndarray(encoding.frame_shape, dtype, self.memory, start).strides)
            if encoding.depth > 1:
                shape = encoding.split_shape
                steps.insert(encoding.axis, frame_bytes)
            steps.insert(0, strides[location.log])
            return np.ndarray((self.rows, *shape), dtype, self.memory, start, steps)

        self.flags = column(
            FieldLocation(0, 0, FLAGS_AT), FieldEncoding.plain((), np.dtype(np.uint8))
        )
        self.steps = column(
            FieldLocation(0, 0, 0), FieldEncoding.plain((strides[0],), np.dtype(np.uint8))
        )
        self.priorities = np.empty(self.rows, np.int64)  # as `PRIORITY` records
        if layout.priority_log is not None:
            location = FieldLocation(layout.priority_log, 0, 0)
            self.priorities = column(location, FieldEncoding.plain((), np.dtype(np.int64)))
        self.rewards = np.zeros(self.rows)  # summed over the agents
        self._columns = [
            column(layout.locations.get(number, FieldLocation(0, 0, 0)), encoding)
            for number, encoding in enumerate(self._encodings)
        ]
        self._rewards = [
            (self._encodings[n], self._columns[n]) for n in layout.schema.playing("reward")
        ]
        self._schema, self._intake = layout.schema, Intake(layout, self._columns, self.rewards)

    def put(self, fields: dict[str, Any], rows: int = ONE) -> None:
        """Check and stage one transition, or as many as there is room for."""
        left = self._intake.take_in(id(fields), rows)
        if left:
            self._put_left(fields, rows, self._intake.leaves_left(left))
        if not self._intake.sums_rewards:
            self._sum_rewards(abs(rows))

    def _put_left(self, fields: dict[str, Any], rows: int, numbers: Iterable[int]) -> None:
        values, lead = self._schema.flatten(fields), () if rows == ONE else (rows,)
        for number in numbers:
            encoding, place = self._encodings[number], self._columns[number][: abs(rows)]
            place[...] = _stored(encoding, encoding.leaf.array(values[number], lead)).reshape(
                place.shape
            )
            if self._intake.sums_rewards and encoding.leaf.name == self._schema.roles.get("reward"):
                self._sum_rewards(abs(rows))

    def put_many(self, arrays: Sequence[Array], start: int, stop: int) -> None:
        """Stage a range of the rows of arrays that `checked_arrays` returned."""
        for encoding, column, array in zip(self._encodings, self._columns, arrays, strict=True):
            place = column[: stop - start]
            place[...] = _stored(encoding, array[start:stop]).reshape(place.shape)
        self._sum_rewards(stop - start)

    def _sum_rewards(self, rows: int) -> None:
        if self._rewards:
            self.rewards[:rows] = summed(
                [encoding.decode(each[:rows]) for encoding, each in self._rewards]
            )


def _stored(encoding: FieldEncoding, rows: Array) -> Array:
    return encoding.encode(fit(rows, encoding.leaf.dtype, encoding.leaf.path))


def staged_flags(lead: tuple[int, ...], first: Array | None, has_next: Array | None) -> Bytes:
    flags = np.zeros(lead, np.uint8)
    if first is not None:
        flags |= np.where(first, np.uint8(FIRST), np.uint8(NOT_FIRST))
    if has_next is not None:
        flags |= np.where(has_next, np.uint8(0), np.uint8(NO_NEXT))
    return flags


def summed(rewards: Sequence[Array]) -> Array:
    """Each row's rewards, added up in float64."""
    with np.errstate(all="ignore"):
        sums = [dtypes.widened(array).reshape(len(array), -1).sum(axis=1) for array in rewards]
        return np.asarray(sum(sums))


def checked_arrays(
    encodings: Sequence[FieldEncoding], values: Sequence[Any], rows: int
) -> list[Array]:
    """The values as arrays of `rows` rows, every element of which can be stored."""
    arrays = [
        encoding.leaf.array(value, (rows,))
        for encoding, value in zip(encodings, values, strict=True)
    ]
    for index, (encoding, array) in enumerate(zip(encodings, arrays, strict=True)):
        leaf = encoding.leaf
        if array.dtype == leaf.dtype and encoding.quantizer is None:
            continue
        # A large array is cast in pieces, and again when it is staged, to bound the memory.
        piece = max(1, _STAGE_BYTES // max(1, leaf.nbytes, array[:1].nbytes))
        if rows <= piece:
            array = arrays[index] = fit(array, leaf.dtype, leaf.path)
        for start in range(0, rows, piece):
            _stored(encoding, array[start : start + piece])
    return arrays


def end_flag_table(layout: Layout) -> Records:
    """Where each agent's flags are in the step record. A lone flag stands for all agents."""
    schema = layout.schema
    kinds = []
    for role in FLAGS:
        elements = []
        # Sorted, so that dicts of agents line up whatever the order of their keys.
        for number in sorted(schema.playing(role), key=lambda number: schema.leaves[number].path):
            leaf, mask = schema.leaves[number], -1
            size = leaf.dtype.itemsize
            if dtypes.is_float(leaf.dtype):  # Without its sign bit, -0.0 is not set either.
                sign_bit = 7 if leaf.dtype.byteorder == ">" else 8 * size - 1
                mask = (1 << 63) - 1 if sign_bit == 63 else ~(1 << sign_bit)
            for at in range(0, leaf.nbytes, size):
                elements.append((layout.locations[number].offset + at, size, mask))
        kinds.append(np.array(elements, END_FLAG))
    agents = max(map(len, kinds))
    return np.stack([np.resize(elements, agents) for elements in kinds], axis=1)
