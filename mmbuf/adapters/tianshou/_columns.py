"""`buffer.obs` and its siblings."""

from collections.abc import ItemsView
from functools import partial
from typing import Any

import numpy as np
from tianshou.data import Batch

from ...fields import trees
from ..common import LazyArray, refuse_rewrite
from ._rows import KEYS, Array, batch_of
from ._slots import Slots


class Columns(Batch):  # type: ignore[misc]
    """What Tianshou knows as `_meta`."""

    __setitem__ = refuse_rewrite

    def __setattr__(self, key: str, value: Any) -> None:
        if key != "rew":  # Multi-agent algorithms swap in each agent's rewards for a moment.
            refuse_rewrite()
        super().__setattr__(key, value)

    def items(self) -> ItemsView[str, Any]:
        """A stock buffer's `update` allocates like these, and objects for what is not an array."""
        return {
            key: _Posing(node._read, node.shape, node.dtype)
            if isinstance(node, LazyArray)
            else node
            for key, node in vars(self).items()
        }.items()


class _Posing(LazyArray):
    """Passes `isinstance(it, np.ndarray)`. A true subclass would let NumPy read empty memory."""

    __class__ = np.ndarray  # type: ignore[assignment]


def columns(slots: Slots, indices: range) -> Any:
    def column(keys: trees.Keys, field: Any) -> LazyArray:
        read = partial(_read_leaf, slots, keys, indices.start)
        return LazyArray(read, (len(indices), *field.shape), field.dtype)

    lazy = trees.transform(slots.schema or {}, column)
    found = {KEYS.get(name, name): node for name, node in lazy.items()}
    for key, array in slots.arrays.items():
        found[key] = array[indices.start : indices.stop]
        found[key].flags.writeable = False
    return batch_of(found, Columns)


def _read_leaf(slots: Slots, keys: trees.Keys, start: int, places: Array) -> Any:
    node: Any = slots.read(start + places, [trees.path_of(keys)])
    for key in keys:
        node = node[key]
    return node
