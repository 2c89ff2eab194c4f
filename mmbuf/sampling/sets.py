"""A hash set of non-negative integers for kernels, which draws without replacement need."""

import numpy as np

from ..storage.kernels.jit import helper
from ..storage.kernels.machine import high_product, times
from ..storage.kernels.tables import Int64s

SCATTER = 0x2545F4914F6CDD1D  # odd, with well-mixed bits


def empty_set(most: int) -> Int64s:
    return np.full(most + most // 2 + 1, -1, np.int64)


@helper
def slot_of(members: Int64s, value: int) -> int:
    """Where `value` is, or would go."""
    at = high_product(times(value, SCATTER), len(members))
    while members[at] >= 0 and members[at] != value:
        at = at + 1 if at + 1 < len(members) else 0
    return at
