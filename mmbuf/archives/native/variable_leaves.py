"""Text, varying arrays and image files in an export: their values end to end, and each row's span.

HDF5's own variable-length types lie in a heap, which has no checksum and is never compressed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...fields import variable
from ...fields.dtypes import DType
from ...fields.encodings import FieldEncoding
from ...fields.schema import MAX_ROW_BYTES, Schema
from ...fields.values import Array, Int64s
from ..containers.hdf5_reader import RowReader
from ..source import with_twin

Shapes = dict[str, tuple[tuple[int, ...], DType]]
_SPAN = (2,), np.dtype("<i8")


class VariableLeaf:
    """A leaf, and its twin if it has one, each a group with `spans` into the same `values`.

    They take turns, row by row. A value that equals the one before it has the same span.
    """

    def __init__(self, numbers: list[int], encoding: FieldEncoding, groups: list[str]) -> None:
        self.numbers, self._encoding = numbers, encoding
        self.values, *self.links = (f"{group}/values" for group in groups)
        self._spans = [f"{group}/spans" for group in groups]
        field = encoding.leaf.variable
        self.holds_files = field is None
        self._shape, self._dtype = (), np.dtype("u1")
        if field is not None and not field.is_text:
            self._shape, self._dtype = field.shape[1:], field.dtype
        self._item_bytes = math.prod(self._shape) * self._dtype.itemsize
        self.datasets: Shapes = {self.values: (self._shape, self._dtype)}
        self.datasets |= dict.fromkeys(self._spans, _SPAN)
        # The last value so far: as it was written, or as a column that was read.
        self._last_span, self._last = (0, 0), b""
        self._newest = variable.from_bytes(encoding, np.empty(0, np.uint8), np.zeros(1, np.int64))
        self._ahead = np.empty((0, 2), np.int64)  # spans that were read before their values

    def split(self, arrays: Sequence[Array]) -> Iterator[tuple[str, Array]]:
        in_turns = np.stack([arrays[number] for number in self.numbers], axis=1).ravel()
        spans, new = [], []
        for value in map(bytes, variable.to_bytes(self._encoding, in_turns)):
            if value != self._last:
                start = self._last_span[1]
                self._last_span, self._last = (start, start + len(value) // self._item_bytes), value
                new.append(value)
            spans.append(self._last_span)
        for turn, name in enumerate(self._spans):
            yield name, np.array(spans[turn :: len(self._spans)], _SPAN[1])
        yield self.values, np.frombuffer(b"".join(new), self._dtype).reshape(-1, *self._shape)

    def look_ahead(self, readers: Mapping[str, RowReader], count: int) -> Int64s:
        """The bytes of each of the next `count` rows, which `join` may then take in pieces."""
        spans = np.stack([readers[name].take(count) for name in self._spans], axis=1).reshape(-1, 2)
        before = np.concatenate([[self._last_span], spans[:-1]])
        lengths = spans[:, 1] - spans[:, 0]
        is_in_order = (spans == before).all(axis=1) | (spans[:, 0] == before[:, 1])
        is_sized = (lengths >= 0) & (lengths <= MAX_ROW_BYTES // self._item_bytes)
        if not (is_in_order & is_sized).all():
            raise ValueError(f"{self._spans[0]} does not run through the values in order")
        self._ahead = spans
        return np.asarray(lengths.reshape(count, -1).sum(axis=1) * self._item_bytes)

    def join(self, readers: Mapping[str, RowReader], count: int) -> dict[int, Array]:
        """The next `count` rows of each leaf, by its number."""
        spans, self._ahead = np.split(self._ahead, [count * len(self.numbers)])
        is_new = (spans != np.concatenate([[self._last_span], spans[:-1]])).any(axis=1)
        lengths = (spans[:, 1] - spans[:, 0])[is_new]
        joined = readers[self.values].take(int(lengths.sum())).reshape(-1).view(np.uint8)
        new = variable.from_bytes(self._encoding, joined, lengths * self._item_bytes)
        values = np.concatenate([self._newest, new])[np.cumsum(is_new)]
        self._last_span, self._newest = tuple(spans[-1].tolist()), values[-1:].copy()
        turns = len(self.numbers)
        return {number: values[turn::turns] for turn, number in enumerate(self.numbers)}


def variable_leaves(
    schema: Schema, encodings: Sequence[FieldEncoding], names: Mapping[str, str]
) -> list[VariableLeaf]:
    """`names` has the group of each leaf, by its path."""
    found = []
    for encoding in encodings:
        if encoding.is_variable and schema.own(leaf := encoding.leaf) == leaf:
            numbers = with_twin(schema, leaf)
            groups = [names[schema.leaves[number].path] for number in numbers]
            found.append(VariableLeaf(numbers, encoding, groups))
    return found
