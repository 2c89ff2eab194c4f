"""Deciding which rows to trust when a folder is opened."""

import numpy as np
from numpy.typing import NDArray

from .episodes import episode_records, first_episodes
from .files import TABLE_NAME, Files
from .kernels.gather import VERIFY
from .kernels.tables import (
    COMMITTED,
    DURABLE,
    DURABLE_EPISODES,
    EPISODE_FLOOR,
    ERA,
    ERA_MASK,
    ERA_SHIFT,
    FIRST,
    FLOOR,
    MARK_MASK,
    OK,
    STREAM_SHIFT,
    Int64s,
)
from .links import links_of
from .npy import damaged
from .reader import Columns, Reader, ids_of

_ROWS_AT_ONCE = 1 << 15


def whole_ends(reader: Reader) -> tuple[Int64s, Int64s]:
    """For each stream, where its whole rows end, and how many episodes have started by then.

    After a kill that is at the committed position. After a power loss the counter may have reached
    the disk before its rows did, and only the checksums can tell the two apart.
    """
    files, flags_only = reader.files, Columns(reader.layout, [], flags=True)
    counters = files.state.view.copy()
    episodes = first_episodes(files, counters[:, DURABLE], counters[:, DURABLE_EPISODES])
    for stream in np.flatnonzero(counters[:, COMMITTED] > counters[:, DURABLE]).tolist():
        start, end = counters[stream, [DURABLE, COMMITTED]].tolist()
        while start < end:
            ids = ids_of(stream, start, min(end, start + _ROWS_AT_ONCE))
            status, row, arrays = reader.attempt(ids, flags_only, VERIFY)
            if status < 0:
                raise reader.fault(status, int(ids[row]))
            if status != OK:
                end = start + row  # An earlier row may yet fail in another log.
                continue
            # A row that an earlier recovery discarded is whole, but not of this history.
            is_whole = (ids >> ERA_SHIFT ^ counters[stream, ERA]) & ERA_MASK == 0
            firsts = np.flatnonzero(arrays[0] & FIRST)
            records = episode_records(files, stream, episodes[stream], len(firsts), lenient=True)
            is_whole[firsts] &= records["mark"] >> 1 == ids[firsts] & MARK_MASK
            if not is_whole.all():
                end = start + int(np.argmin(is_whole))
            episodes[stream] += np.count_nonzero(firsts < end - start)
            start += len(ids)
        counters[stream, COMMITTED] = end
    return counters[:, COMMITTED], episodes


def survey(reader: Reader, ends: Int64s, episodes: Int64s) -> tuple[Int64s, Int64s]:
    """Each stream's first and past-the-last record number in each log, as (streams, logs).

    On the way it verifies each stream's oldest and newest row, and the block table.
    """
    files, layout = reader.files, reader.layout
    floors, episode_floors = files.state.view[:, [FLOOR, EPISODE_FLOOR]].T
    tails = record_numbers(reader, floors, floors < ends)
    heads = record_numbers(reader, ends - 1, floors < ends, past=True)
    heads[floors == ends] = tails[floors == ends]
    tails[:, layout.episode_log], heads[:, layout.episode_log] = episode_floors, episodes
    for number in range(len(layout.logs)):
        used_slots(files, number, tails, heads)
    return tails, heads


def record_numbers(
    reader: Reader, positions: Int64s, which: NDArray[np.bool_], past: bool = False
) -> Int64s:
    """Where each stream's row starts in each log, or ends. Only the chosen rows are read."""
    layout = reader.layout
    numbers = np.repeat(positions[:, np.newaxis] + past, len(layout.logs), axis=1)
    ids = np.flatnonzero(which) << STREAM_SHIFT | positions[which]
    status, row, arrays = reader.attempt(ids, Columns(layout, [], steps=True), VERIFY)
    if status != OK:
        raise reader.fault(status, int(ids[row]))
    for number in range(1, layout.episode_log):
        links = links_of(layout, number, arrays[0])
        numbers[which, number] = links.firsts + past * links.records
    return numbers


def used_slots(files: Files, number: int, tails: Int64s, heads: Int64s) -> Int64s:
    """The slots that hold live records of a log. Each must exist, and have one owner."""
    log, ring = files.layout.logs[number], files.rings[number]
    firsts, counts = live_blocks(log.block_records, tails[:, number], heads[:, number])
    if not ((counts >= 0) & (counts <= log.ring_blocks)).all():
        raise damaged(files.folder, "a stream's counters span more blocks than it can have")
    slots = np.concatenate(
        [
            ring[stream].take(np.arange(first, first + count) % log.ring_blocks) - 1
            for stream, (first, count) in enumerate(zip(firsts, counts, strict=True))
        ]
    ).astype(np.int64)
    segments = files.segments[number]
    if (slots < 0).any() or len(np.unique(slots)) < len(slots):
        raise damaged(files.folder / TABLE_NAME, "a block is missing, or listed twice")
    if (slots >= segments.blocks).any():
        name = segments.name(segments.blocks // log.segment_blocks)
        raise damaged(files.folder, f"segments/{name} is missing or cut off")
    return slots


def live_blocks(block_records: int, tails: Int64s, heads: Int64s) -> tuple[Int64s, Int64s]:
    """The number of each stream's first block, and how many it has."""
    firsts = tails // block_records
    return firsts, np.where(heads == tails, 0, (heads - 1) // block_records + 1 - firsts)
