"""Kernels for the byte log, which has the values that take only their own bytes."""

from ...fields.values import Bytes, Int64s
from . import checksum
from .calls import nanoseconds
from .jit import helper, kernel
from .machine import fence, start_of
from .records import announce_records, announced, first_gone, is_cold, read, was_cold
from .tables import CORRUPT, GONE, OK, STREAM_SHIFT, Records, StoreView


@helper
def _checksum(address: int, size: int) -> int:
    return checksum.finish(checksum.xxh64(address, size))


@kernel
def checksum_of_value(value: Bytes) -> int:
    return _checksum(start_of(value), len(value))


@kernel
def gather_bytes(
    view: StoreView, ids: Int64s, references: Records, target: Bytes, keeps: bool
) -> tuple[int, int]:
    """Check each row's value. If it `keeps` them, they lie end to end in `target`.

    Returns a status, and the row it concerns.
    """
    number, address, status, row = len(view.logs) - 1, start_of(target), OK, 0
    is_announced = was_cold(view, number)
    if is_announced:
        _announce(view, ids, references)
    for row in range(len(ids)):
        clock, stream, size = nanoseconds(), ids[row] >> STREAM_SHIFT, references[row].size + 0
        status = read(
            view.segments, view.logs[number], stream, references[row].start, size, address
        )
        if is_cold(view, number, nanoseconds() - clock, 1, size) and not is_announced:
            _announce(view, ids[row + 1 :], references[row + 1 :])
            is_announced = 1
        if status == OK and _checksum(address, size) != references[row].checksum:
            status = CORRUPT
        if status != OK:
            break
        address += size * keeps
    fence()
    gone_row = first_gone(view.counters, ids)
    return (GONE, gone_row) if gone_row >= 0 else (status, row)


@helper
def _announce(view: StoreView, ids: Int64s, references: Records) -> None:
    for row in range(len(ids)):
        start, log = references[row].start, view.logs[len(view.logs) - 1]
        announce_records(view, log, ids[row] >> STREAM_SHIFT, start, start + references[row].size)
    announced(view)
