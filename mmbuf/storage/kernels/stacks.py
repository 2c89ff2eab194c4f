"""Gathering from a frame log that is stacked or compressed, a transition at a time."""

from typing import Any

from ...fields.values import Int64s
from . import checksum
from .calls import nanoseconds
from .columns import join
from .frames import after_packed, frame_count, next_at, unpack
from .jit import helper, routine
from .machine import copy, prefetch, unsigned
from .records import (
    address_of,
    announce_records,
    announced,
    geometry,
    is_cold,
    peek,
    place_of,
    was_cold,
)
from .tables import (
    CORRUPT,
    FRAMES,
    LINK_SHIFT,
    NO_CODEC,
    OK,
    SHARED,
    STREAM_SHIFT,
    UNKNOWN_BLOCK,
    Records,
    StoreView,
)

# Which of a transition's values are wanted.
_OWN, _NEXT = 1, 2


@routine
def gather_stacks(
    view: StoreView,
    ids: Int64s,
    links: Int64s,
    totals: Int64s,
    number: int,
    columns: Records,
    target: int,
    batch_rows: int,
    start: int,
) -> tuple[int, int]:
    """Copy what `columns` want from one log, and fold the frames into `totals` if there are any.

    `ids` are the batch's rows from `start` on. Returns a status, and the row it concerns.
    """
    log, wanted = view.logs[number], (_OWN | _NEXT) * (len(totals) > 0)
    for column in columns:
        wanted |= (column.log == number) << column.part
    if wanted == 0:
        return OK, 0
    most = len(view.scratch) // log.record_bytes
    for row in range(len(ids)):
        if unsigned(ids[row] >> STREAM_SHIFT) >= unsigned(len(view.counters)):
            return UNKNOWN_BLOCK, row
        first, stop = _records_of(log, links, row, wanted)
        if not 0 < stop - first <= most:
            return CORRUPT, row
        place = place_of(geometry(log), ids[row] >> STREAM_SHIFT, first)
        if place >= 0:
            prefetch(address_of(view.segments, log, place))

    is_announced = was_cold(view, number)
    if is_announced:
        _announce_from(view, log, ids, links, wanted, 0)
    begin, held_low, held_high = 0, 0, 0
    while begin < len(ids):
        clock, work_bytes = nanoseconds(), 0
        end, base, limit = _extent(log, ids, links, wanted, begin, most)
        status, address = peek(view, log, ids[begin] >> STREAM_SHIFT, base, limit - base)
        if status != OK:
            return status, begin
        for row in range(begin, end):
            first, stop = _records_of(log, links, row, wanted)
            low, high = _frames_of(log, links[row], wanted)
            source = address + (first - base) * log.record_bytes
            frames = source - low * log.frame_bytes
            if log.codec != NO_CODEC:
                frames, shift = view.workspace[FRAMES], log.parts
                if row > 0 and ids[row] == ids[row - 1] + 1 and links[row] & SHARED:
                    shift = frame_count(log, links[row - 1]) - log.overlap
                held = held_low - shift, held_high - shift, shift
                if not _unpack_row(view.workspace, log, source, stop - first, low, high, held):
                    return CORRUPT, row
                held_low, held_high = low, high
            for index in range(high * (len(totals) > 0)):
                digest = checksum.xxh64(frames + index * log.frame_bytes, log.frame_bytes)
                totals[row] = checksum.fold(totals[row], digest)
            for column in columns:
                if column.log == number:
                    to = target + batch_rows * column.start + (start + row) * column.size
                    own = frames + column.part * next_at(log, links[row]) * log.frame_bytes
                    join(to, own, log.frame_bytes, log.depth, column)
                    work_bytes += column.size
            work_bytes += (high - low) * log.frame_bytes
        if is_cold(view, number, nanoseconds() - clock, 0, work_bytes) and not is_announced:
            _announce_from(view, log, ids, links, wanted, end)
            is_announced = 1
        begin = end
    return OK, 0


@helper
def _frames_of(log: Any, link: int, wanted: int) -> tuple[int, int]:
    """The range of a transition's frames that is needed."""
    gap = next_at(log, link)
    return (0 if wanted & _OWN else gap), log.depth + (gap if wanted & _NEXT else 0)


@helper
def _records_of(log: Any, links: Int64s, row: int, wanted: int) -> tuple[int, int]:
    """The range of records to read for them."""
    first = links[row] >> LINK_SHIFT
    if log.codec != NO_CODEC:
        return first, first + links[len(links) // 2 + row]
    low, high = _frames_of(log, links[row], wanted)
    return first + low, first + high


@helper
def _extent(
    log: Any, ids: Int64s, links: Int64s, wanted: int, begin: int, most: int
) -> tuple[int, int, int]:
    """The end of the rows from `begin` that one read of up to `most` records serves; its range."""
    base, limit = _records_of(log, links, begin, wanted)
    end = begin + 1
    while end < len(ids) and ids[end] >> STREAM_SHIFT == ids[begin] >> STREAM_SHIFT:
        first, stop = _records_of(log, links, end, wanted)
        if not base <= first <= limit or stop - base > most:
            break
        end, limit = end + 1, max(limit, stop)
    return end, base, limit


@routine
def _announce_from(
    view: StoreView, log: Any, ids: Int64s, links: Int64s, wanted: int, row: int
) -> None:
    while row < len(ids):
        stream = ids[row] >> STREAM_SHIFT
        row, number, limit = _extent(log, ids, links, wanted, row, 1 << 40)
        announce_records(view, log, stream, number, limit)
    announced(view)


@helper
def _unpack_row(
    workspace: Int64s,
    log: Any,
    source: int,
    size: int,
    low: int,
    high: int,
    held: tuple[int, int, int],
) -> bool:
    """Put a range of a transition's frames in their places among `FRAMES`.

    `held` is the range of them that the row before left there, and how much further on.
    """
    end, frame_bytes = source + size, log.frame_bytes
    for index in range(high):
        stop, target = after_packed(source, end), workspace[FRAMES] + index * frame_bytes
        if stop > end:
            return False
        if index >= low:
            if held[0] <= index < held[1]:
                copy(target, target + held[2] * frame_bytes, frame_bytes)
            elif not unpack(workspace, log, source, stop, target):
                return False
        source = stop
    return True
