"""A file inside a pickle, in bounded memory. `docs/format.md` has the format.

The file is cut into integers: pickle's memo keeps every `bytes` object alive until the end, but no
integer.
"""

import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import FormatError, disk_errors
from ._backing import temporary_folder
from ._callers import loading_model

VERSION = 1
_PIECE_BYTES = 1000  # Unpickling holds a thousand pieces at a time.
_NAME = "snapshot.h5"


class Outgoing:
    """Unpickles as a `Parcel` of the file that `write` makes, which it does beside `home`."""

    def __init__(self, write: Callable[[Path], None], home: Path) -> None:
        self._write, self._home = write, home

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (VERSION,), None, self._pieces()

    def _pieces(self) -> Iterator[int]:
        folder, checksum = _scratch_beside(self._home), 0
        try:
            self._write(folder / _NAME)
            with (folder / _NAME).open("rb") as file:
                while piece := file.read(_PIECE_BYTES):
                    checksum = zlib.crc32(piece, checksum)
                    yield int.from_bytes(piece + b"\1", "little")  # The 1 keeps the final zeros.
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        yield ~checksum


class Parcel:
    """Pickles name this class, so it must stay where it is, and read every earlier version."""

    def __init__(self, version: int) -> None:
        if version > VERSION:
            raise FormatError(
                f"the snapshot has version {version}, and this mmbuf reads up to version "
                f"{VERSION}; upgrade mmbuf"
            )
        replaced = getattr(loading_model(), "replay_buffer", None)
        folder = _scratch_beside(getattr(replaced, "_path", None))
        self._file, self._checksum, self._is_whole = folder / _NAME, 0, False
        self.close = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)

    def append(self, piece: int) -> None:
        self.extend([piece])

    def extend(self, pieces: Iterable[int]) -> None:
        with disk_errors(self._file), self._file.open("ab") as file:
            for piece in pieces:
                self._is_whole = piece == ~self._checksum
                if piece < 0:
                    break
                data = piece.to_bytes((piece.bit_length() + 7) // 8, "little")[:-1]
                self._checksum = zlib.crc32(data, self._checksum)
                file.write(data)

    def file(self) -> Path:
        """It lasts until `close`."""
        if not self._is_whole:
            raise FormatError("the snapshot is damaged: its rows do not match their checksum")
        return self._file


def _scratch_beside(path: Path | None) -> Path:
    """The disk that has room for the buffer is the likeliest to have room for its export."""
    if path is not None:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=f"{path.name}.snapshot-", dir=path.parent))
    return temporary_folder()
