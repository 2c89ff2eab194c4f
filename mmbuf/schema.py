"""The fields of a transition: their nesting, shapes and dtypes, and what their names mean."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from . import dtypes, trees
from .errors import SchemaError
from .trees import Key, Keys, path_of
from .values import Array, to_array

END_FLAGS = ("terminated", "truncated", "done")
STEP_FIELDS = (*END_FLAGS, "reward")
# The first of these that a schema has is its observation, in which breaks are looked for.
OBSERVATION_NAMES = ("obs", "observation", "observations", "state", "states")

MAX_LEAVES = 1024
MAX_PAIRS = 16
MAX_DEPTH = 16
MAX_AXES = 16
MAX_ROW_BYTES = 1 << 30


class Field(NamedTuple):
    """The shape and dtype of one array in a transition."""

    shape: tuple[int, ...]
    dtype: dtypes.DType

    def __repr__(self) -> str:
        return f"({self.shape}, {dtypes.name(self.dtype)!r})"


class Leaf(NamedTuple):
    """A `Field` and its place in the transition."""

    keys: Keys
    path: str
    shape: tuple[int, ...]
    dtype: dtypes.DType

    @property
    def name(self) -> str:
        """The top-level field that this leaf is, or is part of."""
        return str(self.keys[0])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def array(self, value: Any, lead: tuple[int, ...] = ()) -> Array:
        """View `value` as an array, which must have this leaf's shape after the `lead` axes."""
        array = to_array(value, self.path)
        if array.shape != lead + self.shape:
            raise SchemaError(
                f"field {self.path!r} must have shape {lead + self.shape}, not {array.shape}"
            )
        return array


class Schema:
    """A checked tree of `Field`s. Everything below the front door numbers its leaves."""

    def __init__(self, tree: dict[str, Any]) -> None:
        self.pairs = _pairs(tree)
        self.tree = {
            name: _twin(tree, name[5:]) if name[5:] in self.pairs and name[:5] == "next_" else node
            for name, node in tree.items()
        }
        self.leaves = [Leaf(keys, path_of(keys), *field) for keys, field in trees.walk(self.tree)]
        self.numbers = {leaf.path: number for number, leaf in enumerate(self.leaves)}
        self.template = trees.transform(self.tree, lambda keys, _: self.numbers[path_of(keys)])
        self.observation = next((name for name in OBSERVATION_NAMES if name in tree), None)
        self.row_bytes = sum(leaf.nbytes for leaf in self.leaves)
        self._check()

    @classmethod
    def infer(cls, values: Mapping[str, Any], lead_axes: int) -> "Schema":
        """The schema of example values, less their first `lead_axes` axes."""

        def field(keys: Keys, value: Any) -> Field | None:
            if isinstance(value, Mapping | tuple):
                return None
            array = to_array(value, path_of(keys))
            dtype = array.dtype
            if keys[0] == "reward" and (dtype.kind in "biu" or _is_python_float(value)):
                dtype = np.dtype(np.float32)
            return Field(array.shape[lead_axes:], dtype)

        return cls(_grow(values, field))

    @classmethod
    def declare(cls, declared: Any) -> "Schema":
        """The schema that the user spelled out, in shapes and dtypes or Gymnasium spaces."""
        declared = _members_of_space(declared)
        if not isinstance(declared, Mapping):
            raise SchemaError(f"schema must be a dict of fields, not {type(declared).__name__}")
        tree = _grow(declared, _declared_field)
        schema = cls(tree)
        for name in schema.pairs:
            if tree[name] != tree[f"next_{name}"]:
                raise SchemaError(f"fields {name!r} and 'next_{name}' must have the same dtypes")
        return schema

    @classmethod
    def from_json(cls, encoded: Any) -> "Schema":
        return cls.declare(_decode(encoded))

    def to_json(self) -> Any:
        return _encode(self.tree)

    def flatten(self, values: Mapping[str, Any]) -> list[Any]:
        """One value for each leaf. A missing or unknown field is an error."""
        leaves: list[Any] = []
        trees.flatten(self.template, values, leaves)
        return leaves

    def select(self, paths: Iterable[str]) -> dict[str, Any]:
        """The part of `template` that `paths` name."""
        paths = list(paths)
        for path in paths:
            if trees.prune(self.template, [path]) is None:
                known = ", ".join(leaf.path for leaf in self.leaves)
                raise SchemaError(f"unknown field {path!r}; the fields are {known}")
        return trees.prune(self.template, paths) or {}

    def under(self, name: str) -> list[int]:
        """The numbers of the leaves of a top-level field."""
        return [number for number, leaf in enumerate(self.leaves) if leaf.name == name]

    def own(self, leaf: Leaf) -> Leaf:
        """X for a next_X that shares its storage, and otherwise the leaf itself."""
        is_twin = leaf.name.startswith("next_") and leaf.name[5:] in self.pairs
        return self.leaves[self.numbers[leaf.path[5:]]] if is_twin else leaf

    def _check(self) -> None:
        if not self.leaves:
            raise SchemaError("a transition needs at least one field")
        for count, most, what in (
            (len(self.leaves), MAX_LEAVES, "arrays"),
            (len(self.pairs), MAX_PAIRS, "next_ pairs"),
            (self.row_bytes, MAX_ROW_BYTES, "bytes"),
        ):
            if count > most:
                raise SchemaError(f"a transition may have {most:,} {what}, not {count:,}")
        for number, leaf in enumerate(self.leaves):
            if self.numbers[leaf.path] != number:
                raise SchemaError(f"two fields have the path {leaf.path!r}")
            if len(leaf.shape) > MAX_AXES:
                raise SchemaError(f"field {leaf.path!r} has more than {MAX_AXES} axes")
            if leaf.name == "reward" and not dtypes.is_float(leaf.dtype):
                raise SchemaError(f"field {leaf.path!r} must be floating point, not {leaf.dtype}")
            is_number = dtypes.is_float(leaf.dtype) or leaf.dtype.kind in "biu"
            if leaf.name in END_FLAGS and not (is_number and leaf.dtype.itemsize <= 8):
                raise SchemaError(f"field {leaf.path!r} is an end flag, and cannot be {leaf.dtype}")


