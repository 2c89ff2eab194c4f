"""Reading HDF5 datasets forward in bounded memory, each chunk once, whatever their chunking.

A *band* is the chunks that share a range of rows. h5py's own choice of chunks is long and narrow,
so a band of a large file can take hundreds of megabytes. One that does not fit goes through a
temporary file.
"""

import itertools
import math
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from typing import IO, Any

import h5py
import numpy as np

from ..arguments import format_size
from ..errors import ArgumentError
from ..storage import system
from ..values import Array
from . import codec
from .hdf5 import filters, has_gaps
from .source import Room

_SHUFFLE, _DEFLATE = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE
_PIECE_BYTES = 1 << 20
_COPIES = 3  # of a chunk that is being decoded: as stored, inflated, and unshuffled


class Rows:
    """The rows of one dataset, to be taken in order."""

    def __init__(self, dataset: Any, pieces: Iterator[Array]) -> None:
        self._name, self._pieces = dataset.name, pieces
        self._piece: Array = np.empty((0, *dataset.shape[1:]), dataset.dtype)

    def take(self, count: int) -> Array:
        rows = np.empty((count, *self._piece.shape[1:]), self._piece.dtype)
        done = 0
        while done < count and rows.size:
            if not len(self._piece):
                self._piece = rows[:0]  # Let go of the last piece before the next is made.
                self._piece = next(self._pieces, self._piece)
                if not len(self._piece):
                    raise ValueError(f"{self._name} has too few rows")
            size = min(count - done, len(self._piece))
            rows[done : done + size], self._piece = self._piece[:size], self._piece[size:]
            done += size
        return rows


