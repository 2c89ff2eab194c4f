"""Reading and searching a few fields of a buffer with no index in memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import ReplayBuffer

_CHUNK_ROWS = 16_384


def column(buffer: ReplayBuffer, path: str, serials: Any, stream: Any = 0) -> Any:
    """One array of some rows."""
    return at(buffer.take(serials, stream=stream, fields=[path]), path)


def at(batch: Any, path: str) -> Any:
    for key in path.split("/"):
        batch = batch[key]
    return batch


def search(buffer: ReplayBuffer, path: str, values: Any, stream: Any = 0) -> Any:
    """The serial number of the first row whose field is at least each value, or else the end.

    The field must never decrease along a stream. It takes about log2(rows) small reads.
    """
    values, stream = np.broadcast_arrays(np.atleast_1d(values), stream)
    low, high = (each[stream] for each in buffer.bounds())
    while len(undecided := np.flatnonzero(low < high)):
        middle = (low[undecided] + high[undecided]) // 2
        is_below = column(buffer, path, middle, stream[undecided]) < values[undecided]
        low[undecided[is_below]] = middle[is_below] + 1
        high[undecided[~is_below]] = middle[~is_below]
    return low


def chunks(start: int, stop: int, rows: int = _CHUNK_ROWS) -> Iterator[Any]:
    """The serial numbers of a range, a few at a time."""
    return (np.arange(first, min(first + rows, stop)) for first in range(start, stop, rows))


def greatest_priority(buffer: ReplayBuffer) -> float:
    """Of the rows held, or 0."""
    greatest = 0.0
    for stream, (oldest, end) in enumerate(zip(*buffer.bounds(), strict=True)):
        for serials in chunks(oldest, end):
            greatest = max(greatest, float(column(buffer, "_priority", serials, stream).max()))
    return greatest
