"""HDF5 datasets as columns."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from ...fields.schema import MAX_DEPTH
from . import hdf5
from .columns import Column
from .hdf5_reader import ChunkReader, Pieces

# Episodes come as thousands of small datasets, which HDF5 reads in less time than planning takes.
_SMALL_BYTES = 1 << 15


class Dataset(Column):
    def __init__(self, dataset: Any, name: str, allow_external: bool) -> None:
        hdf5.check_storage(dataset, allow_external)
        dtype, shape = dataset.dtype, dataset.shape or ()
        super().__init__(name, shape + dtype.shape, dtype.base)
        self.h5 = dataset
        if max(math.prod(shape), math.prod(dataset.chunks or ())) * dtype.itemsize > _SMALL_BYTES:
            self.dataset = dataset

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        if self.dataset is None:
            yield self.h5[start:stop]
        else:
            yield from reader.pieces(self.dataset, start, stop)


@contextmanager
def opened(path: Path, allow_external: bool) -> Iterator[Any]:
    with hdf5.read_errors(path), hdf5.open_file(path, "r") as file:
        hdf5.cache_names(file)
        hdf5.check_links(file, path, allow_external)
        yield file


def datasets_in(node: Any, allow_external: bool, name: str = "", depth: int = 0) -> Any:
    """The tree of columns at `node`, with names that start from there."""
    if isinstance(node, h5py.Dataset):
        return Dataset(node, name, allow_external)
    if not isinstance(node, h5py.Group):
        return Column(name)
    if depth >= MAX_DEPTH:
        raise ValueError(f"{node.name} is nested too deep")
    return {
        key: datasets_in(node[key], allow_external, f"{name}/{key}".lstrip("/"), depth + 1)
        for key in node
    }


def numbered(names: Iterable[str], prefix: str) -> list[str]:
    """The names that are `prefix` and a number, in the order of their numbers."""
    pattern = re.compile(rf"{prefix}\d+", re.ASCII)
    return sorted(filter(pattern.fullmatch, names), key=lambda name: int(name[len(prefix) :]))
