"""A shard's side of an export or a checkpoint.

Each save writes parts of new names. Only when all are whole does `shards.json` come to name them,
and only then are the old ones removed.
"""

import errno
import os
import re
import shutil
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ... import ReplayBuffer, checkpoint, export_hdf5
from ...archives.shards import NAME, describe_shards, write_shards
from ...errors import BusyError, ExistsError
from ._plan import Plan

_PART = re.compile(r"shard-(\d+)-[0-9a-f]{8}(\.h5)?(\.partial|\.draft)?")


class Job(NamedTuple):
    token: str
    kind: str  # "export" or "checkpoint"
    folder: str
    options: dict[str, Any]

    def part(self, shard: int) -> Path:
        is_file = self.kind == "export" and self.options["part_size"] is None
        return Path(self.folder).expanduser() / f"shard-{shard:05}-{self.token}{'.h5' * is_file}"


class Saver:
    """It writes on a thread, so that the shard goes on serving. Each step may be repeated."""

    def __init__(self, buffer: ReplayBuffer, plan: Plan, shard: int) -> None:
        self._buffer, self._plan, self._shard = buffer, plan, shard
        self._thread = ThreadPoolExecutor(1, "mmbuf-save")
        self._tokens: deque[str] = deque(maxlen=64)
        self._work: Future[None] | None = None

    def advance(self, job: Job) -> bool:
        """Start on the part, as after a restart too, and say whether it is whole."""
        if job.token not in self._tokens:
            if self._work is not None and not self._work.done():
                raise _busy(job)
            self._tokens.append(job.token)
            self._work = self._thread.submit(self._write, job)
        if self._tokens[-1] != job.token:
            raise _busy(job)
        assert self._work is not None
        return self._work.done() and self._work.result() is None

    def commit(self, job: Job) -> None:
        part, plan = job.part(self._shard), self._plan
        if self._is_overtaken(job) or not part.exists():
            raise _busy(job)
        description = {
            "kind": job.kind,
            "info": job.options.get("info"),
            "capacity": plan.capacity,
            "streams": plan.streams,
            "parts": [job.part(shard).name for shard in range(plan.shards)],
        }
        write_shards(part.parent, part.with_name(f"{part.name}.draft"), description)

    def sweep(self, job: Job) -> None:
        """Nodes may share the folder, so each shard removes only its share of the old parts."""
        part = job.part(self._shard)
        # A shard that has restarted knows of a later save only from the folder.
        if self._is_overtaken(job) or part.name not in describe_shards(part.parent)["parts"]:
            return
        for entry in list(part.parent.iterdir()):
            match = _PART.fullmatch(entry.name)
            if match and int(match[1]) % self._plan.shards == self._shard and entry != part:
                _remove(entry)

    def abandon(self, job: Job) -> None:
        """Remove the part, once the thread is done with it."""
        self._thread.submit(_remove, job.part(self._shard))

    def close(self) -> None:
        self._thread.shutdown()

    def _is_overtaken(self, job: Job) -> bool:
        return bool(self._tokens) and self._tokens[-1] != job.token

    def _write(self, job: Job) -> None:
        part = job.part(self._shard)
        earlier = _earlier_parts(part.parent, job.kind)
        _remove(part)
        if job.kind == "export":
            export_hdf5(self._buffer, part, **job.options)
            return
        if self._shard < len(earlier):
            _link(part.with_name(earlier[self._shard]), part)
        checkpoint(self._buffer, part, **job.options)


def _earlier_parts(folder: Path, kind: str) -> list[str]:
    """Those of the save in `folder`, which must hold nothing else."""
    folder.mkdir(parents=True, exist_ok=True)
    if all(entry.name == NAME or _PART.fullmatch(entry.name) for entry in folder.iterdir()):
        if not (folder / NAME).exists():
            return []
        if (content := describe_shards(folder)).get("kind") == kind:
            return list(content["parts"])
    raise ExistsError(
        errno.EEXIST, f"this is neither a sharded {kind} nor an empty folder", str(folder)
    )


def _link(earlier: Path, part: Path) -> None:
    """Start from the earlier checkpoint's files, which never change, without copying them."""
    try:
        part.mkdir()
        for file in [*earlier.glob("*.h5"), earlier / "checkpoint.json"]:
            os.link(file, part / file.name)
    except OSError:  # It is elsewhere, or the file system has no links. So all is written again.
        _remove(part)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _busy(job: Job) -> BusyError:
    return BusyError(errno.EWOULDBLOCK, "another export or checkpoint is under way", job.folder)
