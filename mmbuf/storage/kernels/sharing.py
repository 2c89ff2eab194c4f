"""Finding which of the staged frames are new, by comparing bytes, and packing those."""

from typing import Any

from .frames import after_packed, frame_count, pack, store_link, unpack
from .jit import helper
from .machine import compare, load32
from .records import peek
from .tables import APART, CORRUPT, FRAMES, LINK_SHIFT, NO_CODEC, OK, SHARED, SIZE_BYTES, StoreView
from .write_state import (
    HEAD,
    LAST_LINK,
    LAST_RECORDS,
    NOTHING,
    WANTED,
    WriteState,
    outgoing,
    staged,
)


@helper
def staged_frame(log: Any, frames: int, count: int, index: int) -> int:
    """One of a staged transition's `count` frames. The stage has those of X, then of next_X."""
    address: int = frames + (index + (log.parts - count) * (index >= log.depth)) * log.frame_bytes
    return address


@helper
def link_frames(
    view: StoreView, writer: WriteState, stream: int, number: int, first_row: int, rows: int
) -> int:
    """Give each step its link into a frame log, and put the new records together."""
    log, cursor, out = view.logs[number], writer.cursors[stream, number], outgoing(writer, number)
    size, shareable, head = log.frame_bytes, log.overlap * log.frame_bytes, cursor[HEAD]
    previous, link, stored = 0, cursor[LAST_LINK], 0
    if shareable and writer.follows[stream] != NOTHING:
        status, previous, stored = _newest_frames(view, log, stream, cursor)
        if status != OK:
            return status
    for row in range(first_row, first_row + rows):
        frames, flags, first = staged(view.logs, writer, number, row), 0, head
        if previous != 0 and compare(previous, frames, shareable) == 0:
            flags, first = SHARED, link >> LINK_SHIFT
            for _ in range(frame_count(log, link) - log.overlap):
                first += _records_in(log, first, cursor, stored, out)
        following = frames + log.depth * size
        if log.parts > log.depth and compare(frames + size, following, (log.depth - 1) * size) != 0:
            flags |= APART
        count = frame_count(log, flags)
        for index in range(log.overlap * (flags & SHARED), count):
            target = out + (head - cursor[HEAD]) * log.record_bytes
            taken = pack(view.tools, log, staged_frame(log, frames, count, index), target)
            head += 1 if log.codec == NO_CODEC else taken
        link = first << LINK_SHIFT | flags
        store_link(log, staged(view.logs, writer, 0, row), link, head - first)
        if shareable:
            previous = frames + log.parts * size - shareable
    cursor[WANTED] = head
    return OK


@helper
def _records_in(log: Any, number: int, cursor: Any, stored: int, out: int) -> int:
    """How many records the frame at `number` takes: one of the newest row, or a new one."""
    if log.codec == NO_CODEC:
        return 1
    past_head = number - cursor[HEAD]
    return SIZE_BYTES + load32(
        past_head + (stored + cursor[LAST_RECORDS] if past_head < 0 else out)
    )


@helper
def _newest_frames(view: StoreView, log: Any, stream: int, cursor: Any) -> tuple[int, int, int]:
    """A status, the frames that a further row could share, and the newest row's packed bytes."""
    if log.codec == NO_CODEC:
        status, frames = peek(view, log, stream, cursor[HEAD] - log.overlap, log.overlap)
        return status, frames, 0
    status, stored = peek(view, log, stream, cursor[LAST_LINK] >> LINK_SHIFT, cursor[LAST_RECORDS])
    source, end, frames = stored, stored + cursor[LAST_RECORDS], view.tools[FRAMES]
    for index in range(log.overlap - frame_count(log, cursor[LAST_LINK]), log.overlap):
        if status != OK:
            break
        stop, target = after_packed(source, end), frames + index * log.frame_bytes
        if stop > end or (index >= 0 and not unpack(view.tools, log, source, stop, target)):
            status = CORRUPT
        source = stop
    return status, frames, stored
