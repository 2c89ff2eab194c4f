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
from .hdf5 import NewFile, stored_dtype

# Deflate looks back only 32 kB, so larger chunks gain little and cost a reader more memory.
_CHUNK_BYTES = 256 * 1024
_COPIES = 3  # of a chunk that is being compressed: as it came, shuffled, and deflated


class ChunkWriter:
    """Writes the `count` datasets of one file within `allowance` bytes of memory."""

    def __init__(self, file: NewFile, count: int, allowance: int) -> None:
        self._file, self._allowance = file, allowance // 2
        self._chunk_bytes = min(_CHUNK_BYTES, self._allowance // count)
        self._pool = ThreadPoolExecutor(system.core_count(), "mmbuf-deflate")
        self._jobs: deque[tuple[Any, int, int, Future[bytes]]] = deque()
        self._job_bytes = 0
        self._columns: list[Column] = []

    def column(self, name: str, shape: tuple[int, ...], dtype: DType, most_rows: int) -> "Column":
        dtype, row_bytes = stored_dtype(dtype), math.prod(shape) * dtype.itemsize
        chunk_rows = max(1, min(self._chunk_bytes // max(1, row_bytes), most_rows))
        dataset = self._file.h5.create_dataset(
            name,
            (0, *shape),
            dtype,
            maxshape=(None, *(size or None for size in shape)),
            chunks=(chunk_rows, *(size or 1 for size in shape)),
            shuffle=dtype.itemsize > 1,
            compression="gzip",
            compression_opts=codec.LEVEL,
        )
        self._columns.append(Column(self, dataset, np.zeros((chunk_rows, *shape), dtype)))
        return self._columns[-1]

    def size_bound(self) -> int:
        """The most that the file would measure if it were finished now."""
        waiting = self._job_bytes + sum(column.waiting_bytes for column in self._columns)
        # The padding of a last chunk deflates to almost nothing; the index takes a node or two.
        beside = len(self._columns) * (self._chunk_bytes // 32 + 16 * 1024)
        return self._file.size + expanded(waiting) + beside

    def submit(self, dataset: Any, row: int, chunk: Array) -> None:
        data = chunk.reshape(-1).view(np.uint8)
        self.drain(self._allowance // _COPIES - len(data))
        job = self._pool.submit(codec.encode, data, chunk.dtype.itemsize)
        self._jobs.append((dataset, row, len(data), job))
        self._job_bytes += len(data)

    def drain(self, leave_bytes: int = 0) -> None:
        """Write finished chunks in order, and wait for more until few enough are left."""
        while self._jobs and (self._job_bytes > leave_bytes or self._jobs[0][3].done()):
            dataset, row, size, job = self._jobs.popleft()
            self._file.make_room(expanded(size))
            dataset.write_direct_chunk((row,) + (0,) * (dataset.rank - 1), job.result())
            self._job_bytes -= size

    def finish(self) -> None:
        for column in self._columns:
            column.submit()
        self.drain()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class Column:
    """One dataset, and the chunk that is being filled for it."""

    def __init__(self, writer: ChunkWriter, dataset: Any, chunk: Array) -> None:
        self._writer, self._dataset, self._chunk = writer, dataset.id, chunk
        self._filled = self.rows = 0

    @property
    def waiting_bytes(self) -> int:
        return self._chunk[: self._filled].nbytes

    def append(self, array: Array) -> None:
        if self._chunk.size == 0:
            self.rows += len(array)
            return
        array = array.view(self._chunk.dtype)
        while len(array):
            count = min(len(array), len(self._chunk) - self._filled)
            self._chunk[self._filled : self._filled + count] = array[:count]
            self._filled, self.rows, array = self._filled + count, self.rows + count, array[count:]
            if self._filled == len(self._chunk):
                self.submit()

    def submit(self) -> None:
        self._dataset.set_extent((self.rows, *self._chunk.shape[1:]))
        if self._filled:
            chunk, self._chunk = self._chunk, np.empty_like(self._chunk)
            chunk[self._filled :].view(np.uint8)[...] = 0
            self._writer.submit(self._dataset, self.rows - self._filled, chunk)
            self._filled = 0


def expanded(size: int) -> int:
    """The most that `size` bytes take in the file, should they not compress."""
    return size + size // 16
