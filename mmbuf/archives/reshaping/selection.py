"""Renaming a source's fields, giving them roles, and keeping only some."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from ... import trees
from ...errors import ArgumentError, SchemaError
from ...packing import Packing
from ...roles import Roles
from ...schema import Schema
from ...values import Array
from ..source import Continuity, Flags, Room, Slabs, Source, flag_of, has_ended


def checked_renaming(rename: Mapping[str, str] | None) -> dict[str, str]:
    if rename is None:
        return {}
    if not isinstance(rename, Mapping) or not all(
        isinstance(name, str) and name for pair in rename.items() for name in pair
    ):
        raise ArgumentError(f"rename must be a dict of old names and new ones, not {rename!r}")
    return dict(rename)


def selected(
    source: Source, rename: dict[str, str], names: Iterable[str] | None, roles: Roles | None
) -> Source:
    """`names` and `roles` are those after renaming. What format 1 stored gets today's roles."""
    if rename or roles or source.schema.predates_roles:
        source = _Rearranged(source, _renamed(source.schema, rename), roles or {})
    return source if names is None else _Rearranged(source, source.schema.select(names), {})


def _renamed(schema: Schema, rename: dict[str, str]) -> dict[str, Any]:
    """The schema's template with some branches moved. A `next_` twin moves with its field."""
    if not rename:
        return dict(schema.template)
    schema.select(rename)
    twins = {
        schema.pairs[name] + old[len(name) :]: f"next_{new}"
        for old, new in rename.items()
        if (name := old.partition("/")[0]) in schema.pairs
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


def _kept_roles(schema: Schema, template: dict[str, Any], asked: Roles) -> Roles:
    """Those of the fields that keep their names, unless another field is now meant for one."""
    kept = {}
    for role, name in schema.roles.items():
        numbers = [number for _, number in trees.walk({name: template.get(name or "", {})})]
        stays = name is None or (numbers and {schema.leaves[n].name for n in numbers} == {name})
        is_taken = (role in template and role not in schema.tree) or (
            name and name in asked.values()
        )
        if stays and not is_taken:
            kept[role] = name
    return kept


class _Starts:
    """Where one stream's episodes start, as a buffer would tell from the rows alone."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._continuity = schema, Continuity()
        self._has_ended: bool | None = None  # in the row before
        self._own = schema.playing("obs") if schema.observation in schema.pairs else []
        self._following = [
            schema.numbers[schema.twin_path(schema.leaves[n].path)] for n in self._own
        ]

    def of(self, arrays: list[Array]) -> Flags:
        ended = has_ended(self._schema, arrays)
        starts = np.append(bool(self._has_ended), ended[:-1])
        if self._own:
            pair = ([arrays[number] for number in each] for each in (self._own, self._following))
            starts |= ~self._continuity.continues(*pair)
            starts[0] &= self._has_ended is not None
        self._has_ended = bool(ended[-1])
        return np.asarray(starts | flag_of(self._schema, arrays, "first").all(axis=1))


class _Rearranged:
    """Another source's leaves, as `template` arranges their numbers."""

    def __init__(self, source: Source, template: dict[str, Any], roles: Roles) -> None:
        self.format, self.lengths, self.capacity = source.format, source.lengths, source.capacity
        self._source, self.alpha, whole = source, source.alpha, source.schema
        tree = trees.transform(template, lambda _, number: whole.leaves[number][2:])
        self.schema = Schema.declare(tree, _kept_roles(whole, template, roles) | roles)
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
        has_new_roles = self.schema.roles.items() - self._source.schema.roles.items()
        starts: dict[int, _Starts] = {}
        with closing(self._source.slabs(room)) as slabs:
            for slab in slabs:
                slab = slab._replace(arrays=[slab.arrays[number] for number in self._numbers])
                if has_new_roles:
                    starts = {slab.stream: starts.get(slab.stream) or _Starts(self.schema)}
                    slab = slab._replace(first=slab.first | starts[slab.stream].of(slab.arrays))
                yield slab

    def close(self) -> None:
        self._source.close()
