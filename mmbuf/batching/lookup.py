"""Reading the rows that a caller names: by slice, by id or by serial number."""

from contextlib import ExitStack, suppress

import numpy as np

from ..errors import MissingRowError, stated
from ..fields import trees
from ..fields.values import Array, Batch, Bools, Int64s
from ..sampling.request import Names, Request
from ..storage.files.locks import leased
from ..storage.files.state import State
from ..storage.format.ids import ids_at, ids_of, serials_and_streams
from ..storage.kernels.tables import RECOVERY_COUNT
from .assembly import Assembler, BatchFields, blank, reshaped
from .batcher import Batcher

_LOST = "was never stored, or was dropped, or lost in a crash"


def require_held(state: State, ids: Int64s) -> None:
    """`ids` are stored ones, or -1 for a row of padding."""
    ids, (oldest, ends) = ids[ids >= 0], state.bounds()
    serials, streams = serials_and_streams(ids)
    is_intact = state.view[streams, RECOVERY_COUNT] == 0
    _require(state, ids, (serials < ends[streams]) | ~is_intact, "was never stored in this buffer")
    _require(state, ids, serials < ends[streams], _LOST)
    _require(state, ids, serials >= oldest[streams], "has been evicted")


def held_ids(state: State, serials: Int64s, streams: Int64s) -> Int64s:
    """The ids of rows that must be held. The two arrays broadcast."""
    oldest, ends = state.bounds()
    is_held = (oldest[streams] <= serials) & (serials < ends[streams])
    if not is_held.all():
        serial, stream = (a.flat[np.argmin(is_held)] for a in np.broadcast_arrays(serials, streams))
        fault = "has been evicted" if 0 <= serial < oldest[stream] else "was never stored"
        template = "transition {serial} of stream {stream} " + fault
        raise stated(MissingRowError, template, serial=int(serial), stream=int(stream))
    return np.asarray(ids_at(streams, serials))


def read_slice(assembler: Assembler, stream: int, rows: slice, fields: Names | None) -> Batch:
    selection, files = _with_row_keys(assembler, fields), assembler.reader.files
    with ExitStack() as stack:
        while True:
            oldest, ends = files.state.bounds()
            serials = range(oldest[stream], ends[stream])[rows]
            ids = ids_of(stream, serials.start, serials.stop)
            with suppress(MissingRowError):
                return selection.batch(ids, assembler.reader.read(ids, selection.projection))
            stack.close()  # A writer overtook it, and might every time.
            stack.enter_context(leased(files.folder))


def get(assembler: Assembler, ids: Int64s, fields: Names | None) -> Batch:
    """Rows that `require_held` has passed, verified."""
    selection, flat = _with_row_keys(assembler, fields), ids.ravel()
    is_padding = flat < 0
    if is_padding.all():
        found, arrays = flat, selection.projection.padding(len(flat))
    else:  # Padding is read as some row, and then blanked.
        wanted = np.where(is_padding, flat.max(), flat)
        found = wanted.copy()
        arrays = assembler.reader.read(found, selection.projection)
        state = assembler.reader.files.state
        _require(state, wanted, found == wanted, _LOST)
    batch = selection.batch(found, arrays)
    if is_padding.any():
        blank(batch, np.flatnonzero(is_padding))
    return reshaped(batch, ids.shape)


def take(assembler: Assembler, ids: Int64s, fields: Names | None) -> Batch:
    """Rows from `held_ids`, read as a sample is."""
    selection, flat = assembler.selection(fields), ids.ravel()
    batch = selection.batch(flat, assembler.reader.read(flat, selection.projection, verify=False))
    return batch if ids.ndim == 1 else reshaped(batch, ids.shape)


def get_windows(batcher: Batcher, ids: Int64s, request: Request) -> Batch:
    """The windows or n-step transitions that start at rows which `require_held` has passed."""
    reader, flat = batcher.assembler.reader, ids.ravel()
    _require(reader.files.state, flat, reader.held_ids(flat) == flat, _LOST)
    rows = np.flatnonzero(flat >= 0)
    serials, streams = serials_and_streams(flat[rows])
    choice = batcher.chooser.given(ids_at(streams, serials), request)
    if (batch := batcher.assembler.assemble(batcher.plan(request, choice))) is None:
        raise MissingRowError("a transition was evicted while it was being read")

    def spread(keys: trees.Keys, array: Array) -> Array:
        if len(rows) < len(flat):
            filler = None if array.dtype.hasobject else -1 * (keys[0] in ("_id", "_last_id"))
            whole = np.zeros((len(flat), *array.shape[1:]), array.dtype)
            if filler != 0:
                whole[...] = filler
            whole[rows], array = array, whole
        return array.reshape(ids.shape + array.shape[1:])

    return dict(trees.transform(batch, spread))


def _with_row_keys(assembler: Assembler, fields: Names | None) -> BatchFields:
    """A read of all the fields has what `extend` needs to copy the rows."""
    return assembler.selection(
        fields, ("_first", "_has_next", "_priority") if fields is None else ()
    )


def _require(state: State, ids: Int64s, is_fine: Bools, fault: str) -> None:
    if not is_fine.all():
        raise state.ids.missing(ids[np.argmin(is_fine)], fault)
