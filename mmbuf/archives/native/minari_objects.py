"""Text and image files as Minari has them: in datasets of HDF5's variable-length types.

HDF5 keeps no checksum of those, so another dataset has the size and the CRC-32 of each value.
"""

import io
import zlib
from typing import Any

import h5py
import numpy as np

from ...errors import ArgumentError
from ...fields import images
from ...fields.schema import Field, Leaf
from ...fields.values import Array, Int64s
from ...fields.variable import column
from ..containers.hdf5 import NewFile
from ..containers.hdf5_reader import RowReader
from .plain_attributes import is_plain_text

CHECKS = Field((2,), np.dtype("<u4"))
_CHUNK_ROWS = 1024


def checks_name(name: str) -> str:
    return f"mmbuf/checks/{name}"


def stored_values(leaf: Leaf, values: Array) -> Array:
    """A column of `bytes`."""
    if leaf.variable is None:
        return column([_for_pillow(file, leaf) for file in values])
    if not all(map(is_plain_text, values)):
        raise ArgumentError(
            f"Minari cannot hold the NUL or the lone surrogate in the text of {leaf.path!r}; "
            "choose the other fields with fields (--fields), or another layout"
        )
    return column([text.encode() for text in values])


def _for_pillow(file: bytes, leaf: Leaf) -> bytes:
    """Minari takes the pixels as Pillow opens them. Where those would differ, it gets a PNG."""
    with images.libraries()[1].open(io.BytesIO(file), formats=["JPEG", "PNG"]) as image:
        if image.mode in ("L", "RGB", "RGBA", "I;16") and not file.endswith(images.REVERSED):
            return file
    return images.encode("png", images.decode([file], leaf.shape, leaf.dtype)[0])


def checks_of(values: Array) -> Array:
    return np.array([(len(value), zlib.crc32(value)) for value in values], CHECKS.dtype)


class ObjectWriter:
    def __init__(self, file: NewFile, name: str, leaf: Leaf, most_rows: int) -> None:
        self._file, self._is_text = file, leaf.variable is not None
        dtype = h5py.string_dtype() if self._is_text else h5py.vlen_dtype(np.uint8)
        chunks = (min(most_rows, _CHUNK_ROWS),)
        self._dataset = file.h5.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=chunks)

    def append(self, values: Array) -> None:
        # A heap may be left half empty, when the next value does not fit it.
        self._file.reserve(2 * sum(map(len, values)) + 64 * len(values))
        if not self._is_text:
            values = column([np.frombuffer(value, np.uint8) for value in values])
        start = len(self._dataset)
        self._dataset.resize((start + len(values),))
        self._dataset.write_direct(values.astype(self._dataset.dtype), None, np.s_[start:])


class ObjectReader:
    """Takes rows in order, as a `RowReader` does, once `look_ahead` has passed them."""

    def __init__(self, dataset: Any, leaf: Leaf, checks: RowReader) -> None:
        self._dataset, self._is_text, self._checks = dataset, leaf.variable is not None, checks
        self._row, self._ahead = 0, np.empty((0, 2), CHECKS.dtype)

    def look_ahead(self, count: int) -> Int64s:
        """The sizes of the next `count` values."""
        self._ahead = self._checks.take(count)
        return self._ahead[:, 0].astype(np.int64)

    def take(self, count: int) -> Array:
        values = column([bytes(value) for value in self._dataset[self._row : self._row + count]])
        if not np.array_equal(checks_of(values), self._ahead[:count]):
            raise ValueError(f"a value of {self._dataset.name} does not match its checksum")
        self._row, self._ahead = self._row + count, self._ahead[count:]
        return column([value.decode() for value in values]) if self._is_text else values
