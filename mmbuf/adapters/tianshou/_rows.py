"""From Tianshou's batches, whose keys may come and go, to rows of a fixed schema, and back."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tianshou.data import Batch, to_numpy

from ...errors import SchemaError, UnsupportedError, warn
from ...fields import trees

Array = NDArray[Any]
Tree = dict[str, Any]

FIELDS = {"act": "action", "rew": "reward", "obs_next": "next_obs"}
KEYS = {field: key for key, field in FIELDS.items()}
FLAGS = ("terminated", "truncated")
REQUIRED = ("obs", "act", "rew", *FLAGS)
OWN = "tianshou"  # the field beside the step's own
_STRICT = (*REQUIRED, "obs_next")
_STRICT_FIELDS = {FIELDS.get(key, key) for key in _STRICT}


def tree_of(batch: Any) -> Any:
    """Plain dicts of arrays, less the empty batches with which Tianshou reserves a key."""
    if type(batch) is np.ndarray:
        return batch
    if not isinstance(batch, Batch | Mapping):
        return np.asarray(to_numpy(batch))
    members = ((key, tree_of(value)) for key, value in batch.items())
    return {key: node for key, node in members if type(node) is not dict or node}


def batch_of(node: Any, kind: Any = Batch) -> Any:
    """The constructor of `Batch` would inspect each value, and read a lazy one in full."""
    if type(node) is not dict:
        return node
    batch = kind()
    batch.__dict__.update({key: batch_of(child, kind) for key, child in node.items()})
    return batch


def nan_rows(tree: Tree) -> Array:
    """Which rows have a NaN, or a lone False if the tree has no floats."""
    found = np.zeros((), bool)
    for _, array in trees.walk(tree):
        if array.dtype.kind in "fc":
            found = found | np.isnan(array).any(axis=tuple(range(1, array.ndim)))
    return found


class Intake:
    """Fits steps to the schema. Only `info` and the like may lose anything, and each warns once.

    With `keys`, no others are stored.
    """

    def __init__(self, keys: Collection[str] | None) -> None:
        self._keys = keys
        self._reported: set[trees.Keys] = set()

    def rows(self, steps: Tree, count: int, schema: Tree | None) -> Tree:
        if missing := [key for key in REQUIRED if key not in steps]:
            raise SchemaError(f"a batch must have {', '.join(missing)}")
        if schema is not None and "obs_next" in steps and "next_obs" not in schema:
            raise SchemaError("the stored steps have no obs_next; pass ignore_obs_next=True")
        strict = {key: steps[key] for key in _STRICT if key in steps}
        for keys, array in trees.walk(strict):
            if not _is_numeric(array):
                raise UnsupportedError(
                    f"{trees.path_of(keys)} holds text or Python objects, which cannot be "
                    "stored; encode them as numbers in an environment wrapper"
                )
        rows = {FIELDS.get(key, key): node for key, node in strict.items()}
        for name, dtype in {"reward": float, **dict.fromkeys(FLAGS, bool)}.items():
            if type(rows[name]) is dict or (name in FLAGS and rows[name].size != count):
                raise SchemaError(f"{KEYS.get(name, name)} needs one entry for each step")
            rows[name] = rows[name].astype(dtype)
        others = {key: node for key, node in steps.items() if key not in (*_STRICT, "done")}
        return rows | self._optional(dict(trees.walk(others)), count, schema)

    def _optional(self, given: dict[Any, Array], count: int, schema: Tree | None) -> Tree:
        faults: dict[trees.Keys, str] = {}
        for keys, array in given.items():
            is_allowed = self._keys is None or keys[0] in self._keys
            if not is_allowed or keys[0] in (*KEYS, OWN) or keys[0].startswith("_"):
                faults[keys] = "is not stored: this buffer has no place for that key"
            elif not _is_numeric(array) or array.shape[:1] != (count,):
                faults[keys] = "is not stored where it is not an array of numbers"

        def fitted(keys: trees.Keys, field: Any) -> Array:
            array, value = np.zeros((count, *field.shape), field.dtype), given.pop(keys, None)
            if value is not None and value.shape == array.shape:
                with np.errstate(all="ignore"), suppress(TypeError, ValueError, OverflowError):
                    array[...] = value  # The cast of the stock buffer.
            if value is not None and not _is_kept(value, array):
                faults[keys] = f"does not fit {field}, which it first had, and loses values"
            return array

        rows: Tree = {}
        if schema is None:
            for keys in [keys for keys in given if keys not in faults]:
                branch = rows
                for key in keys[:-1]:
                    branch = branch.setdefault(key, {})
                branch[keys[-1]] = given[keys]
        else:
            optional = {name: node for name, node in schema.items() if name not in _STRICT_FIELDS}
            rows = trees.transform(optional, fitted)
            for keys in given:
                faults.setdefault(keys, "is not stored: the buffer's first step did not have it")
        for keys in sorted(faults.keys() - self._reported):
            self._reported.add(keys)
            warn(f"{trees.path_of(keys)} {faults[keys]}")
        return rows


def _is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biufc"


def _is_kept(value: Array, stored: Array) -> bool:
    """A float may round, as in any other field."""
    if value.shape != stored.shape or not _is_numeric(value):
        return False
    return value.dtype == stored.dtype or stored.dtype.kind in "fc" or bool((value == stored).all())
