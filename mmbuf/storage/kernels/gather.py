"""Copying transitions out of the logs, into the arrays of a batch."""

from typing import Any

from ...fields.values import Bytes, Int64s
from . import checksum
from .calls import nanoseconds
from .columns import copy_column, join
from .frames import load_link
from .jit import helper, kernel, routine
from .machine import fence, load8, load32, prefetch, start_of, store64, unsigned
from .records import (
    address_of,
    announce,
    announced,
    first_gone,
    follows_on,
    geometry,
    is_cold,
    place_of,
    read,
    scatter,
    transfer,
    was_cold,
    written_count,
)
from .stacks import gather_stacks
from .tables import (
    CORRUPT,
    FIRST_FRAME_LOG,
    FLAGS_AT,
    GONE,
    LINK_SHIFT,
    NO_CODEC,
    NO_NEXT,
    OK,
    RANGES,
    RECOVERY_AT,
    RECOVERY_MASK,
    RECOVERY_SHIFT,
    SERIAL_MASK,
    STEP_LOG,
    STREAM_SHIFT,
    TERMINAL,
    UNDRAWABLE,
    UNKNOWN_BLOCK,
    Records,
    StoreView,
)

# What `gather` checks beside the bounds.
VERIFY, DRAWABLE_ONLY = 1, 2

# The rows of the work table. From NUMBERS on, there is one for the step log and each frame log.
# That of a frame log has the links in its first half, and their counts of records in the second.
PLACES, ADDRESSES, TOTALS, STORED, NUMBERS = range(5)

# The clock is read after each tile; for small mapped rows, only after 1, 5, 21, 85 and then each
# `_TILE_ROWS` more.
_TILE_ROWS, _SMALL_BYTES = 256, 1024
# The processor fetches a few rows while a small tile is copied. Asked for all, it drops some.
_MAPPED_TILE_ROWS, _FETCHED_ROWS = 8, 16
_IN_TAIL = 1  # in the place of an address


@kernel
def gather(
    view: StoreView,
    work: Int64s,
    ids: Int64s,
    columns: Records,
    narrow: Bytes,
    wide: Bytes,
    checks: int,
    first: int,
    stop: int,
) -> tuple[int, int]:
    """Fill `columns` for `ids[first:stop]`: those of the step log in `narrow`, the rest in `wide`.

    Each id gets its row's recovery count. Returns a status, and the row it concerns.
    """
    fence()  # The caller read the counters that commit these rows before the rows are read.
    rows_at_once = work.shape[1] // 2
    for start in range(first, stop, rows_at_once):
        some = ids[start : min(start + rows_at_once, stop)]
        status, row = OK, 0
        serials = work[NUMBERS]
        for index in range(len(some)):
            serials[index] = some[index] & SERIAL_MASK
        for number in range(view.appended_logs):
            if status != OK or number == view.episode_log:
                continue
            log, target = view.logs[number], start_of(narrow if number == STEP_LOG else wide)
            if log.depth == 1 and log.codec == NO_CODEC:
                status, row = _gather_log(
                    view, work, some, number, columns, target, len(ids), start, checks
                )
            else:
                links = work[NUMBERS + number]
                totals = work[TOTALS, : len(some) if checks & VERIFY else 0]
                status, row = gather_stacks(
                    view, some, links, totals, number, columns, target, len(ids), start
                )
        if status == OK and checks & VERIFY:
            status, row = _compare_checksums(work, len(some))
        # A writer raises RECLAIMED_BEFORE before it reuses a block, so rows above it were whole.
        fence()
        gone_row = first_gone(view.counters, some)
        if gone_row >= 0:
            return GONE, start + gone_row
        if status != OK:
            return status, start + row
    return OK, 0


