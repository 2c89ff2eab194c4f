"""`save_data` and `load_data`."""

import errno
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ... import ReplayBuffer, export_hdf5, import_archive
from ...archives.native.export_reader import ExportSource, is_export
from ...arguments import counted
from ...errors import ExistsError, FormatError, UnsupportedError, disk_errors
from ...fields import trees
from ...storage.files.drafts import staged
from .._backing import archive_roles, scratch_folder
from ..common import rows_of
from ._folder import Folder
from ._items import OWN
from ._priority import require_power
from ._rows import NUMBER, Rows, in_order, newest


def save(buffer: ReplayBuffer, target: Path, part_size: int) -> None:
    """By way of a scratch folder, which after a kill the next save of any name removes."""
    target = target.resolve()
    with disk_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        _require_replaceable(target)
        with scratch_folder(target.parent) as scratch:
            source: ReplayBuffer | Path = buffer
            if buffer.schema is None:  # Nothing has been pushed, and an export needs a field.
                ReplayBuffer(source := scratch / "empty", 1, schema={OWN: bool}).close()
            export_hdf5(source, draft := scratch / "save", layout="compact", part_size=part_size)
            with staged(target, replace=True) as place:
                draft.rename(place)


def _require_replaceable(target: Path) -> None:
    """`DequeBuffer` replaces any file, and no folder. Here a save is a folder, so those go too."""
    if not target.is_dir() or not any(target.iterdir()):
        return
    if not (is_export(target) and OWN in ExportSource(target).schema.tree):
        why = "save_data replaces a file or an earlier save, and this is neither; give another name"
        raise ExistsError(errno.EEXIST, why, str(target))


def load(folder: Folder, source: Path, power: float | None) -> None:
    """Through a temporary buffer, which checks all of the save, and gives its rows in order."""
    if _is_hickle(source):
        raise UnsupportedError(
            f"{source} is a pickle that DequeBuffer wrote, and loading one can run code; "
            "docs/adapters/ding.md shows how to convert it, under 'Files of DequeBuffer'"
        )
    memory = folder.rows.buffer.stats()["memory_bytes"]
    roles = archive_roles(source)
    with (
        folder.scratch() as scratch,
        import_archive(source, scratch / "rows", memory=memory, roles=roles) as saved,
    ):
        if OWN not in (saved.schema or {}):
            raise FormatError(f"{source} was not written by save_data")
        if folder.rows.count_resumed():
            _keep_resumed(folder.rows, saved, source)
            return
        if power is not None:
            require_power(saved, power, f"the save {source}")
        with folder.replacing() as rows:
            surplus = max(0, len(saved) - rows.buffer.capacity)
            for fields, mass in itertools.islice(_transitions(saved), surplus, None):
                rows.restore(fields, mass)


def _keep_resumed(rows: Rows, saved: ReplayBuffer, source: Path) -> None:
    """The folder may be the only copy of an earlier run's rows, so a load never drops those."""
    ours, theirs = newest(rows.buffer, NUMBER), newest(saved, NUMBER)
    is_rollback = ours > theirs and ours >= rows.resumed  # This run has pushed since the save.
    if is_rollback or not _goes_on_from(rows.buffer, saved):
        why = (
            f"loading {source} would drop {counted(rows.count_resumed(), 'transition')} that this "
            "run resumed. To go on with them, call load_data only if count() is 0; to replace "
            "them, give another path, or call clear() first"
        )
        raise ExistsError(errno.EEXIST, why, str(rows.buffer.path))
    if ours > theirs:
        logging.getLogger(__name__).warning(
            "%s is %s ahead of its save %s, and stays as it is; to go back, call clear() first",
            *(rows.buffer.path, counted(ours - theirs, "transition"), source),
        )


def _goes_on_from(buffer: ReplayBuffer, saved: ReplayBuffer) -> bool:
    """Whether it holds the newest saved row, and agrees on every row that both hold."""
    held = (fields for fields, _ in _transitions(buffer))
    own, is_shared = next(held), True
    for fields, _ in _transitions(saved):
        while own[OWN]["number"] < fields[OWN]["number"]:
            if not (own := next(held, {})):
                return False
        is_shared = own[OWN]["number"] == fields[OWN]["number"]
        if is_shared and _contents(own) != _contents(fields):
            return False
    return is_shared


def _contents(fields: dict[str, Any]) -> dict[Any, bytes]:
    """Without the power, which format 1 lacks."""
    return {keys: array.tobytes() for keys, array in trees.walk(fields) if keys != (OWN, "power")}


def _transitions(buffer: ReplayBuffer) -> Iterator[tuple[dict[str, Any], float]]:
    names = list(buffer.schema or ())
    for batch, row in in_order(buffer):
        fields = rows_of({name: batch[name] for name in names}, np.s_[row, ...])
        yield fields, batch["_priority"][row]


def _is_hickle(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        return "HICKLE_VERSION" in file.attrs
