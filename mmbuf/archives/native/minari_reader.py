"""Reading back an export in the `minari` layout, with its streams, marks and settings."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ..containers import datasets, hdf5
from ..containers.columns import read_columns
from ..foreign.minari import main_file
from ..source import PLAIN, Accepts, MemoryPlan, RowBatch, RowBatches, spans
from .export_writer import FORMAT, Contents
from .minari_layout import PRIORITY, MinariLayout
from .minari_writer import ATTRIBUTE


def is_minari_export(path: Path) -> bool:
    """Once Minari has added episodes to it, it is an ordinary data set of Minari's."""
    return describe_minari(path) is not None


class MinariExportSource:
    format = "mmbuf export (minari)"

    def __init__(self, path: Path) -> None:
        self._path, description = main_file(path) or path, describe_minari(path) or {}
        with hdf5.read_errors(self._path):
            contents = Contents.read(description)
        self.schema, self.packing, self.lengths, self.capacity, self.alpha, *_ = contents
        self.attributes = dict(contents.attributes)
        self._layout = MinariLayout(self.schema, self.alpha is not None)

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        left = list(self.lengths)
        with datasets.opened(self._path, allow_external=False) as file:
            for number in range(len(file)):
                for batch in self._episode(file[f"episode_{number}"], plan):
                    left[batch.stream] -= len(batch.first)
                    yield batch
            if any(left):
                raise ValueError("its episodes are not those that its description gives")

    def close(self) -> None:
        """The file is open only while `batches` reads it."""

    def _episode(self, group: Any, plan: MemoryPlan) -> RowBatches:
        layout, leaves = self._layout, self.schema.leaves
        stream, is_first, has_next, is_cut_off = group.attrs["mmbuf"].tolist()
        rows, observed = int(group.attrs["total_steps"]), {layout.names[n] for n in layout.own}
        columns = {name: datasets.Dataset(group[name], name, False) for name in layout.datasets}
        for name, column in columns.items():
            shape, dtype = layout.datasets[name]
            expected = (rows + (name in observed), *shape), hdf5.stored_dtype(dtype)
            if (column.shape, column.dtype) != expected or hdf5.has_gaps(column.h5):
                raise ValueError(f"{group.name}/{name} is not as its description gives")
        with read_columns(list(columns.values()), plan) as opened:
            readers = dict(zip(columns, opened, strict=True))
            ahead = {name: readers[name].take(1) for name in observed}
            done = 0
            for count in spans(rows, plan.batch_rows(self.schema)):
                taken = {name: reader.take(count) for name, reader in readers.items()}
                first, going_on = np.zeros(count, bool), np.ones(count, bool)
                first[0], done = is_first and not done, done + count
                if done == rows:
                    going_on[-1] = has_next
                    taken["truncations"][-1] &= not is_cut_off
                arrays = []
                for number, (name, leaf) in enumerate(zip(layout.names, leaves, strict=True)):
                    array = taken[name]
                    if number in layout.own:
                        array = np.concatenate([ahead[name], array[:-1]], dtype=array.dtype)
                    if name in layout.texts:
                        array = np.char.decode(array, "utf-8").astype(leaf.dtype)
                    arrays.append(array.view(leaf.dtype))
                ahead = {name: taken[name][-1:].copy() for name in observed}
                yield RowBatch(stream, arrays, first, going_on, taken.get(PRIORITY))


def describe_minari(given: Path) -> dict[str, Any] | None:
    path = main_file(given) or given
    if not path.is_file() or not h5py.is_hdf5(path):
        return None
    with hdf5.read_errors(path), hdf5.open_file(path, "r") as file:
        if ATTRIBUTE not in file.attrs:
            return None
        description = FORMAT.loads(file.attrs[ATTRIBUTE], path)
        return description if description["episodes"] == len(file) else None
