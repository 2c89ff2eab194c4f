"""Appending staged transitions to the logs: data first, and then the counter that commits it."""

from typing import Any

from . import checksum
from .frames import frame_count, load_link
from .jit import helper, kernel
from .machine import load8, load64, start_of, store8, store32, store64, store_float, store_release
from .pen import (
    HEAD,
    LAST_LINK,
    LAST_RECORDS,
    NOT_FIRST,
    NOTHING,
    OPEN_EPISODE,
    RESERVED,
    UNDRAWABLE_ROW,
    WANTED,
    Pen,
    outgoing,
    staged,
    what_follows,
)
from .records import write
from .sharing import link_frames, staged_frame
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
    MARK_MASK,
    MASS_SIGN,
    NO_ROOM,
    OK,
    SHARED,
    STREAM_SHIFT,
    TERMINAL,
    Disk,
    Records,
)

TERMINATED, TRUNCATED, DONE, NOT_DONE, IS_FIRST = range(5)  # as in `roles.FLAGS`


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
            status = link_frames(disk, pen, stream, number, first_row, rows)
            if status != OK:
                return status, run
        follows, episode_return = _mark_episodes(disk, pen, stream, first_row, rows)
        for number in range(len(disk.logs)):
            if cursors[number, WANTED] > cursors[number, RESERVED]:
                return NO_ROOM, run

        _seal(disk, pen, first_row, rows)
        for number in range(len(disk.logs)):
            source = staged(disk.logs, pen, number, first_row)
            if 0 < number < disk.episode_log:
                source = outgoing(pen, number)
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
        newest = staged(disk.logs, pen, 0, first_row + rows - 1)
        for number in range(1, disk.episode_log):
            link, records = load_link(disk.logs[number], newest)
            cursors[number, LAST_LINK], cursors[number, LAST_RECORDS] = link, records
    return OK, runs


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
        step = staged(logs, pen, 0, row)
        flags = load8(step + FLAGS_AT) | _ending(pen.end_flags, step) | _start(pen.end_flags, step)
        if follows > OPEN_EPISODE or (follows == NOTHING and not flags & NOT_FIRST):
            flags |= FIRST
        for number in range(1, disk.episode_log):
            is_break = logs[number].is_observation and not load_link(logs[number], step)[0] & SHARED
            if is_break and follows == OPEN_EPISODE:
                flags |= FIRST
        store8(step + FLAGS_AT, flags)
        store8(step + ERA_AT, era)
        mark = era << ERA_SHIFT | (cursors[0, HEAD] + row - first_row)
        pen.ids[row] = stream << STREAM_SHIFT | mark
        if flags & FIRST:
            record = staged(logs, pen, disk.episode_log, first_row + started)
            store64(record, (pen.ids[row] & MARK_MASK) << 1 | (follows == UNDRAWABLE_ROW))
            store_float(record + 8, total, 8)
            total, started = 0.0, started + 1
        total += pen.rewards[row]
        follows = what_follows(flags)
    cursors[disk.episode_log, WANTED] = cursors[disk.episode_log, HEAD] + started
    return follows, total


@helper
def _seal(disk: Disk, pen: Pen, first_row: int, rows: int) -> None:
    """Give each step its checksum, and mark the priority of one that may not be drawn."""
    logs = disk.logs
    for row in range(first_row, first_row + rows):
        step = staged(logs, pen, 0, row)
        flags = load8(step + FLAGS_AT) & ~NOT_FIRST
        store8(step + FLAGS_AT, flags)
        digest = checksum.xxh64(step + FLAGS_AT, logs[0].record_bytes - FLAGS_AT)
        total = checksum.fold(pen.ids[row], digest)
        for number in range(1, disk.episode_log):
            log, frames = logs[number], staged(logs, pen, number, row)
            link, digests = load_link(log, step)[0], pen.digests[number]
            count = frame_count(log, link)
            known = log.overlap * (row > first_row) * (link & SHARED)
            for index in range(count):
                if index < known:
                    digests[index] = digests[log.parts + index]
                else:
                    frame = staged_frame(log, frames, count, index)
                    digests[index] = checksum.xxh64(frame, log.frame_bytes)
                total = checksum.fold(total, digests[index])
            for index in range(log.overlap):  # which the next row may share
                digests[log.parts + index] = digests[count - log.overlap + index]
        store32(step, checksum.finish(total))
        if disk.episode_log + 1 < len(logs) and what_follows(flags) == UNDRAWABLE_ROW:
            record = staged(logs, pen, disk.episode_log + 1, row)
            store64(record, load64(record) | MASS_SIGN)


@helper
def _is_set(flag: Any, step: int) -> bool:
    bits = 0
    for index in range(flag.size):
        bits |= load8(step + flag.offset + index) << 8 * index
    return bool(bits & flag.mask)


@helper
def _start(end_flags: Records, step: int) -> int:
    """FIRST if every agent starts anew."""
    for agent in range(len(end_flags)):
        if not _is_set(end_flags[agent, IS_FIRST], step):
            return 0
    return FIRST if len(end_flags) else 0


@helper
def _ending(end_flags: Records, step: int) -> int:
    """LAST if every agent has ended, and TERMINAL too if none of them bootstraps."""
    ending = LAST | TERMINAL if len(end_flags) else 0
    for agent in range(len(end_flags)):
        terminated = _is_set(end_flags[agent, TERMINATED], step)
        truncated = _is_set(end_flags[agent, TRUNCATED], step)
        done = _is_set(end_flags[agent, DONE], step)
        stops = done  # Beside `done`, `not_done` is the mask for bootstrapping.
        if end_flags[agent, NOT_DONE].size:
            stops = not _is_set(end_flags[agent, NOT_DONE], step)
        if not (terminated or truncated or done or stops):
            return 0
        if not (terminated if end_flags[agent, TERMINATED].size else stops and not truncated):
            ending = LAST
    return ending
