"""The `compact` layout of an export: each frame once, in the dtype in which it is stored."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...fields.encodings import FieldEncoding
from ...fields.packing import Packing
from ...fields.schema import Schema
from ...fields.values import Array
from ..containers.hdf5_reader import RowReader
from ..source import Indexed, RowBatch
from .layouts import Shapes, dataset_name, escape

_INDEX = np.dtype("<i8")


class Compact:
    """A paired or stacked leaf is the frames of `frames/X` from `index/X` on."""

    def __init__(self, schema: Schema, packing: Packing) -> None:
        self._encodings, self._framed = packing.encodings(schema), []
        self.names = {form.leaf.path: _name("steps", form) for form in self._encodings}
        self.derived: list[str] = []
        for number, form in enumerate(self._encodings):
            leaf, is_paired = form.leaf, form.leaf.name in schema.pairs
            if leaf.nbytes and (is_paired or form.depth > 1) and schema.own(leaf) == leaf:
                numbers = [
                    number,
                    *([schema.numbers[schema.twin_path(leaf.path)]] if is_paired else []),
                ]
                self._framed.append(_Framed(numbers, [self._encodings[each] for each in numbers]))
        self.datasets: Shapes = {}
        self._whole = dict(enumerate(self._encodings))
        for framed in self._framed:
            self.datasets[framed.name] = framed.form.frame_shape, framed.form.dtype
            self.datasets |= dict.fromkeys(framed.indices, ((), _INDEX))
            self.names |= {
                self._whole.pop(number).leaf.path: framed.name for number in framed.numbers
            }
        for form in self._whole.values():
            self.datasets[self.names[form.leaf.path]] = form.leaf.shape, form.dtype

    def split(self, batch: RowBatch, is_followed: bool) -> Iterator[tuple[str, Array]]:
        for number, form in self._whole.items():
            yield self.names[form.leaf.path], form.encode(batch.arrays[number])
        for framed in self._framed:
            yield from framed.split([batch.arrays[number] for number in framed.numbers])

    def join(self, readers: dict[str, RowReader], count: int) -> list[Array]:
        arrays = {
            number: form.decode(readers[self.names[form.leaf.path]].take(count).view(form.dtype))
            for number, form in self._whole.items()
        }
        for framed in self._framed:
            arrays.update(zip(framed.numbers, framed.join(readers, count), strict=True))
        return [arrays[number] for number in range(len(arrays))]


class _Framed:
    """A leaf, and its twin if it has one."""

    def __init__(self, numbers: list[int], encodings: list[FieldEncoding]) -> None:
        self.numbers, self.form = numbers, encodings[0]
        self.name, self.indices = (
            _name("frames", self.form),
            [_name("index", each) for each in encodings],
        )
        self._overlap = self.form.depth + len(numbers) - 2  # frames that two rows can share
        self._count = 0  # frames written or read so far
        self._last = np.empty((0, *self.form.frame_shape), self.form.dtype)  # the overlap of them

    def split(self, values: list[Any]) -> Iterator[tuple[str, Array]]:
        indexed = values if isinstance(values[0], Indexed) else self._indexed(values)
        start, stop = int(indexed[0].starts[0]), int(indexed[-1].starts[-1]) + self.form.depth
        frames = indexed[0].frames[start:stop]
        shared = self._overlap * (frames[: self._overlap].tobytes() == self._last.tobytes())
        for name, each in zip(self.indices, indexed, strict=True):
            yield name, (each.starts + (self._count - shared - start)).astype(_INDEX)
        yield self.name, frames[shared:]
        self._count += len(frames) - shared
        self._last = frames[-self._overlap :].copy()

    def _indexed(self, values: list[Array]) -> list[Indexed]:
        """Share frames by the buffer's own rule: where the bytes are equal."""
        form, overlap, rows = self.form, self._overlap, len(values[0])
        frames = np.empty((rows, len(values), form.depth, *form.frame_shape), form.dtype)
        for part, each in enumerate(values):
            frames[:, part] = form.split(each)
        frames = frames.reshape(rows, -1, *form.frame_shape)
        bits = frames.reshape(*frames.shape[:2], -1).view(np.uint8)
        is_new = np.ones(frames.shape[:2], bool)
        is_new[1:, :overlap] = (bits[1:, :overlap] != bits[:-1, -overlap:]).any(axis=(1, 2))[
            :, None
        ]
        gaps = np.zeros(rows, np.int64)
        if len(values) > 1:
            is_apart = (bits[:, 1 : form.depth] != bits[:, form.depth : -1]).any(axis=(1, 2))
            is_new[:, form.depth : -1], gaps = is_apart[:, None], np.where(is_apart, form.depth, 1)
        kept, lasts = frames[is_new], np.cumsum(is_new.sum(axis=1)) - form.depth
        return [Indexed(kept, lasts - gaps), Indexed(kept, lasts)][: len(values)]

    def join(self, readers: dict[str, RowReader], count: int) -> list[Array]:
        depth, base = self.form.depth, self._count - len(self._last)
        starts = np.stack([readers[name].take(count) for name in self.indices], axis=1) - base
        gaps = np.diff(starts.ravel(), prepend=0)
        if not ((gaps >= 0) & (gaps <= depth)).all():
            raise ValueError(f"{self.indices[0]} does not run through the frames in order")
        added = readers[self.name].take(max(0, int(starts[-1, -1]) + depth - len(self._last)))
        frames = np.concatenate([self._last, added.view(self.form.dtype)], dtype=self.form.dtype)
        self._count, self._last = self._count + len(added), frames[-self._overlap :].copy()
        return [self.form.join(frames[each[:, None] + np.arange(depth)]) for each in starts.T]


def _name(group: str, form: FieldEncoding) -> str:
    return dataset_name(f"{group}/{escape(form.leaf.name)}", form.leaf)
