"""The buffer under an adapter: in the user's folder, or in a temporary one.

The core's rules for folders have no public call, and the adapters take them from here.
"""

import gc
import os
import shutil
import threading
import weakref
from collections.abc import Callable
from typing import Any

from .. import ReplayBuffer
from ..arguments import PathArgument
from ..errors import BusyError
from ..storage.folder import holds_buffer, temporary_folder

__all__ = ["claiming", "holds_buffer", "open_buffer", "remove_with", "temporary_folder"]


def open_buffer(
    owner: object, path: PathArgument | None, capacity: int | None, **options: Any
) -> ReplayBuffer:
    """Create or resume the buffer at `path`. With no path, it lasts as long as `owner`."""
    if path is not None:
        return ReplayBuffer(path, capacity, **options)
    folder = temporary_folder()
    try:
        buffer = ReplayBuffer(folder, capacity, **options)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    remove_with(owner, buffer)
    return buffer


def claiming(write: Callable[..., object], *arguments: Any, **options: Any) -> None:
    """Write, though a dropped adapter lingers in a cycle, and with it its claim on the folder."""
    try:
        write(*arguments, **options)
    except BusyError:
        gc.collect()
        write(*arguments, **options)


def remove_with(owner: object, buffer: ReplayBuffer) -> None:
    """Close the buffer and delete its folder when `owner` is dropped, or at exit."""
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
        shutil.rmtree(buffer.path, ignore_errors=True)
