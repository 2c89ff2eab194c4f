"""Reading the export inside a pickled adapter, without running the pickle."""

import itertools
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from ...errors import FormatError
from ...storage.files.temporary import temporary_folder
from ..containers import hdf5
from ..containers.opcodes import operations
from ..containers.pickled import entries
from ..containers.pickles import Made, Name, Pickle
from ..containers.raw import in_file
from .embedded import Unpacker
from .export_reader import ExportSource, is_export

_PARCEL = Name("mmbuf.adapters._parcel", "Parcel")
_INTEGERS = (pickle.LONG4, pickle.LONG1, pickle.BININT, pickle.BININT2)


def is_snapshot(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    return head.startswith(pickle.PROTO) and _PARCEL.module.encode() in head


class SnapshotSource(ExportSource):
    def __init__(self, path: Path) -> None:
        with ExitStack() as stack:
            with hdf5.read_errors(path):
                parcel = stack.enter_context(closing(Unpacker(_version(path), temporary_folder)))
                parcel.extend(_pieces(path))
            if not is_export(parcel.file()):
                raise FormatError(f"{path} is a snapshot of an empty buffer")
            super().__init__(parcel.file())
            self.format, self._resources = "mmbuf snapshot", stack.pop_all()

    def close(self) -> None:
        self._resources.close()


def _version(path: Path) -> int:
    rows = (entries(Pickle(in_file(path)).load()) or {}).get("rows")
    if type(rows) is not Made or rows.maker != _PARCEL:
        raise FormatError(f"{path} holds a buffer inside another object; pickle it on its own")
    return int(rows.arguments[0])


def _pieces(path: Path) -> Iterator[int]:
    steps = itertools.dropwhile(lambda step: step[0] != pickle.REDUCE, operations(in_file(path), 0))
    return (piece for code, piece in steps if code in _INTEGERS)
