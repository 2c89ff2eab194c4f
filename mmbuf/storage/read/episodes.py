"""What the episode log says: where episodes start and stop, without reading their steps."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import FormatError
from ...fields.values import Int64s
from ..files.logs import LogFiles
from ..format.ids import ALL_STREAMS, Ranges, ids_at
from ..kernels import episodes as kernels
from ..kernels.tables import CORRUPT, EPISODE, SERIAL_MASK, Records
from .reader import Reader

_EPISODES_AT_ONCE = 1 << 15


class HeldEpisodes(NamedTuple):
    """For each of some streams: its rows, and the episodes that start within them."""

    streams: Int64s
    oldest: Int64s
    ends: Int64s
    low: Int64s
    high: Int64s
    complete: Int64s  # The newest episode is complete only if its last row says so.


class Spans(NamedTuple):
    """Consecutive episodes of one stream. A return is NaN where the log does not have it."""

    stream: int
    starts: Int64s
    stops: Int64s
    returns: NDArray[np.float64]


def held_episodes(files: LogFiles, stream: int) -> HeldEpisodes:
    streams = np.arange(files.layout.streams) if stream == ALL_STREAMS else np.array([stream])
    table = np.empty((len(streams), 5), np.int64)
    files.run(kernels.held_episodes, int(streams[0]), table)
    return HeldEpisodes(streams, *table.T)


def first_episodes(reader: Reader, streams: Int64s, serials: Int64s, heads: Int64s) -> Int64s:
    """For each stream, the first episode before its head that starts at or after its serial."""
    numbers = heads.copy()
    arguments = streams.copy(), serials.copy(), numbers
    reader.files.run(kernels.first_episodes, *arguments, view=reader.view)
    return numbers


def reaches(files: LogFiles, ids: Int64s, most: int) -> Int64s:
    """How many rows from each of `ids` on are in its episode and may be drawn, up to `most`."""
    counts = np.empty(len(ids), np.int64)
    files.run(kernels.reaches, ids, most, counts)
    return counts


def episode_records(
    files: LogFiles, stream: int, number: int, count: int, *, lenient: bool = False
) -> Records:
    """Consecutive records. If `lenient`, those from a missing block on start at -1."""
    records = np.full((1, count), np.array((-1, np.nan), EPISODE))
    try:
        files.run(kernels.copy_episodes, np.array([stream]), np.array([number]), records)
    except FormatError:
        if not lenient:
            raise
    row: Records = records[0]
    return row


def complete_episodes(files: LogFiles, stream: int, ranks: Int64s) -> Ranges | None:
    """The ids of the complete episodes of these ranks. None if a writer got in the way."""
    held = held_episodes(files, stream)
    episodes = Ranges(held.low, held.complete - held.low)
    if ranks.max() >= episodes.total:
        return None
    which, numbers = episodes.at(ranks)
    streams, is_newest = held.streams[which], numbers + 1 == held.high[which]
    starts = _starts_of(files, streams, numbers)
    stops = _starts_of(files, streams, numbers + ~is_newest)
    stops[is_newest] = held.ends[which][is_newest]
    if ((held.oldest[which] <= starts) & (starts < stops) & (stops <= held.ends[which])).all():
        return Ranges(ids_at(streams, starts), stops - starts)
    if (held_episodes(files, stream).low == held.low).all():  # Nothing was evicted.
        raise files.fault(CORRUPT, "the episode log")
    return None


def _starts_of(files: LogFiles, streams: Int64s, numbers: Int64s) -> Int64s:
    """The serial number of each episode's first row. Zero for one that was evicted meanwhile."""
    records = np.empty((len(numbers), 1), EPISODE)
    files.run(kernels.copy_episodes, streams, numbers, records)
    return _serials(records[:, 0])


def spans(files: LogFiles, held: HeldEpisodes, *, complete: bool) -> Iterator[Spans]:
    """The complete episodes; or else all the rows, with a cut-off or unfinished episode too."""
    for stream, oldest, end, low, high, last in zip(*(each.tolist() for each in held), strict=True):
        if not complete:
            first = _serials(episode_records(files, stream, low, 1)) if low < high else [end]
            yield Spans(stream, np.array([oldest]), np.maximum(first, oldest), np.array([np.nan]))
        stop = last if complete else high
        for number in range(low, stop, _EPISODES_AT_ONCE):
            count = min(_EPISODES_AT_ONCE, stop - number)
            records = episode_records(files, stream, number, min(count + 1, high - number))
            edges = np.append(_serials(records), end)[: count + 1]
            returns = np.append(records["previous_return"][1:], np.nan)[:count]
            kept = (edges[:-1] >= oldest) & (edges[:-1] < edges[1:]) & (edges[1:] <= end)
            yield Spans(stream, edges[:-1][kept], edges[1:][kept], returns[kept])


def _serials(records: Records) -> Int64s:
    serials: Int64s = (records["start"] >> 1) & SERIAL_MASK
    return serials
