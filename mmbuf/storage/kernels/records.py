"""Finding a log's records, and reading and writing them.

A record has a *number* in its stream's log, and a *place* among all the records of that log's
segment files. The block table leads from one to the other.
"""

from errno import EINTR
from typing import Any, NamedTuple

from ...fields.values import Bytes
from . import calls
from .jit import helper, kernel, routine
from .machine import copy, fence, start_of, unsigned
from .tables import (
    CLOSED_EPISODE,
    COMMITTED,
    CORRUPT,
    FIRST_FRAME_LOG,
    HEADER_BYTES,
    LAST,
    NO_NEXT,
    OK,
    OPEN_EPISODE,
    RANGES,
    RECLAIMED_BEFORE,
    RECOVERY_COUNT,
    TERMINAL,
    UNDRAWABLE_ROW,
    UNKNOWN_BLOCK,
    WAS_COLD,
    StoreView,
)

# A copy that takes longer than these allow has waited for the disk.
_PATIENCE_NS, _READ_NS, _BYTES_PER_NS = 25_000, 1_500, 2


class Geometry(NamedTuple):
    """A copy of a log's entry, which a loop can keep in registers although it stores to arrays."""

    record_bytes: int
    block_shift: int
    segment_shift: int
    ring_start: int
    ring_mask: int
    first_segment: int
    blocks: int
    mapped_records: int


@helper
def geometry(log: Any) -> Geometry:
    return Geometry(
        log.record_bytes,
        log.block_shift,
        log.segment_shift,
        log.ring_start,
        log.ring_mask,
        log.first_segment,
        log.blocks,
        log.mapped_records,
    )


@helper
def bounds_of(view: StoreView, stream: int) -> tuple[int, int]:
    """A stream's oldest serial number, and the one past its newest."""
    counters, hidden = view.counters[stream], view.hidden[stream]
    end = hidden[1] if counters[RECOVERY_COUNT] == hidden[0] else counters[COMMITTED]
    fence()  # What the counter commits is read after it.
    return min(max(counters[RECLAIMED_BEFORE], end - view.stream_rows), end), end


@helper
def frame_logs(view: StoreView) -> range:
    return range(FIRST_FRAME_LOG, view.episode_log)


@helper
def what_follows(flags: int) -> int:
    """What a row follows, if the step before it has these flags."""
    if flags & (NO_NEXT | TERMINAL) == NO_NEXT:
        return UNDRAWABLE_ROW
    return CLOSED_EPISODE if flags & LAST else OPEN_EPISODE


@helper
def follows_on(log: Any, place: int) -> bool:
    """Whether the next record of the stream is mapped, and right after this one."""
    return bool((place + 1) & ((1 << log.block_shift) - 1)) and place + 1 < log.mapped_records


@helper
def place_of(table: Any, log: Any, stream: int, number: int) -> int:
    """The place of a record, or -1. Any `number` is safe; `stream` must be valid."""
    entry = log.ring_start + ((number >> log.block_shift) & log.ring_mask)
    slot = table[unsigned(stream), unsigned(entry)] - 1
    if slot < 0 or slot >= log.blocks:
        return -1
    place: int = (slot << log.block_shift) | (number & ((1 << log.block_shift) - 1))
    return place


@helper
def _offset_of(log: Any, place: int) -> int:
    offset: int = HEADER_BYTES + (place & ((1 << log.segment_shift) - 1)) * log.record_bytes
    return offset


@helper
def _segment_of(segments: Any, log: Any, place: int) -> Any:
    return segments[unsigned(log.first_segment + (place >> log.segment_shift))]


@helper
def address_of(segments: Any, log: Any, place: int) -> int:
    """Where a record is mapped, or zero."""
    if place >= log.mapped_records:
        return 0
    address: int = _segment_of(segments, log, place).address + _offset_of(log, place)
    return address


@helper
def transfer(segments: Any, log: Any, place: int, count: int, address: int, write: bool) -> int:
    """Read or write `count` adjacent records of one segment, without mapping them."""
    descriptor = _segment_of(segments, log, place).descriptor
    offset, size = _offset_of(log, place), count * log.record_bytes
    while size > 0:
        done = calls.transfer(descriptor, address, size, offset, write)
        if done == 0:
            return CORRUPT
        if done > 0:
            address, offset, size = address + done, offset + done, size - done
        elif done != -EINTR:
            return done
    return OK


