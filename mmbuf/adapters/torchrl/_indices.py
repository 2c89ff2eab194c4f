"""TorchRL's indices, which are those of a tensor of slots and environments."""

from typing import Any

import numpy as np

from ...errors import UnsupportedError
from ...fields.values import Int64s
from ..common import Ring, checked_indices


def resolve(ring: Ring, index: Any, ndim: int) -> tuple[Int64s, Int64s]:
    """The slots and streams that `index` would pick from a tensor. They broadcast."""
    parts = list(index) if isinstance(index, tuple) else [index]
    if any(isinstance(part, str) for part in parts):
        raise UnsupportedError(
            f"the key {index!r} would be read from the whole storage. Name the rows first, "
            "or use a sampler from mmbuf.adapters.torchrl"
        )
    if len(parts) > ndim or any(part is None or part is Ellipsis for part in parts):
        raise UnsupportedError(f"an index has at most {ndim} numbers, slices or arrays")
    parts = [part.cpu() if hasattr(part, "cpu") else part for part in parts]
    parts += [slice(None)] * (ndim - len(parts))
    is_sliced = [isinstance(part, slice) for part in parts]
    if all(is_sliced) and all(part == slice(None) for part in parts):
        raise UnsupportedError(
            "[:] would read the whole storage, and changes to that copy would be lost. Name "
            "the rows, as in [:1000], or use a sampler from mmbuf.adapters.torchrl"
        )
    slots = checked_indices(parts[0], ring.held)
    if ndim == 1:
        return slots, np.zeros((), np.int64)
    streams = checked_indices(parts[1], len(ring.ends))
    if any(is_sliced):
        slots = slots.reshape(slots.shape + (1,) * streams.ndim)
    return slots, streams
