"""Passing over chosen episodes, a few rows at a time, through a buffer's public calls."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

import numpy as np

from ..errors import MissingRowError, NotEnoughDataError, SchemaError, stated
from ..fields import trees
from ..fields.schema import Schema
from ..fields.values import Array, Batch, Bools, Int64s, integers
from ..sampling.request import Names
from ..storage.format.ids import Ranges, ids_at, serials_and_streams
from .statistics import Statistics, has_statistics

_BYTES_AT_ONCE, _MOST_ROWS = 1 << 21, 1 << 15


class Readable(Protocol):
    @property
    def schema(self) -> dict[str, Any] | None: ...

    def bounds(self) -> tuple[Int64s, Int64s]: ...

    def episodes(self) -> dict[str, Array]: ...

    def take(self, serials: Any, *, stream: Any, fields: Any) -> Batch: ...


def chosen(held: Int64s, episodes: Any) -> Bools:
    """Which of the `held` episodes' numbers a caller has listed. Each must be among them."""
    numbers = integers("episodes", sorted(episodes) if isinstance(episodes, set) else episodes)
    if (unknown := np.setdiff1d(numbers, held)).size:
        template = "episode {episode} is not held; episodes() lists those that are"
        raise stated(MissingRowError, template, episode=int(unknown[0]))
    return np.isin(held, numbers)


def statistics(buffer: Readable, fields: Names | None, episodes: Any) -> dict[str, Any]:
    if (tree := buffer.schema) is None:
        raise NotEnoughDataError("the buffer is empty, and has no schema yet")
    schema = Schema(tree, {})
    asked = schema.template if fields is None else schema.select(fields)
    leaves = [schema.leaves[number] for _, number in trees.walk(asked)]
    for leaf in leaves:
        if leaf.path in (fields or ()) and not has_statistics(leaf):
            raise SchemaError(f"field {leaf.path!r} is {leaf.field}, which has no statistics")
    leaves = list(filter(has_statistics, leaves))
    paths, rows = [leaf.path for leaf in leaves], _rows(buffer, episodes)
    elements = {leaf.path: 0 for leaf in leaves if leaf.variable}
    for batch in _scan(buffer, rows, list(elements)):
        for keys, lengths in trees.walk(batch["_length"]):
            elements[trees.path_of(keys)] += int(lengths.sum())
    found = Statistics(leaves, rows.total, elements)
    for batch in _scan(buffer, rows, paths):
        found.take(batch)
    return dict(trees.transform(schema.select(paths), lambda keys, _: found.result(keys)))


def _rows(buffer: Readable, episodes: Any) -> Ranges:
    if episodes is None:
        oldest, ends = buffer.bounds()
        return Ranges(ids_at(np.arange(len(ends)), oldest), ends - oldest)
    table = buffer.episodes()
    which = chosen(table["_episode"], episodes)
    return Ranges(ids_at(table["_stream"], table["_start"])[which], table["_length"][which])


def _scan(buffer: Readable, rows: Ranges, paths: list[str]) -> Iterator[Batch]:
    """Less the rows that a writer removes meanwhile. Each batch tells how large the next may be."""
    count = 2
    for ids in rows.pieces(_MOST_ROWS) if paths else ():
        done = 0
        while done < len(ids):
            (serials, streams), (oldest, ends) = (
                serials_and_streams(ids[done : done + count]),
                buffer.bounds(),
            )
            is_held = (oldest[streams] <= serials) & (serials < ends[streams])
            with suppress(MissingRowError):
                batch = buffer.take(serials[is_held], stream=streams[is_held], fields=paths)
                size = sum(array.nbytes for _, array in trees.walk(batch))
                done += count
                count = min(max(2, count * _BYTES_AT_ONCE // max(1, size)), 2 * count, _MOST_ROWS)
                yield batch
