"""Sources made of others: merged, cut to their newest rows, or dealt out to new streams.

Whoever opened the inner sources closes them.
"""

import array
import heapq
import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from ..errors import SchemaError, warn
from ..fields import dtypes, trees
from ..fields.packing import Packing
from ..fields.roles import Roles
from ..fields.schema import Field, Leaf, Schema
from ..fields.values import Array, fit
from ..fields.variable import column
from .reordering import Placed, sorted_on_disk
from .source import (
    PLAIN,
    Accepts,
    MemoryPlan,
    Progress,
    RowBatch,
    RowBatches,
    Source,
    image_codecs,
    reported,
)

# Where there may be more episodes than this, short ones that are adjacent are dealt together.
_MOST_DEALT = 50_000


class Merged(Source):
    """Sources of one stream each are joined into one. Otherwise each stream stays its own."""

    format = "merged"

    def __init__(self, sources: Sequence[Source], names: Sequence[str]) -> None:
        self._sources = sources
        self.schema = Schema.declare(_common_tree(sources, names), _common_roles(sources, names))
        self.attributes = _common_attributes(sources)
        self.alpha = next((source.alpha for source in sources if source.alpha is not None), None)
        self.lengths = [length for source in sources for length in source.lengths]
        self.merged_from = [number for number, each in enumerate(sources) for _ in each.lengths]
        self._is_joined = len(self.lengths) == len(sources)
        if self._is_joined:
            self.lengths, self.merged_from = [sum(self.lengths)], [0]
        self.packing = _common_packing(sources, self.schema)
        for source, name in zip(sources, names, strict=True):
            if apart := image_codecs(source).keys() ^ image_codecs(self).keys():
                raise SchemaError(
                    f"{min(apart)!r} is a successor in only some of the sources, and is stored "
                    f"otherwise in {name}; decode the images with compress=False"
                )

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        streams_before, has_rows, encodings = 0, False, self.packing.encodings(self.schema)
        for source in self._sources:
            is_seam = self._is_joined and has_rows
            is_alike = _storage(source) == _storage(self)
            passed = accepts._replace(indexed=accepts.indexed and is_alike)
            most_rows = sys.maxsize if is_alike else plan.batch_rows(self.schema, encodings)
            with closing(source.batches(plan, passed)) as batches:
                for batch in (piece for each in batches for piece in each.pieces(most_rows)):
                    batch = self._conformed(batch, source.schema, streams_before)
                    yield batch.starting_episode() if is_seam else batch
                    is_seam, has_rows = False, True
            if not self._is_joined:
                streams_before += len(source.lengths)

    def _conformed(self, batch: RowBatch, schema: Schema, streams_before: int) -> RowBatch:
        arrays = []
        for leaf in self.schema.leaves:
            number = schema.numbers[leaf.path]
            rows, is_exact = batch.arrays[number], schema.leaves[number].field == leaf.field
            arrays.append(rows if is_exact else _widened(rows, leaf))
        if self.alpha is not None and batch.priorities is None:
            batch = batch._replace(priorities=np.ones(len(batch.first), np.float32))
        return batch._replace(stream=streams_before + batch.stream, arrays=arrays)


def _storage(source: Source) -> Any:
    return source.packing, source.schema.pairs, source.schema.tree


def _widened(rows: Array, leaf: Leaf) -> Array:
    if leaf.variable is None:
        return fit(rows, leaf.dtype, leaf.path)
    if leaf.variable.is_text:
        return column(rows.tolist())
    return column([fit(row, leaf.variable.dtype, leaf.path) for row in rows])


def _common_packing(sources: Sequence[Source], schema: Schema) -> Packing:
    """One source's `store_as` must not narrow another's values."""
    first = sources[0]
    if all((each.packing, each.schema.tree) == (first.packing, schema.tree) for each in sources):
        return first.packing
    mutable = {path for source in sources for path in source.packing.mutable or ()}
    codecs, paired = image_codecs(first), {*schema.pairs, *schema.pairs.values()}
    free = [leaf for leaf in schema.leaves if not (leaf.variable or leaf.name in paired)]
    mutable &= {leaf.path for leaf in free} - codecs.keys()
    return Packing(compress=codecs, mutable=mutable).resolved(schema)


