"""Temporary folders that a kill does not leak: making one removes those whose owner is dead.

Each lies in a private *home*, beside a file that its owner keeps locked. Forked children share that
lock, and it lapses with the last of them. A process id would say nothing across containers.
"""

import os
import re
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ...errors import disk_errors
from .. import system
from . import locks

_PREFIX, _LOCK_NAME, _INNER_NAME = "mmbuf-", "mmbuf-owner.lock", "data"
_HOME_NAME = re.compile(_PREFIX + "[0-9a-f]{16}")

_owned: dict[Path, tuple[int, int]] = {}  # by folder: the lock's descriptor, and the process id


def temporary_folder(within: Path | None = None) -> Path:
    """A new, empty folder: by default on a real disk, since `/tmp` is often in memory.

    It may be replaced, or have siblings. `remove_temporary` removes them all.
    """
    place = within or _default_place()
    with disk_errors(place):
        for home in place.glob(f"{_PREFIX}*"):
            with suppress(OSError):  # It is not one of these, or it is another user's.
                _remove_if_dead(home)
        while True:
            home = place.absolute() / (_PREFIX + secrets.token_hex(8))
            home.mkdir(0o700)
            try:
                descriptor = system.open_file(home / _LOCK_NAME, True, True)
            except FileNotFoundError:  # Another took it for dead.
                continue
            if _lock(descriptor) and (home / _LOCK_NAME).exists():  # or likewise
                break
            os.close(descriptor)
        _owned[home / _INNER_NAME] = descriptor, os.getpid()
        system.write(descriptor, socket.gethostname().encode(), 0)
        (home / _INNER_NAME).mkdir()
    return home / _INNER_NAME


def remove_temporary(folder: Path) -> None:
    """Removing twice is harmless, and a forked child leaves its parent's folder alone."""
    descriptor, creator = _owned.get(folder, (-1, -1))
    if creator == os.getpid() and _owned.pop(folder, None) is not None:
        with suppress(OSError):
            _remove(folder.parent, descriptor)


@contextmanager
def scratch_folder(within: Path | None = None) -> Iterator[Path]:
    """A temporary folder for the length of a block."""
    folder = temporary_folder(within)
    try:
        yield folder
    finally:
        remove_temporary(folder)


def _default_place() -> Path:
    places = [Path(tempfile.gettempdir()), Path("/var/tmp"), Path.home(), Path.cwd()]
    usable = (
        p for p in places if p.is_dir() and os.access(p, os.W_OK) and system.medium(p) == "disk"
    )
    return next(usable, places[0])


def _lock(descriptor: int) -> bool:
    """On a byte past the host's name, which Windows would otherwise let nobody read."""
    return system.try_lock(descriptor, 1 << 20, 1, False)


def _remove_if_dead(home: Path) -> None:
    if home.is_symlink() or (hasattr(os, "getuid") and home.stat().st_uid != os.getuid()):
        return
    if _HOME_NAME.fullmatch(home.name) and not (home / _LOCK_NAME).exists():
        home.rmdir()  # A kill came before its lock, or after. This fails unless it is empty.
        return
    with ExitStack() as stack:
        descriptor = system.open_file(home / _LOCK_NAME, True)
        stack.callback(os.close, descriptor)
        if not _lock(descriptor) or locks.is_open(home / _INNER_NAME):
            return
        is_local = os.read(descriptor, 1024) == socket.gethostname().encode()
        if is_local or system.medium(home) != "network":  # where locks may not cross hosts
            stack.pop_all()
            _remove(home, descriptor)


def _remove(home: Path, descriptor: int) -> None:
    """The lock goes last, so that the next run finishes a removal that was cut short."""
    try:
        for entry in home.iterdir():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            elif entry.name != _LOCK_NAME:
                entry.unlink()
        (home / _LOCK_NAME).unlink()
    finally:
        os.close(descriptor)
    home.rmdir()
