"""What goes in and comes out at the front door: nested fields, and the keys that start with _."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from . import trees
from .errors import ArgumentError, SchemaError
from .schema import Leaf
from .storage.kernels.append import NOT_FIRST
from .storage.kernels.tables import FIRST, NO_NEXT, Bytes, Int64s
from .storage.layout import Layout
from .storage.reader import Columns
from .values import Array, fit, to_array

Batch = dict[str, Any]

MARKS = frozenset(("_id", "_first", "_has_next"))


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


def pop_marks(fields: dict[str, Any], lead: tuple[int, ...]) -> Bytes:
    """Take the library's keys out of `fields`, and return them as staged flags."""
    fields.pop("_id", None)
    first, has_next = (
        _mark(name, fields.pop(name), lead) if name in fields else None
        for name in ("_first", "_has_next")
    )
    return staged_flags(lead, first, has_next)


def staged_flags(lead: tuple[int, ...], first: Array | None, has_next: Array | None) -> Bytes:
    flags = np.zeros(lead, np.uint8)
    if first is not None:
        flags |= np.where(first, np.uint8(FIRST), np.uint8(NOT_FIRST))
    if has_next is not None:
        flags |= np.where(has_next, np.uint8(0), np.uint8(NO_NEXT))
    return flags


def _mark(name: str, value: Any, lead: tuple[int, ...]) -> Array:
    leaf = Leaf((name,), name, (), np.dtype(bool))
    return fit(leaf.array(value, lead), leaf.dtype, name)


def field_names(fields: Iterable[str]) -> tuple[str, ...]:
    try:
        names = (fields,) if isinstance(fields, str) else tuple(fields)
        if not isinstance(fields, Mapping) and all(isinstance(name, str) for name in names):
            return names
    except TypeError:
        pass
    raise ArgumentError(f"fields must be a list of names, not {fields!r}")


class Selection:
    """The fields that a call asks for, and how to make a batch of them."""

    def __init__(self, layout: Layout, fields: tuple[str, ...] | None, marks: bool) -> None:
        """With no `fields`, all of them; and then `_first` and `_has_next` too if `marks`."""
        if fields is None:
            template, self._first, self._has_next = layout.schema.template, marks, marks
        else:
            template = layout.schema.select(name for name in fields if name not in MARKS)
            self._first, self._has_next = "_first" in fields, "_has_next" in fields
        order = {number: index for index, (_, number) in enumerate(trees.walk(template))}
        self._template = trees.transform(template, lambda _, number: order[number])
        is_flat = not any(map(trees.is_branch, template.values()))
        self._names = tuple(template) if is_flat else ()
        self.columns = Columns(layout, order, flags=self._first or self._has_next)

    def batch(self, ids: Int64s, arrays: list[Array]) -> Batch:
        batch: Batch = dict(zip(self._names, arrays)) or trees.fill(self._template, arrays)  # noqa: B905
        batch["_id"] = ids
        if self._first:
            batch["_first"] = arrays[-1] & FIRST != 0
        if self._has_next:
            batch["_has_next"] = arrays[-1] & NO_NEXT == 0
        return batch
