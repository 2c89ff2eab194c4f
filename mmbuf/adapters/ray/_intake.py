"""Checking rows before they are sent, so that one shard cannot store what another refuses."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ...errors import ArgumentError, SchemaError
from ...fields import trees
from ...fields.packing import Packing
from ...fields.schema import Leaf, Schema
from ...fields.values import Array, fit
from ._batches import Batch
from ._links import Links

_MARKS = {"_first": bool, "_has_next": bool, "_priority": float}


class Intake:
    def __init__(self, schema: Schema, store_as: Any, alpha: float | None) -> None:
        self.schema, self._alpha = schema, alpha
        self._settled: set[int] = set()
        self._encodings = Packing(store_as=store_as).encodings(schema)

    def settle(self, links: Links, shards: Collection[int]) -> None:
        """A shard that missed the first write would otherwise guess a schema of its own."""
        if unsettled := set(shards) - self._settled:
            links.each(dict.fromkeys(unsettled, ("settle", self.schema.to_json())))
            self._settled |= unsettled

    def rows(self, fields: dict[str, Any], lead: tuple[int, ...]) -> Batch:
        """Arrays in main memory, of the schema's dtypes, with a first axis over the rows."""
        values, arrays = self.schema.flatten(_unmarked(fields)), []
        for form, value in zip(self._encodings, values, strict=True):
            arrays.append(_fitted(form.leaf, value, lead))
            form.encode(arrays[-1])
        rows: Batch = trees.fill(self.schema.template, arrays)
        for name in _MARKS.keys() & fields.keys():
            leaf = Leaf((name,), name, (), np.dtype(_MARKS[name]))
            rows[name] = _fitted(leaf, fields[name], lead)
        if "_priority" in rows:
            if self._alpha is not None:
                check_priorities(rows["_priority"], self._alpha)
            elif fields.get("_id") is None:
                raise SchemaError("'_priority' needs a buffer that was created with alpha=")
            else:  # They are a copy of another buffer's rows.
                del rows["_priority"]
        return rows


def agreed_intake(
    links: Links, shard: int, fields: dict[str, Any], lead: tuple[int, ...]
) -> Intake:
    """For the schema that `shard` has. If it has none, shard 0 decides between first writers."""
    schema, store_as, _ = links.one(shard, "settle", None)
    if schema is None:
        schema, store_as, roles = links.one(0, "settle", None)
        if schema is None:
            own = Schema.infer(_unmarked(fields), len(lead), roles)
            Intake(own, store_as, links.plan.alpha).rows(fields, lead)  # Refused, they fix nothing.
            schema, store_as, _ = links.one(0, "settle", own.to_json())
        links.every("settle", schema, skip=True)
    return Intake(Schema.from_json(schema), store_as, links.plan.alpha)


def _unmarked(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in (*_MARKS, "_id")}


def check_priorities(priorities: Array, alpha: float) -> None:
    with np.errstate(all="ignore"):
        narrow = priorities.astype(np.float32)
        is_fine = (priorities >= 0) & np.isfinite(narrow) & np.isfinite(narrow ** np.float32(alpha))
    if not is_fine.all():
        raise ArgumentError(
            "a priority must be at least 0, and fit a float32, as must its power; "
            f"not {priorities[np.argmin(is_fine)]}"
        )


def _fitted(leaf: Leaf, value: Any, lead: tuple[int, ...]) -> Array:
    array = leaf.array(value, lead)
    return fit(array if lead else array[np.newaxis], leaf.dtype, leaf.path)
