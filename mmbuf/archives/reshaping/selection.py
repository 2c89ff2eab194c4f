"""Renaming a source's fields, and keeping only some."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

from ... import trees
from ...errors import ArgumentError, SchemaError
from ...packing import Packing
from ...schema import Schema
from ..source import Room, Slabs, Source


def checked_renaming(rename: Mapping[str, str] | None) -> dict[str, str]:
    if rename is None:
        return {}
    if not isinstance(rename, Mapping) or not all(
        isinstance(name, str) and name for pair in rename.items() for name in pair
    ):
        raise ArgumentError(f"rename must be a dict of old names and new ones, not {rename!r}")
    return dict(rename)


def selected(source: Source, rename: dict[str, str], names: Iterable[str] | None) -> Source:
    """`names` are those after renaming."""
    if rename:
        source = _Rearranged(source, _renamed(source.schema, rename))
    return source if names is None else _Rearranged(source, source.schema.select(names))


def _renamed(schema: Schema, rename: dict[str, str]) -> dict[str, Any]:
    """The schema's template with some branches moved. A `next_` twin moves with its field."""
    schema.select(rename)
    twins = {
        f"next_{old}": f"next_{new}"
        for old, new in rename.items()
        if old.partition("/")[0] in schema.pairs
    }
    moves, paths = twins | rename, [leaf.path for leaf in schema.leaves]
    staying = [path for path in paths if not any(f"{path}/".startswith(f"{old}/") for old in moves)]
    template = trees.prune(schema.template, staying) or {}
    for old, new in moves.items():
        *branches, name = new.split("/")
        branch = template
        for key in branches:
            branch = branch.setdefault(key, {}) if type(branch) is dict else None
        if type(branch) is not dict or name in branch:
            raise SchemaError(f"cannot rename {old!r} to {new!r}, which is taken")
        branch[name] = _branch_at(schema.template, old)
    return template


def _branch_at(node: Any, path: str, keys: trees.Keys = ()) -> Any:
    if keys and trees.path_of(keys) == path:
        return trees.transform(node, lambda _, number: number)
    children = trees.children(node) if trees.is_branch(node) else ()
    found = (_branch_at(child, path, (*keys, key)) for key, child in children)
    return next((branch for branch in found if branch is not None), None)


class _Rearranged:
    """Another source's leaves, as `template` arranges their numbers."""

    def __init__(self, source: Source, template: dict[str, Any]) -> None:
        self.format, self.lengths, self.capacity = source.format, source.lengths, source.capacity
        self._source, self.alpha, whole = source, source.alpha, source.schema
        self.schema = Schema.declare(
            trees.transform(template, lambda _, number: whole.leaves[number][2:])
        )
        numbers = {trees.path_of(keys): number for keys, number in trees.walk(template)}
        self._numbers = [numbers[leaf.path] for leaf in self.schema.leaves]
        # Resolved options go by the path of X, for next_X too.
        before = {path: whole.own(whole.leaves[number]).path for path, number in numbers.items()}
        stacks, codes = (
            {path: by_path[old] for path, old in before.items() if old in (by_path or ())}
            for by_path in source.packing[:2]
        )
        self.packing = Packing(stacks, codes, source.packing.compress).resolved(self.schema)

    def slabs(self, room: Room) -> Slabs:
        with closing(self._source.slabs(room)) as slabs:
            for slab in slabs:
                yield slab._replace(arrays=[slab.arrays[number] for number in self._numbers])

    def close(self) -> None:
        self._source.close()
