"""Where the rows of a snapshot go. They never replace others."""

import itertools
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ... import convert, import_archive
from ...errors import BusyError, ExistsError, warn
from .._backing import remove_temporary, temporary_folder


def unpack(export: Path, path: Path | None, options: dict[str, Any]) -> Path:
    """Make a buffer at `path`, or beside it if that is taken, or else a temporary one."""
    if path is None:
        return _unpack_temporary(export, options)
    with suppress(OSError):
        path.resolve().rmdir()  # which removes only an empty folder
    name, folder, numbers = re.sub(r"\.restored-\d+$", "", path.name), path, itertools.count(1)
    while True:
        if not folder.exists():
            with suppress(ExistsError, BusyError):  # Another process came first.
                # `convert` would take a name such as replay.h5 for that of an export.
                import_archive(export, folder, **options).close()
                return folder
        folder = path.with_name(f"{name}.restored-{next(numbers)}")


def redirect(model: Any, path: Path, folder: Path) -> None:
    """Or else the model, once saved and loaded, would resume the rows that it has left behind."""
    if "path" in getattr(model, "replay_buffer_kwargs", ()):
        model.replay_buffer_kwargs = {**model.replay_buffer_kwargs, "path": str(folder)}
    warn(f"{path} is taken, and stays as it is; the loaded buffer is in {folder}")


def _unpack_temporary(export: Path, options: dict[str, Any]) -> Path:
    folder = temporary_folder()
    try:
        convert(export, folder, overwrite=True, **options)
    except BaseException:
        remove_temporary(folder)
        raise
    return folder
