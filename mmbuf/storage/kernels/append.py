"""Appending staged transitions to the logs: data first, and then the counter that commits it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import checksum
from .jit import helper, kernel
from .machine import (
    compare,
    copy,
    load8,
    load48,
    load64,
    start_of,
    store8,
    store32,
    store48,
    store64,
    store_float64,
    store_release,
)
from .records import peek, write
from .tables import (
    COMMITTED,
    EPISODES,
    ERA,
    ERA_AT,
    ERA_MASK,
    ERA_SHIFT,
    FIRST,
    FLAGS_AT,
    LAST,
    MASS_SIGN,
    NO_NEXT,
    NO_ROOM,
    OK,
    POINTER_BYTES,
    POINTERS_AT,
    STREAM_SHIFT,
    TERMINAL,
    Bytes,
    Disk,
    Int64s,
    Records,
)

# A staged flag that is never stored: the caller said that this row starts no episode.
NOT_FIRST = 16

# What the next row of a stream follows.
NOTHING, OPEN_EPISODE, CLOSED_EPISODE, UNDRAWABLE_ROW = range(4)

# A stream's cursors in one log, as record numbers.
HEAD, RESERVED, WANTED = range(3)

TERMINATED, TRUNCATED, DONE = range(3)


class Pen(NamedTuple):
    """The writer's own state. Nothing in it is read from or written to the disk."""

    stage: Bytes  # for each log in turn, an array (rows, parts, record bytes)
    starts: Int64s  # where each log's array starts in the stage
    end_flags: Records  # END_FLAG, (agents, 3); a size of zero where the schema lacks the flag
    cursors: Int64s  # (streams, logs, 3)
    follows: Bytes  # (streams,)
    returns: NDArray[np.float64]  # (streams,): of the newest episode so far, or NaN if unknown
    rewards: NDArray[np.float64]  # the sum of each staged row's rewards
    streams: Int64s  # the stream of each staged run
    ids: Int64s  # the id that each staged row got


@kernel
def append(disk: Disk, pen: Pen, first_run: int, runs: int, rows: int) -> tuple[int, int]:
    """Append staged runs of `rows` rows each, to streams that the caller has checked.

    Returns a status and the run it concerns. Runs before that one are committed. On NO_ROOM,
    reserve up to that stream's WANTED cursors, and call again from that run.
    """
    for run in range(first_run, runs):
        stream, first_row = pen.streams[run], run * rows
        cursors = pen.cursors[stream]
        position = disk.counters[stream, COMMITTED]
        cursors[0, HEAD], cursors[0, WANTED] = position, position + rows
        if disk.episode_log + 1 < len(disk.logs):
            cursors[-1, HEAD], cursors[-1, WANTED] = position, position + rows
        for number in range(1, disk.episode_log):
            status = _point_at_frames(disk, pen, stream, number, first_row, rows)
            if status != OK:
                return status, run
        follows, episode_return = _mark_episodes(disk, pen, stream, first_row, rows)
        for number in range(len(disk.logs)):
            if cursors[number, WANTED] > cursors[number, RESERVED]:
                return NO_ROOM, run

        _seal(disk, pen, first_row, rows)
        for number in range(len(disk.logs)):
            source = _staged(disk.logs, pen, number, first_row)
            if 0 < number < disk.episode_log:
                _drop_shared_frames(disk.logs, pen, stream, number, first_row, rows)
            head = cursors[number, HEAD]
            count = cursors[number, WANTED] - head
            status = write(disk, disk.logs[number], stream, head, count, source)
            if status != OK:
                return status, run

        line = start_of(disk.counters) + stream * disk.counters.strides[0]
        store_release(line + 8 * EPISODES, cursors[disk.episode_log, WANTED])
        store_release(line + 8 * COMMITTED, position + rows)
        pen.follows[stream], pen.returns[stream] = follows, episode_return
        for number in range(len(disk.logs)):
            cursors[number, HEAD] = cursors[number, WANTED]
    return OK, runs


@helper
def _staged(logs: Records, pen: Pen, number: int, row: int) -> int:
    row_bytes = logs[number].parts * logs[number].record_bytes
    address: int = start_of(pen.stage) + pen.starts[number] + row * row_bytes
    return address


@helper
def _pointer_in(step: int, number: int) -> int:
    return step + POINTERS_AT + (number - 1) * POINTER_BYTES


@helper
def _point_at_frames(
    disk: Disk, pen: Pen, stream: int, number: int, first_row: int, rows: int
) -> int:
    """Give each step its pointer into a frame log, sharing a frame where the bytes are equal."""
    log = disk.logs[number]
    head = pen.cursors[stream, number, HEAD]
    previous = 0
    if log.parts > 1 and pen.follows[stream] != NOTHING:
        status, previous = peek(disk, log, stream, head - 1, 1)
        if status != OK:
            return status
    for row in range(first_row, first_row + rows):
        frame = _staged(disk.logs, pen, number, row)
        if previous != 0 and compare(previous, frame, log.record_bytes) == 0:
            head -= 1
        store48(_pointer_in(_staged(disk.logs, pen, 0, row), number), head)
        head += log.parts
        if log.parts > 1:
            previous = frame + log.record_bytes
    pen.cursors[stream, number, WANTED] = head
    return OK


