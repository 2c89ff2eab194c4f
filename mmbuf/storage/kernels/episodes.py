"""Searching the episode log, which has a record for each episode start, in order.

Each kernel returns a status. GONE means that a writer released records meanwhile: call again.
"""

from ...fields.values import Int64s
from .jit import helper, kernel
from .machine import fence, load8, load64, start_of
from .records import bounds_of, peek, read, run_length, what_follows
from .tables import (
    COMMITTED,
    EPISODES,
    EPISODES_RECLAIMED,
    FLAGS_AT,
    GONE,
    OK,
    OPEN_EPISODE,
    RECLAIMED_BEFORE,
    RECOVERY_COUNT,
    SERIAL_MASK,
    STEP_LOG,
    STREAM_SHIFT,
    UNDRAWABLE_ROW,
    Records,
    StoreView,
)

_GUESSES = 8


@helper
def _head(view: StoreView, stream: int) -> int:
    """How many episodes have started. It may count some whose rows are not committed yet."""
    counters, hidden = view.counters[stream], view.hidden[stream]
    head: int = hidden[2] if counters[RECOVERY_COUNT] == hidden[0] else counters[EPISODES]
    fence()
    return head


@helper
def _first_from(view: StoreView, stream: int, serial: int, head: int) -> tuple[int, int, int]:
    """A status, the first episode that starts at or after `serial`, and its `start` or -1."""
    log, first = view.logs[view.episode_log], view.counters[stream, EPISODES_RECLAIMED]
    low, high, found, status = first, head, -1, OK
    # Episodes are alike, so interpolating finds one in a few probes. Halving bounds the worst case.
    below, above = view.counters[stream, RECLAIMED_BEFORE], view.counters[stream, COMMITTED]
    guesses = _GUESSES
    while low < high and status == OK:
        middle = (low + high) >> 1
        if guesses > 0 and below <= serial <= above:
            share = (serial - below) / (above - below + 1)
            middle, guesses = min(low + int(share * (high - low)), high - 1), guesses - 1
        status, record = peek(view, log, stream, middle, 1)
        start = load64(record) if status == OK else 0
        own = (start >> 1) & SERIAL_MASK
        if own < serial:
            low, below = middle + 1, own
        else:
            high, above, found = middle, own, start
    fence()
    return (GONE if view.counters[stream, EPISODES_RECLAIMED] != first else status), low, found


@helper
def _after_newest(view: StoreView, stream: int, end: int) -> tuple[int, int]:
    """A status, and what a row after the stream's newest would follow."""
    status, step = peek(view, view.logs[STEP_LOG], stream, end - 1, 1)
    follows = what_follows(load8(step + FLAGS_AT)) if status == OK else OPEN_EPISODE
    fence()
    return (GONE if view.counters[stream, RECLAIMED_BEFORE] >= end else status), follows


@kernel
def first_episodes(view: StoreView, streams: Int64s, serials: Int64s, numbers: Int64s) -> int:
    """Lower each stream's number to that of the first episode from its serial on."""
    for at in range(len(streams)):
        status, number, _ = _first_from(view, streams[at], serials[at], numbers[at])
        if status != OK:
            return status
        numbers[at] = number
    return OK


@kernel
def held_episodes(view: StoreView, streams: Int64s, held: Int64s) -> int:
    """Fill a row for each stream: its oldest and end serial, the first and past-the-last
    episode that start between those, and the past-the-last of them that is complete."""
    for index in range(len(held)):
        stream = streams[index]
        oldest, end = bounds_of(view, stream)
        head, follows = _head(view, stream), OPEN_EPISODE
        status, low, _ = _first_from(view, stream, oldest, head)
        high = low
        if status == OK:
            status, high, _ = _first_from(view, stream, end, head)
        if status == OK and high > low:
            status, follows = _after_newest(view, stream, end)
        if status != OK:
            return status
        row = held[index]
        row[0], row[1], row[2], row[3] = oldest, end, low, max(low, high)
        row[4] = max(low, high - (follows == OPEN_EPISODE))
    return OK


@kernel
def reaches(view: StoreView, ids: Int64s, most: int, counts: Int64s) -> int:
    """How many rows from each of `ids` on are in its episode and may be drawn, up to `most`.

    Zero for a row that cannot be read. One that was evicted can, until its block is released.
    """
    for row in range(len(ids)):
        stream, serial = ids[row] >> STREAM_SHIFT, ids[row] & SERIAL_MASK
        counts[row] = 0
        if not 0 <= stream < len(view.counters):
            continue
        end = bounds_of(view, stream)[1]
        if not view.counters[stream, RECLAIMED_BEFORE] <= serial < end:
            continue
        status, _, start = _first_from(view, stream, serial + 1, _head(view, stream))
        stop = (start >> 1) & SERIAL_MASK
        if start >= 0 and stop <= end:
            stop -= start & 1
        else:
            stop = end
            if status == OK and end - serial <= most:
                status, follows = _after_newest(view, stream, end)
                stop -= follows == UNDRAWABLE_ROW
        if status != OK:
            return status
        counts[row] = min(stop - serial, most)
    return OK


@kernel
def places(view: StoreView, ids: Int64s, found: Int64s) -> int:
    """For each row: the number of its episode, the rows of that before it, and the held ones after.

    A last row that may not be drawn is not counted as after any.
    Where the log lacks an episode's start, they are counted from the stream's oldest row.
    """
    for row in range(len(ids)):
        stream, serial = ids[row] >> STREAM_SHIFT, ids[row] & SERIAL_MASK
        start, end = bounds_of(view, stream)
        kept = view.counters[stream, EPISODES_RECLAIMED]
        status, following, word = _first_from(view, stream, serial + 1, _head(view, stream))
        if status == OK and following > kept:
            status, record = peek(view, view.logs[view.episode_log], stream, following - 1, 1)
            start = load64(record) >> 1 & SERIAL_MASK if status == OK else 0
        fence()
        if status != OK or view.counters[stream, EPISODES_RECLAIMED] != kept:
            return GONE if view.counters[stream, EPISODES_RECLAIMED] != kept else status
        stop = word >> 1 & SERIAL_MASK
        if word >= 0 and stop <= end:
            stop -= word & 1
        else:
            stop = end
            if view.counters[stream, RECLAIMED_BEFORE] <= serial < end:
                status, follows = _after_newest(view, stream, end)
                stop -= follows == UNDRAWABLE_ROW
            if status != OK:
                return status
        found[row, 0], found[row, 1] = following - 1, max(0, serial - start)
        found[row, 2] = max(0, stop - 1 - serial)
    return OK


@kernel
def copy_episodes(view: StoreView, streams: Int64s, numbers: Int64s, records: Records) -> int:
    """Fill `records` with those of these numbers. Released ones come out as zeros."""
    log, row = view.logs[view.episode_log], 0
    while row < len(records):
        stream, number, run = streams[row], numbers[row], 1
        most = run_length(log, number, len(records) - row)
        while run < most and streams[row + run] == stream and numbers[row + run] == number + run:
            run += 1
        status = read(view.segments, log, stream, number, run, start_of(records[row:]))
        fence()
        if number < view.counters[stream, EPISODES_RECLAIMED]:
            records[row].start, run = 0, 1
        elif status != OK:
            return status
        row += run
    return OK
