"""Putting rows in order of stream and age, through a temporary file, where they come otherwise."""

import itertools
import math
import tempfile
from collections import Counter
from collections.abc import Generator
from contextlib import closing

import numpy as np

from ...fields.schema import Field
from ..source import MemoryPlan, RowBatch, RowBatches, Source, spans

Placed = Generator[tuple[RowBatch, int], None, None]  # each batch, and its position in its stream


def in_turn(batches: RowBatches) -> Placed:
    """For streams that take turns, each with its own rows in order."""
    done: Counter[int] = Counter()
    with closing(batches):
        for batch in batches:
            yield batch, done[batch.stream]
            done[batch.stream] += len(batch.first)


def regrouped(placed: Placed, source: Source, plan: MemoryPlan) -> RowBatches:
    """The batches of `source`, from pieces that between them have each of its rows."""
    fields = [Field(leaf.shape, leaf.dtype) for leaf in source.schema.leaves]
    fields += [Field((), np.dtype(bool))] * 2
    fields += [] if source.alpha is None else [Field((), np.dtype(np.float32))]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in fields]
    starts = [0, *itertools.accumulate(source.lengths)]
    bases = [0, *itertools.accumulate(size * starts[-1] for size in sizes)]
    plan.require_disk(bases[-1], "the temporary file for reordering rows")
    with tempfile.TemporaryFile(dir=plan.spill_folder) as file:
        with closing(placed):
            for batch, position in placed:
                row = starts[batch.stream] + position
                given = [*batch.arrays, batch.first, batch.has_next, batch.priorities]
                for array, base, size in zip(given, bases, sizes, strict=False):
                    file.seek(base + row * size)
                    file.write(np.asarray(array).tobytes())
        row, leaves = 0, len(source.schema.leaves)
        for stream, length in enumerate(source.lengths):
            for count in spans(length, plan.batch_rows(source.schema)):
                arrays = []
                for (shape, dtype), base, size in zip(fields, bases, sizes, strict=False):
                    file.seek(base + row * size)
                    data = bytearray(count * size)
                    file.readinto(data)
                    arrays.append(np.ndarray((count, *shape), dtype, data))
                row += count
                yield RowBatch(stream, arrays[:leaves], *arrays[leaves:])
