"""Keeping a reader's maps true when the first writer copies a buffer out of a container's image."""

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from ...errors import disk_errors
from ..system import overlayfs
from .locks import GATE, Locks

View = tuple[int, int, int]  # a map's descriptor, address and size


class CopyWatch:
    """For a read-only handle on overlayfs that opens while no writer is there. Thread-safe.

    Only one that has seen a writer knows that its files are the copies.
    """

    def __init__(self, state: View, lock_file: Path) -> None:
        self._descriptor, self._lock_file = state[0], lock_file
        self._changed: int | None = os.fstat(self._descriptor).st_ctime_ns
        self.remaps = 0
        self.views: list[Callable[[], Iterable[View]]] = [lambda: [state]]

    def follow(self) -> int:
        """Map the files again if a writer has come. Returns how often that has been done."""
        if self._changed and self._changed != (changed := os.fstat(self._descriptor).st_ctime_ns):
            locks = Locks(self._lock_file, writable=False)  # A fork has closed the handle's own.
            with closing(locks), disk_errors(self._lock_file.parent):
                locks.run(GATE, self._remap, locks, changed, shared=True)
        return self.remaps

    def _remap(self, locks: Locks, changed: int) -> None:
        """Under `GATE`, so that a writer has finished opening, and copying, every file."""
        for views in self.views:
            for view in views():
                overlayfs.remap(*view)
        self.remaps += 1
        self._changed = None if locks.has_writers() else changed
