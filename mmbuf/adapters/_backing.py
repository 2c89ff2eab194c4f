"""The buffer under an adapter: in the user's folder, or in a temporary one."""

import os
import shutil
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

from ..arguments import PathArgument
from ..buffer import ReplayBuffer
from ..storage.system import medium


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


def temporary_folder() -> Path:
    """A new folder on a real disk, if there is one. `/tmp` is often in memory."""
    places = [Path(tempfile.gettempdir()), Path("/var/tmp"), Path.home(), Path.cwd()]
    usable = (p for p in places if p.is_dir() and os.access(p, os.W_OK) and medium(p) == "disk")
    return Path(tempfile.mkdtemp(prefix="mmbuf-", dir=next(usable, places[0])))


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
