"""A transition and its meta as arrays, and back again in the types that they came in."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

import numpy as np
import torch
import treetensor.torch as ttorch
from ding.data.buffer import BufferedData
from easydict import EasyDict
from treevalue import TreeValue
from treevalue.tree.common import TreeStorage

from ...errors import SchemaError, UnsupportedError
from ..common import to_array, to_tensor

# The field beside the transition's own. It has `meta`, `kinds`, `number`, `run` and `power`.
OWN = "ding"


class _Kind(IntEnum):
    """A row stores one for each of its nodes, so these numbers must not change."""

    DICT, TREE, EASY_DICT, TUPLE, LIST, TENSOR, ARRAY, SCALAR, PYTHON, NONE = range(10)


def encode(data: Any, meta: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(data, Mapping | TreeValue):
        raise UnsupportedError(
            f"an item must be one transition, as a dict or a treetensor, not a "
            f"{type(data).__name__}; push an episode's steps one by one"
        )
    kinds: list[int] = []
    fields: dict[str, Any] = _plain(data, "data", kinds)
    for name in fields:  # mmbuf would take `_first` and its like for row flags, and not store them.
        if name == OWN or str(name).startswith("_"):
            raise SchemaError(f"a transition may not have a field named {name!r}")
    fields[OWN] = {"meta": _plain(meta, "meta", kinds), "kinds": np.array(kinds, np.uint8)}
    return fields


def decode(batch: dict[str, Any]) -> list[Any]:
    """The rows of a batch as `BufferedData`."""
    own = batch[OWN]
    fields = _sorted({key: batch[key] for key in batch if key != OWN and key[:1] != "_"})
    meta, items = _sorted(own["meta"]), []
    kinds_by_row = own["kinds"].tolist()
    for row, row_id in enumerate(batch["_id"].tolist()):
        kinds = iter(kinds_by_row[row])
        data = _typed(fields, row, kinds)
        items.append(BufferedData(data, str(row_id), _typed(meta, row, kinds)))
    return items


def _plain(node: Any, name: str, kinds: list[int]) -> Any:
    """Dicts, tuples and arrays. The kind of each node is appended to `kinds`."""
    if isinstance(node, torch.Tensor):
        kinds.append(_Kind.TENSOR)
        try:
            return node.numpy(force=True)  # in under a third of the time of `to_array`
        except TypeError:  # as for bfloat16
            return to_array(node, name)
    if isinstance(node, Mapping | TreeValue):
        kind = _Kind.EASY_DICT if isinstance(node, EasyDict) else _Kind.DICT
        kinds.append(_Kind.TREE if isinstance(node, ttorch.Tensor) else kind)
        return {key: _plain(node[key], key, kinds) for key in sorted(node.keys(), key=str)}
    if isinstance(node, tuple | list):
        kinds.append(_Kind.LIST if isinstance(node, list) else _Kind.TUPLE)
        return tuple([_plain(child, name, kinds) for child in node])
    if node is None:
        kinds.append(_Kind.NONE)
        return np.empty(0, bool)
    kind = _Kind.SCALAR if isinstance(node, np.generic) else _Kind.PYTHON
    kinds.append(_Kind.ARRAY if isinstance(node, np.ndarray) else kind)
    return np.asarray(node)


def _sorted(node: Any) -> Any:
    """In the order of the kinds."""
    if isinstance(node, dict):
        return {key: _sorted(node[key]) for key in sorted(node, key=str)}
    return tuple(map(_sorted, node)) if isinstance(node, tuple) else node


def _typed(node: Any, row: int, kinds: Iterator[int]) -> Any:
    """The inverse of `_plain`, for one row."""
    kind = next(kinds)
    if kind == _Kind.TENSOR:
        return to_tensor(node[row, ...])
    if isinstance(node, tuple):
        members = [_typed(child, row, kinds) for child in node]
        return members if kind == _Kind.LIST else tuple(members)
    if isinstance(node, dict):
        # Made from a dict, a treetensor formats each tensor as text, which takes milliseconds.
        tree = ttorch.Tensor(TreeStorage({})) if kind == _Kind.TREE else {}
        for key, child in node.items():
            tree[key] = _typed(child, row, kinds)
        return EasyDict(tree) if kind == _Kind.EASY_DICT else tree
    if kind == _Kind.PYTHON:
        return node[row].tolist()
    if kind == _Kind.NONE:
        return None
    return node[row] if kind == _Kind.SCALAR else node[row, ...]
