"""Giving every row new fields, as `add` asks."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from ..errors import ArgumentError, SchemaError
from ..fields import dtypes, trees
from ..fields.ends import flag_of, has_ended
from ..fields.schema import Field, Schema
from ..fields.values import Array, fit, to_array
from ..fields.variable import column
from .source import PLAIN, Accepts, MemoryPlan, RowBatches, Source, fixed_bytes, value_sizes


def checked_additions(add: Any, parent: str = "") -> dict[str, Any]:
    """A `str` or an array for each path."""
    add = {} if add is None else add
    if not isinstance(add, Mapping) or not all(
        isinstance(name, str) and all(name.split("/")) for name in add
    ):
        raise ArgumentError(f'add must be a dict such as {{"logp": 0.0}}, not {add!r}')
    values: dict[str, Any] = {}
    for name, value in add.items():
        if isinstance(value, Mapping):
            values |= checked_additions(value, f"{parent}{name}/")
        else:
            values[parent + name] = value if isinstance(value, str) else as_array(value, name)
    return values


def as_array(value: Any, path: str) -> Array:
    """Python's floats become float32."""
    array, first = to_array(value, path), value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if type(first) in (int, float) and array.dtype.kind == "f":
        return fit(array, np.dtype(np.float32), path)
    return array


def extended(sources: Sequence[Source], values: Mapping[str, Any]) -> list[Source]:
    """Each gets those that it lacks, so that old rows can be merged with newer ones."""
    for path in values:
        if all(path in source.schema.numbers for source in sources):
            raise SchemaError(
                f"add names {path!r}, which is a field already; to replace it, leave it out of "
                "fields (--fields)"
            )
    results = []
    for source in sources:
        lacking = {path: each for path, each in values.items() if path not in source.schema.numbers}
        results.append(_Extended(source, lacking) if lacking else source)
    return results


class _Extended(Source):
    def __init__(self, source: Source, values: Mapping[str, Any]) -> None:
        self.describe_as(source)
        self._source, before, values = source, source.schema, dict(values)
        for path, value in list(values.items()):  # A successor follows its field.
            name, _, rest = path.partition("/")
            if name in before.pairs and rest:
                values.setdefault(f"{before.pairs[name]}/{rest}", value)
        self.schema = _schema_with(before, values)
        if self.schema.pairs != before.pairs:
            own, twin = min(self.schema.pairs.items() ^ before.pairs.items())
            raise SchemaError(
                f"{twin!r} is the successor of {own!r}, so add cannot make up one of them; give "
                "the new field another name"
            )
        self.packing = source.packing.resolved(self.schema)
        self._rows = {
            path: column([value]) if isinstance(value, str) else value[np.newaxis]
            for path, value in values.items()
        }

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        schema, before = self.schema, self._source.schema
        size = fixed_bytes(schema, self.packing.encodings(schema))
        size += sum(value_sizes(row)[0] for row in self._rows.values() if row.dtype.hasobject)
        most_rows = max(1, plan.batch_bytes // int(size))
        is_single = self._ends_every_row()
        with closing(self._source.batches(plan, Accepts(accepts.interleaved))) as batches:
            for batch in (piece for each in batches for piece in each.pieces(most_rows)):
                arrays = [
                    self._rows[leaf.path].repeat(len(batch.first), axis=0)
                    if leaf.path in self._rows
                    else batch.arrays[before.numbers[leaf.path]]
                    for leaf in schema.leaves
                ]
                yield batch._replace(arrays=arrays, first=batch.first | is_single)

    def _ends_every_row(self) -> bool:
        """As a new flag that is set does."""
        flags = {path: row for path, row in self._rows.items() if path in self.schema.flags}
        if not flags:
            return False
        roles = {role: name for role, name in self.schema.roles.items() if name in flags}
        schema = Schema({name: self.schema.tree[name] for name in flags}, dict(roles))
        rows = list(flags.values())
        return bool(has_ended(schema, rows)[0] or flag_of(schema, rows, "first").all())


def _schema_with(schema: Schema, values: Mapping[str, Any]) -> Schema:
    copy = trees.transform(schema.tree, lambda _, field: field)
    places = [([name], node) for name, node in copy.items()]
    for path, value in values.items():
        field = (
            Field((), dtypes.TEXT) if isinstance(value, str) else Field(value.shape, value.dtype)
        )
        places.append((path.split("/"), field))
    try:
        tree = trees.nest(places)
    except ValueError as error:
        raise SchemaError(f"add gives a name that is taken: {error}") from None
    return Schema.declare(tree, schema.roles)
