"""From Tianshou's batches, whose keys may come and go, to rows of a fixed schema, and back."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from tianshou.data import Batch, to_numpy

from ...errors import SchemaError, UnsupportedError, warn
from ..common import Array, trees

Tree = dict[str, Any]

FIELDS = {"act": "action", "rew": "reward", "obs_next": "next_obs"}  # by Tianshou's key
KEYS = {field: key for key, field in FIELDS.items()}
FLAGS = ("terminated", "truncated")
REQUIRED = ("obs", "act", "rew", *FLAGS)
ADAPTER_FIELD = "tianshou"
_EXACT_KEYS = (*REQUIRED, "obs_next")
_EXACT_FIELDS = {FIELDS.get(key, key) for key in _EXACT_KEYS}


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


def is_numeric(array: Array) -> bool:
    return array.dtype.kind in "biufc"


class StepFitter:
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
        exact = {key: steps[key] for key in _EXACT_KEYS if key in steps}
        for keys, array in trees.walk(exact):
            if not is_numeric(array):
                raise UnsupportedError(
                    f"{trees.path_of(keys)} holds text or Python objects, which cannot be "
                    "stored; encode them as numbers in an environment wrapper"
                )
        for key in ("rew", *FLAGS):
            if type(exact[key]) is dict or (key in FLAGS and exact[key].size != count):
                raise SchemaError(f"{key} needs one entry for each step")
            exact[key] = exact[key].astype(bool if key in FLAGS else float)
        others = {key: node for key, node in steps.items() if key not in exact and key != "done"}
        rows = {FIELDS.get(key, key): node for key, node in exact.items()}
        return rows | self._optional(dict(trees.walk(others)), count, schema)

    def _optional(self, given: dict[trees.Keys, Any], count: int, schema: Tree | None) -> Tree:
        losses = {}
        for keys, array in given.items():
            if not self._has_place(str(keys[0])):
                losses[keys] = "is not stored: this buffer has no place for that key"
            elif not is_numeric(array) or array.shape[:1] != (count,):
                losses[keys] = "is not stored where it is not an array of numbers"

        def fitted(keys: trees.Keys, field: Any) -> Array:
            array = np.zeros((count, *field.shape), field.dtype)
            if keys in given and not _cast_into(array, given.pop(keys)):
                losses[keys] = f"does not fit {field}, which it first had, and loses values"
            return array

        if schema is None:
            rows = trees.nest((keys, array) for keys, array in given.items() if keys not in losses)
        else:
            optional = {name: node for name, node in schema.items() if name not in _EXACT_FIELDS}
            rows = trees.transform(optional, fitted)
            for keys in given:
                losses.setdefault(keys, "is not stored: the buffer's first step did not have it")
        for keys in sorted(losses.keys() - self._reported):
            self._reported.add(keys)
            warn(f"{trees.path_of(keys)} {losses[keys]}")
        return rows

    def _has_place(self, key: str) -> bool:
        is_reserved = key in KEYS or key == ADAPTER_FIELD or key.startswith("_")
        return not is_reserved and (self._keys is None or key in self._keys)


def _cast_into(array: Array, value: Array) -> bool:
    """Cast as the stock buffer does, and tell whether the values are kept. A float may round."""
    if value.shape != array.shape:
        return False
    with np.errstate(all="ignore"), suppress(TypeError, ValueError, OverflowError):
        array[...] = value
    if not is_numeric(value):
        return False
    return value.dtype == array.dtype or array.dtype.kind in "fc" or bool((value == array).all())