def _common_tree(sources: Sequence[Source], names: Sequence[str]) -> Any:
    first = sources[0].schema
    fields = {leaf.path: leaf.field for leaf in first.leaves}
    for source, name in zip(sources, names, strict=True):
        if apart := sorted(set(fields) ^ set(source.schema.numbers)):
            raise SchemaError(
                f"only one of {names[0]} and {name} has {', '.join(apart)}; choose the fields to "
                "keep with fields (--fields), or match them with rename (--rename)"
            )
        for leaf in source.schema.leaves:
            known = fields[leaf.path]
            found = leaf.field
            if (both := common_field(known, found)) is None:
                is_images = known.dtype == found.dtype == np.uint8 and len(found.shape) > 1
                scale = "; images can be given one size with resize (--resize)" * is_images
                raise SchemaError(
                    f"field {leaf.path!r} is {known} in {names[0]}, and {found} in {name}"
                    f"{remedy(known, found)}{scale}"
                )
            fields[leaf.path] = both
    return trees.transform(first.tree, lambda keys, _: fields[trees.path_of(keys)])


def common_field(first: Field, second: Field) -> Field | None:
    """One that holds the rows of both, with their meaning."""
    dtype = dtypes.common(first.dtype, second.dtype)
    shapes = {first.shape, second.shape}
    if any(None in shape for shape in shapes) and () not in shapes:
        shapes = {(None, *shape[1:]) for shape in shapes}
    if dtype is None or len(shapes) > 1 or mixes_scales(first, second):
        return None
    return Field(shapes.pop(), dtypes.TEXT if first.is_text or second.is_text else dtype)


def mixes_scales(*fields: Field | None) -> bool:
    """Images of uint8 run to 255, and those of floats mostly to 1."""
    kinds = [field.dtype for field in fields if field and len(field.shape) > 1]
    return np.dtype(np.uint8) in kinds and any(map(dtypes.is_float, kinds))


def remedy(first: Field | None, second: Field | None) -> str:
    """For two that have no `common_field`."""
    other = "choose the other fields with fields (--fields)"
    if mixes_scales(first, second):
        return f", so their scales may differ; save both with one dtype and scale, or {other}"
    return f"; convert them apart, or {other}"


def _common_roles(sources: Sequence[Source], names: Sequence[str]) -> Roles:
    roles: Roles = {}
    for source, name in zip(sources, names, strict=True):
        for role, field in source.schema.roles.items():
            if roles.setdefault(role, field) != field:
                raise SchemaError(
                    f"{role} is {roles[role]!r} in an earlier source, and {field!r} in {name}; say "
                    "which is meant with roles (--roles)"
                )
    return roles


def _common_attributes(sources: Sequence[Source]) -> dict[str, Any]:
    """No value of an attribute on which the sources differ would be true of the whole."""
    attributes = {name: value for source in sources for name, value in source.attributes.items()}
    kept = attributes
    for source in sources:
        kept = agreed(kept, attributes | dict(source.attributes))
    if disputed := attributes.keys() - kept.keys():
        warn(f"left out, as attributes on which the sources differ: {', '.join(sorted(disputed))}")
    return kept


