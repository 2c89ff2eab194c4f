"""Choosing rows without priorities, with Python's global generator, as DI-engine does.

A span is two arrays: the serial numbers at which to start and stop in each stream.
"""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import ReplayBuffer
from ...arguments import counted
from ...errors import NotEnoughDataError
from ..common import at, chunks, column
from ._items import OWN
from ._rows import NUMBER, RUN

Span = tuple[Any, Any]


def steps(buffer: ReplayBuffer, span: Span, size: int, replace: bool) -> dict[str, Any]:
    starts, stops = span
    totals = np.cumsum(stops - starts)
    ranks = np.array(_drawn(range(totals[-1]), size, replace, "transition"))
    streams = np.searchsorted(totals, ranks, side="right")
    return buffer.take(stops[streams] - totals[streams] + ranks, stream=streams)


def groups(
    buffer: ReplayBuffer,
    span: Span,
    size: int,
    replace: bool,
    key: str,
    length: int | None,
    sliced: bool,
) -> list[Any]:
    """The ids of whole groups, or of a window of each. It reads the key of every row, twice."""
    counts: dict[Any, int] = {}
    for _, names, inverse in _names(buffer, span, key):
        for name, count in zip(names, np.bincount(inverse).tolist(), strict=True):
            counts[name] = counts.get(name, 0) + count
    fitting = [name for name, count in counts.items() if count >= (length or 1)]
    drawn = _drawn(fitting, size, replace, "group")
    members: dict[Any, list[Any]] = {name: [] for name in drawn}
    for batch, names, inverse in _names(buffer, span, key):
        for place, name in enumerate(names):
            if name in members:
                members[name].append(
                    np.stack([at(batch, NUMBER), batch["_id"]])[:, inverse == place]
                )
    found = []
    for name in drawn:
        numbers, ids = np.concatenate(members[name], axis=1)
        found.append(ids[np.argsort(numbers)][_window(len(ids), length, sliced)])
    return found


def _window(count: int, length: int | None, sliced: bool) -> slice:
    if not length:
        return slice(None)
    last = count - length
    start = random.randrange(count) // length * length if sliced else random.randint(0, last)
    start = min(start, last)
    return slice(start, start + length)


def _names(buffer: ReplayBuffer, span: Span, key: str) -> Iterator[tuple[Any, list[Any], Any]]:
    """For each chunk of rows: their ids and numbers, their groups, and which each row is in."""
    path = f"{OWN}/meta/{key}"
    for stream, (start, stop) in enumerate(zip(*span, strict=True)):
        for serials in chunks(start, stop):
            values = column(buffer, path, serials, stream).reshape(len(serials))
            batch = buffer.take(serials, stream=stream, fields=[NUMBER, RUN])
            values, which = np.unique(values, return_inverse=True)
            pairs = at(batch, RUN).astype(np.int64) * len(values) + which
            pairs, inverse = np.unique(pairs, return_inverse=True)
            runs, which = np.divmod(pairs, len(values))
            yield batch, list(zip(runs.tolist(), values[which].tolist(), strict=True)), inverse


def _drawn(population: Any, size: int, replace: bool, what: str) -> list[Any]:
    if len(population) < (1 if replace else size):
        raise NotEnoughDataError(f"cannot draw {counted(size, what)} from {len(population)}")
    return random.choices(population, k=size) if replace else random.sample(population, size)
