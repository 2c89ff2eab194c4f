"""A first look at a file, which every reader shares in deciding whether the file is its own."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py

from ..foreign.common.runs import Request
from . import datasets, npy
from .columns import Tree
from .pickles import Pickle
from .raw import in_file


class Probe:
    """Each property is None unless the path is a file of that kind."""

    def __init__(self, request: Request, resources: ExitStack) -> None:
        self._path, self._request, self._resources = request.path, request, resources
        self.head = head(self._path)

    @cached_property
    def hdf5(self) -> Any:
        if not (self.head and h5py.is_hdf5(self._path)):
            return None
        opening = datasets.opened(self._path, self._request.allow_external)
        return self._resources.enter_context(opening)

    @cached_property
    def npz(self) -> Tree | None:
        return npy.members(self._path) if self.head.startswith(b"PK") else None

    @cached_property
    def pickled(self) -> Any:
        is_pickle = self.head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
        return Pickle(in_file(self._path)).load() if is_pickle else None

    def has(self, *names: str) -> bool:
        """Whether it is an HDF5 file with all of these."""
        return self.hdf5 is not None and all(name in self.hdf5 for name in names)


def head(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(8)
