"""Keeping a reader's maps true when the first writer copies a buffer out of a container's image."""

import os
from collections.abc import Callable, Iterable

from ..errors import disk_errors
from .locks import GATE, Locks
from .system import overlayfs

View = tuple[int, int, int]  # a map's descriptor, address and size


class CopyWatch:
    """For a read-only handle on overlayfs that opens while no writer is there. Thread-safe.

    Only one that has seen a writer knows that its files are the copies.
    """

    def __init__(self, state: View, locks: Locks) -> None:
        self._descriptor, self._locks = state[0], locks
        self._changed: int | None = os.fstat(self._descriptor).st_ctime_ns
        self.remaps = 0
        self.views: list[Callable[[], Iterable[View]]] = [lambda: [state]]

    def follow(self) -> int:
        """Map the files again if a writer has come. Returns how often that has been done."""
        if self._changed and self._changed != (changed := os.fstat(self._descriptor).st_ctime_ns):
            with disk_errors(self._locks.path.parent):
                self._locks.run(GATE, self._remap, changed, shared=True)
        return self.remaps

    def _remap(self, changed: int) -> None:
        """Under `GATE`, so that a writer has finished opening, and copying, every file."""
        for views in self.views:
            for view in views():
                overlayfs.remap(*view)
        self.remaps += 1
        self._changed = None if self._locks.has_writers() else changed
