"""Columns of JPEG or PNG files, as the frames that they show."""

import io
from typing import Any

import numpy as np

from ...fields.values import Array
from ..source import MemoryPlan
from .columns import Column, cut, read_columns
from .hdf5_reader import ChunkReader, Pieces
from .listing import library

_JPEG_START, _JPEG_END, _PNG_START = b"\xff\xd8\xff", b"\xff\xd9", b"\x89PNG\r\n\x1a\n"


def decoded(column: Column, plan: MemoryPlan | None = None, *, is_bgr: bool = False) -> Column:
    """The frames in a column; any other column as it is.

    A file may be a zero-padded row of uint8, bytes of a fixed width, or an object that is bytes
    or an array of uint8. A column of objects must itself keep its pieces to a few rows.
    """
    is_padded = column.dtype == np.uint8 and len(column.shape) == 2
    is_bytes = column.dtype.kind in "SVO" and len(column.shape) == 1
    is_readable = type(column).pieces is not Column.pieces
    if not is_readable or not column.rows or not (is_padded or is_bytes):
        return column
    first = _first_row(column, plan or MemoryPlan.within(0, None))
    data = np.asarray(first).tobytes() if isinstance(first, bytes | np.ndarray | np.void) else b""
    if data.startswith(_PNG_START) or (data.startswith(_JPEG_START) and _JPEG_END in data):
        return DecodedFrames(column, data, is_bgr)
    return column


def _first_row(column: Column, plan: MemoryPlan) -> Any:
    if column.dataset is not None:  # HDF5 needs no room for all the chunks that share the row.
        return column.dataset[0]
    with read_columns([cut(column, 0, 1)], plan) as [rows]:
        return rows.take(1)[0]


class DecodedFrames(Column):
    """`is_bgr`: OpenCV encoded them, and so took the first channel for blue."""

    def __init__(self, column: Column, first: bytes, is_bgr: bool) -> None:
        self.inputs, self._is_bgr = [column], is_bgr
        self._pillow = library("PIL.Image", "jpeg", f"the frames in {column.name}")
        with self._open(first) as image:
            self._mode = "RGB" if image.mode == "P" else image.mode  # A palette is looked up.
            pixel = np.asarray(self._pillow.new(self._mode, (1, 1)))
            shape = (column.rows, image.height, image.width, *pixel.shape[2:])
        super().__init__(column.name, shape, pixel.dtype)

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        for piece in self.inputs[0].pieces(reader, start, stop):
            for row in piece:
                yield self._decode(bytes(row))[np.newaxis]

    def _decode(self, data: bytes) -> Array:
        with self._open(data) as image:
            if (image.height, image.width) != self.shape[1:3]:
                raise ValueError(f"the frames of {self.name} are not all of shape {self.shape[1:]}")
            frame = np.asarray(image.convert(self._mode) if image.mode == "P" else image)
        if (frame.shape, frame.dtype) != (self.shape[1:], self.dtype):
            raise ValueError(f"the frames of {self.name} do not all have the same channels")
        return frame[..., ::-1] if self._is_bgr and self._mode == "RGB" else frame

    def _open(self, data: bytes) -> Any:
        pillow = self._pillow
        try:
            return pillow.open(io.BytesIO(data), formats=["JPEG", "PNG"])
        except (pillow.UnidentifiedImageError, pillow.DecompressionBombError) as error:
            raise ValueError(f"a frame of {self.inputs[0].name} cannot be decoded") from error
