"""Putting the shards' pieces of a batch together."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...fields import trees
from ...fields.values import Int64s

Batch = dict[str, Any]


def first_ids(batch: Batch) -> Int64s:
    """Of each transition or window. Rows go oldest first, so a window is held while this is."""
    ids: Int64s = batch["_id"]
    return ids if ids.ndim == 1 else ids[:, 0]


def joined(parts: Sequence[Batch], places: Sequence[Int64s] | None = None) -> Batch:
    """New arrays, since those in Ray's object store are read-only, with each part's rows at its
    `places`, or else in turn. Episodes are padded to the longest."""
    ends = np.cumsum([len(part["_id"]) for part in parts]).tolist()
    targets: Any = places or [slice(*edges) for edges in zip([0, *ends], ends, strict=False)]
    leaves = [dict(trees.walk(part)) for part in parts]

    def join(keys: trees.Keys, first: Any) -> Any:
        arrays = [each[keys] for each in leaves]
        shapes = {array.shape[1:] for array in arrays}
        whole = np.empty((ends[-1], *max(shapes)), first.dtype)
        if len(shapes) > 1 or first.dtype.names:
            whole.view(np.uint8)[...] = 0xFF if keys == ("_id",) else 0
        for target, array in zip(targets, arrays, strict=True):
            whole[(target, *map(slice, array.shape[1:2]))] = array
        return whole

    batch: Batch = trees.transform(parts[0], join)
    return batch
