"""TorchRL's indices, which name slots of a ring, and the rows that those stand for."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import ArgumentError, MissingRowError, UnsupportedError

Numbers = NDArray[np.int64]


class Ring(NamedTuple):
    """The slots at one moment. Every stream's newest row is in the slot before the cursor."""

    rows: int  # slots for each stream
    held: int  # those in use
    cursor: int
    ends: Numbers  # each stream's next serial number

    def serials(self, slots: Numbers, streams: Numbers) -> Numbers:
        return self.ends[streams] - 1 - (self.cursor - 1 - slots) % self.rows

    def slots(self, serials: Numbers, streams: Numbers) -> Numbers:
        """-1 for a row that has no slot, because other streams are shorter than its own."""
        ages = self.ends[streams] - serials
        return np.where((ages > 0) & (ages <= self.held), (self.cursor - ages) % self.rows, -1)

    def resolve(self, index: Any, ndim: int) -> tuple[Numbers, Numbers]:
        """The slots and streams that `index` would pick from a tensor. They broadcast."""
        parts = list(index) if isinstance(index, tuple) else [index]
        if any(isinstance(part, str) for part in parts):
            raise UnsupportedError(
                f"the key {index!r} would be read from the whole storage. Name the rows first, "
                "or use a sampler from mmbuf.adapters.torchrl"
            )
        if len(parts) > ndim or any(part is None or part is Ellipsis for part in parts):
            raise UnsupportedError(f"an index has at most {ndim} numbers, slices or arrays")
        parts += [slice(None)] * (ndim - len(parts))
        is_sliced = [isinstance(part, slice) for part in parts]
        if all(is_sliced) and all(part == slice(None) for part in parts):
            raise UnsupportedError(
                "[:] would read the whole storage, and changes to that copy would be lost. Name "
                "the rows, as in [:1000], or use a sampler from mmbuf.adapters.torchrl"
            )
        slots = _numbers(parts[0], self.held)
        if ndim == 1:
            return slots, np.zeros((), np.int64)
        streams = _numbers(parts[1], len(self.ends))
        if any(is_sliced):
            slots = slots.reshape(slots.shape + (1,) * streams.ndim)
        return slots, streams


def _numbers(part: Any, length: int) -> Numbers:
    if isinstance(part, slice):
        return np.arange(*part.indices(length))
    numbers = np.asarray(part.cpu() if hasattr(part, "cpu") else part)
    if numbers.dtype == bool and numbers.shape == (length,):
        return np.flatnonzero(numbers)
    if numbers.size and numbers.dtype.kind not in "iu":
        raise ArgumentError(f"an index holds integers, or is a mask of {length:,}; not {part!r}")
    numbers = numbers.astype(np.int64)
    is_outside = (numbers < -length) | (numbers >= length)
    if is_outside.any():
        raise MissingRowError(f"index {numbers[is_outside][0]} is outside the {length:,} held")
    return np.where(numbers < 0, numbers + length, numbers)
