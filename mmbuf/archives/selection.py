"""Renaming a source's fields, giving them roles, and keeping only some."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from ..errors import ArgumentError, SchemaError
from ..fields import trees
from ..fields.ends import flag_of, has_ended
from ..fields.packing import Packing
from ..fields.roles import Roles, assigned
from ..fields.schema import Schema
from ..fields.values import Array
from .source import PLAIN, Accepts, Continuity, Flags, MemoryPlan, RowBatches, Source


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
    """A role goes with its field, unless the new name or `asked` says otherwise."""
    names = {name: name for name in template if name in schema.tree}  # new by old
    fresh = []
    for new, node in template.items():
        numbers = [number for _, number in trees.walk({new: node})]
        olds = {schema.leaves[number].name for number in numbers}
        if new not in olds:
            fresh.append(new)
            names = {old: name for old, name in names.items() if name != new}
            if len(olds) == 1 and len(schema.under(old := olds.pop())) == len(numbers):
                names[old] = new
    claimed = assigned(fresh, {}, lambda role, _: not role.startswith("next_"))
    taken = {*claimed.values(), *asked.values()} - {None}
    kept: Roles = {}
    for role, name in schema.roles.items():
        role = f"next_{names.get(role[5:], role[5:])}" if role.startswith("next_") else role
        if role not in claimed and (name is None or names.get(name, "") not in {"", *taken}):
            kept[role] = name and names[name]
    return kept


class _Starts:
    """Where one stream's episodes start, as a buffer would tell from the rows alone."""

    def __init__(self, schema: Schema, packing: Packing) -> None:
        self._encodings = packing.encodings(schema)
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
            pair = (
                [self._encodings[n].encode(arrays[n]) for n in each]
                for each in (self._own, self._following)
            )
            starts |= ~self._continuity.continues(*pair)
            starts[0] &= self._has_ended is not None
        self._has_ended = bool(ended[-1])
        return np.asarray(starts | flag_of(self._schema, arrays, "first").all(axis=1))


class _Rearranged(Source):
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
        for path in [*stacks, *codes]:  # A field may have come to be a flag, or the reward.
            name = self.schema.leaves[self.schema.numbers[path]].name
            for options, barred in ((stacks, self.schema.step_fields), (codes, self.schema.flags)):
                if name in barred:
                    options.pop(path, None)
        self.attributes = source.attributes
        self._is_corrected = bool(roles)
        self.packing = Packing(stacks, codes, source.packing.compress).resolved(self.schema)

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        source, stream = self._source, -1
        has_new_roles = self.schema.roles.items() - source.schema.roles.items()
        with closing(source.batches(plan)) as batches:
            for batch in batches:
                first, arrays = batch.first, [batch.arrays[number] for number in self._numbers]
                if has_new_roles:
                    if batch.stream != stream:
                        stream = batch.stream
                        old, new = (_Starts(each.schema, each.packing) for each in (source, self))
                    if self._is_corrected:  # What the old roles explain may be false.
                        first = first & ~old.of(batch.arrays)
                    first = first | new.of(arrays)
                yield batch._replace(arrays=arrays, first=first)

    def close(self) -> None:
        self._source.close()