@contextmanager
def read_rows(datasets: Sequence[Any], room: Room) -> Iterator[list[Rows]]:
    piece_bytes = min(_PIECE_BYTES, room.reading // 4 // len(datasets))
    chunks = [_chunk_bytes(dataset) for dataset in datasets]
    bands = [_chunk_bytes(dataset) * len(tiles_of(dataset)) for dataset in datasets]
    free = room.reading * 3 // 4 - _COPIES * max(chunks)
    if free < 0:
        largest = datasets[chunks.index(max(chunks))]
        raise ArgumentError(
            f"{largest.name} has chunks of {format_size(max(chunks))}; allow at least "
            f"{(room.total - free * 8 // 3) // 10**6 + 1} MB of memory to read them"
        )
    held: set[int] = set()
    for index in sorted(range(len(datasets)), key=bands.__getitem__):
        if bands[index] <= free // 2:
            held.add(index)
            free -= bands[index]
    workers = max(1, min(system.core_count(), free // 2 // max(1, _COPIES * max(chunks))))
    free -= (workers - 1) * _COPIES * max(chunks)
    ahead = min(2 * workers, free // max(1, sum(chunks)))

    with ExitStack() as stack:
        pool = ThreadPoolExecutor(workers, "mmbuf-inflate")
        stack.callback(pool.shutdown, cancel_futures=True)
        readers, spill, spill_end = [], None, 0
        for index, dataset in enumerate(datasets):
            if not chunks[index]:
                pieces = _slices(dataset, piece_bytes)
            elif index in held:
                pieces = _bands(dataset, _chunks(dataset, pool, ahead))
            else:
                spill = spill or stack.enter_context(tempfile.TemporaryFile(dir=room.spill_folder))
                own = _chunks(dataset, pool, ahead)
                pieces = _spilled(dataset, own, piece_bytes, spill, spill_end)
                spill_end += bands[index]
            readers.append(Rows(dataset, stack.enter_context(closing(pieces))))
        yield readers


def _chunk_bytes(dataset: Any) -> int:
    size: int = math.prod(dataset.chunks) * dataset.dtype.itemsize if dataset.chunks else 0
    return size


def _row_bytes(dataset: Any) -> int:
    return max(1, int(math.prod(dataset.shape[1:]) * dataset.dtype.itemsize))


def tiles_of(dataset: Any) -> list[tuple[slice, ...]]:
    """The columns of each chunk in a band."""
    if not dataset.chunks:
        return []
    axes = [
        [slice(start, min(start + step, size)) for start in range(0, size, step)]
        for size, step in zip(dataset.shape[1:], dataset.chunks[1:], strict=True)
    ]
    return list(itertools.product(*axes))


def _slices(dataset: Any, piece_bytes: int) -> Any:
    rows = max(1, piece_bytes // _row_bytes(dataset))
    for start in range(0, len(dataset), rows):
        yield dataset[start : start + rows]


def _chunks(dataset: Any, pool: ThreadPoolExecutor, ahead: int) -> Iterator[Array]:
    """Each chunk, cut to the dataset's edges: band after band, and tile after tile."""
    pipeline, shape, dtype, size = filters(dataset), dataset.chunks, dataset.dtype, len(dataset)
    is_ours = (
        pipeline in ([_SHUFFLE, _DEFLATE], [_DEFLATE], [])
        and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)
        and not has_gaps(dataset)
    )
    settings = _chunk_bytes(dataset), _DEFLATE in pipeline, dtype.itemsize * (_SHUFFLE in pipeline)

    def decode(stored: bytes, box: tuple[slice, ...]) -> Array:
        chunk: Array = codec.decode(stored, *settings).view(dtype).reshape(shape)
        return chunk[tuple(slice(axis.stop - axis.start) for axis in box)]

    def start(box: tuple[slice, ...]) -> "Future[Array]":
        if is_ours:
            skipped, stored = dataset.id.read_direct_chunk(tuple(axis.start for axis in box))
            if not skipped:
                return pool.submit(decode, stored, box)
        done: Future[Array] = Future()
        done.set_result(dataset[box])
        return done

    jobs: deque[Future[Array]] = deque()
    tiles = tiles_of(dataset)
    for row in range(0, size, shape[0]):
        for tile in tiles:
            jobs.append(start((slice(row, min(row + shape[0], size)), *tile)))
            if len(jobs) > ahead:
                yield jobs.popleft().result()
    while jobs:
        yield jobs.popleft().result()


def _bands(dataset: Any, chunks: Iterator[Array]) -> Any:
    tiles, size, band_rows = tiles_of(dataset), len(dataset), dataset.chunks[0]
    if len(tiles) == 1:
        yield from chunks
        return
    band = np.empty((min(band_rows, size), *dataset.shape[1:]), dataset.dtype)
    for start in range(0, size, band_rows):
        rows = slice(min(band_rows, size - start))
        for tile in tiles:
            band[(rows, *tile)] = next(chunks)
        yield band[rows]


def _spilled(
    dataset: Any, chunks: Iterator[Array], piece_bytes: int, file: IO[bytes], base: int
) -> Any:
    """Like `_bands`, through `file` from `base` on, where each piece's tiles lie together."""
    tiles, size, band_rows = tiles_of(dataset), len(dataset), dataset.chunks[0]
    row_bytes, dtype, shape = _row_bytes(dataset), dataset.dtype, dataset.shape[1:]
    widths = [math.prod(axis.stop - axis.start for axis in tile) for tile in tiles]
    before = [0, *itertools.accumulate(widths)]
    piece_rows = max(1, piece_bytes // row_bytes)
    for start in range(0, size, band_rows):
        rows = min(band_rows, size - start)
        for index in range(len(tiles)):
            chunk = next(chunks)
            for at in range(0, rows, piece_rows):
                count = min(piece_rows, rows - at)
                file.seek(base + at * row_bytes + count * before[index] * dtype.itemsize)
                file.write(chunk[at : at + count].tobytes())
            del chunk
        for at in range(0, rows, piece_rows):
            piece = np.empty((min(piece_rows, rows - at), *shape), dtype)
            file.seek(base + at * row_bytes)
            for tile in tiles:
                place = piece[(slice(None), *tile)]
                place[...] = np.frombuffer(file.read(place.nbytes), dtype).reshape(place.shape)
            yield piece
