"""Reading consecutive transitions as they are stored: each frame once, and verified once."""

from typing import NamedTuple

import numpy as np

from ...fields.values import Array, Bytes, Int64s
from ..format.layout import FrameLinks
from ..kernels.checksum import digest_rows, fold_frames
from ..kernels.frames import unpack_all
from ..kernels.records import read_into
from ..kernels.tables import CORRUPT, FLAGS_AT, OK, STREAM_SHIFT
from .reader import Projection, Reader


class RunFrames(NamedTuple):
    """A run's frames from one log, and the first of those of each row's X and next_X."""

    records: Bytes  # (frames, frame bytes)
    starts: tuple[Int64s, Int64s]


class StoredRun(NamedTuple):
    ids: Int64s
    arrays: list[Array]
    frames: dict[int, RunFrames]  # by the number of the log


def read_run(
    reader: Reader, ids: Int64s, projection: Projection, most_bytes: int, is_retry: bool = False
) -> StoredRun:
    """As many of the consecutive `ids` as fit `most_bytes`, and at least one.

    `projection` must end with whole steps, and have nothing from a frame log. Hold a lease.
    """
    layout = reader.layout
    *arrays, steps = reader.read(ids, projection)
    logs = {number: layout.logs[number] for number in layout.frame_logs}
    links = {number: layout.links(number, steps) for number in logs}
    ends, sizes = {}, np.zeros(len(ids), np.int64)
    for number, log in logs.items():
        shared = links[number].shared * log.overlap
        shared[0] = 0
        ends[number] = np.cumsum(links[number].frames - shared)
        sizes += ends[number] * log.frame_bytes
    rows = slice(max(1, int(np.searchsorted(sizes, most_bytes, "right"))))
    ids, steps, totals, frames = ids[rows], steps[rows], ids[rows].copy(), {}

    digests = np.empty(len(ids), np.int64)
    digest_rows(steps, FLAGS_AT, digests)
    fold_frames(digests, np.arange(len(ids)), np.ones(len(ids), np.int64), totals)
    for number, log in logs.items():
        own, stops = FrameLinks._make(each[rows] for each in links[number]), ends[number][rows]
        records = np.empty((stops[-1], log.frame_bytes), np.uint8)
        if _fill(reader, number, int(ids[0] >> STREAM_SHIFT), own, records):
            digests = np.empty(len(records), np.int64)
            digest_rows(records, 0, digests)
            fold_frames(digests, stops - own.frames, own.frames, totals)
        frames[number] = RunFrames(records, (stops - own.frames, stops - log.depth))
    stored = np.ascontiguousarray(steps[:, :FLAGS_AT]).view("<i4").ravel()
    if (totals >> 32 != stored).any():
        reader.read(ids, Projection(layout, []), verify=True)  # which names the fault
        if is_retry:
            raise reader.fault(CORRUPT, int(ids[0]))
        return read_run(reader, ids, projection, most_bytes, True)  # A segment may have grown.
    return StoredRun(ids, [array[rows] for array in arrays], frames)


def _fill(reader: Reader, number: int, stream: int, links: FrameLinks, frames: Bytes) -> bool:
    log, first = reader.layout.logs[number], int(links.firsts[0])
    packed = frames.reshape(-1)
    if log.is_compressed:
        size = int(links.firsts[-1] + links.records[-1]) - first
        packed = np.empty(min(max(0, size), len(frames) * log.row_records // log.parts), np.uint8)
    if read_into(reader.view, number, stream, first, packed) != OK:
        return False
    return not log.is_compressed or unpack_all(reader.view, number, packed, frames)
