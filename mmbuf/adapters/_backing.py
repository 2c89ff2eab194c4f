"""The buffer under an adapter: in the user's folder, or in a temporary one.

The core's rules for folders have no public call, and the adapters take them from here.
"""

import errno
import gc
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .. import ReplayBuffer, open
from ..arguments import PathArgument, absolute, counted, switch
from ..errors import ArgumentError, BusyError, ExistsError
from ..fields.schema import Schema
from ..storage.files.folder import holds_buffer
from ..storage.files.locks import is_being_written
from ..storage.files.temporary import remove_temporary, scratch_folder, temporary_folder
from ._roles import folder_roles

__all__ = [
    "Settings",
    "claiming",
    "holds_buffer",
    "open_buffer",
    "remove_temporary",
    "remove_with",
    "require_new_run",
    "require_no_writer",
    "require_same",
    "scratch_folder",
    "temporary_folder",
]


class Settings(NamedTuple):
    """Of a buffer, in the core's terms. None is what is not known yet."""

    capacity: int | None
    streams: int | None
    alpha: float | None
    schema: Any

    @classmethod
    def of(cls, buffer: ReplayBuffer) -> "Settings":
        return cls(buffer.capacity, buffer.streams, buffer.alpha, buffer.schema)


# The framework's own arguments that lead to some settings, by the names that its users type.
Arguments = Callable[[Settings], Mapping[str, Any]]


def open_buffer(
    owner: object,
    path: PathArgument | None,
    capacity: int | None,
    *,
    resume: bool,
    arguments: Arguments,
    **options: Any,
) -> ReplayBuffer:
    """Create the buffer at `path`, or take over its rows if this run is to `resume`.

    With no path, it lasts as long as `owner`.
    """
    if path is None:
        folder = temporary_folder()
        try:
            buffer = ReplayBuffer(folder, capacity, **options)
        except BaseException:
            remove_temporary(folder)
            raise
        remove_with(owner, buffer)
        return buffer
    folder = absolute(path)
    if not switch("resume", resume):
        require_new_run(folder)
    if holds_buffer(folder):
        streams, alpha, schema = map(options.get, Settings._fields[1:])
        tree = schema and Schema.declare(schema, options.get("roles")).tree
        given = Settings(capacity, streams, alpha, tree)
        with open(folder, memory=options.get("memory", "auto")) as stored:
            require_same(
                f"the buffer in {folder}", arguments(Settings.of(stored)), arguments(given)
            )
    if (roles := folder_roles(folder)) is not None:  # The stored ones hold.
        options["roles"] = roles or None
    return ReplayBuffer(folder, capacity, **options)


def require_new_run(folder: Path) -> None:
    """Refuse a folder whose rows are another run's, or are about to be."""
    if not holds_buffer(folder):
        return
    with open(folder) as stored:
        rows = len(stored)
    if rows:
        why = (
            f"this folder holds {counted(rows, 'transition')} of an earlier run. To continue that "
            "run, pass resume=True; to start a new one, give another path, or delete the folder"
        )
        raise ExistsError(errno.EEXIST, why, str(folder))
    require_no_writer(folder, "another run has this folder open; give each run a path of its own")


def require_no_writer(folder: Path, why: str) -> None:
    if is_being_written(folder):
        gc.collect()  # A dropped adapter may linger in a cycle.
        if is_being_written(folder):
            raise BusyError(errno.EWOULDBLOCK, why, str(folder))


def require_same(subject: str, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    """Name the framework's arguments that differ. One that is None on either side may."""
    known = [name for name in given if given[name] is not None and stored.get(name) is not None]
    if differing := [name for name in known if given[name] != stored[name]]:
        made, asked = (
            ", ".join(f"{name}={each[name]}" for name in differing) for each in (stored, given)
        )
        raise ArgumentError(
            f"{subject} was made with {made}, not {asked}; give the same to go on with its rows, "
            "or start a new buffer with another path"
        )


def claiming(write: Callable[..., object], *arguments: Any, **options: Any) -> None:
    """Write, though a dropped adapter lingers in a cycle, and with it its claim on the folder."""
    try:
        write(*arguments, **options)
    except BusyError:
        gc.collect()
        write(*arguments, **options)


def remove_with(owner: object, buffer: ReplayBuffer) -> None:
    """Close a buffer in a `temporary_folder`, and delete it, when `owner` is dropped or at exit."""
    weakref.finalize(owner, _remove_soon, buffer, os.getpid())


def _remove_soon(buffer: ReplayBuffer, creator: int) -> None:
    if os.getpid() != creator:  # A forked child leaves its parent's folder alone.
        return
    if threading.current_thread() is threading.main_thread():
        _remove(buffer)
    else:  # The collector may be running on the very thread that closing waits for.
        threading.Thread(target=_remove, args=(buffer,), daemon=False).start()


def _remove(buffer: ReplayBuffer) -> None:
    try:
        buffer.close()
    finally:
        remove_temporary(buffer.path)
