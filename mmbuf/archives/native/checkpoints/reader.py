"""Reading a checkpoint: restoring it exactly, or as a source like any other."""

import itertools
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from ....errors import NotEnoughDataError, damaged
from ....fields.packing import Packing
from ....fields.values import Array
from ....storage.budget import Budget
from ....storage.files import state
from ....storage.files.locks import GATE, Locks
from ....storage.files.temporary import scratch_folder
from ....storage.kernels.tables import COMMITTED, DURABLE, RECLAIMED_BEFORE, RECOVERY_COUNT
from ....storage.store import Store
from ...containers import hdf5
from ...containers.hdf5_reader import RowReader, read_rows
from ...source import PLAIN, Accepts, MemoryPlan, Progress, RowBatches, Source, reported
from ..buffers import BufferSource, add_batch
from ..export_reader import ExportSource
from ..export_writer import ATTRIBUTE
from . import record as records
from .record import CheckpointRecord, Part, lengths_of, live_lengths

_PRIORITIES_BYTES = 16_000_000  # of which a reader gets two megabytes


class Checkpoint:
    """While it is open, a new checkpoint in its folder waits."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._locks = folder, Locks(folder / records.LOCK_NAME, writable=False)
        try:
            self._locks.wait(GATE, shared=True)
            self.record = CheckpointRecord.read(folder)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._locks.close()

    def suits(self, capacity: int | None, alpha: float | None, packing: Packing) -> bool:
        """Whether these settings are its own, or left out. The capacity may also be larger."""
        own, schema = self.record.settings, self.record.schema
        wanted = packing.over(own.packing)
        is_same = (wanted if schema is None else wanted.resolved(schema)) == own.packing
        return is_same and (capacity or own.capacity) >= own.capacity and alpha in (None, own.alpha)

    def require(self, part: Part) -> Path:
        path = self.folder / part.name
        if not path.is_file():
            raise damaged(self.folder, f"{part.name} is missing")
        if path.stat().st_size != part.size:
            raise damaged(path, f"it has {path.stat().st_size:,} bytes, not {part.size:,}")
        return path

    def part_batches(self, part: Part, plan: MemoryPlan) -> RowBatches:
        source = ExportSource(self.require(part))
        schema, found = self.record.schema, (source.name, source.lengths, source.schema.leaves)
        if (
            schema is None
            or found != (part.token, part.lengths, schema.leaves)
            or source.packing != self.record.settings.packing
        ):
            raise damaged(self.folder / part.name, "it is not of this checkpoint")
        yield from source.batches(plan)

    def priority_rows(self, part: Part, stack: ExitStack) -> RowReader:
        path = self.require(part)
        with hdf5.read_errors(path):
            file = stack.enter_context(hdf5.open_file(path, "r"))
            hdf5.check_links(file, path, allow_external=False)
            dataset = file["priorities"]
            hdf5.check_storage(dataset, allow_external=False)
            found = file.attrs[f"{ATTRIBUTE}_token"], list(dataset.shape), dataset.dtype
            if found != (str(part.token).encode(), part.lengths, "<f4") or hdf5.has_gaps(dataset):
                raise damaged(path, "it is not of this checkpoint")
            return stack.enter_context(
                read_rows([dataset], MemoryPlan(_PRIORITIES_BYTES, path.parent))
            )[0]

    def batches_by_age(self, plan: MemoryPlan) -> RowBatches:
        """The live rows, part after part. So each stream's are in order, but streams take turns."""
        record = self.record
        lengths = lengths_of(record.parts, len(record.ends))
        dead = lengths - live_lengths(lengths, record.ends - record.oldest)
        with ExitStack() as stack:
            priorities = record.priorities and self.priority_rows(record.priorities, stack)
            for part, skips in zip(record.parts, dead, strict=True):
                with closing(self.part_batches(part, plan)) as batches:
                    for batch in batches:
                        skip = min(int(skips[batch.stream]), count := len(batch.first))
                        skips[batch.stream] -= skip
                        batch = batch.slice(skip, count)
                        if priorities is not None and record.priorities is not None:
                            with hdf5.read_errors(self.folder / record.priorities.name):
                                batch = batch._replace(priorities=priorities.take(count - skip))
                        if skip < count:
                            yield batch

    def restore(
        self,
        folder: Path,
        budget: Budget,
        plan: MemoryPlan,
        progress: Progress | None = None,
        capacity: int | None = None,
    ) -> None:
        """Into a buffer with the same ids, random state and attributes, and a new lineage."""
        record, settings = self.record, self.record.settings
        for part in record.files:
            self.require(part)
        new = replace(settings, lineage=uuid.uuid4().hex, ancestors=settings.ancestry)
        new = replace(new, capacity=capacity or settings.capacity)
        with closing(Store(folder, replace(budget, maps=False), writable=True, new=new)) as store:
            counters, streams = store.state.counters, np.arange(settings.streams)
            store.state.header[state.SEEDED : state.TABLES] = record.header[
                state.SEEDED : state.TABLES
            ]
            if record.attributes:
                store.set_attributes(record.attributes)
            if (writer := store.set_schema(record.schema)) is None:
                return
            counters[:, [COMMITTED, DURABLE, RECLAIMED_BEFORE]] = record.oldest[:, np.newaxis]
            store.state.mark_closed(streams)
            writer.claim(streams)
            total = int((record.ends - record.oldest).sum())
            with closing(self.batches_by_age(plan)) as batches:
                for batch in reported(batches, total, progress):
                    assert batch.recovery_counts is not None
                    for start, stop in _runs(batch.recovery_counts):
                        counters[batch.stream, RECOVERY_COUNT] = batch.recovery_counts[start]
                        add_batch(writer, batch.slice(start, stop))
            counters[:, RECOVERY_COUNT] = record.recovery_counts


def _runs(values: Array) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(
        [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    )


class CheckpointSource(Source):
    format = "mmbuf checkpoint"

    def __init__(self, folder: Path, budget: Budget) -> None:
        self._checkpoint, self._budget = Checkpoint(folder), budget
        self.record = record = self._checkpoint.record
        if record.schema is None:
            self.close()
            raise NotEnoughDataError(f"the checkpoint in {folder} is empty, and has no schema")
        self.schema, self.packing = record.schema, record.settings.packing
        self.lengths: list[int] = (record.ends - record.oldest).tolist()
        self.capacity: int | None = record.settings.capacity
        self.alpha = record.settings.alpha
        self.attributes = record.attributes

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        if len(self.lengths) == 1 or len(self.record.parts) <= 1:
            yield from self._checkpoint.batches_by_age(plan)
            return
        # Each stream is spread over the parts, and only a buffer can give them one at a time.
        with scratch_folder(plan.spill_folder) as folder:
            self._checkpoint.restore(folder, self._budget, plan)
            with closing(BufferSource(folder, self._budget)) as source:
                yield from source.batches(plan)

    def close(self) -> None:
        self._checkpoint.close()
