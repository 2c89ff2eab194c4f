"""Changing a buffer's capacity and streams in place. No block moves, and no id changes.

The new tables are written first, and fit the old manifest too. Replacing that is the last step.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ..errors import ArgumentError
from . import system
from .budget import Budget
from .files import state as states
from .files.folder import warn_of_size
from .files.logs import LogFiles
from .files.state import SUPERSEDED, TABLES, State
from .files.tails import Tails
from .format import planning
from .format.manifest import Manifest


def checked(before: Manifest, capacity: int | None, streams: int | None, longest: int) -> Manifest:
    """The settings to come, for a buffer whose `longest` stream holds so many rows."""
    after = replace(before, capacity=capacity or before.capacity, streams=streams or before.streams)
    if after.streams < before.streams:
        raise ArgumentError(
            f"resize can add streams, but not remove any of the {before.streams}; clear a stream "
            "instead, or make a copy with mmbuf.convert"
        )
    if capacity is None and longest > after.stream_rows:
        raise ArgumentError(
            f"with streams={after.streams}, each would keep only {after.stream_rows:,} rows; give "
            f"capacity={before.stream_rows * after.streams} to keep all, or a smaller one to evict"
        )
    return after


def planned(
    before: Manifest,
    capacity: int | None,
    streams: int | None,
    state: State,
    files: LogFiles | None,
    budget: Budget,
) -> Manifest | None:
    """The manifest to come, or None if nothing is to change. None as a setting keeps it."""
    oldest, ends = state.bounds()
    after = checked(before, capacity, streams, int((ends - oldest).max()))
    if after == before:
        return None
    if files is None:
        return after
    files.refresh()
    blocks = [segments.blocks for segments in files.segments]
    layout = planning.resized(files.layout, after.streams, after.stream_rows, blocks)
    budget.shares(layout, _ring_sizes(files, [log.ring_blocks for log in layout.logs]))
    warn_of_size(files.folder, layout)
    return replace(after, layout=layout)


def carry_out(
    folder: Path,
    before: Manifest,
    after: Manifest,
    state: State,
    files: LogFiles | None,
    close_files: Callable[[], None],
) -> None:
    """Every stream must be flushed and unclaimed, and no other handle open."""
    before.write(folder)  # So that an older mmbuf says what it lacks, whatever step is the last.
    rows = state.file.array[: 1 + before.streams].copy()
    if files is not None and after.layout is not None:
        sizes = _ring_sizes(files, [log.ring_blocks for log in after.layout.logs])
        files.table.grow(after.streams, sizes)
        rows[0, TABLES] += 1
        if after.streams > before.streams:
            Tails.create(folder, after.layout)
    if after.streams == before.streams:
        state.header[TABLES] = rows[0, TABLES]
        state.file.sync()
    else:
        draft = folder / f"{states.NAME}.draft"
        State.create(draft, after.streams, rows)
        close_files()  # Windows replaces no file that is mapped.
        system.sync_path(folder)
        system.replace(draft, folder / states.NAME)
        system.sync_path(folder)
        state.header[TABLES] = SUPERSEDED  # for a forked child, which holds no lock
    after.write(folder)


def _ring_sizes(files: LogFiles, planned: list[int]) -> list[int]:
    return list(map(max, files.table.ring_blocks, planned))
