"""Unpacking and hashing many adjacent frames."""

from ...fields.values import Bytes, Int64s
from . import checksum
from .frames import after_packed, unpack
from .jit import kernel
from .machine import copy, start_of
from .tables import FRAMES, StoreView


@kernel
def unpack_all(view: StoreView, log_number: int, packed: Bytes, frames: Bytes) -> bool:
    """Whether `packed` was exactly enough to fill the rows of `frames`."""
    log, source, end = view.logs[log_number], start_of(packed), start_of(packed) + len(packed)
    for frame in frames:
        stop = after_packed(source, end)
        if stop > end or not unpack(view.tools, log, source, stop, view.tools[FRAMES]):
            return False
        copy(start_of(frame), view.tools[FRAMES], log.frame_bytes)
        source = stop
    return source == end


@kernel
def digest_rows(rows: Bytes, skipped: int, digests: Int64s) -> None:
    for index in range(len(rows)):
        digests[index] = checksum.xxh64(start_of(rows[index]) + skipped, rows.shape[1] - skipped)


@kernel
def fold_frames(digests: Int64s, firsts: Int64s, counts: Int64s, totals: Int64s) -> None:
    for row in range(len(totals)):
        for digest in digests[firsts[row] : firsts[row] + counts[row]]:
            totals[row] = checksum.fold(totals[row], digest)
