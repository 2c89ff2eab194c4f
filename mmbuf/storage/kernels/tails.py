"""Gathering a stream's small records in its mapped *tail*, to write them with fewer calls.

A tail has room for one aligned run of a log's records. Those from the stream's `written` count on
are only there. `records.read` finds them, and a kill loses none, as the map is the file's.
"""

from typing import Any

from ...fields.values import Bytes, Int64s
from .jit import helper, kernel
from .machine import copy, fence, load64, raise_to, start_of, store64
from .records import read, tail_offset, write, written_count
from .tables import OK, StoreView


@helper
def put(view: StoreView, log: Any, stream: int, number: int, count: int, source: int) -> int:
    """Append records to a stream, whose next is `number`. Their space must be reserved."""
    if log.tail_records == 0:
        return write(view.segments, log, stream, number, count, source)
    written, stop = log.written + 8 * stream, number + count
    if load64(written) > number:  # An append has failed, after writing this log.
        store64(written, number)
    while number < stop:
        run_start = number & -log.tail_records
        first, end = max(load64(written), run_start), min(stop, run_start + log.tail_records)
        if first == number and (stop - number >= log.tail_records or log.tail_address == 0):
            address, end = source, stop
        else:
            address = log.tail_address + tail_offset(log, stream, first)
            size = (end - number) * log.record_bytes
            copy(log.tail_address + tail_offset(log, stream, number), source, size)
            source += size
            if end < run_start + log.tail_records:
                break
        status = write(view.segments, log, stream, first, end - first, address)
        if status != OK:
            return status
        raise_to(written, end)
        number = end
    return OK


@helper
def note_head(view: StoreView, log: Any, stream: int, head: int) -> None:
    """Say how far `drain` may go, just before the records are committed."""
    if log.tail_records:
        store64(log.written + 8 * (len(view.counters) + stream), head)


@kernel
def drain(view: StoreView, streams: Int64s, buffer: Bytes) -> int:
    """Write what waits in these streams' tails. Their writers may be at work meanwhile."""
    for log in view.logs:
        for stream in streams[: len(streams) * (log.tail_records > 0)]:
            head = load64(log.written + 8 * (len(view.counters) + stream))
            fence()
            first = written_count(log, stream)
            if not 0 < head - first <= log.tail_records:
                continue
            status = read(view.segments, log, stream, first, head - first, start_of(buffer))
            status = status or write(
                view.segments, log, stream, first, head - first, start_of(buffer)
            )
            if status != OK:
                return status
            raise_to(log.written + 8 * stream, head)
    return OK
