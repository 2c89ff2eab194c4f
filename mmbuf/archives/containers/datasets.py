"""HDF5 datasets as columns, with JPEG frames and text decoded to rows of a fixed size."""

import io
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...errors import FormatError
from ...fields.schema import MAX_DEPTH
from ...fields.values import Array
from . import hdf5
from .columns import Column, InMemory
from .hdf5_reader import ChunkReader, Pieces
from .listing import Listing, Workspace, head

# Episodes come as thousands of small datasets, which HDF5 reads in less time than planning takes.
_SMALL_BYTES = 1 << 15


class Hdf5Column(Column):
    def __init__(self, dataset: Any, name: str, allow_external: bool) -> None:
        hdf5.check_storage(dataset, allow_external)
        dtype, shape = dataset.dtype, dataset.shape or ()
        super().__init__(name, shape + dtype.shape, dtype.base)
        self.h5 = dataset
        if max(math.prod(shape), math.prod(dataset.chunks or ())) * dtype.itemsize > _SMALL_BYTES:
            self.dataset = dataset

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        if self.dataset is None:
            yield self.h5[start:stop]
        else:
            yield from reader.pieces(self.dataset, start, stop)


def list_arrays(path: Path, workspace: Workspace) -> Listing | None:
    if not (head(path) and h5py.is_hdf5(path)):
        return None
    allow_external = workspace.options.allow_external
    file = workspace.resources.enter_context(opened(path, allow_external))
    counts = {
        name: InMemory(name, np.asarray(file.attrs[name]))
        for name in file.attrs
        if (kind := file.attrs.get_id(name)).shape == () and kind.dtype.kind in "biu"
    }
    return Listing("HDF5", counts | datasets_in(file, allow_external))


@contextmanager
def opened(path: Path, allow_external: bool) -> Iterator[Any]:
    with hdf5.read_errors(path), hdf5.open_file(path, "r") as file:
        hdf5.cache_names(file)
        hdf5.check_links(file, path, allow_external)
        yield file


def datasets_in(node: Any, allow_external: bool, name: str = "", depth: int = 0) -> Any:
    """The tree of columns at `node`, with names that start from there."""
    if isinstance(node, h5py.Dataset):
        return Hdf5Column(node, name, allow_external)
    if not isinstance(node, h5py.Group):
        return Column(name)
    if depth >= MAX_DEPTH:
        raise ValueError(f"{node.name} is nested too deep")
    return {
        key: datasets_in(node[key], allow_external, f"{name}/{key}".lstrip("/"), depth + 1)
        for key in node
    }


def numbered(names: Iterable[str], prefix: str) -> list[str]:
    """The names that are `prefix` and a number, in the order of their numbers."""
    pattern = re.compile(rf"{prefix}\d+", re.ASCII)
    return sorted(filter(pattern.fullmatch, names), key=lambda name: int(name[len(prefix) :]))


_JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_TEXT_ROWS = 256


def decoded(column: Column, *, is_bgr: bool = False) -> Column:
    """The frames or the text in a column; any other column as it is."""
    if not isinstance(column, Hdf5Column) or not column.rows:
        return column
    stored = column.h5.dtype
    is_bytes = stored.kind == "S" or h5py.check_vlen_dtype(stored) == np.uint8
    if (len(column.shape), is_bytes or stored == np.uint8) == (2 - is_bytes, True):
        first = bytes(column.h5[0])
        if first.startswith(_JPEG_START) and first.rstrip(b"\0").endswith(_JPEG_END):
            return JpegFrames(column, first, is_bgr)
    if stored.hasobject and h5py.check_string_dtype(stored) and len(column.shape) == 1:
        return _TextColumn(column)
    return column


class JpegFrames(Column):
    """`is_bgr`: OpenCV encoded them, and so took the first channel for blue."""

    def __init__(self, column: Hdf5Column, first: bytes, is_bgr: bool) -> None:
        self._column, self._is_bgr = column, is_bgr
        with self._open(first) as image:
            bands = len(image.getbands())
            shape = (column.rows, image.height, image.width, *([bands] if bands > 1 else []))
        super().__init__(column.name, shape, np.dtype(np.uint8))
        self.inputs = [] if column.dtype.hasobject else [column]

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        if self.inputs:
            pieces = self._column.pieces(reader, start, stop)
        else:
            pieces = (self._column.h5[rows] for rows in self.steps(reader, start, stop))
        for piece in pieces:
            for row in piece:
                yield self._decode(bytes(row))[np.newaxis]

    def _decode(self, data: bytes) -> Array:
        with self._open(data) as image:
            is_alike = (image.height, image.width) == self.shape[1:3]
            frame = np.asarray(image) if is_alike else np.empty(0)
        if frame.shape != self.shape[1:]:
            raise ValueError(f"the frames of {self.name} are not all of shape {self.shape[1:]}")
        return frame[..., ::-1] if self._is_bgr and frame.ndim == 3 else frame

    def _open(self, data: bytes) -> Any:
        try:
            from PIL import JpegImagePlugin
        except ImportError:
            raise FormatError(
                f"{self._column.name} holds JPEG frames; install Pillow (the jpeg extra of mmbuf) "
                "to decode them"
            ) from None
        try:
            return JpegImagePlugin.JpegImageFile(io.BytesIO(data))
        except SyntaxError as error:
            raise ValueError(f"a frame of {self._column.name} is not JPEG: {error}") from error


class _TextColumn(Column):
    """As wide as the longest row."""

    def __init__(self, column: Hdf5Column) -> None:
        self._texts = column.h5.asstr("utf-8")
        starts = range(0, column.rows, _TEXT_ROWS)
        width = max(len(text) for at in starts for text in self._texts[at : at + _TEXT_ROWS])
        super().__init__(column.name, column.shape, np.dtype(f"<U{max(1, width)}"))

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        for rows in self.steps(reader, start, stop):
            yield self._texts[rows].astype(self.dtype)
