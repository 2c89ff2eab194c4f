"""The folder that a buffer shares with its views, and replacing all its rows in one step."""

import errno
import os
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from ... import ReplayBuffer, open
from ...arguments import PathArgument, absolute, whole_number
from ...errors import BusyError, DiskError, ExistsError, FormatError, UnsupportedError, disk_errors
from ...storage import system
from ...storage.files.locks import is_being_written
from ...storage.format.manifest import Manifest
from .._backing import Settings, holds_buffer, open_buffer, remove_temporary, scratch_folder
from ._items import OWN
from ._rows import Rows, stream_count


class Folder:
    """Without a `path`, it is temporary, and lasts as long as this object."""

    def __init__(
        self, size: int, path: PathArgument | None, resume: bool, streams: Any, **options: Any
    ) -> None:
        self._size, self._path = size, None if path is None else absolute(path)
        # It follows `set_pkg_seed`, yet leaves the global generator as it is.
        self._options = {**options, "seed": hash(random.getstate()[1]) % 2**63}
        stored = self._stored()
        if streams is None:
            self._streams = (stored and stored.streams) or stream_count(size)
        else:
            self._streams = whole_number("streams", streams, 1, size)
        self._capacity = size + -size % self._streams  # Each stream has an equal share.
        capacity = size if stored and stored.capacity == size else self._capacity
        self.rows = Rows(self._open(self._path, capacity, resume))

    def scratch(self) -> AbstractContextManager[Path]:
        """A temporary folder on the same disk."""
        return scratch_folder(self._path and self._path.resolve().parent)

    @contextmanager
    def replacing(self) -> Iterator[Rows]:
        """Yields empty rows with the same fields. If the block ends well, they replace these."""
        old = self.rows.buffer
        stored = Manifest.read(old.path)
        roles = stored.layout and stored.layout.schema.roles
        alike = {"schema": old.schema, "roles": roles, **stored.packing._asdict()}
        if self._path is None:
            new = Rows(self._open(None, self._capacity, False, **alike))
            unwanted = new.buffer
            try:
                yield new
                new.restart()
                self.rows, unwanted = new, old
            finally:
                unwanted.close()
                remove_temporary(unwanted.path)
            return
        place = self._path.resolve()
        with self.scratch() as draft:
            with self._open(draft, self._capacity, False, **alike) as buffer:
                _require_replaceable(place, draft)
                yield (new := Rows(buffer))
            try:
                old.close()
                _swap(draft, place)
                self.rows = new
            finally:
                self.rows.buffer = self._open(self._path, None, True)
                self.rows.restart()

    def _stored(self) -> Settings | None:
        if self._path is None or not holds_buffer(self._path):
            return None
        with suppress(DiskError), self.scratch():
            pass  # Making one removes what a killed load has left.
        with open(self._path, memory=self._options["memory"]) as buffer:
            if buffer.alpha != 1 or OWN not in (buffer.schema or [OWN]):
                raise FormatError(f"{self._path} holds a buffer that this adapter did not write")
            return Settings.of(buffer)

    def _open(
        self, path: Path | None, capacity: int | None, resume: bool, **options: Any
    ) -> ReplayBuffer:
        return open_buffer(
            self,
            path,
            capacity,
            resume=resume,
            arguments=self._arguments,
            streams=self._streams,
            # The middleware, and its exponent, come later. So a stored priority is the power.
            alpha=1,
            **self._options | options,
        )

    def _arguments(self, settings: Settings) -> dict[str, Any]:
        size = self._size if settings.capacity == self._capacity else settings.capacity
        return {"size": size, "streams": settings.streams}


def _require_replaceable(place: Path, draft: Path) -> None:
    if os.path.ismount(place):
        raise UnsupportedError(
            f"load_data replaces the folder, and {place} is a mount point; "
            "give a folder inside it as path"
        )
    if others := set(os.listdir(place)) - set(os.listdir(draft)):
        why = f"load_data replaces this folder, which also holds {min(others)}; move that elsewhere"
        raise ExistsError(errno.EEXIST, why, str(place))


def _swap(draft: Path, place: Path) -> None:
    if is_being_written(place):
        why = "load_data replaces this folder, which another buffer has open; close that first"
        raise BusyError(errno.EWOULDBLOCK, why, str(place))
    with disk_errors(place):
        system.rename(draft, place, swap=True)
        system.sync_path(place.parent)
