"""`mmbuf info --statistics`: what `statistics()` gives of a buffer, of any source."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from ..archives.source import Accepts, MemoryPlan, Progress, RowBatch, Source, reported
from ..batching.statistics import LeafStatistics, has_statistics, tail_length
from ..fields import images
from ..fields.encodings import FieldEncoding
from ..fields.values import Array

_MOST_COMPONENTS = 32  # of a field; `--json` has all


def statistics_of(source: Source, plan: MemoryPlan, progress: Progress) -> dict[str, Any]:
    """By the path of each leaf."""
    total, encodings = sum(source.lengths), source.packing.encodings(source.schema)
    leaves = {n: each.leaf for n, each in enumerate(encodings) if has_statistics(each.leaf.field)}

    def batches() -> Iterator[RowBatch]:
        with closing(source.batches(plan, Accepts(interleaved=True))) as read:
            for batch in reported(read, total, progress):
                yield from batch.pieces(plan.batch_rows(source.schema))

    elements = {leaf.path: 0 for leaf in leaves.values() if leaf.variable}
    for batch in batches() if elements else ():
        for path in elements:
            elements[path] += sum(map(len, batch.arrays[source.schema.numbers[path]]))
    tail = tail_length(leaves.values())
    found = {
        n: LeafStatistics(leaf.field, elements.get(leaf.path, total), tail)
        for n, leaf in leaves.items()
    }
    for batch in batches():
        for number, summary in found.items():
            summary.take(_numbers(encodings[number], batch.arrays[number]))
    return {leaves[number].path: summary.result() for number, summary in found.items()}


def _numbers(encoding: FieldEncoding, rows: Array) -> Array:
    """Arrays that vary are joined, as each element counts like a row."""
    leaf = encoding.leaf
    if leaf.variable:
        return np.concatenate(rows.tolist())
    return images.decode(rows.tolist(), leaf.shape, leaf.dtype) if encoding.is_variable else rows


def statistics_lines(statistics: dict[str, Any]) -> Iterator[str]:
    """A table with a line for each component."""
    table = [["statistics", *next(iter(statistics.values()), ())]]
    for path, found in statistics.items():
        arrays = list(found.values())
        for index in itertools.islice(np.ndindex(arrays[0].shape), _MOST_COMPONENTS):
            name = f"  {path}{list(index) or ''}"
            table.append([name, *(_shown(array[index]) for array in arrays)])
        if (more := arrays[0].size - _MOST_COMPONENTS) > 0:
            table.append([f"  and {more:,} more in --json", *[""] * len(arrays)])
    first, *widths = (max(map(len, cells)) for cells in zip(*table, strict=True))
    for name, *cells in table:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()


def _shown(number: Any) -> str:
    return f"{number:,}" if number.dtype.kind == "i" else f"{number:.5g}"
