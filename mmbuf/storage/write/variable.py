"""Laying out the values that go to the byte log, and their references in the staged steps."""

from collections.abc import Iterator

import numpy as np

from ...fields import variable
from ...fields.values import Array, Batch, Int64s
from .. import system
from ..kernels.tables import COMMITTED, RECLAIMED_BEFORE, STREAM_SHIFT
from ..kernels.variable import checksum_of_value
from ..read.reader import Projection, Reader
from .stage import Stage

_PIECE_BYTES = 1 << 22  # of the caller's values that are staged at a time

Reference = tuple[int, int, int]


class VariableStage:
    """A successor's value is stored once, if the next row starts with the same bytes."""

    def __init__(self, reader: Reader, stage: Stage) -> None:
        self._reader, self._stage, self._layout = reader, stage, reader.layout
        schema, leaves = reader.layout.schema, reader.layout.variable_leaves
        self._twins = {
            number: schema.numbers[schema.twin_path(schema.leaves[number].path)]
            for number in leaves
            if schema.leaves[number].name in schema.pairs
        }
        self._observations = self._twins.keys() & set(schema.under(schema.observation))
        self.shows_breaks = bool(self._observations)
        self._successors = Projection(reader.layout, self._twins.values(), references=True)
        self._successors_values = Projection(reader.layout, self._twins.values())

    def pieces(self, arrays: Batch, most_rows: int) -> Iterator[slice]:
        """Split checked rows, so that large values are staged a few at a time."""
        columns = self._columns(arrays).values()
        start, size = 0, 0
        for row, values in enumerate(zip(*columns, strict=True)):
            if row - start == most_rows or size > _PIECE_BYTES:
                yield slice(start, row)
                start, size = row, 0
            size += sum(getattr(value, "nbytes", 0) or len(value) for value in values)
        if start < (rows := len(next(iter(columns)))):
            yield slice(start, rows)

    def put(self, arrays: Batch, streams: Int64s, heads: Int64s) -> list[bytes]:
        """Stage the references of a run of checked rows for each stream, whose log ends at its
        head. Returns the bytes to append there."""
        encodings, threads = self._layout.encodings, system.core_count()
        stored = {
            number: variable.to_bytes(encodings[number], column, threads)
            for number, column in self._columns(arrays).items()
        }
        rows = len(next(iter(stored.values()))) // len(streams)
        return [
            self._put_run(stored, range(run * rows, (run + 1) * rows), stream, head)
            for run, (stream, head) in enumerate(zip(streams.tolist(), heads.tolist(), strict=True))
        ]

    def _put_run(
        self, stored: dict[int, list[bytes]], rows: range, stream: int, head: int
    ) -> bytes:
        before, new = self._newest(stream), []
        for row in rows:
            references = {}
            for number, values in stored.items():
                value, (shareable, reference) = values[row], before.get(number, (None, (0, 0, 0)))
                if value != shareable:
                    reference = head, len(value), checksum_of_value(np.frombuffer(value, np.uint8))
                    new.append(value)
                    head += len(value)
                    if before and number in self._observations:
                        self._stage.mark_break(row)
                self._stage.columns[number][row] = references[number] = reference
            before = {
                own: (stored[twin][row], references[twin]) for own, twin in self._twins.items()
            }
        return b"".join(new)

    def _newest(self, stream: int) -> dict[int, tuple[bytes, Reference]]:
        """For each leaf that has a successor: the value of that in the stream's newest row."""
        counters = self._reader.files.state.view[stream]
        if not self._twins or counters[COMMITTED] == counters[RECLAIMED_BEFORE]:
            return {}
        ids = np.array([stream << STREAM_SHIFT | counters[COMMITTED] - 1])
        references = self._reader.read(ids, self._successors, verify=False)
        columns = self._reader.read(ids, self._successors_values, verify=False)
        return {
            own: (variable.to_bytes(self._layout.encodings[own], column)[0], reference.item())
            for own, column, reference in zip(self._twins, columns, references, strict=True)
        }

    def _columns(self, arrays: Batch) -> dict[int, Array]:
        schema = self._layout.schema
        leaves = schema.flatten({name: arrays[name] for name in schema.tree})
        return {number: leaves[number] for number in self._layout.variable_leaves}
