"""HDF5 datasets as columns, and their attributes as JSON values."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...fields import variable
from ...fields.schema import MAX_DEPTH, Field
from ..source import MemoryPlan
from . import hdf5, images, tables
from .columns import Column, Objects
from .hdf5_reader import ChunkReader, Pieces
from .listing import Listing, Workspace, counts_among, head, natural
from .varying import TEXT

# Episodes come as thousands of small datasets, which HDF5 reads in less time than planning takes.
_SMALL_BYTES = 1 << 15
MOST_ATTRIBUTE_ITEMS = 1024
_MEASURED_ROWS, _MEASURED_BYTES = 64, 1 << 20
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
        return np.asarray(self.h5[()]).item()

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
        if stored.shape is None or math.prod(stored.shape) > MOST_ATTRIBUTE_ITEMS:
            continue
        if h5py.check_string_dtype(stored.dtype) or stored.dtype.kind in "biuf":
            found[name] = as_json(node.attrs[name])
    return found


def as_json(value: Any) -> Any:
    """Of numbers or text, or an array of those."""
    if isinstance(value, np.ndarray | np.generic):
        value = (value.astype(float) if value.dtype.kind == "f" else value).tolist()
    if isinstance(value, list):
        return list(map(as_json, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def numbered(names: Iterable[str], prefix: str) -> list[str]:
    """The names that start with `prefix` and a number, in the order of their numbers."""
    return sorted(filter(re.compile(rf"{prefix}[0-9]").match, names), key=natural)


def readable(column: Column, plan: MemoryPlan | None = None, *, is_bgr: bool = False) -> Column:
    """The images in a column of any container, or HDF5's objects; any other column as it is."""
    column = images.as_files(column, plan, is_bgr=is_bgr)
    is_objects = column.dtype.hasobject and len(column.shape) < 2
    if isinstance(column, Hdf5Column) and is_objects and all(column.shape):
        if h5py.check_string_dtype(column.dtype):
            return _Hdf5Objects(column, column.h5.asstr("utf-8", "replace"), TEXT)
        dtype = h5py.check_vlen_dtype(column.dtype)
        if column.shape and isinstance(dtype, np.dtype) and dtype.kind in "biuf":
            return _Hdf5Objects(column, column.h5, Field((None,), dtype))
    return column


class _Hdf5Objects(Column):
    """Texts, or arrays of varying length. Only reading them tells how large they are."""

    def __init__(self, column: Column, rows: Any, field: Field) -> None:
        item_bytes, most, start, count = field.dtype.itemsize or 4, 1, 0, 1
        while start < column.rows:
            most = max(most, item_bytes * max(map(len, rows[start : start + count])))
            start += count
            count = max(1, min(2 * count, _MEASURED_ROWS, _MEASURED_BYTES // most))
        super().__init__(column.name, column.shape, Objects(field, most).dtype)
        self._rows = rows

    def item(self, plan: MemoryPlan | None = None) -> Any:
        return self._rows[0 if self.shape else ()]

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        for rows in self.steps(reader, start, stop):
            piece = self._rows[rows]
            # h5py gives a single row of an array as that array.
            yield piece if piece.dtype.hasobject else variable.column([piece.reshape(-1)])