@helper
def scatter(view: StoreView, log: Any, place: int, count: int, pieces: int) -> bool:
    """Try to read `count` adjacent records of one segment into the first `pieces` of RANGES."""
    descriptor = _segment_of(view.segments, log, place).descriptor
    done = calls.scatter(descriptor, view.workspace[RANGES], pieces, _offset_of(log, place))
    return bool(done == count * log.record_bytes)


@helper
def peek(view: StoreView, log: Any, stream: int, number: int, count: int) -> tuple[int, int]:
    """A status, and the address of `count` consecutive records.

    They must fit the scratch, where they are put unless they are mapped in one piece.
    """
    place = place_of(view.table, log, stream, number)
    if place < 0:
        return UNKNOWN_BLOCK, 0
    if place + count <= log.mapped_records and count == run_length(log, number, count):
        return OK, address_of(view.segments, log, place)
    scratch = start_of(view.scratch)
    return read(view.table, view.segments, log, stream, number, count, scratch), scratch


@routine
def read(
    table: Any, segments: Any, log: Any, stream: int, number: int, count: int, target: int
) -> int:
    """Copy `count` consecutive records of a stream."""
    while count > 0:
        place, run = place_of(table, log, stream, number), run_length(log, number, count)
        if place < 0:
            return UNKNOWN_BLOCK
        if place + run <= log.mapped_records:
            copy(target, address_of(segments, log, place), run * log.record_bytes)
        else:
            status = transfer(segments, log, place, run, target, False)
            if status != OK:
                return status
        number, count, target = number + run, count - run, target + run * log.record_bytes
    return OK


@kernel
def read_into(view: StoreView, log_number: int, stream: int, number: int, target: Bytes) -> int:
    """Fill `target` with the records from `number` on."""
    log = view.logs[log_number]
    count = len(target) // log.record_bytes
    return read(view.table, view.segments, log, stream, number, count, start_of(target))


@helper
def run_length(log: Any, number: int, count: int) -> int:
    """How many of `count` records from `number` on lie in one block."""
    block_records = 1 << log.block_shift
    in_block = block_records - (number & (block_records - 1))
    run: int = min(count, in_block)
    return run


@helper
def announce(view: StoreView, log: Any, place: int, count: int) -> None:
    """Have the disk start on `count` adjacent records of one segment. End with `announced`."""
    segment = _segment_of(view.segments, log, place)
    calls.advise(view.workspace[RANGES], segment, _offset_of(log, place), count * log.record_bytes)


@helper
def announced(view: StoreView) -> None:
    calls.submit(view.workspace[RANGES])


@helper
def was_cold(view: StoreView, log_number: int) -> int:
    """Whether the last gather from a log waited for the disk. The next starts by announcing."""
    result: int = view.workspace[WAS_COLD + log_number]
    view.workspace[WAS_COLD + log_number] = 0
    return result


@helper
def is_cold(view: StoreView, log_number: int, nanoseconds: int, reads: int, size: int) -> bool:
    """Whether copying `size` bytes, with this many system calls, took so long that it waited for
    the disk. Asking the system whether a page is cached would cost more than the copy."""
    if nanoseconds <= _PATIENCE_NS + reads * _READ_NS + size // _BYTES_PER_NS:
        return False
    view.workspace[WAS_COLD + log_number] = 1
    return True


@helper
def write(view: StoreView, log: Any, stream: int, number: int, count: int, source: int) -> int:
    """Write `count` consecutive records of a stream. Their space must be reserved.

    Never through a map: a store there makes Linux allocate and write back the whole folio, up to
    2 MB, which reaches into unreserved holes and is a bus error on a full disk.
    """
    while count > 0:
        place = place_of(view.table, log, stream, number)
        if place < 0:
            return UNKNOWN_BLOCK
        run = run_length(log, number, count)
        status = transfer(view.segments, log, place, run, source, True)
        if status != OK:
            return status
        number, count, source = number + run, count - run, source + run * log.record_bytes
    return OK
