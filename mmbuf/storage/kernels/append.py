"""Appending staged transitions to the logs: data first, and then the counter that commits it."""

from typing import Any

from . import checksum
from .frames import frame_count, load_link
from .jit import helper, kernel
from .machine import load8, load64, start_of, store8, store32, store64, store_float, store_release
from .records import write
from .sharing import link_frames, staged_frame
from .tables import (
    COMMITTED,
    EPISODES,
    FIRST,
    FLAGS_AT,
    LAST,
    MARK_MASK,
    MASS_SIGN,
    NO_ROOM,
    OK,
    RECOVERY_AT,
    RECOVERY_COUNT,
    RECOVERY_MASK,
    RECOVERY_SHIFT,
    SHARED,
    STREAM_SHIFT,
    TERMINAL,
    Records,
    StoreView,
)
from .write_state import (
    HEAD,
    LAST_LINK,
    LAST_RECORDS,
    NOT_FIRST,
    NOTHING,
    OPEN_EPISODE,
    RESERVED,
    UNDRAWABLE_ROW,
    WANTED,
    WriteState,
    outgoing,
    staged,
    what_follows,
)

TERMINATED, TRUNCATED, DONE, NOT_DONE, IS_FIRST = range(5)  # as in `roles.FLAGS`


@kernel
def append(
    view: StoreView, writer: WriteState, first_run: int, runs: int, rows: int
) -> tuple[int, int]:
    """Append staged runs of `rows` rows each, to streams that the caller has checked.

    Returns a status and the run it concerns. Runs before that one are committed. On NO_ROOM,
    reserve up to that stream's WANTED cursors, and call again from that run.
    """
    for run in range(first_run, runs):
        stream, first_row = writer.streams[run], run * rows
        cursors = writer.cursors[stream]
        serial = view.counters[stream, COMMITTED]
        cursors[0, HEAD], cursors[0, WANTED] = serial, serial + rows
        if view.episode_log + 1 < len(view.logs):
            cursors[-1, HEAD], cursors[-1, WANTED] = serial, serial + rows
        for number in range(1, view.episode_log):
            status = link_frames(view, writer, stream, number, first_row, rows)
            if status != OK:
                return status, run
        follows, episode_return = _mark_episodes(view, writer, stream, first_row, rows)
        for number in range(len(view.logs)):
            if cursors[number, WANTED] > cursors[number, RESERVED]:
                return NO_ROOM, run

        _seal(view, writer, first_row, rows)
        for number in range(len(view.logs)):
            source = staged(view.logs, writer, number, first_row)
            if 0 < number < view.episode_log:
                source = outgoing(writer, number)
            head = cursors[number, HEAD]
            count = cursors[number, WANTED] - head
            status = write(view, view.logs[number], stream, head, count, source)
            if status != OK:
                return status, run

        line = start_of(view.counters) + stream * view.counters.strides[0]
        store_release(line + 8 * EPISODES, cursors[view.episode_log, WANTED])
        store_release(line + 8 * COMMITTED, serial + rows)
        writer.follows[stream], writer.returns[stream] = follows, episode_return
        for number in range(len(view.logs)):
            cursors[number, HEAD] = cursors[number, WANTED]
        newest = staged(view.logs, writer, 0, first_row + rows - 1)
        for number in range(1, view.episode_log):
            link, records = load_link(view.logs[number], newest)
            cursors[number, LAST_LINK], cursors[number, LAST_RECORDS] = link, records
    return OK, runs


@helper
def _mark_episodes(
    view: StoreView, writer: WriteState, stream: int, first_row: int, rows: int
) -> tuple[int, float]:
    """Work out each step's flags and id, and stage a record for each episode that starts.

    Returns what a further row would follow, and its episode's return so far.
    """
    logs, cursors = view.logs, writer.cursors[stream]
    recovery_count = view.counters[stream, RECOVERY_COUNT] & RECOVERY_MASK
    follows: int = writer.follows[stream]
    total, started = writer.returns[stream], 0
    for row in range(first_row, first_row + rows):
        step = staged(logs, writer, 0, row)
        flags = (
            load8(step + FLAGS_AT)
            | _ending(writer.end_flags, step)
            | _start(writer.end_flags, step)
        )
        if follows > OPEN_EPISODE or (follows == NOTHING and not flags & NOT_FIRST):
            flags |= FIRST
        for number in range(1, view.episode_log):
            is_break = logs[number].is_observation and not load_link(logs[number], step)[0] & SHARED
            if is_break and follows == OPEN_EPISODE:
                flags |= FIRST
        store8(step + FLAGS_AT, flags)
        store8(step + RECOVERY_AT, recovery_count)
        mark = recovery_count << RECOVERY_SHIFT | (cursors[0, HEAD] + row - first_row)
        writer.ids[row] = stream << STREAM_SHIFT | mark
        if flags & FIRST:
            record = staged(logs, writer, view.episode_log, first_row + started)
            store64(record, (writer.ids[row] & MARK_MASK) << 1 | (follows == UNDRAWABLE_ROW))
            store_float(record + 8, total, 8)
            total, started = 0.0, started + 1
        total += writer.rewards[row]
        follows = what_follows(flags)
    cursors[view.episode_log, WANTED] = cursors[view.episode_log, HEAD] + started
    return follows, total


@helper
def _seal(view: StoreView, writer: WriteState, first_row: int, rows: int) -> None:
    """Give each step its checksum, and mark the priority of one that may not be drawn."""
    logs = view.logs
    for row in range(first_row, first_row + rows):
        step = staged(logs, writer, 0, row)
        flags = load8(step + FLAGS_AT) & ~NOT_FIRST
        store8(step + FLAGS_AT, flags)
        digest = checksum.xxh64(step + FLAGS_AT, logs[0].record_bytes - FLAGS_AT)
        total = checksum.fold(writer.ids[row], digest)
        for number in range(1, view.episode_log):
            log, frames = logs[number], staged(logs, writer, number, row)
            link, digests = load_link(log, step)[0], writer.digests[number]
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
        if view.episode_log + 1 < len(logs) and what_follows(flags) == UNDRAWABLE_ROW:
            record = staged(logs, writer, view.episode_log + 1, row)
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
