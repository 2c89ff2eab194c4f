"""Appending rows to gzip datasets. h5py runs under one lock, so threads compress beside it."""

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from ..dtypes import DType
from ..storage import system
from ..values import Array
from . import codec
from .chunk_reader import tiles_of
from .hdf5 import NewFile, stored_dtype

# Deflate looks back only 32 kB, so larger chunks gain little and cost a reader more memory.
_CHUNK_BYTES = 256 * 1024
_VIDEO_ROWS, _STRIP_BYTES = 512, 512
_COPIES = 3  # of a chunk that is being compressed: as it came, shuffled, and deflated


def is_image(shape: tuple[int, ...], dtype: DType) -> bool:
    return dtype.itemsize == 1 and len(shape) > 1 and math.prod(shape) >= 2 * _STRIP_BYTES


class ChunkWriter:
    """Writes the `count` datasets of one file, `videos` included, in `allowance` bytes."""

    def __init__(self, file: NewFile, count: int, videos: int, allowance: int) -> None:
        self._file, self._allowance = file, allowance // (4 if videos else 2)
        self._chunk_bytes = min(_CHUNK_BYTES, self._allowance // count)
        self._band_bytes = allowance // 2 // max(1, videos)
        self._pool = ThreadPoolExecutor(system.core_count(), "mmbuf-deflate")
        self._jobs: deque[tuple[Any, tuple[int, ...], int, Future[bytes]]] = deque()
        self._job_bytes = 0
        self._columns: list[Column] = []

    def column(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: DType,
        most_rows: int,
        is_video: bool = False,
    ) -> "Column":
        dtype, row_bytes = stored_dtype(dtype), max(1, math.prod(shape) * dtype.itemsize)
        rows, tile = max(1, min(self._chunk_bytes // row_bytes, most_rows)), shape
        if is_video:  # Chunks that are long in time and narrow in space compress it best.
            rows = max(rows, min(self._band_bytes // row_bytes, _VIDEO_ROWS, most_rows))
            tile = _strip(shape, max(_STRIP_BYTES, self._chunk_bytes // rows))
        dataset = self._file.h5.create_dataset(
            name,
            (0, *shape),
            dtype,
            maxshape=(None, *(size or None for size in shape)),
            chunks=(rows, *(size or 1 for size in tile)),
            shuffle=dtype.itemsize > 1,
            compression="gzip",
            compression_opts=codec.LEVEL,
        )
        self._columns.append(Column(self, dataset))
        return self._columns[-1]

    def size_bound(self) -> int:
        """The most that the file would measure if it were finished now."""
        waiting = self._job_bytes + sum(column.waiting_bytes for column in self._columns)
        # The padding of a last chunk deflates to almost nothing; the index takes a node or two.
        beside = sum(column.band_bytes // 32 + 16 * 1024 for column in self._columns)
        return self._file.size + expanded(waiting) + beside

    def submit(self, dataset: Any, corner: tuple[int, ...], chunk: Array) -> None:
        data = chunk.reshape(-1).view(np.uint8)
        self.drain(self._allowance // _COPIES - len(data))
        job = self._pool.submit(codec.encode, data, chunk.dtype.itemsize)
        self._jobs.append((dataset, corner, len(data), job))
        self._job_bytes += len(data)

    def drain(self, leave_bytes: int = 0) -> None:
        """Write finished chunks in order, and wait for more until few enough are left."""
        while self._jobs and (self._job_bytes > leave_bytes or self._jobs[0][3].done()):
            dataset, corner, size, job = self._jobs.popleft()
            self._file.make_room(expanded(size))
            dataset.write_direct_chunk(corner, job.result())
            self._job_bytes -= size

    def finish(self) -> None:
        for column in self._columns:
            column.submit()
        self.drain()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._columns.clear()  # They refer back to this, and their bands are large.
        self._jobs.clear()


def _strip(shape: tuple[int, ...], most: int) -> tuple[int, ...]:
    """The shape of at most `most` adjacent elements, of which few cover `shape`."""
    sizes = []
    for size in reversed(shape):
        pieces = -(-size // max(1, most))
        sizes.append(-(-size // pieces))
        most //= size
    return tuple(reversed(sizes))


class Column:
    """One dataset, and the band that is being filled for it: the chunks that share some rows."""

    def __init__(self, writer: ChunkWriter, dataset: Any) -> None:
        self._writer, self._dataset, self._dtype = writer, dataset.id, dataset.dtype
        self._row_shape, self._chunk_shape = dataset.shape[1:], dataset.chunks
        self._tiles = tiles_of(dataset)
        self._band = [self._new_chunk(tile) for tile in self._tiles]
        self._filled = self.rows = 0
        self.band_bytes = sum(chunk.nbytes for chunk in self._band)

    @property
    def waiting_bytes(self) -> int:
        return int(self.band_bytes * self._filled // self._chunk_shape[0])

    def append(self, array: Array) -> None:
        if not self._band:
            self.rows += len(array)
            return
        array = array.view(self._dtype)
        while len(array):
            count = min(len(array), self._chunk_shape[0] - self._filled)
            for tile, chunk in zip(self._tiles, self._band, strict=True):
                piece = array[(slice(count), *tile)]
                chunk[self._filled :][tuple(map(slice, piece.shape))] = piece
            self._filled, self.rows, array = self._filled + count, self.rows + count, array[count:]
            if self._filled == self._chunk_shape[0]:
                self.submit()

    def submit(self) -> None:
        self._dataset.set_extent((self.rows, *self._row_shape))
        for index, tile in enumerate(self._tiles if self._filled else ()):
            corner = self.rows - self._filled, *(axis.start for axis in tile)
            self._band[index][self._filled :].view(np.uint8)[...] = 0
            self._writer.submit(self._dataset, corner, self._band[index])
            self._band[index] = self._new_chunk(tile)
        self._filled = 0

    def _new_chunk(self, tile: tuple[slice, ...]) -> Array:
        is_full = tuple(axis.stop - axis.start for axis in tile) == self._chunk_shape[1:]
        return (np.empty if is_full else np.zeros)(self._chunk_shape, self._dtype)


def expanded(size: int) -> int:
    """The most that `size` bytes take in the file, should they not compress."""
    return size + size // 16
