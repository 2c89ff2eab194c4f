"""A buffer's folder as a source and as a target."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from ...arguments import PathArgument, absolute
from ...buffer import ReplayBuffer
from ...errors import NotEnoughDataError
from ...fields.values import Array, Int64s
from ...storage.budget import Budget
from ...storage.format.ids import ids_of
from ...storage.format.manifest import Manifest
from ...storage.kernels.tables import FIRST, NO_NEXT, RECOVERY_MASK, RECOVERY_SHIFT
from ...storage.read.reader import Projection, Reader
from ...storage.read.runs import read_run
from ...storage.store import Store
from ...storage.write.writer import Writer
from ..source import (
    PLAIN,
    Accepts,
    Indexed,
    MemoryPlan,
    RowBatch,
    RowBatches,
    Source,
    working_bytes,
)
from .export_writer import Contents

Origin = ReplayBuffer | PathArgument


def path_and_budget(source: Origin, memory: int | str | None) -> tuple[Path, Budget, int]:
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


class BufferSource(Source):
    """The rows that a buffer held when this was made. It maps nothing, and verifies every row.

    Until it is closed, writers reuse no space.
    """

    format = "mmbuf buffer"

    def __init__(self, folder: Path, budget: Budget) -> None:
        self._store = Store(folder, Budget(budget.total, maps=False), writable=False)
        try:
            if self._store.reader is None:
                raise NotEnoughDataError(f"the buffer in {folder} is empty, and has no schema yet")
            self._reader, self.attributes = self._store.reader, self._store.attributes()
            self._store.locks.lease()
        except BaseException:
            self.close()
            raise
        self._oldest, self._ends = self._store.state.bounds()
        self.lengths = (self._ends - self._oldest).tolist()
        self.schema, self.packing = self._reader.layout.schema, self._reader.layout.packing
        self.capacity, self.alpha = self._store.manifest.capacity, self._store.manifest.alpha

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        read = indexed_batches if accepts.indexed else _plain_batches
        with self._store.locks.blaming_suspension():
            for stream, end in enumerate(self._ends.tolist()):
                yield from read(self._reader, stream, range(self._oldest[stream], end), plan)

    def close(self) -> None:
        self._store.close()


def _plain_batches(reader: Reader, stream: int, rows: range, plan: MemoryPlan) -> RowBatches:
    schema = reader.layout.schema
    columns = Projection(reader.layout, range(len(schema.leaves)), priorities=True, flags=True)
    for start in rows[:: plan.batch_rows(schema)]:
        ids = ids_of(stream, start, min(start + plan.batch_rows(schema), rows.stop))
        arrays = reader.read(ids, columns)
        yield _batch(stream, ids, arrays[: len(schema.leaves)], arrays[len(schema.leaves) :])


def indexed_batches(reader: Reader, stream: int, rows: range, plan: MemoryPlan) -> RowBatches:
    """Batches in which no stack is put together, which makes an export of them far faster."""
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
        ids = ids_of(stream, start, min(start + max(1, plan.batch_bytes // row_bytes), rows.stop))
        run = read_run(reader, ids, columns, plan.batch_bytes)
        arrays: dict[int, Any] = dict(zip(others, run.arrays, strict=False))
        for number, location in framed.items():
            encoding, (records, starts) = layout.encodings[number], run.frames[location.log]
            stored = records[:, location.offset : location.offset + encoding.frame_bytes]
            frames = stored.view(encoding.dtype).reshape(len(stored), *encoding.frame_shape)
            is_whole = layout.logs[location.log].parts == 1
            arrays[number] = (
                encoding.decode(frames) if is_whole else Indexed(frames, starts[location.part])
            )
        ordered = [arrays[number] for number in sorted(arrays)]
        yield _batch(stream, run.ids, ordered, run.arrays[len(others) :])
        start += len(run.ids)


def _batch(stream: int, ids: Int64s, arrays: list[Any], others: list[Array]) -> RowBatch:
    """`others` are the stored priorities, if there are any, and the row flags."""
    priorities = abs(others[0]["priority"]) if len(others) > 1 else None
    first, has_next = others[-1] & FIRST != 0, others[-1] & NO_NEXT == 0
    recovery_counts = (ids >> RECOVERY_SHIFT & RECOVERY_MASK).astype(np.uint8)
    return RowBatch(stream, arrays, first, has_next, priorities, recovery_counts)


def write_buffer(
    batches: Iterable[RowBatch], contents: Contents, folder: Path, budget: Budget
) -> None:
    assert contents.capacity is not None
    settings = contents.capacity, len(contents.lengths), contents.alpha, contents.packing
    new = Manifest(*settings, ancestors=contents.ancestry)
    with closing(Store(folder, Budget(budget.total, maps=False), writable=True, new=new)) as store:
        if contents.attributes:
            store.set_attributes(contents.attributes)
        writer = store.set_schema(contents.schema)
        assert writer is not None
        for batch in batches:
            add_batch(writer, batch)


def add_batch(writer: Writer, batch: RowBatch) -> None:
    writer.add_arrays(batch.stream, batch.arrays, batch.first, batch.has_next, batch.priorities)
