"""For the adapters that do not yet keep a `common.Folder`."""

import os
import threading
import weakref
from pathlib import Path
from typing import Any

from .. import ReplayBuffer
from ..arguments import PathArgument
from ..fields.roles import Roles
from ..storage.files.folder import holds_buffer
from ..storage.files.temporary import remove_temporary, scratch_folder, temporary_folder
from .common import Folder, Save, Settings, require_same
from .common.folder import _claiming as claiming
from .common.roles import folder_roles, roles_to_import
from .common.saves import FileToEmbed
from .common.settings import Arguments

__all__ = [
    "Arguments",
    "FileToEmbed",
    "Settings",
    "archive_roles",
    "claiming",
    "folder_roles",
    "holds_buffer",
    "open_buffer",
    "remove_temporary",
    "remove_with",
    "require_new_run",
    "require_same",
    "scratch_folder",
    "temporary_folder",
]


def open_buffer(
    owner: object, path: PathArgument | None, capacity: int | None, **options: Any
) -> ReplayBuffer:
    if path is not None:
        return Folder(path, capacity=capacity, **options).buffer
    folder = temporary_folder()
    try:
        buffer = Folder(folder, capacity=capacity, **options).buffer
    except BaseException:
        remove_temporary(folder)
        raise
    remove_with(owner, buffer)
    return buffer


def require_new_run(folder: Path) -> None:
    Folder(folder).require_own_rows()


def archive_roles(source: Path) -> Roles | None:
    from ..archives.native.checkpoints.record import is_checkpoint
    from ..archives.native.export_reader import is_export

    schema = Save(source).schema if is_checkpoint(source) or is_export(source) else None
    return None if schema is None else roles_to_import(schema)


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
