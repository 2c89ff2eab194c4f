"""What callers pass at the front door: transitions, the keys that start with _, and priorities."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .batching.selection import MARKS
from .errors import ArgumentError, SchemaError
from .fields import dtypes, trees
from .fields.schema import Leaf, Schema
from .fields.values import Array, Bytes, Int64s, fit, to_array
from .storage.format.manifest import Manifest
from .storage.priorities import encode
from .storage.write.stage import checked_arrays, staged_flags


def merged(step: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a call that takes them as `dict()` does."""
    try:
        return dict(step, **fields)
    except (TypeError, ValueError):
        raise SchemaError(
            f"a transition is a dict of fields, or keywords, not a {type(step).__name__}"
        ) from None


def row_count(fields: Mapping[str, Any]) -> int:
    """The length of the first axis of the first array."""
    for key, value in fields.items():  # The usual case, quickly.
        if type(value) is np.ndarray and value.ndim and key not in MARKS:
            return len(value)
        break
    pending: list[tuple[trees.Keys, Any]] = [((key,), fields[key]) for key in fields]
    pending = [(keys, value) for keys, value in reversed(pending) if keys[0] not in MARKS]
    while pending:
        keys, value = pending.pop()
        if isinstance(value, Mapping | tuple) and len(keys) < 64:
            pending += [((*keys, key), child) for key, child in trees.children(value)][::-1]
        elif isinstance(value, list):
            return len(value)
        else:
            path = trees.path_of(keys)
            shape = getattr(value, "shape", None) or to_array(value, path).shape
            if not shape:
                raise SchemaError(f"field {path!r} needs a first axis that runs over the rows")
            return int(shape[0])
    raise SchemaError("a transition needs at least one field")


def first_schema(fields: dict[str, Any], rows: int | None, settings: Manifest) -> Schema:
    """The schema of a buffer's first transition or `rows`, provided that they then fit it."""
    schema = Schema.infer(fields, 0 if rows is None else 1, settings.roles)
    values = schema.flatten(fields)
    if rows is None:
        leaves = zip(schema.leaves, values, strict=True)
        values = [leaf.array(value)[np.newaxis] for leaf, value in leaves]
    checked_arrays(settings.packing.encodings(schema), values, 1 if rows is None else rows)
    return schema


class Marks(NamedTuple):
    """What the library's keys said of some rows."""

    flags: Bytes
    priorities: Int64s | None  # as `PRIORITY` records


def pop_marks(fields: dict[str, Any], lead: tuple[int, ...], alpha: float | None) -> Marks:
    """Take the library's keys out of `fields`."""
    if MARKS.isdisjoint(fields):
        return Marks(np.zeros(lead, np.uint8), None)
    is_copy = fields.pop("_id", None) is not None
    first, has_next, priority = (
        _mark(name, fields.pop(name), lead, dtype) if name in fields else None
        for name, dtype in (("_first", bool), ("_has_next", bool), ("_priority", float))
    )
    flags = staged_flags(lead, first, has_next)
    if priority is not None and alpha is None and not is_copy:
        raise SchemaError("'_priority' needs a buffer that was created with alpha=")
    if priority is None or alpha is None:
        return Marks(flags, None)
    return Marks(flags, encode(priority.ravel(), alpha))


def _mark(name: str, value: Any, lead: tuple[int, ...], dtype: type) -> Array:
    leaf = Leaf((name,), name, (), np.dtype(dtype))
    return fit(leaf.array(value, lead), leaf.dtype, name)


def priority_updates(numbers: Int64s, priorities: Any) -> tuple[Int64s, Array]:
    """The ids and a priority for each, flat."""
    values = to_array(priorities, "priorities")
    if values.dtype.kind not in "biuf" and dtypes.kind(values.dtype) != "f":
        raise ArgumentError(f"priorities must be real numbers, not {values.dtype}")
    if values.ndim == 0:
        values = np.full(numbers.shape, values)
    elif values.shape != numbers.shape and values.squeeze().shape != numbers.squeeze().shape:
        raise ArgumentError(
            f"priorities of shape {values.shape} do not match ids of shape {numbers.shape}; "
            "for one priority for each sequence, pass ids[:, 0]"
        )
    return numbers.ravel(), values.astype(np.float64).ravel()
