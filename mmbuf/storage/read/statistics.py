"""The episodes that a buffer holds: as a table, and in summary."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...fields.values import Array, Floats, Int64s, summed
from ..files.episode_attributes import EpisodeAttributes, Values, key_of
from ..format.ids import ALL_STREAMS, Ranges, ids_at
from ..kernels.tables import TERMINAL
from . import episodes
from .reader import Projection, Reader

_BYTES_AT_ONCE = 1 << 20
_COLUMNS = {
    **dict.fromkeys(("_episode", "_stream", "_start", "_length"), np.int64),
    **{"_return": np.float64, "_complete": bool, "_terminated": bool},
}
_MISSING = {bool: False, str: "", int: np.nan, float: np.nan}


def episode_table(reader: Reader | None, stream: int) -> dict[str, Array] | None:
    """An entry for each episode that has a row held. None if a writer overtook it."""
    parts = [[np.empty(0, dtype) for dtype in _COLUMNS.values()]]
    if reader is None:
        return dict(zip(_COLUMNS, parts[0], strict=True))
    flags, held = (
        Projection(reader.layout, [], flags=True),
        episodes.held_episodes(reader.files, stream),
    )
    for span in episodes.spans(reader.files, held):
        returns = _returns(reader, span)
        last = reader.read_if_held(ids_at(span.streams, span.stops - 1), flags)
        if last is None:
            return None
        where = key_of(span.streams, span.numbers), span.streams, span.starts
        parts.append([*where, span.lengths, returns, span.is_complete, last[0] & TERMINAL != 0])
    table = dict(zip(_COLUMNS, map(np.concatenate, zip(*parts, strict=True)), strict=True))
    stored = EpisodeAttributes(reader.files.folder)
    table |= attribute_columns(attributes_by_row(stored, table["_episode"]), len(table["_episode"]))
    is_whole = table["_length"].sum() == (held.ends - held.oldest).sum()
    if not is_whole and reader.files.state.reclaimed_past(held.streams, held.oldest):
        return None
    return table | {"_episode": stored.public(table["_episode"])}


def attributes_by_row(stored: EpisodeAttributes, keys: Int64s) -> Iterator[tuple[int, Values]]:
    """Those of the episodes with these ascending keys, each with its place among them."""
    for key, values in stored.items(int(keys[0]), int(keys[-1]) + 1) if len(keys) else ():
        if keys[row := int(keys.searchsorted(key))] == key:
            yield row, values


def attribute_columns(by_row: Iterable[tuple[int, Values]], rows: int) -> dict[str, Array]:
    columns: dict[str, dict[int, Any]] = {}
    for row, values in by_row:
        for name, value in values.items():
            columns.setdefault(name, {})[row] = value
    return {name: _column(values, rows) for name, values in columns.items()}


def _column(values: dict[int, Any], rows: int) -> Array:
    """Of a plain dtype if that changes no value, and otherwise of objects."""
    kinds = set(map(type, values.values()))
    if kinds in ({bool}, {str}, {int}, {float}, {int, float}):
        missing = _MISSING[kinds.pop()]
        array = np.array([values.get(row, missing) for row in range(rows)])
        pairs = zip(array[list(values)].tolist(), values.values(), strict=True)
        if not array.dtype.hasobject and all(a == b or b != b for a, b in pairs):
            return array
    return np.fromiter(map(values.get, range(rows)), object, rows)


def episode_stats(reader: Reader | None) -> dict[str, Any]:
    """The number of complete episodes, and the least, mean and greatest length and return."""
    count, lengths, returns = 0, _Summary(), _Summary()
    if reader is not None:
        held = episodes.held_episodes(reader.files, ALL_STREAMS)
        for span in episodes.spans(reader.files, held):
            complete = span.only(span.is_complete)
            count += len(complete.starts)
            lengths.take(complete.lengths)
            if reader.layout.schema.playing("reward"):
                returns.take(_returns(reader, complete))
    return {
        "episodes": count,
        "episode_length": lengths.result(),
        "episode_return": returns.result(),
    }


def _returns(reader: Reader, span: episodes.Spans) -> Floats:
    """Of the held rows, or NaN if there is no reward. They are read where the log lacks the sum."""
    schema, returns = reader.layout.schema, span.returns.copy()
    if not (rewards := schema.playing("reward")):
        return np.full(len(returns), np.nan)
    lacking, projection = np.flatnonzero(np.isnan(returns)), Projection(reader.layout, rewards)
    rows = Ranges(ids_at(span.streams, span.starts)[lacking], span.lengths[lacking])
    size = max(1, _BYTES_AT_ONCE // (32 + sum(schema.leaves[n].nbytes for n in rewards)))
    returns[lacking] = 0
    for start, stop in itertools.pairwise([*range(0, rows.total, size), rows.total]):
        which, ids = rows.at(np.arange(start, stop))
        arrays = reader.read_if_held(ids, projection)
        with np.errstate(all="ignore"):
            np.add.at(returns, lacking[which], np.nan if arrays is None else summed(arrays))
    return returns


class _Summary:
    def __init__(self) -> None:
        self._count, self._total = 0, 0.0
        self._extremes: Any = np.empty(0, np.int64)

    def take(self, values: Any) -> None:
        if len(values):
            with np.errstate(all="ignore"):
                self._count, self._total = self._count + len(values), self._total + values.sum()
            both = np.append(self._extremes, [values.min(), values.max()])
            self._extremes = np.array([both.min(), both.max()])

    def result(self) -> dict[str, float] | None:
        if not self._count:
            return None
        least, greatest = self._extremes.tolist()
        return {"min": least, "mean": float(self._total / self._count), "max": greatest}
