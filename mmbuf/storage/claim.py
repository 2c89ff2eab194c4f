"""The claim that makes a handle the one writer of a folder. It lapses when its process dies."""

import errno
import os
from pathlib import Path

from ..errors import BusyError
from . import system

NAME = "writer.lock"
_CLAIMED, _RECOVERED = 0, 1


class Claim:
    def __init__(self, folder: Path, name: str = NAME) -> None:
        self._descriptor = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o666)
        if not system.try_lock(self._descriptor, _CLAIMED):
            os.close(self._descriptor)
            raise BusyError(
                errno.EWOULDBLOCK, "another handle is writing here; close it first", str(folder)
            )

    def vouch(self) -> None:
        """Tell readers that the counters are true: recovery is over."""
        system.try_lock(self._descriptor, _RECOVERED)

    def release(self) -> None:
        system.unlock(self._descriptor)
        self.disown()

    def disown(self) -> None:
        """In a forked child, let go of the copy that would keep a dead parent's claim alive."""
        os.close(self._descriptor)


def is_claimed(folder: Path) -> bool:
    return system.is_locked(folder / NAME, _CLAIMED)


def is_vouched_for(folder: Path) -> bool:
    return system.is_locked(folder / NAME, _RECOVERED)
