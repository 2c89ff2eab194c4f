"""Between the ids that rows are stored under and those that callers see. See `storage/ids.py`."""

from ...fields.values import Int64s
from .jit import kernel
from .machine import add
from .tables import ID_MASK, RECOVERY_SHIFT, SERIAL_MASK, STREAM_SHIFT


@kernel
def issue(offset: int, ids: Int64s) -> None:
    """In place."""
    doubled = SERIAL_MASK if offset else 0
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
        ids[row] = word >> RECOVERY_SHIFT << RECOVERY_SHIFT | (word & SERIAL_MASK) >> halved
    return -1
