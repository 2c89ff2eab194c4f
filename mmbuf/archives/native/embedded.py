"""A file as integers inside a pickle. `docs/format.md` has the format.

Pickle's memo keeps every `bytes` object alive until the end, but no integer.
"""

import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...errors import FormatError, disk_errors
from ...storage.files.temporary import remove_temporary, temporary_folder

VERSION = 1
# The classes that pickles name for it, as (module, name): today's, and that of format 1.
MODULE = "mmbuf.adapters.common"
CLASSES = ((MODULE, "EmbeddedFile"), ("mmbuf.adapters._parcel", "Parcel"))
FILE_NAME = "snapshot.h5"
_PIECE_BYTES = 1000  # Unpickling holds a thousand pieces at a time.


def pieces_of(path: Path) -> Iterator[int]:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            checksum = zlib.crc32(piece, checksum)
            yield int.from_bytes(piece + b"\1", "little")  # The 1 keeps the final zeros.
    yield ~checksum


class Unpacker:
    """Puts the pieces together in a temporary folder, which lasts until `close`."""

    def __init__(self, version: int) -> None:
        if version > VERSION:
            raise FormatError(
                f"the snapshot has version {version}, and this mmbuf reads up to version "
                f"{VERSION}; upgrade mmbuf"
            )
        folder = temporary_folder()
        self._file, self._checksum, self._is_whole = folder / FILE_NAME, 0, False
        self.close = weakref.finalize(self, remove_temporary, folder)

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
        if not self._is_whole:
            raise FormatError("the snapshot is damaged: its rows do not match their checksum")
        return self._file
