"""Saved storages. Each is an mmbuf checkpoint, whose `info` says how its rows lie in the ring."""

import errno
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import ReplayBuffer, checkpoint, open
from ...archives.native.checkpoints.record import LOCK_NAME, Record, is_checkpoint
from ...arguments import counted
from ...errors import ExistsError, FormatError, NotFoundError, disk_errors
from ...fields import trees
from ...fields.values import Int64s
from ...storage.format.manifest import Manifest
from .._backing import holds_buffer, scratch_folder

_DIGESTED_ROWS = 8  # of each stream


class Saved(NamedTuple):
    max_size: int
    ndim: int
    streams: int
    written: int  # to each stream, since the storage was last empty
    alpha: float | None  # of the sampler, if that is mmbuf's and has priorities
    digest: int | None = None  # of the newest rows

    def write(self, buffer: ReplayBuffer, folder: Path) -> None:
        saved = self._replace(digest=_digest(buffer, *buffer.bounds()))
        checkpoint(buffer, folder, info={"torchrl": saved._asdict()}, overwrite=True)


def read_saved(folder: Path) -> tuple[Saved, Record]:
    with disk_errors(folder):
        if not folder.exists():
            raise NotFoundError(f"there is no saved storage at {folder}")
        record = Record.read(folder) if is_checkpoint(folder) else None
    if record is None or not isinstance(record.info, dict) or "torchrl" not in record.info:
        raise FormatError(f"{folder} was not saved by an mmbuf Storage")
    return Saved(**record.info["torchrl"]), record


def newer_rows(folder: Path, saved: Saved, record: Record, resume: bool) -> int:
    """How many rows the run in `folder` added after this save. Another run's rows are refused.

    A folder that was loaded from the save, and then added to, may be that of another run of a
    sweep which starts from it. So it counts as this run's only with `resume`.
    """
    if not holds_buffer(folder):
        return 0
    with open(folder) as stored:
        (oldest, ends), rows = stored.bounds(), len(stored)
        if not rows:
            return 0
        if len(ends) != saved.streams:
            raise _unsaved_rows(folder, rows)
        digest = _digest(stored, record.oldest, record.ends)
    newer = int((ends - np.maximum(oldest, record.ends)).clip(0).sum())
    ancestry, saver = Manifest.read(folder).ancestry, record.settings.lineage
    if digest is not None and saved.digest is not None:
        if digest != saved.digest:
            raise _unsaved_rows(folder, rows)
        if not newer:
            return 0
    elif saver != ancestry[-1] and (saver not in ancestry or (ends < record.ends).any()):
        raise _unsaved_rows(folder, rows)
    if resume or saver == ancestry[-1]:
        return newer
    raise _unsaved_rows(folder, rows, may_resume=True)


def require_no_rows(folder: Path) -> None:
    """For a save of no rows, which does not show whose it is."""
    if holds_buffer(folder):
        with open(folder) as stored:
            if len(stored):
                raise _unsaved_rows(folder, len(stored))


def _unsaved_rows(folder: Path, rows: int, may_resume: bool = False) -> ExistsError:
    why = (
        f"this folder holds {counted(rows, 'transition')} of an earlier run, and loading would "
        f"drop some that the save lacks. To continue that run, pass resume=True"
        f"{'' if may_resume else ' and load nothing'}; to start from the save, give another "
        "path, or delete the folder"
    )
    return ExistsError(errno.EEXIST, why, str(folder))


def packed(saved: Saved, buffer: ReplayBuffer) -> dict[str, Any]:
    """A checkpoint's files, as tensors of bytes: all that `torch.load` takes by default.

    They map files that have been deleted, so they take disk only while they last.
    """
    with scratch_folder(buffer.path.parent) as folder:
        saved.write(buffer, folder)
        sizes = {file: file.stat().st_size for file in folder.iterdir() if file.name != LOCK_NAME}
        return {
            file.name: torch.from_file(str(file), True, size, dtype=torch.uint8, device="cpu")
            for file, size in sorted(sizes.items())
        }


@contextmanager
def unpacked(files: Mapping[str, Any], beside: Path | None) -> Iterator[Path]:
    """The checkpoint that was `packed`, on the disk that has room for the buffer."""
    if beside is not None:
        with disk_errors(beside):
            beside.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(beside and beside.parent) as folder:
        for name, content in files.items():
            with disk_errors(folder):
                (folder / Path(name).name).write_bytes(content.cpu().numpy())
        yield folder


def _digest(buffer: ReplayBuffer, oldest: Int64s, ends: Int64s) -> int | None:
    """Of the newest rows within these bounds, if there are any and the buffer holds them."""
    starts, (held_from, held_to) = np.maximum(oldest, ends - _DIGESTED_ROWS), buffer.bounds()
    if (starts == ends).all() or (starts < held_from).any() or (ends > held_to).any():
        return None
    digest = 0
    for stream in range(buffer.streams):
        rows = buffer.take(np.arange(starts[stream], ends[stream]), stream=stream)
        del rows["_id"]
        for _, array in trees.walk(rows):
            digest = zlib.crc32(array.tobytes(), digest)
    return digest
