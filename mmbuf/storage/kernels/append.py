"""Appending staged transitions to the logs: data first, and then the counter that commits it."""

from typing import Any, NamedTuple

from . import checksum
from .jit import helper, kernel
from .machine import compare, copy, load8, load48, start_of, store8, store32, store48, store_release
from .records import address_of, place_of, transfer, write
from .tables import (
    COMMITTED,
    ERA,
    ERA_AT,
    ERA_MASK,
    ERA_SHIFT,
    FIRST,
    FLAGS_AT,
    LAST,
    NO_NEXT,
    NO_ROOM,
    OK,
    POINTER_BYTES,
    POINTERS_AT,
    STREAM_SHIFT,
    TERMINAL,
    UNKNOWN_BLOCK,
    Bytes,
    Disk,
    Int64s,
    Records,
)

# A staged flag that is never stored: the caller said that this row starts no episode.
NOT_FIRST = 16

# What the next row of a stream follows.
NOTHING, OPEN_EPISODE, CLOSED_EPISODE = range(3)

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
        for number in range(1, len(disk.logs)):
            status = _point_at_frames(disk, pen, stream, number, first_row, rows)
            if status != OK:
                return status, run
        for number in range(len(disk.logs)):
            if cursors[number, WANTED] > cursors[number, RESERVED]:
                return NO_ROOM, run

        follows = _seal(disk, pen, stream, first_row, rows)
        for number in range(len(disk.logs)):
            source = _staged(disk.logs, pen, number, first_row)
            if number > 0:
                _drop_shared_frames(disk.logs, pen, stream, number, first_row, rows)
            head = cursors[number, HEAD]
            count = cursors[number, WANTED] - head
            status = write(disk, disk.logs[number], stream, head, count, source)
            if status != OK:
                return status, run

        line = start_of(disk.counters) + stream * disk.counters.strides[0]
        store_release(line + 8 * COMMITTED, position + rows)
        pen.follows[stream] = follows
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
        place = place_of(disk.table, log, stream, head - 1)
        if place < 0:
            return UNKNOWN_BLOCK
        previous = address_of(disk.segments, log, place)
        if previous == 0:
            previous = start_of(disk.scratch)
            status = transfer(disk.segments, log, place, 1, previous, False)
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
def _seal(disk: Disk, pen: Pen, stream: int, first_row: int, rows: int) -> int:
    """Fill in each step's flags, era and checksum. Returns what a further row would follow."""
    logs, cursors = disk.logs, pen.cursors[stream]
    era = disk.counters[stream, ERA] & ERA_MASK
    follows: int = pen.follows[stream]
    step_bytes = logs[0].record_bytes
    for row in range(first_row, first_row + rows):
        step = _staged(logs, pen, 0, row)
        flags = load8(step + FLAGS_AT)
        if follows == CLOSED_EPISODE or (follows == NOTHING and not flags & NOT_FIRST):
            flags |= FIRST
        for number in range(1, len(logs)):
            if logs[number].is_observation and follows == OPEN_EPISODE:
                head = cursors[number, HEAD]
                if row > first_row:
                    head = load48(_pointer_in(step - step_bytes, number)) + logs[number].parts
                if load48(_pointer_in(step, number)) == head:
                    flags |= FIRST
        flags = flags & (FIRST | NO_NEXT) | _ending(pen.end_flags, step)
        follows = CLOSED_EPISODE if flags & (LAST | NO_NEXT) else OPEN_EPISODE
        store8(step + FLAGS_AT, flags)
        store8(step + ERA_AT, era)

        position = cursors[0, HEAD] + row - first_row
        pen.ids[row] = stream << STREAM_SHIFT | era << ERA_SHIFT | position
        total = checksum.fold(pen.ids[row], checksum.xxh64(step + FLAGS_AT, step_bytes - FLAGS_AT))
        for number in range(1, len(logs)):
            size = logs[number].record_bytes
            for part in range(logs[number].parts):
                frame = _staged(logs, pen, number, row) + part * size
                total = checksum.fold(total, checksum.xxh64(frame, size))
        store32(step, checksum.finish(total))
    return follows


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