def agreed(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that both have, with the same value."""
    text = json.JSONEncoder(sort_keys=True).encode  # As text, NaN equals itself.
    return {
        n: value for n, value in first.items() if n in second and text(value) == text(second[n])
    }


class Newest(Source):
    """The last `rows` rows of each of another source's streams."""

    def __init__(self, source: Source, rows: int) -> None:
        self.describe_as(source)
        self._source = source
        self.lengths = [min(length, rows) for length in source.lengths]

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        excess = np.subtract(self._source.lengths, self.lengths).tolist()
        with closing(self._source.batches(plan, accepts)) as batches:
            for batch in batches:
                dropped = min(excess[batch.stream], len(batch.first))
                excess[batch.stream] -= dropped
                if dropped < len(batch.first):
                    yield batch.slice(dropped, len(batch.first))


class Dealt(Source):
    """From the newest episode back, each goes whole to the stream that has the fewest rows.

    With `most_rows` for a stream, an episode that fits none is split, and only what is older than
    all the streams can hold is dropped. Making this reads the source once, to find its episodes.
    """

    def __init__(
        self,
        source: Source,
        streams: int,
        most_rows: int | None,
        plan: MemoryPlan,
        progress: Progress | None,
    ) -> None:
        self.describe_as(source)
        self._source, self.merged_from = source, None
        # Rows are numbered through the whole source, one stream after another.
        bounds = np.cumsum([0, *source.lengths])
        starts = _episode_starts(source, plan, progress)
        stops = np.append(starts[1:], bounds[-1])[: len(starts)]
        old_streams = np.searchsorted(bounds, starts, "right") - 1
        # An earlier source is older. Within one, age is how far through its stream it ended.
        origins = np.array(source.merged_from or [0] * len(source.lengths))[old_streams]
        shares = (stops - bounds[old_streams]) / np.diff(bounds)[old_streams]
        newest_first = np.lexsort((shares, origins))[::-1]
        self._pieces, self.lengths = _deal(
            starts[newest_first], stops[newest_first], streams, most_rows
        )

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        _, sizes, streams, offsets = self._pieces.T
        order = np.argsort(streams, kind="stable") if accepts.interleaved else slice(None)
        places = np.cumsum([0, *self.lengths])[streams] + offsets
        comes_in_order = (np.diff(places[order]) == sizes[order][:-1]).all()
        with closing(self._placed(plan)) as placed:
            if comes_in_order:
                yield from (batch for batch, _ in placed)
            else:
                yield from sorted_on_disk(placed, self, plan)

    def _placed(self, plan: MemoryPlan) -> Placed:
        row, piece = 0, 0
        with closing(self._source.batches(plan)) as batches:
            for batch in batches:
                end = row + len(batch.first)
                while piece < len(self._pieces) and self._pieces[piece, 0] < end:
                    start, size, stream, offset = self._pieces[piece].tolist()
                    low, high = max(start, row), min(start + size, end)
                    rows = batch.slice(low - row, high - row)._replace(stream=stream)
                    is_seam = low == start and offset > 0
                    yield rows.starting_episode() if is_seam else rows, offset + low - start
                    if high < start + size:
                        break
                    piece += 1
                row = end


def _episode_starts(source: Source, plan: MemoryPlan, progress: Progress | None) -> Array:
    """The first row of each stream, and of the episodes in it."""
    total = sum(source.lengths)
    grain = total // _MOST_DEALT + 1
    starts = array.array("q")
    row, stream = 0, -1
    with closing(source.batches(plan)) as batches:
        for batch in reported(batches, total, progress):
            if batch.stream != stream:
                starts.append(row)
                stream = batch.stream
            firsts = row + np.flatnonzero(batch.first)
            firsts = firsts[np.diff(firsts // grain, prepend=starts[-1] // grain) > 0]
            starts.extend(firsts.tolist())
            row += len(batch.first)
    return np.array(starts, np.int64)


def _deal(starts: Array, stops: Array, streams: int, most: int | None) -> tuple[Array, list[int]]:
    """The start, size, stream and offset of each piece, in the source's order; and the lengths."""
    held = [(0, stream) for stream in range(streams)]
    dealt = array.array("q")
    for start, stop in zip(map(int, starts), map(int, stops), strict=True):
        while start < stop and (most is None or held[0][0] < most):
            rows, stream = held[0]
            size = stop - start if most is None else min(stop - start, most - rows)
            stop -= size
            dealt.extend((stop, size, stream, rows + size))
            heapq.heapreplace(held, (rows + size, stream))
    lengths = [rows for rows, _ in sorted(held, key=lambda entry: entry[1])]
    pieces = np.array(dealt, np.int64).reshape(-1, 4)
    pieces[:, 3] = np.array(lengths)[pieces[:, 2]] - pieces[:, 3]  # They were counted from the end.
    return pieces[np.argsort(pieces[:, 0])], lengths


def by_stream(interleaved: RowBatches, source: Source, plan: MemoryPlan) -> RowBatches:
    """The batches of a source whose streams take turns, one stream after another."""

    def placed() -> Placed:
        done: Counter[int] = Counter()
        for batch in interleaved:
            yield batch, done[batch.stream]
            done[batch.stream] += len(batch.first)

    with closing(interleaved):
        yield from sorted_on_disk(placed(), source, plan)