@helper
def _mark_episodes(
    disk: Disk, pen: Pen, stream: int, first_row: int, rows: int
) -> tuple[int, float]:
    """Work out each step's flags and id, and stage a record for each episode that starts.

    Returns what a further row would follow, and its episode's return so far.
    """
    logs, cursors = disk.logs, pen.cursors[stream]
    era = disk.counters[stream, ERA] & ERA_MASK
    follows: int = pen.follows[stream]
    total, started = pen.returns[stream], 0
    for row in range(first_row, first_row + rows):
        step = _staged(logs, pen, 0, row)
        flags = load8(step + FLAGS_AT) | _ending(pen.end_flags, step)
        if follows > OPEN_EPISODE or (follows == NOTHING and not flags & NOT_FIRST):
            flags |= FIRST
        for number in range(1, disk.episode_log):
            if logs[number].is_observation and follows == OPEN_EPISODE:
                head = cursors[number, HEAD]
                if row > first_row:
                    before = step - logs[0].record_bytes
                    head = load48(_pointer_in(before, number)) + logs[number].parts
                if load48(_pointer_in(step, number)) == head:
                    flags |= FIRST
        store8(step + FLAGS_AT, flags)
        store8(step + ERA_AT, era)
        mark = era << ERA_SHIFT | (cursors[0, HEAD] + row - first_row)
        pen.ids[row] = stream << STREAM_SHIFT | mark
        if flags & FIRST:
            record = _staged(logs, pen, disk.episode_log, first_row + started)
            store64(record, mark << 1 | (follows == UNDRAWABLE_ROW))
            store_float64(record + 8, total)
            total, started = 0.0, started + 1
        total += pen.rewards[row]
        follows = what_follows(flags)
    cursors[disk.episode_log, WANTED] = cursors[disk.episode_log, HEAD] + started
    return follows, total


@helper
def what_follows(flags: int) -> int:
    if flags & (NO_NEXT | TERMINAL) == NO_NEXT:
        return UNDRAWABLE_ROW
    return CLOSED_EPISODE if flags & LAST else OPEN_EPISODE


@helper
def _seal(disk: Disk, pen: Pen, first_row: int, rows: int) -> None:
    """Give each step its checksum, and mark the priority of one that may not be drawn."""
    logs = disk.logs
    for row in range(first_row, first_row + rows):
        step = _staged(logs, pen, 0, row)
        flags = load8(step + FLAGS_AT) & ~NOT_FIRST
        store8(step + FLAGS_AT, flags)
        digest = checksum.xxh64(step + FLAGS_AT, logs[0].record_bytes - FLAGS_AT)
        total = checksum.fold(pen.ids[row], digest)
        for number in range(1, disk.episode_log):
            size = logs[number].record_bytes
            for part in range(logs[number].parts):
                frame = _staged(logs, pen, number, row) + part * size
                total = checksum.fold(total, checksum.xxh64(frame, size))
        store32(step, checksum.finish(total))
        if disk.episode_log + 1 < len(logs) and what_follows(flags) == UNDRAWABLE_ROW:
            record = _staged(logs, pen, disk.episode_log + 1, row)
            store64(record, load64(record) | MASS_SIGN)


@helper
def _is_set(flag: Any, step: int) -> bool:
    bits = 0
    for index in range(flag.size):
        bits |= load8(step + flag.offset + index) << 8 * index
    return bool(bits & flag.mask)


@helper
def _ending(end_flags: Records, step: int) -> int:
    """LAST if every agent has ended, and TERMINAL too if none of them bootstraps."""
    ending = LAST | TERMINAL if len(end_flags) else 0
    for agent in range(len(end_flags)):
        terminated = _is_set(end_flags[agent, TERMINATED], step)
        truncated = _is_set(end_flags[agent, TRUNCATED], step)
        done = _is_set(end_flags[agent, DONE], step)
        if not (terminated or truncated or done):
            return 0
        if not (terminated if end_flags[agent, TERMINATED].size else done and not truncated):
            ending = LAST
    return ending


@helper
def _drop_shared_frames(
    logs: Records, pen: Pen, stream: int, number: int, first_row: int, rows: int
) -> None:
    """Move the frames that are new to the front of the run, in order."""
    size, parts = logs[number].record_bytes, logs[number].parts
    head = pen.cursors[stream, number, HEAD]
    target = _staged(logs, pen, number, first_row)
    for row in range(first_row, first_row + rows):
        shared = head - load48(_pointer_in(_staged(logs, pen, 0, row), number))
        source = _staged(logs, pen, number, row) + shared * size
        if source != target:
            copy(target, source, (parts - shared) * size)
        head, target = head + parts - shared, target + (parts - shared) * size
