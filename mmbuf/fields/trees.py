"""Nested dicts and tuples: walking them, naming their leaves, and filling them again."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..errors import SchemaError

Key = str | int
Keys = tuple[Key, ...]


def is_branch(node: Any) -> bool:
    """Whether `node` is a plain dict or tuple. A named tuple is a leaf."""
    return type(node) is dict or type(node) is tuple


def children(branch: Any) -> Iterator[tuple[Key, Any]]:
    return iter(branch.items()) if isinstance(branch, Mapping) else enumerate(branch)


def path_of(keys: Keys) -> str:
    return "/".join(map(str, keys))


def walk(tree: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield each leaf with the keys that lead to it."""
    if not is_branch(tree):
        yield keys, tree
        return
    for key, child in children(tree):
        yield from walk(child, (*keys, key))


def transform(tree: Any, change: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """Copy `tree`, with `change(keys, leaf)` for each leaf."""
    if type(tree) is dict:
        return {key: transform(child, change, (*keys, key)) for key, child in tree.items()}
    if type(tree) is tuple:
        return tuple(transform(child, change, (*keys, key)) for key, child in enumerate(tree))
    return change(keys, tree)


def rows_of(arrays: Any, which: Any) -> Any:
    """A tree of arrays, with each one indexed by `which`."""
    return transform(arrays, lambda _, array: array[which])


def nest(leaves: Iterable[tuple[Sequence[Key], Any]]) -> dict[Any, Any]:
    """The inverse of `walk`, as dicts. Raises `ValueError` if two leaves claim one place."""
    tree: dict[Any, Any] = {}
    for keys, leaf in leaves:
        branch: Any = tree
        for key in keys[:-1]:
            branch = branch.setdefault(key, {}) if type(branch) is dict else None
        if type(branch) is not dict or keys[-1] in branch:
            raise ValueError(f"two arrays have the name {path_of(tuple(keys))}")
        branch[keys[-1]] = leaf
    return tree


def prune(tree: Any, paths: Collection[str], keys: Keys = ()) -> Any:
    """Keep what lies at or under `paths`; None if that is nothing.

    A tuple that loses members becomes a dict, so that the others keep their numbers.
    """
    if not keys:
        paths = set(paths)
    elif path_of(keys) in paths:
        return tree
    if not is_branch(tree):
        return None
    kept = {key: prune(child, paths, (*keys, key)) for key, child in children(tree)}
    kept = {key: child for key, child in kept.items() if child is not None}
    if not kept:
        return None
    return tuple(kept.values()) if type(tree) is tuple and len(kept) == len(tree) else kept


def fill(template: Any, leaves: Sequence[Any]) -> Any:
    """Copy a tree of numbers, with the leaf of that number in the place of each."""
    if type(template) is dict:
        return {
            key: leaves[child] if type(child) is int else fill(child, leaves)
            for key, child in template.items()
        }
    return tuple(
        [leaves[child] if type(child) is int else fill(child, leaves) for child in template]
    )


def flatten(template: Any, value: Any, leaves: list[Any], keys: Keys = ()) -> None:
    """Append the leaves of `value` in the template's order. Its branches must be the same."""
    if type(template) is dict:
        if type(value) is not dict:
            if not isinstance(value, Mapping):
                raise _wrong_branch("a dict", value, keys)
            value = dict(value.items())
        if value.keys() != template.keys():
            raise _wrong_keys(template, value, keys)
        members: Any = template.items()
    else:
        if not isinstance(value, tuple | list) or len(value) != len(template):
            raise _wrong_branch(f"a tuple of {len(template)}", value, keys)
        members = enumerate(template)
    for key, child in members:
        if type(child) is int:
            leaves.append(value[key])
        else:
            flatten(child, value[key], leaves, (*keys, key))


def _wrong_branch(expected: str, value: Any, keys: Keys) -> SchemaError:
    size = f" of {len(value)}" if isinstance(value, tuple | list) else ""
    return SchemaError(
        f"field {path_of(keys)!r} is {expected}, but the value is a {type(value).__name__}{size}"
    )


def _wrong_keys(template: dict[Key, Any], value: dict[Key, Any], keys: Keys) -> SchemaError:
    missing = [repr(path_of((*keys, key))) for key in template if key not in value]
    unknown = [repr(path_of((*keys, key))) for key in value if key not in template]
    faults = [f"missing field {', '.join(missing)}"] if missing else []
    faults += [f"unknown field {', '.join(unknown)}"] if unknown else []
    return SchemaError("; ".join(faults))
