"""The buffer's `.npy` files, whose headers are padded to a page."""

import math
import mmap
import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import FormatError
from . import system
from .kernels.tables import HEADER_BYTES


def header(descr: str, shape: tuple[int, ...]) -> bytes:
    text = repr({"descr": descr, "fortran_order": False, "shape": shape})
    lead = b"\x93NUMPY\x01\x00" + struct.pack("<H", HEADER_BYTES - 10)
    return (lead + text.encode()).ljust(HEADER_BYTES - 1) + b"\n"


def damaged(path: Path, why: str) -> FormatError:
    return FormatError(f"{path} is damaged: {why}")


class MappedArray:
    """A file of fixed size that every handle maps whole, and so shares."""

    def __init__(self, path: Path, descr: str, shape: tuple[int, ...], writable: bool) -> None:
        size = _file_size(descr, shape)
        try:
            self._file = path.open("r+b" if writable else "rb", buffering=0)
        except FileNotFoundError:
            raise damaged(path.parent, f"{path.name} is missing") from None
        try:
            descriptor = self._file.fileno()
            if os.fstat(descriptor).st_size != size:
                raise damaged(path, f"it should have {size:,} bytes")
            if self._file.read(HEADER_BYTES) != header(descr, shape):
                raise damaged(path, "its header does not match the buffer's settings")
            if writable:  # A copy of the folder may have made it sparse.
                system.reserve(descriptor, 0, size)
            access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
            memory = mmap.mmap(descriptor, size, access=access)
        except BaseException:
            self._file.close()
            raise
        # The map lasts as long as any view of it, so no view can outlive its memory.
        self.array: NDArray[Any] = np.frombuffer(memory, descr, offset=HEADER_BYTES).reshape(shape)

    @staticmethod
    def create(path: Path, descr: str, shape: tuple[int, ...]) -> None:
        """Write a durable array of zeros."""
        with path.open("wb") as file:
            file.write(header(descr, shape))
            file.flush()
            system.reserve(file.fileno(), 0, _file_size(descr, shape))
            system.sync(file.fileno())

    def sync(self) -> None:
        system.sync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """A view that has the same Numba type for readers and writers, and so the same kernel."""
    view = array.view()
    view.flags.writeable = False
    return view


def _file_size(descr: str, shape: tuple[int, ...]) -> int:
    return HEADER_BYTES + math.prod(shape) * np.dtype(descr).itemsize