@helper
def _gather_log(
    view: StoreView,
    work: Int64s,
    ids: Int64s,
    number: int,
    columns: Records,
    target: int,
    batch_rows: int,
    start: int,
    checks: int,
) -> tuple[int, int]:
    """Copy what `columns` want from one log. `ids` are the batch's rows from `start` on."""
    log = view.logs[number]
    has_pointer = STEP_LOG < number < view.episode_log
    is_verified = checks & VERIFY and has_pointer
    low, high = (0, log.parts) if number == STEP_LOG or is_verified else (log.parts, 0)
    pieces = 0
    for column in columns:
        if column.log == number:
            low, high = min(low, column.part), max(high, column.part + 1)
            pieces += column.piece >= 0 and not is_verified
    parts = high - low
    if parts <= 0:
        return OK, 0

    places, addresses = work[PLACES], work[ADDRESSES]
    numbers = work[NUMBERS + number * has_pointer]
    shift, mapped_records = LINK_SHIFT * has_pointer, log.mapped_records  # It may yet rise.
    bad_row, in_tails = _locate(view, log, ids, numbers, shift, low, parts, places, addresses)
    if bad_row >= 0:
        return UNKNOWN_BLOCK, bad_row

    total = len(ids) * parts
    is_announced = was_cold(view, number)
    if is_announced:
        _announce_all(view, log, places[:total])
    span, is_mapped = parts * log.record_bytes, log.blocks << log.block_shift <= mapped_records
    room = len(view.scratch) >> in_tails  # Rows from tails go in its second half.
    most_rows = min(_MAPPED_TILE_ROWS if is_mapped else _TILE_ROWS, room // span)
    most_rows = 1 if pieces else most_rows
    row, fetched, tile_rows = 0, 0, 1
    clock, all_reads, copied = nanoseconds(), 0, 0  # as of the last look at the clock
    while row < len(ids):
        stop = min(row + min(tile_rows, most_rows), len(ids))
        while fetched < min(stop + _FETCHED_ROWS, len(ids)):
            _fetch(addresses[unsigned(fetched * parts)], span)
            fetched += 1
        tile, own = addresses[row * parts : stop * parts], places[row * parts : stop * parts]
        reads, is_done = 0, False
        if in_tails:
            status = _read_tails(view, log, ids[row:stop], numbers[row:stop], shift, low, tile)
            if status != OK:
                return status, row
        if pieces and tile[0] == 0 and _run_end(log, own, 0) == parts:
            _list_pieces(view.workspace[RANGES], columns, number, target, batch_rows, start + row)
            reads, is_done = 1, scatter(view, log, own[0], parts, pieces)
        if not is_done:
            if not is_mapped:
                status, reads = _read_unmapped(view, log, own, tile)
                if status != OK:
                    return status, row
            if number == STEP_LOG:
                bad_row = _open_steps(view.logs, work, ids, row, tile, checks)
                if bad_row >= 0:
                    return UNDRAWABLE, bad_row
            elif is_verified:
                for index in range(len(tile)):
                    at = row + index // parts
                    digest = checksum.xxh64(tile[index], log.record_bytes)
                    work[TOTALS, at] = checksum.fold(work[TOTALS, at], digest)
            _copy_tile(columns, number, tile, low, parts, target, batch_rows, start + row)

        all_reads, copied = all_reads + reads, copied + len(tile) * log.record_bytes
        tile_rows, row = tile_rows - (stop - row), stop
        if tile_rows == 0 or row == len(ids) or not is_mapped or span > _SMALL_BYTES:
            now = nanoseconds()
            if is_cold(view, number, now - clock, all_reads, copied) and not is_announced:
                _announce_all(view, log, places[stop * parts : total])
                is_announced = 1
            tile_rows = min(3 * row + 1, _TILE_ROWS)
            clock, all_reads, copied = now, 0, 0
    return OK, 0


@helper
def _fetch(address: int, size: int) -> None:
    prefetch(address)
    prefetch(address + min(64, size - 1))
    prefetch(address + min(128, size - 1))
    prefetch(address + size - 1)


@helper
def _copy_tile(
    columns: Records,
    number: int,
    tile: Int64s,
    low: int,
    parts: int,
    target: int,
    batch_rows: int,
    first_row: int,
) -> None:
    """`tile` has the addresses of `parts` records for each row, from part `low`."""
    for column in columns:
        if column.log == number:
            to = target + batch_rows * column.start + first_row * column.size
            records = tile[column.part - low :]
            if column.table == 0:
                copy_column(to, records, parts, column.offset, column.size)
                continue
            for index in range(len(tile) // parts):
                join(to + index * column.size, records[index * parts], 0, 1, column)


@helper
def _list_pieces(
    ranges: int, columns: Records, number: int, target: int, batch_rows: int, row: int
) -> None:
    """Where a row's columns go, so that the system copies them there and not to the scratch."""
    for column in columns:
        if column.log == number:
            piece = ranges + 16 * column.piece
            store64(piece, target + batch_rows * column.start + row * column.size)
            store64(piece + 8, column.size)


@helper
def _locate(
    view: StoreView,
    entry: Any,
    ids: Int64s,
    numbers: Int64s,
    shift: int,
    low: int,
    parts: int,
    places: Int64s,
    addresses: Int64s,
) -> tuple[int, int]:
    """Find `parts` records for each row, from part `low`.

    Returns a row with none, or -1; and 1 if any row has records in its stream's tail.
    """
    log, segments, in_tails = geometry(entry), view.segments, 0
    for row in range(len(ids)):
        stream, number, index = ids[row] >> STREAM_SHIFT, (numbers[row] >> shift) + low, row * parts
        if unsigned(stream) >= unsigned(len(view.counters)):
            return row, 0
        place = place_of(log, stream, number)
        if place < 0:
            return row, 0
        address = address_of(segments, log, place)
        places[unsigned(index)], addresses[unsigned(index)] = place, address
        for part in range(1, parts):
            if follows_on(log, place):
                place, address = place + 1, address + log.record_bytes
            else:
                place = place_of(log, stream, number + part)
                if place < 0:
                    return row, 0
                address = address_of(segments, log, place)
            places[unsigned(index + part)], addresses[unsigned(index + part)] = place, address
        if number + parts > written_count(log, stream):
            addresses[unsigned(index)], in_tails = _IN_TAIL, 1
    return -1, in_tails


@routine
def _read_tails(
    view: StoreView, log: Any, ids: Int64s, numbers: Int64s, shift: int, low: int, tile: Int64s
) -> int:
    parts, free = len(tile) // len(ids), start_of(view.scratch) + len(view.scratch) // 2
    for row in range(len(ids)):
        if tile[row * parts] == _IN_TAIL:
            stream, number = ids[row] >> STREAM_SHIFT, (numbers[row] >> shift) + low
            status = read(view.segments, log, stream, number, parts, free)
            if status != OK:
                return status
            for part in range(parts):
                tile[row * parts + part], free = free, free + log.record_bytes
    return OK


@helper
def _run_end(log: Any, places: Int64s, begin: int) -> int:
    """The end of the run from `begin` whose records repeat or follow on, within one segment."""
    end = begin + 1
    while (
        end < len(places)
        and 0 <= places[end] - places[end - 1] <= 1
        and places[end] >> log.segment_shift == places[begin] >> log.segment_shift
    ):
        end += 1
    return end


@routine
def _announce_all(view: StoreView, log: Any, places: Int64s) -> None:
    begin = 0
    while begin < len(places):
        end = _run_end(log, places, begin)
        announce(view, log, places[begin], places[end - 1] - places[begin] + 1)
        begin = end
    announced(view)


@helper
def _read_unmapped(view: StoreView, log: Any, places: Int64s, addresses: Int64s) -> tuple[int, int]:
    """Read the records that have no address into the scratch. Returns a status and the calls."""
    begin, reads, free = 0, 0, start_of(view.scratch)
    while begin < len(places):
        if addresses[begin] != 0:
            begin += 1
            continue
        end = _run_end(log, places, begin)
        count = places[end - 1] - places[begin] + 1
        status = transfer(view.segments, log, places[begin], count, free, False)
        if status != OK:
            return status, reads
        for index in range(begin, end):
            if addresses[index] == 0:
                addresses[index] = free + (places[index] - places[begin]) * log.record_bytes
        begin, reads, free = end, reads + 1, free + count * log.record_bytes
    return OK, reads


@helper
def _open_steps(
    logs: Records, work: Int64s, ids: Int64s, first_row: int, steps: Int64s, checks: int
) -> int:
    """Note what the steps' headers say. Returns a row that may not be drawn, or -1."""
    rows = slice(first_row, first_row + len(steps))
    own_ids = ids[rows]
    for index in range(len(steps)):
        step = steps[index]
        if load8(step + FLAGS_AT) & (NO_NEXT | TERMINAL) == NO_NEXT and checks & DRAWABLE_ONLY:
            return first_row + index
        recovery_count = load8(step + RECOVERY_AT) & RECOVERY_MASK
        own_ids[index] = (
            own_ids[index] & ~(RECOVERY_MASK << RECOVERY_SHIFT) | recovery_count << RECOVERY_SHIFT
        )
    for frame_log in range(FIRST_FRAME_LOG, len(work) - NUMBERS):
        log, both = logs[frame_log], work[NUMBERS + frame_log]
        links, counts = both[rows], both[len(both) // 2 :][rows]
        for index in range(len(steps)):
            links[index], counts[index] = load_link(log, steps[index])
    if checks & VERIFY:
        totals, stored = work[TOTALS][rows], work[STORED][rows]
        for index in range(len(steps)):
            digest = checksum.xxh64(steps[index] + FLAGS_AT, logs[STEP_LOG].record_bytes - FLAGS_AT)
            totals[index] = checksum.fold(own_ids[index], digest)
            stored[index] = load32(steps[index])
    return -1


@helper
def _compare_checksums(work: Int64s, rows: int) -> tuple[int, int]:
    for row in range(rows):
        if checksum.finish(work[TOTALS, row]) != work[STORED, row]:
            return CORRUPT, row
    return OK, 0
