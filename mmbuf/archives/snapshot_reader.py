"""Reading the export inside a pickled adapter, without running the pickle.

`docs/adapters/sb3.md` has the format, and `adapters/_sb3_snapshot.py` writes it.
"""

import itertools
import pickle
import tempfile
import zlib
from contextlib import ExitStack
from pathlib import Path

from ..errors import FormatError
from . import hdf5
from .export_reader import ExportSource
from .readers.common.opcodes import operations
from .readers.common.pickled import entries
from .readers.common.pickles import Made, Name, Pickle
from .readers.common.raw import in_file

_ROWS, _VERSION = Name("mmbuf.adapters._sb3_snapshot", "Incoming"), 1


def is_snapshot(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    return head.startswith(pickle.PROTO) and _ROWS.module.encode() in head


class SnapshotSource(ExportSource):
    def __init__(self, path: Path) -> None:
        with ExitStack() as stack:
            export = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "rows.h5"
            with hdf5.read_errors(path):
                _check(path)
                _extract(path, export)
            super().__init__(export)
            self.format, self._resources = "mmbuf snapshot", stack.pop_all()

    def close(self) -> None:
        self._resources.close()


def _check(path: Path) -> None:
    rows = (entries(Pickle(in_file(path)).load()) or {}).get("rows")
    if type(rows) is not Made or rows.maker != _ROWS:
        raise FormatError(f"{path} holds a buffer inside another object; pickle it on its own")
    if rows.arguments[0] > _VERSION:
        raise FormatError(f"{path} is a snapshot of version {rows.arguments[0]}; upgrade mmbuf")


def _extract(path: Path, export: Path) -> None:
    checksum = 0
    steps = itertools.dropwhile(lambda step: step[0] != pickle.REDUCE, operations(in_file(path), 0))
    with export.open("wb") as file:
        for code, piece in steps:
            if code not in (pickle.LONG4, pickle.LONG1, pickle.BININT, pickle.BININT2):
                continue
            if piece < 0:
                break
            data = piece.to_bytes((piece.bit_length() + 7) // 8, "little")[:-1]
            checksum = zlib.crc32(data, checksum)
            file.write(data)
    if piece != ~checksum:
        raise ValueError("its rows do not match their checksum")
