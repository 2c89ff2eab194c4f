"""Searching the episode log, which has a record for each episode start, in order.

Each kernel returns a status. GONE means that a writer released records meanwhile: call again.
"""

from .jit import helper, kernel
from .machine import fence, load8, load64, start_of
from .pen import OPEN_EPISODE, UNDRAWABLE_ROW, what_follows
from .records import bounds_of, peek, read, run_length
from .tables import (
    COMMITTED,
    EPISODE_FLOOR,
    EPISODES,
    ERA,
    FLAGS_AT,
    FLOOR,
    GONE,
    OK,
    POSITION_MASK,
    STREAM_SHIFT,
    Disk,
    Int64s,
    Records,
)

_GUESSES = 8


@helper
def _head(disk: Disk, stream: int) -> int:
    """How many episodes have started. It may count some whose rows are not committed yet."""
    counters, hidden = disk.counters[stream], disk.hidden[stream]
    head: int = hidden[2] if counters[ERA] == hidden[0] else counters[EPISODES]
    fence()
    return head


@helper
def _first_from(disk: Disk, stream: int, position: int, head: int) -> tuple[int, int, int]:
    """A status, the first episode that starts at or after `position`, and its mark or -1."""
    log, floor = disk.logs[disk.episode_log], disk.counters[stream, EPISODE_FLOOR]
    low, high, found, status = floor, head, -1, OK
    # Episodes are alike, so interpolating finds one in a few probes. Halving bounds the worst case.
    below, above = disk.counters[stream, FLOOR], disk.counters[stream, COMMITTED]
    guesses = _GUESSES
    while low < high and status == OK:
        middle = (low + high) >> 1
        if guesses > 0 and below <= position <= above:
            share = (position - below) / (above - below + 1)
            middle, guesses = min(low + int(share * (high - low)), high - 1), guesses - 1
        status, record = peek(disk, log, stream, middle, 1)
        mark = load64(record) if status == OK else 0
        start = (mark >> 1) & POSITION_MASK
        if start < position:
            low, below = middle + 1, start
        else:
            high, above, found = middle, start, mark
    fence()
    return (GONE if disk.counters[stream, EPISODE_FLOOR] != floor else status), low, found


@helper
def _after_newest(disk: Disk, stream: int, end: int) -> tuple[int, int]:
    """A status, and what a row after the stream's newest would follow."""
    status, step = peek(disk, disk.logs[0], stream, end - 1, 1)
    follows = what_follows(load8(step + FLAGS_AT)) if status == OK else OPEN_EPISODE
    fence()
    return (GONE if disk.counters[stream, FLOOR] >= end else status), follows


@kernel
def first_episodes(disk: Disk, streams: Int64s, positions: Int64s, numbers: Int64s) -> int:
    """Lower each stream's number to that of the first episode from its position on."""
    for at in range(len(streams)):
        status, number, _ = _first_from(disk, streams[at], positions[at], numbers[at])
        if status != OK:
            return status
        numbers[at] = number
    return OK


@kernel
def held_episodes(disk: Disk, first_stream: int, held: Int64s) -> int:
    """Fill a row for each stream: its oldest and end position, the first and past-the-last
    episode that start between those, and the past-the-last of them that is complete."""
    for index in range(len(held)):
        stream = first_stream + index
        oldest, end = bounds_of(disk, stream)
        head, follows = _head(disk, stream), OPEN_EPISODE
        status, low, _ = _first_from(disk, stream, oldest, head)
        high = low
        if status == OK:
            status, high, _ = _first_from(disk, stream, end, head)
        if status == OK and high > low:
            status, follows = _after_newest(disk, stream, end)
        if status != OK:
            return status
        row = held[index]
        row[0], row[1], row[2], row[3] = oldest, end, low, max(low, high)
        row[4] = max(low, high - (follows == OPEN_EPISODE))
    return OK


@kernel
def reaches(disk: Disk, ids: Int64s, most: int, counts: Int64s) -> int:
    """How many rows from each of `ids` on are in its episode and may be drawn, up to `most`.

    Zero for a row that cannot be read. One that was evicted can, until its block is released.
    """
    for row in range(len(ids)):
        stream, position = ids[row] >> STREAM_SHIFT, ids[row] & POSITION_MASK
        counts[row] = 0
        if not 0 <= stream < len(disk.counters):
            continue
        end = bounds_of(disk, stream)[1]
        if not disk.counters[stream, FLOOR] <= position < end:
            continue
        status, _, mark = _first_from(disk, stream, position + 1, _head(disk, stream))
        stop = (mark >> 1) & POSITION_MASK
        if mark >= 0 and stop <= end:
            stop -= mark & 1
        else:
            stop = end
            if status == OK and end - position <= most:
                status, follows = _after_newest(disk, stream, end)
                stop -= follows == UNDRAWABLE_ROW
        if status != OK:
            return status
        counts[row] = min(stop - position, most)
    return OK


@kernel
def copy_episodes(disk: Disk, streams: Int64s, numbers: Int64s, records: Records) -> int:
    """Fill each row of `records` from that number on. Released records come out as zeros."""
    log = disk.logs[disk.episode_log]
    for row in range(len(records)):
        done, target = 0, start_of(records[row])
        while done < records.shape[1]:
            number = numbers[row] + done
            run = run_length(log, number, records.shape[1] - done)
            at = target + done * log.record_bytes
            status = read(disk.table, disk.segments, log, streams[row], number, run, at)
            fence()
            if number < disk.counters[streams[row], EPISODE_FLOOR]:
                for index in range(done, done + run):
                    records[row, index].mark = 0
            elif status != OK:
                return status
            done += run
    return OK
