"""Making a file or folder appear whole or not at all."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import BusyError, ExistsError
from ..storage import system
from ..storage.files import locks
from ..storage.files.folder import holds_buffer, make_folder

_LOCK = "mmbuf-partial.lock"
_BUFFER_NAMES = re.compile(
    r"(mmbuf|history)\.json(\.draft)?|(state|blocks|owners|updates)\.npy|segments|writer\.lock"
    r"|(steps|frames\d+|episodes|priorities)-\d+\.npy"
)
_OUR_NAMES = re.compile(
    _BUFFER_NAMES.pattern + r"|part-\d+\.h5|data|main_data\.hdf5|metadata\.json"
)


@contextmanager
def staged(target: Path, replace: bool) -> Iterator[Path]:
    """Yield a path to write to, in the folder `TARGET.partial`, and then move it to `target`.

    Only a kill leaves that folder behind, and the next attempt clears it.
    """
    target = target.resolve()
    _check_target(target, replace)
    workshop = target.with_name(f"{target.name}.partial")
    if workshop.exists() and any(workshop.iterdir()) and not (workshop / _LOCK).exists():
        raise ExistsError(errno.EEXIST, "this folder is in the way", str(workshop))
    held, is_ours = None, True
    try:
        make_folder(workshop)
        held = locks.Locks(workshop / _LOCK, writable=True)
        if not (is_ours := held.take(locks.GATE)):
            raise BusyError(errno.EWOULDBLOCK, "another handle is writing here", str(workshop))
        _empty(workshop)
        system.sync_path(workshop)
        yield workshop / "output"
        _check_target(target, replace)
        system.rename(workshop / "output", target, swap=replace and target.exists())
        system.sync_path(target.parent)
    finally:
        if is_ours:
            _remove(workshop, held)
        elif held is not None:
            held.close()


def _remove(workshop: Path, held: locks.Locks | None) -> None:
    try:
        if workshop.is_dir():
            _empty(workshop)  # The lock goes last: it is what marks the folder as ours.
            (workshop / _LOCK).unlink(missing_ok=True)
    except KeyboardInterrupt:
        _remove(workshop, held)
        raise
    finally:
        if held is not None:
            held.close()
    with suppress(OSError):  # Another attempt may have begun.
        workshop.rmdir()


def _check_target(target: Path, replace: bool) -> None:
    if _BUFFER_NAMES.fullmatch(target.name) and any(map(holds_buffer, target.parents[:2])):
        raise ExistsError(errno.EEXIST, "this name belongs to the buffer around it", str(target))
    if not os.path.lexists(target):
        return
    if not replace:
        raise ExistsError(errno.EEXIST, "the target exists", str(target))
    if target.is_file():
        return
    if not target.is_dir() or not all(
        _OUR_NAMES.fullmatch(each.name) for each in target.rglob("*")
    ):
        raise ExistsError(
            errno.EEXIST, "will not replace what holds other files than mmbuf's", str(target)
        )
    if holds_buffer(target) and locks.is_being_written(target):
        raise BusyError(errno.EWOULDBLOCK, "will not replace a buffer that is in use", str(target))


def _empty(workshop: Path) -> None:
    for entry in workshop.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        elif entry.name != _LOCK:
            entry.unlink()
