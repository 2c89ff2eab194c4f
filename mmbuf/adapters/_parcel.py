"""A snapshot's way into a pickle and out of it, in bounded memory."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..archives.native.embedded import FILE_NAME, VERSION, Unpacker, pieces_of
from ._backing import remove_temporary, temporary_folder
from ._callers import loading_model


class Outgoing:
    """Unpickles as a `Parcel` of the file that `write` makes, which it does beside `home`."""

    def __init__(self, write: Callable[[Path], None], home: Path) -> None:
        self._write, self._home = write, home

    def __reduce__(self) -> tuple[Any, ...]:
        return Parcel, (VERSION,), None, self._pieces()

    def _pieces(self) -> Iterator[int]:
        folder = _scratch_beside(self._home)
        try:
            self._write(folder / FILE_NAME)
            yield from pieces_of(folder / FILE_NAME)
        finally:
            remove_temporary(folder)


class Parcel(Unpacker):
    """Pickles name this class, so it must stay where it is, and read every earlier version."""

    def __init__(self, version: int) -> None:
        replaced = getattr(loading_model(), "replay_buffer", None)
        super().__init__(version, partial(_scratch_beside, getattr(replaced, "_path", None)))


def _scratch_beside(path: Path | None) -> Path:
    """The disk that has room for the buffer is the likeliest to have room for its export."""
    if path is not None:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            return temporary_folder(path.parent)
    return temporary_folder()
