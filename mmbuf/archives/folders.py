"""A buffer's folder as a source and as a target."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ..errors import NotEnoughDataError
from ..sampling.priorities import encode
from ..schema import Schema
from ..steps import staged_flags
from ..storage.budget import Budget
from ..storage.kernels.tables import FIRST, NO_NEXT
from ..storage.manifest import Manifest
from ..storage.reader import Columns, ids_of
from ..storage.store import Store
from .source import Room, Slab, Slabs


class BufferSource:
    """The rows that a buffer held when this was made. It maps nothing, and verifies every row."""

    format = "mmbuf buffer"

    def __init__(self, folder: Path, budget: Budget) -> None:
        self._store = Store(folder, Budget(budget.total, maps=False), writable=False)
        if self._store.reader is None:
            self.close()
            raise NotEnoughDataError(f"the buffer in {folder} is empty, and has no schema yet")
        self._reader = self._store.reader
        self._oldest, self._ends = self._store.state.bounds()
        self.schema = self._reader.layout.schema
        self.lengths: list[int] = (self._ends - self._oldest).tolist()
        self.capacity: int | None = self._store.manifest.capacity
        self.alpha = self._store.manifest.alpha

    def slabs(self, room: Room) -> Slabs:
        columns = Columns(
            self._reader.layout, range(len(self.schema.leaves)), priorities=True, flags=True
        )
        most = room.slab_rows(self.schema)
        for stream, end in enumerate(self._ends.tolist()):
            for start in range(self._oldest[stream], end, most):
                ids = ids_of(stream, start, min(start + most, end))
                *arrays, flags = self._reader.read(ids, columns)
                priorities = None if self.alpha is None else arrays.pop()["priority"].copy()
                yield Slab(stream, arrays, flags & FIRST != 0, flags & NO_NEXT == 0, priorities)

    def close(self) -> None:
        self._store.close()


def write_buffer(
    slabs: Iterable[Slab], schema: Schema, folder: Path, manifest: Manifest, budget: Budget
) -> None:
    store = Store(folder, Budget(budget.total, maps=False), writable=True, new=manifest)
    try:
        writer = store.set_schema(manifest.with_schema(schema))
        for slab in slabs:
            flags = staged_flags(slab.first.shape, slab.first, slab.has_next)
            priorities = np.ones(len(flags)) if slab.priorities is None else slab.priorities
            records = encode(priorities.astype(np.float64), manifest.alpha or 0)
            writer.add_rows(slab.arrays, flags, records, slab.stream)
    finally:
        store.close()
