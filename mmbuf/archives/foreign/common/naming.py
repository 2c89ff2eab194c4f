"""Telling from their names which arrays are the observations, the actions and so on."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ....errors import FormatError, SchemaError
from ....fields import trees
from ....fields.roles import END_FLAGS, NEXT_FORMS, OBSERVATIONS, SPELLINGS, STEMS, plain
from ...containers.columns import Column, Tree, each, flags
from ...containers.npy import nested
from .reading import Request

STANDARD = ("obs", "next_obs", "action", "reward", *END_FLAGS)

_LISTED = 30


def standard_fields(found: Tree, request: Request) -> Tree:
    """`found` under the standard names. A flag that is only said to be "done" is named `done`."""
    fields, rest = _renamed(found, request)

    def claim(field: str, spellings: Iterable[str]) -> None:
        if field not in fields and (name := _spelled(rest, spellings, request)) is not None:
            fields[field] = rest.pop(name)

    families = [family for family in OBSERVATIONS if _spelled(rest, family, request) is not None]
    # Beside both observations and states, "next_states" is not the next observation.
    stems = families[0] if len(families) > 1 else STEMS
    if "obs" not in fields or not families:
        claim("next_obs", [form.format(stem) for form in NEXT_FORMS for stem in stems])
    claim("obs", stems)
    for field in ("action", "reward", *END_FLAGS):
        claim(field, SPELLINGS[field])
    if (
        "done" not in fields
        and (name := _spelled(rest, SPELLINGS["not_done"], request)) is not None
    ):
        fields["done"] = each(rest.pop(name), lambda column: flags(np.logical_not, column))
    request.leave_out(*(name for name in rest if name in STANDARD))
    if both := sorted(fields.keys() & rest.keys() - set(STANDARD)):
        raise SchemaError(f"rename would give two fields the name {both[0]!r}")
    ordered = {name: fields[name] for name in STANDARD if name in fields}
    return ordered | {name: node for name, node in (fields | rest).items() if name not in STANDARD}


def done_as_terminated(fields: Tree) -> Tree:
    """For an archive with no other flag that could stop bootstrapping."""
    if "terminated" in fields:
        return fields
    return {"terminated" if name == "done" else name: node for name, node in fields.items()}


def plain_actions(fields: Tree) -> Tree:
    """For a library that gives a discrete action the shape `(1,)`."""
    action = fields.get("action")
    is_discrete = isinstance(action, Column) and action.dtype.kind in "iu"
    return fields | {"action": fields["action"].squeezed()} if is_discrete else fields


def per_step(
    fields: Tree, rows: int, request: Request, longer: Collection[str] = (), owner: str = ""
) -> Tree:
    """What has a row for each step. A standard field that has not is an error.

    A field in `longer` may have one more throughout.
    """
    kept = {}
    for name, node in fields.items():
        columns = [column for _, column in trees.walk(node)]
        is_longer = name in longer and f"next_{name}" not in fields
        count = rows + (is_longer and any(column.has_rows(rows + 1) for column in columns))
        if name == "metadata" or name.startswith("_"):
            request.leave_out(name)
            continue
        for column in columns:
            if column.has_rows(count):
                continue
            if name in STANDARD:
                raise FormatError(
                    f"{request.path}: {column} must have a row of fixed size for each of the "
                    f"{rows:,} steps{f' of {owner}' * bool(owner)}{', or one more' * is_longer}"
                )
            request.leave_out(column.name)
        if (node := _with_rows(node, count)) is not None:
            kept[name] = node
    return kept


def step_count(fields: Tree) -> int:
    return counted(fields).rows


def counted(fields: Tree) -> Column:
    """The column that gives the number of steps: if possible, one that cannot have a row more."""
    names = (name for name in ("reward", "action", *END_FLAGS, "next_obs", "obs") if name in fields)
    columns = (column for name in names for _, column in trees.walk(fields[name]))
    return next((column for column in columns if column.shape), Column(""))


def unknown_layout(found: Tree, request: Request) -> FormatError:
    columns = [str(column) for _, column in trees.walk(found)]
    more = f" and {len(columns) - _LISTED:,} more" if len(columns) > _LISTED else ""
    return FormatError(
        f"{request.path} has no known layout. It holds {', '.join(columns[:_LISTED]) or 'nothing'}"
        f"{more}. Say which is which with rename, as in "
        "--rename NAME=obs,NAME=action,NAME=reward,NAME=terminated"
    )


def _renamed(found: Tree, request: Request) -> tuple[Tree, Tree]:
    """What the user has given a standard name or has moved out of its way, and the rest."""
    rest, moved = _with_rows(found, None) or {}, []
    targets = set(request.rename.values())
    early = {
        old: new
        for old, new in request.rename.items()
        if new.partition("/")[0] in STANDARD or old in targets
    }
    twins = {
        _twin(old, rest, request): f"next_{new}"
        for old, new in early.items()
        if "obs" in (old, new.partition("/")[0]) and f"next_{new}" not in targets
    }
    twins = {old: new for old, new in twins.items() if old not in request.rename}
    for old, new in (twins | early).items():
        # Messages name a column by its whole path, which may start above this tree.
        named = (key for key, node in rest.items() if getattr(node, "name", None) == old)
        branch, name = rest, next(named, old)
        while name not in branch and type(branch.get(name.partition("/")[0])) is dict:
            branch, name = branch[name.partition("/")[0]], name.partition("/")[2]
        if name in branch:
            node = branch.pop(name)
            if new in END_FLAGS and plain(name) in SPELLINGS["not_done"]:
                node = each(node, lambda column: flags(np.logical_not, column))
            moved.append((new, node))
            request.renamed.add(old)
    return nested(moved), _with_rows(rest, None) or {}


def _twin(old: str, names: Collection[str], request: Request) -> str:
    """The name of the array that follows `old`, however it is spelled."""
    stems = next((family for family in OBSERVATIONS if plain(old) in family), [plain(old)])
    encodings = (form.format(stem) for stem in [plain(old), *stems] for form in NEXT_FORMS)
    exact = f"next_{old}"
    return exact if exact in names else _spelled(names, encodings, request) or exact


def _spelled(names: Iterable[str], spellings: Iterable[str], request: Request) -> str | None:
    spelled: dict[str, list[str]] = {}
    for name in names:
        if not name.startswith("_"):
            spelled.setdefault(plain(name), []).append(name)
    for spelling in spellings:
        if len(matches := spelled.get(spelling, [])) > 1:
            raise FormatError(
                f"{request.path} has both {matches[0]} and {matches[1]}; say which is meant with "
                f"rename (--rename {matches[0]}=FIELD)"
            )
        if matches:
            return matches[0]
    return None


def _with_rows(node: Any, rows: int | None) -> Any:
    """A copy without empty branches, nor columns of another length. None if nothing is left."""
    if not trees.is_branch(node):
        return node if rows is None or node.has_rows(rows) else None
    members = {key: _with_rows(child, rows) for key, child in trees.children(node)}
    kept = {key: member for key, member in members.items() if member is not None}
    is_whole_tuple = type(node) is tuple and len(kept) == len(node)
    return (tuple(kept.values()) if is_whole_tuple else kept) or None
