"""Between the ids that rows are stored under and those that callers see. See `storage/ids.py`."""

from .jit import kernel
from .machine import add
from .tables import ERA_SHIFT, ID_MASK, POSITION_MASK, STREAM_SHIFT, Int64s


@kernel
def issue(offset: int, ids: Int64s) -> None:
    """In place."""
    doubled = POSITION_MASK if offset else 0
    for row in range(len(ids)):
        ids[row] = add(offset, ids[row] + (ids[row] & doubled)) & ID_MASK


@kernel
def resolve(offset: int, streams: int, ids: Int64s) -> int:
    """In place. Returns the first row that is neither -1 nor what `issue` could give, or -1."""
    halved = 1 if offset else 0
    for row in range(len(ids)):
        if ids[row] == -1:
            continue
        word = add(ids[row], -offset) & ID_MASK
        if ids[row] < 0 or word & halved or word >> STREAM_SHIFT >= streams:
            return row
        ids[row] = word >> ERA_SHIFT << ERA_SHIFT | (word & POSITION_MASK) >> halved
    return -1
