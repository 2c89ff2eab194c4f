"""Saved storages. Each is an mmbuf checkpoint, whose `info` says how its rows lie in the ring."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ... import ReplayBuffer, checkpoint
from ...arguments import PathArgument
from ...errors import ArgumentError, FormatError, NotFoundError, disk_errors


class Saved(NamedTuple):
    max_size: int
    ndim: int
    streams: int
    written: int  # to each stream, since the storage was last empty
    alpha: float | None  # of the sampler, if that is mmbuf's and has priorities

    @classmethod
    def read(cls, folder: Path) -> "Saved":
        if not folder.exists():
            raise NotFoundError(f"there is no saved storage at {folder}")
        try:
            return cls(**json.loads((folder / "checkpoint.json").read_bytes())["info"]["torchrl"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FormatError(f"{folder} was not saved by an mmbuf Storage") from error

    def require(self, path: PathArgument, max_size: int, ndim: int, alpha: float | None) -> None:
        """Refuse now what the sampler would refuse only once the rows have been replaced."""
        if (self.max_size, self.ndim) != (max_size, ndim):
            raise ArgumentError(
                f"{path} was saved with max_size={self.max_size} and ndim={self.ndim}, "
                f"not {max_size} and {ndim}"
            )
        if alpha not in (None, self.alpha):
            raise ArgumentError(
                f"{path} was saved with alpha={self.alpha}, and the sampler has {alpha}; "
                f"mmbuf.convert(..., alpha={alpha}) makes a folder to give as path="
            )

    def write(self, buffer: ReplayBuffer, folder: Path) -> None:
        checkpoint(buffer, folder, info={"torchrl": self._asdict()})

    def write_snapshot(self, buffer: ReplayBuffer) -> Path:
        """Write to a new folder beside the buffer's, which nothing changes afterwards."""
        home = buffer.path.with_name(f"{buffer.path.name}.snapshots")
        with disk_errors(home):
            home.mkdir(exist_ok=True)
            whole = home.glob(f"{'[0-9]' * 6}-*/checkpoint.json")
            newest = max((record.parent for record in whole), default=None)
            number = 1 if newest is None else int(newest.name.partition("-")[0]) + 1
            # A deleted snapshot's number may come again, and an old state dict must not find it.
            folder = home / f"{number:06}-{os.urandom(4).hex()}"
        try:
            if newest is not None:
                _link(newest, folder)
            self.write(buffer, folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return folder


def _link(earlier: Path, folder: Path) -> None:
    """A checkpoint never rewrites a file, so a new one can share those of the one before."""
    with suppress(OSError):
        shutil.copytree(earlier, folder, copy_function=os.link)
        return
    shutil.rmtree(folder, ignore_errors=True)
