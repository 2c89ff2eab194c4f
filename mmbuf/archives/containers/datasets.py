"""HDF5 datasets as columns, with text decoded to rows of a fixed size."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...fields.schema import MAX_DEPTH
from ..source import MemoryPlan
from . import hdf5, images, tables
from .columns import Column
from .hdf5_reader import ChunkReader, Pieces
from .listing import Listing, Workspace, counts_among, head, natural

# Episodes come as thousands of small datasets, which HDF5 reads in less time than planning takes.
_SMALL_BYTES = 1 << 15
_TEXT_ROWS = 256
_MOST_ATTRIBUTE_ITEMS = 1024
_OBJECT_ROWS = 8  # that are read at a time, since each may be a whole image


class Hdf5Column(Column):
    def __init__(self, dataset: Any, name: str, allow_external: bool) -> None:
        hdf5.check_storage(dataset, allow_external)
        dtype, shape = dataset.dtype, dataset.shape or ()
        super().__init__(name, shape + dtype.shape, dtype.base)
        self.h5 = dataset
        size = max(math.prod(shape), math.prod(dataset.chunks or ())) * dtype.itemsize
        if size > _SMALL_BYTES and not dtype.hasobject:
            self.dataset = dataset

    def item(self, plan: MemoryPlan | None = None) -> Any:
        return self.h5[()].item()

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        if self.dtype.hasobject:
            for at in range(start, stop, _OBJECT_ROWS):
                yield self.h5[at : min(at + _OBJECT_ROWS, stop)]
        elif self.dataset is None:
            yield self.h5[start:stop]
        else:
            yield from reader.pieces(self.dataset, start, stop)


def list_arrays(path: Path, workspace: Workspace) -> Listing | None:
    if not (head(path) and h5py.is_hdf5(path)):
        return None
    allow_external = workspace.options.allow_external
    file = workspace.resources.enter_context(opened(path, allow_external))
    counts = counts_among(attributes := attributes_in(file))
    attributes = {name: value for name, value in attributes.items() if name not in counts}
    found = tables.unfolded(datasets_in(file, allow_external), workspace)
    return Listing("HDF5", counts | found, attributes)


@contextmanager
def opened(path: Path, allow_external: bool) -> Iterator[Any]:
    with hdf5.read_errors(path), hdf5.open_file(path, "r") as file:
        hdf5.cache_names(file)
        hdf5.check_links(file, path, allow_external)
        yield file


def datasets_in(node: Any, allow_external: bool, name: str = "", depth: int = 0) -> Any:
    """The tree of columns at `node`, with names that start from there."""
    if isinstance(node, h5py.Dataset):
        return Hdf5Column(node, name, allow_external)
    if not isinstance(node, h5py.Group):
        return Column(name)
    if depth >= MAX_DEPTH:
        raise ValueError(f"{node.name} is nested too deep")
    return {
        key: datasets_in(node[key], allow_external, f"{name}/{key}".lstrip("/"), depth + 1)
        for key in node
    }


def attributes_in(node: Any) -> dict[str, Any]:
    """Those of a group that are text or a few numbers, as JSON values."""
    found = {}
    for name in node.attrs:
        stored = node.attrs.get_id(name)
        if stored.shape is None or math.prod(stored.shape) > _MOST_ATTRIBUTE_ITEMS:
            continue
        if h5py.check_string_dtype(stored.dtype) or stored.dtype.kind in "biuf":
            value = np.asarray(node.attrs[name])
            value = np.char.decode(value, "utf-8", "replace") if value.dtype.kind == "S" else value
            found[name] = value.tolist()
    return found


def numbered(names: Iterable[str], prefix: str) -> list[str]:
    """The names that start with `prefix` and a number, in the order of their numbers."""
    return sorted(filter(re.compile(rf"{prefix}[0-9]").match, names), key=natural)


def decoded(column: Column, plan: MemoryPlan | None = None, *, is_bgr: bool = False) -> Column:
    """The frames in a column of any container, or HDF5's text; any other column as it is."""
    column = images.decoded(column, plan, is_bgr=is_bgr)
    if isinstance(column, Hdf5Column) and column.dtype.hasobject and len(column.shape) == 1:
        return (
            _TextColumn(column) if column.rows and h5py.check_string_dtype(column.dtype) else column
        )
    return column


class _TextColumn(Column):
    """As wide as the longest row."""

    def __init__(self, column: Hdf5Column) -> None:
        self._texts = column.h5.asstr("utf-8")
        starts = range(0, column.rows, _TEXT_ROWS)
        width = max(len(text) for at in starts for text in self._texts[at : at + _TEXT_ROWS])
        super().__init__(column.name, column.shape, np.dtype(f"<U{max(1, width)}"))

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        for rows in self.steps(reader, start, stop):
            yield self._texts[rows].astype(self.dtype)
