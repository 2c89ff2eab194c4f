"""A buffer's folder as a source and as a target."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ...arguments import PathArgument, absolute
from ...buffer import ReplayBuffer
from ...errors import NotEnoughDataError
from ...fields.schema import Schema
from ...fields.values import Array, Int64s
from ...storage.budget import Budget
from ...storage.format.ids import ids_of
from ...storage.format.manifest import Manifest
from ...storage.kernels.tables import FIRST, NO_NEXT, RECOVERY_MASK, RECOVERY_SHIFT, STREAM_SHIFT
from ...storage.read.reader import Projection, Reader
from ...storage.read.runs import read_run
from ...storage.store import Store
from ...storage.write.writer import Writer
from ..source import Indexed, MemoryPlan, RowBatch, RowBatches, working_bytes

Origin = ReplayBuffer | PathArgument


def locate(source: Origin, memory: int | str | None) -> tuple[Path, Budget, int]:
    """The source's path, the budget, and the bytes of it that are free to work in."""
    if isinstance(source, ReplayBuffer):
        store = source._handle.store
        store.require_in_place()
        own = store.budget
        if memory == "auto":
            return source.path, own, own.work
        source = source.path
    budget = Budget.parse(memory)
    return absolute(source), budget, working_bytes(budget)


class BufferSource:
    """The rows that a buffer held when this was made. It maps nothing, and verifies every row.

    Until it is closed, writers reuse no space.
    """

    format = "mmbuf buffer"

    def __init__(self, folder: Path, budget: Budget) -> None:
        self._store = Store(folder, Budget(budget.total, maps=False), writable=False)
        if self._store.reader is None:
            self.close()
            raise NotEnoughDataError(f"the buffer in {folder} is empty, and has no schema yet")
        self._reader = self._store.reader
        self._store.locks.lease()
        self.oldest, self.ends = self._store.state.bounds()
        self.schema, self.packing = self._reader.layout.schema, self._reader.layout.packing
        self.lengths: list[int] = (self.ends - self.oldest).tolist()
        self.capacity: int | None = self._store.manifest.capacity
        self.alpha = self._store.manifest.alpha
        self.is_indexed = False  # whether to give paired and stacked leaves as `Indexed`

    def slabs(self, room: MemoryPlan) -> RowBatches:
        read = indexed_slabs if self.is_indexed else _plain_slabs
        with self._store.locks.blaming_suspension():
            for stream, end in enumerate(self.ends.tolist()):
                yield from read(self._reader, stream, range(self.oldest[stream], end), room)

    def close(self) -> None:
        self._store.close()


def _plain_slabs(reader: Reader, stream: int, rows: range, room: MemoryPlan) -> RowBatches:
    schema = reader.layout.schema
    columns = Projection(reader.layout, range(len(schema.leaves)), priorities=True, flags=True)
    for start in rows[:: room.slab_rows(schema)]:
        ids = ids_of(stream, start, min(start + room.slab_rows(schema), rows.stop))
        arrays = reader.read(ids, columns)
        yield _slab(ids, arrays[: len(schema.leaves)], arrays[len(schema.leaves) :])


def indexed_slabs(reader: Reader, stream: int, rows: range, room: MemoryPlan) -> RowBatches:
    """Slabs in which no stack is put together, which makes an export of them far faster."""
    layout, start = reader.layout, rows.start
    framed = {number: location for number, location in layout.locations.items() if location.log}
    others = [number for number in range(len(layout.encodings)) if number not in framed]
    columns = Projection(layout, others, priorities=True, flags=True, steps=True)
    row_bytes = sum(log.frame_bytes + 64 for log in layout.logs)
    row_bytes += sum(
        layout.encodings[number].leaf.nbytes
        for number, location in layout.locations.items()
        if layout.logs[location.log].parts == 1
    )
    while start < rows.stop:
        ids = ids_of(stream, start, min(start + max(1, room.slab_bytes // row_bytes), rows.stop))
        run = read_run(reader, ids, columns, room.slab_bytes)
        arrays: dict[int, Any] = dict(zip(others, run.arrays, strict=False))
        for number, location in framed.items():
            form, (records, starts) = layout.encodings[number], run.frames[location.log]
            frames = records[:, location.offset : location.offset + form.frame_bytes].view(
                form.dtype
            )
            frames = frames.reshape(len(frames), *form.frame_shape)
            is_whole = layout.logs[location.log].parts == 1
            arrays[number] = (
                form.decode(frames) if is_whole else Indexed(frames, starts[location.part])
            )
        yield _slab(run.ids, [arrays[n] for n in sorted(arrays)], run.arrays[len(others) :])
        start += len(run.ids)


def _slab(ids: Int64s, arrays: list[Any], marks: list[Array]) -> RowBatch:
    priorities = abs(marks[0]["priority"]) if len(marks) > 1 else None
    first, has_next = marks[-1] & FIRST != 0, marks[-1] & NO_NEXT == 0
    recovery_counts = (ids >> RECOVERY_SHIFT & RECOVERY_MASK).astype(np.uint8)
    return RowBatch(
        int(ids[0] >> STREAM_SHIFT), arrays, first, has_next, priorities, recovery_counts
    )


def write_buffer(
    slabs: Iterable[RowBatch], schema: Schema, folder: Path, manifest: Manifest, budget: Budget
) -> None:
    store = Store(folder, Budget(budget.total, maps=False), writable=True, new=manifest)
    try:
        writer = store.set_schema(schema)
        assert writer is not None
        for slab in slabs:
            add_slab(writer, slab)
    finally:
        store.close()


def add_slab(writer: Writer, slab: RowBatch) -> None:
    writer.add_arrays(slab.stream, slab.arrays, slab.first, slab.has_next, slab.priorities)
