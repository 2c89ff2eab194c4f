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
from ...archives.native.ancestry import ancestry_of
from ...archives.native.shards import NAME, ancestry_in, describe_shards, write_shards
from ...errors import BusyError, ExistsError
from ._plan import Plan

_PART = re.compile(r"shard-(\d+)-([0-9a-f]{8})(\.h5)?(\.partial|\.draft)?")


class Job(NamedTuple):
    token: str
    kind: str  # "export" or "checkpoint"
    folder: str
    options: dict[str, Any]
    overwrite: bool
    earlier: frozenset[str] = frozenset()  # the parts that any node's description names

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

    def earlier(self, job: Job) -> list[str]:
        """The parts of the save in the folder, which must be ours, and hold nothing else."""
        folder = job.part(self._shard).parent
        names = set(os.listdir(folder) if folder.is_dir() else ())
        content = describe_shards(folder) if NAME in names else None
        if (
            folder.is_file()
            or not all(map(_PART.fullmatch, names - {NAME}))
            or (content and content.get("kind") != job.kind)
        ):
            why = f"this is neither a sharded {job.kind} nor an empty folder"
            raise ExistsError(errno.EEXIST, why, str(folder))
        if content and not job.overwrite and not self._is_heir(folder, content):
            why = (
                f"this {job.kind} is not of this buffer, nor of one that it was restored from. To "
                "go on from it, use ShardedBuffer.restore; to keep it, give another folder; to "
                "replace it, pass overwrite=True"
            )
            raise ExistsError(errno.EEXIST, why, str(folder))
        return list(content["parts"]) if content else []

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
        self.earlier(job)  # Another buffer may have saved here meanwhile.
        description = {
            "kind": job.kind,
            "info": job.options.get("info"),
            "ancestry": plan.ancestry,
            "id_offset": plan.id_offset,
            "capacity": plan.capacity,
            "streams": plan.streams,
            "parts": [job.part(shard).name for shard in range(plan.shards)],
        }
        write_shards(part.parent, part.with_name(f"{part.name}.draft"), description)

    def sweep(self, job: Job) -> None:
        part = job.part(self._shard)
        # A shard that has restarted knows of a later save only from the folder.
        if self._is_overtaken(job) or part.name not in describe_shards(part.parent)["parts"]:
            return
        for name in {*job.earlier, *self._share_of(part.parent)} - {part.name}:
            _remove(part.with_name(name))

    def abandon(self, job: Job) -> None:
        """Remove the part, once the thread is done with it."""
        self._thread.submit(_remove, job.part(self._shard))

    def close(self) -> None:
        self._thread.shutdown()

    def _is_overtaken(self, job: Job) -> bool:
        return bool(self._tokens) and self._tokens[-1] != job.token

    def _is_heir(self, folder: Path, content: dict[str, Any]) -> bool:
        if ancestry_in(content)[-1] in self._plan.ancestry:
            return True
        # Format 1 names no writer, but each part of a checkpoint does.
        own, parts = ancestry_of(self._buffer.path), content["parts"][self._shard :][:1]
        writers = [name for part in parts for name in ancestry_of(folder / part)[-1:]]
        return "ancestry" not in content and any(writer in own for writer in writers)

    def _share_of(self, folder: Path) -> dict[str, str]:
        """The token of each part that this shard may remove. Nodes may share the folder."""
        parts = filter(None, map(_PART.fullmatch, os.listdir(folder)))
        return {
            each[0]: each[2] for each in parts if int(each[1]) % self._plan.shards == self._shard
        }

    def _write(self, job: Job) -> None:
        part, earlier = job.part(self._shard), self.earlier(job)
        part.parent.mkdir(parents=True, exist_ok=True)
        for name, token in self._share_of(part.parent).items():  # A kill left these.
            if token == job.token or not (
                token in self._tokens or name in {*job.earlier, *earlier}
            ):
                _remove(part.with_name(name))
        if job.kind == "export":
            export_hdf5(self._buffer, part, **job.options)
            return
        if self._shard < len(earlier):
            _link(part.with_name(earlier[self._shard]), part)
        checkpoint(self._buffer, part, overwrite=True, **job.options)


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
        shutil.rmtree(path, ignore_errors=True)  # Nodes that share it may be doing the same.
    else:
        path.unlink(missing_ok=True)


def _busy(job: Job) -> BusyError:
    return BusyError(errno.EWOULDBLOCK, "another export or checkpoint is under way", job.folder)