def _pairs(tree: dict[str, Any]) -> list[str]:
    """The names X that share storage with a next_X. Those that the step log needs never do."""
    own = [name for name in tree if name not in STEP_FIELDS and not name.startswith("next_")]
    return [name for name in own if f"next_{name}" in tree]


def _twin(tree: dict[str, Any], name: str) -> Any:
    """The node for next_X, which shares storage with X and so takes its dtypes."""
    shapes = [
        trees.transform(tree[each], lambda _, field: list(field.shape))
        for each in (name, f"next_{name}")
    ]
    if shapes[0] != shapes[1]:
        raise SchemaError(
            f"fields {name!r} and 'next_{name}' must have the same shapes, "
            f"not {shapes[0]} and {shapes[1]}"
        )
    return tree[name]


def _grow(node: Any, field: Callable[[Keys, Any], Field | None], keys: Keys = ()) -> Any:
    """Build a plain tree from the user's nesting. `field` returns None for a branch."""
    if len(keys) > MAX_DEPTH:
        raise SchemaError(f"field {path_of(keys)!r} is nested more than {MAX_DEPTH} deep")
    node = _members_of_space(node)
    leaf = field(keys, node) if keys else None
    if leaf is None:
        members = [(_checked_key(key, keys), child) for key, child in trees.children(node)]
        grown = {key: _grow(child, field, (*keys, key)) for key, child in members}
        return grown if isinstance(node, Mapping) else tuple(grown.values())
    if not dtypes.is_storable(leaf.dtype):
        raise SchemaError(f"field {path_of(keys)!r} needs a fixed-size dtype, not {leaf.dtype}")
    return Field(leaf.shape, dtypes.decode(dtypes.encode(leaf.dtype)))


def _checked_key(key: Any, keys: Keys) -> Key:
    if isinstance(key, str):
        if not keys and key.startswith("_"):
            raise SchemaError(f"field {key!r}: names that start with _ are reserved")
        if any("\ud800" <= letter <= "\udfff" for letter in key):
            raise SchemaError(f"field {key!r}: a name must be valid Unicode")
        return str.__str__(key)
    if keys and isinstance(key, int | np.integer):
        return int(key)
    allowed = "strings or integers" if keys else "strings"
    raise SchemaError(f"field {path_of((*keys, key))!r}: keys must be {allowed}")


def _is_python_float(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return type(value) in (float, int)


def _members_of_space(node: Any) -> Any:
    """The dict or tuple inside a Gymnasium `Dict` or `Tuple`; anything else as it is."""
    is_composite = any(kind.__name__ in ("Dict", "Tuple") for kind in type(node).__mro__)
    return node.spaces if is_composite and hasattr(node, "spaces") else node


def _declared_field(keys: Keys, node: Any) -> Field | None:
    if isinstance(node, Mapping):
        return None
    if isinstance(node, tuple | list):
        if len(node) != 2 or not _is_shape(node[0]) or isinstance(node[1], tuple | Mapping):
            return None
        shape, dtype = node
    elif isinstance(node, str | type | np.dtype):
        shape, dtype = (), node
    else:
        shape, dtype = getattr(node, "shape", None), getattr(node, "dtype", None)
    try:
        if not _is_shape(shape) or dtype is None:
            raise TypeError
        dtype = dtypes.decode(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise SchemaError(
            f"field {path_of(keys)!r} must be declared as (shape, dtype), as a dtype, or as a "
            f"Gymnasium space of fixed shape, not {node!r}"
        ) from None
    return Field(tuple(map(int, np.atleast_1d(shape))) + dtype.shape, dtype.base)


def _is_shape(shape: Any) -> bool:
    sizes = shape if isinstance(shape, tuple | list) else [shape]
    return all(isinstance(size, int | np.integer) and size >= 0 for size in sizes)


def _encode(node: Any) -> Any:
    if isinstance(node, Field):
        return {"shape": list(node.shape), "dtype": dtypes.encode(node.dtype)}
    if isinstance(node, dict):
        return {"dict": [[key, _encode(child)] for key, child in node.items()]}
    return {"tuple": [_encode(child) for child in node]}


def _decode(encoded: Any) -> Any:
    if "dict" in encoded:
        return {key: _decode(child) for key, child in encoded["dict"]}
    if "tuple" in encoded:
        return tuple(_decode(child) for child in encoded["tuple"])
    return Field(tuple(encoded["shape"]), dtypes.decode(encoded["dtype"]))
