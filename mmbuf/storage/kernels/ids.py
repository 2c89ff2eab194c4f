"""Between the ids that rows are stored under and those that callers see. See `storage/ids.py`."""

from .jit import kernel
from .machine import add
from .tables import ERA_SHIFT, ID_MASK, POSITION_MASK, STREAM_SHIFT, Int64s


@kernel
def issue(stored: Int64s, offset: int, ids: Int64s) -> None:
    doubled = POSITION_MASK if offset else 0
    for row in range(len(ids)):
        ids[row] = add(offset, stored[row] + (stored[row] & doubled)) & ID_MASK


@kernel
def resolve(ids: Int64s, offset: int, streams: int, stored: Int64s) -> int:
    """Returns the first row whose id is neither -1 nor one that `issue` could give, or -1."""
    halved = 1 if offset else 0
    for row in range(len(ids)):
        word = add(ids[row], -offset) & ID_MASK
        stored[row] = word >> ERA_SHIFT << ERA_SHIFT | (word & POSITION_MASK) >> halved
        if ids[row] == -1:
            stored[row] = -1
        elif ids[row] < 0 or word & halved or word >> STREAM_SHIFT >= streams:
            return row
    return -1
