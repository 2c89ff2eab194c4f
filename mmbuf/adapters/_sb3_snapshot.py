"""A buffer's rows inside a pickle, in bounded memory. `docs/adapters/sb3.md` has the format.

The rows travel as a compact export, cut into integers: pickle's memo keeps every `bytes` object
alive until the end, but no integer.
"""

import itertools
import re
import shutil
import sys
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from .. import ReplayBuffer, convert, export_hdf5
from ..errors import BusyError, ExistsError, FormatError, disk_errors
from ._backing import temporary_folder

VERSION = 1
_PIECE_BYTES = 1000  # Unpickling holds a thousand pieces at a time.


class Outgoing:
    """Unpickles as an `Incoming`."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return Incoming, (VERSION,), None, self._pieces()

    def _pieces(self) -> Iterator[int]:
        folder, checksum = _scratch_beside(self._buffer.path), 0
        try:
            export_hdf5(self._buffer, folder / "rows.h5", layout="compact")
            with (folder / "rows.h5").open("rb") as file:
                while piece := file.read(_PIECE_BYTES):
                    checksum = zlib.crc32(piece, checksum)
                    yield int.from_bytes(piece + b"\1", "little")
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        yield ~checksum


class Incoming:
    """Pickles name this class, so it must stay where it is, and read every earlier version."""

    def __init__(self, version: int) -> None:
        if version > VERSION:
            raise FormatError(
                f"the snapshot has version {version}, and this mmbuf reads up to version "
                f"{VERSION}; upgrade mmbuf"
            )
        self.model = _loading_model()
        self.replaced = getattr(self.model, "replay_buffer", None)
        folder = _scratch_beside(getattr(self.replaced, "_path", None))
        self._file, self._checksum, self._is_whole = folder / "rows.h5", 0, False
        self.discard = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)

    def append(self, piece: int) -> None:
        self.extend([piece])

    def extend(self, pieces: Iterable[int]) -> None:
        with disk_errors(self._file), self._file.open("ab") as file:
            for piece in pieces:
                self._is_whole = piece == ~self._checksum
                if piece > 0:
                    data = piece.to_bytes((piece.bit_length() + 7) // 8, "little")[:-1]
                    self._checksum = zlib.crc32(data, self._checksum)
                    file.write(data)

    def unpack(self, path: Path | None, options: dict[str, Any]) -> Path:
        """Make a buffer at `path`, or beside it if that is taken, or else a temporary one."""
        if not self._is_whole:
            raise FormatError("the snapshot is damaged: its rows do not match their checksum")
        if path is None:
            return self._unpack_temporary(options)
        with suppress(OSError):
            path.resolve().rmdir()  # which removes only an empty folder
        name, folder, numbers = re.sub(r"\.restored-\d+$", "", path.name), path, itertools.count(1)
        while True:
            if not folder.exists():
                with suppress(ExistsError, BusyError):  # Another process came first.
                    convert(self._file, folder, **options)
                    return folder
            folder = path.with_name(f"{name}.restored-{next(numbers)}")

    def _unpack_temporary(self, options: dict[str, Any]) -> Path:
        folder = temporary_folder()
        try:
            convert(self._file, folder, overwrite=True, **options)
            folder.chmod(0o700)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return folder


def _loading_model() -> Any:
    """The model whose `load_replay_buffer` is running, if any.

    That method tells the new buffer nothing, and only the model knows where rows belong now: the
    folder that they were saved from may be in use, or on another machine.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "load_replay_buffer":
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("self")


def _scratch_beside(path: Path | None) -> Path:
    """The disk that has room for the buffer is the likeliest to have room for its export."""
    if path is not None:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=f"{path.name}.snapshot-", dir=path.parent))
    return temporary_folder()
