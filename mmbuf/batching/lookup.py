"""Reading the rows that a caller names: by slice, by id or by serial number.

Hold the handle's turn for each of these.
"""

from collections.abc import Iterable
from contextlib import ExitStack, suppress

import numpy as np

from ..arguments import field_names
from ..errors import ArgumentError, MissingRowError, NotEnoughDataError
from ..fields.values import Array, Batch, Int64s
from ..handle import Handle
from ..storage.files.locks import leased
from ..storage.format.ids import ids_of, serials_and_streams
from ..storage.kernels.tables import OK, STREAM_SHIFT
from .assembly import Assembler, blank, reshaped
from .selection import Selection

_ALL_MARKS = ("_first", "_has_next", "_priority")


def by_slice(handle: Handle, stream: int, rows: slice, fields: Iterable[str] | None) -> Batch:
    assembler, selection = _selection(handle, fields, _ALL_MARKS)
    with ExitStack() as stack:
        while True:
            oldest, ends = handle.store.state.bounds()
            serials = range(oldest[stream], ends[stream])[rows]
            ids = ids_of(stream, serials.start, serials.stop)
            with suppress(MissingRowError):
                return selection.batch(ids, assembler.reader.read(ids, selection.columns))
            stack.close()  # A writer overtook it, and might every time.
            stack.enter_context(leased(handle.folder))


def by_id(handle: Handle, asked: Int64s, fields: Iterable[str] | None) -> Batch:
    """`asked` has stored ids, and -1 for a row of padding."""
    state, is_padding = handle.store.state, asked.ravel() < 0
    wanted, (oldest, ends) = asked.ravel()[~is_padding], state.bounds()

    def require(is_fine: Array, fault: str) -> None:
        if not is_fine.all():
            raise state.ids.missing(wanted[np.argmin(is_fine)], fault)

    serials, streams = serials_and_streams(wanted)
    require(serials < ends[streams], "was never stored in this buffer")
    require(serials >= oldest[streams], "has been evicted")
    assembler, selection = _selection(handle, fields, _ALL_MARKS)
    if len(wanted):  # Padding is read as some row, and then blanked.
        wanted = np.where(is_padding, wanted[0], asked.ravel())
        arrays = assembler.reader.read(found := wanted.copy(), selection.columns)
        require(found == wanted, "was never stored, or was lost in a crash")
    else:
        found, arrays = asked.ravel(), selection.columns.allocate(asked.size)[2]
    batch = selection.batch(found, arrays)
    if is_padding.any():
        blank(batch, np.flatnonzero(is_padding))
    return reshaped(batch, asked.shape)


def by_serial(
    handle: Handle, serials: Int64s, streams: Int64s, fields: Iterable[str] | None
) -> Batch:
    oldest, ends = handle.store.state.bounds()
    if streams.size and not 0 <= streams.min() <= streams.max() < len(ends):
        raise ArgumentError(f"stream must hold numbers from 0 to {len(ends) - 1}")
    try:
        ids = np.asarray(serials + (streams << STREAM_SHIFT))
    except ValueError:
        raise ArgumentError(
            f"serials of shape {serials.shape} do not match streams of shape {streams.shape}"
        ) from None
    is_held = (oldest[streams] <= serials) & (serials < ends[streams])
    if not is_held.all():
        serial, stream = (a.flat[np.argmin(is_held)] for a in np.broadcast_arrays(serials, streams))
        fault = "has been evicted" if 0 <= serial < oldest[stream] else "was never stored"
        raise MissingRowError(f"transition {serial} of stream {stream} {fault}")
    (assembler, selection), flat = _selection(handle, fields, ()), ids.ravel()
    status, row, arrays = assembler.reader.attempt(flat, selection.columns, 0)
    if status != OK:
        raise assembler.reader.fault(status, int(flat[row]))
    batch = selection.batch(flat, arrays)
    return batch if ids.ndim == 1 else reshaped(batch, ids.shape)


def _selection(
    handle: Handle, fields: Iterable[str] | None, marks: tuple[str, ...]
) -> tuple[Assembler, Selection]:
    """The `marks` come with all the fields. With some, only the marks that they name."""
    if handle.store.layout is None:
        raise NotEnoughDataError("the buffer is empty, and has no schema yet")
    assembler = handle.sampler().assembler
    if fields is None:
        return assembler, assembler.selection(None, marks)
    return assembler, assembler.selection(field_names(fields))
