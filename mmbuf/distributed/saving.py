"""Exports and checkpoints, for which each shard writes a part.

Each save writes parts of new names. Only when all are whole does `shards.json` come to name them,
and only then are the old ones removed.
"""

import errno
import os
import re
import shutil
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..archives.conversions import export_hdf5
from ..archives.native.ancestry import ancestry_of
from ..archives.native.checkpoints.writer import checkpoint
from ..archives.native.shards import NAME, ancestry_in, describe_shards, write_shards
from ..buffer import ReplayBuffer
from ..errors import BusyError, Error, ExistsError
from .client import ShardClient
from .folders import Sharding

_PART = re.compile(r"shard-(?P<shard>\d+)-(?P<token>[0-9a-f]{8})(\.h5)?(\.partial|\.draft)?")


class SaveRequest(NamedTuple):
    token: str  # random, and in the name of each part
    kind: str  # "export" or "checkpoint"
    folder: str
    options: dict[str, Any]
    overwrite: bool
    sharding: Sharding  # Every part is of this size.
    earlier: frozenset[str] = frozenset()  # the parts that any node's description names

    def part(self, shard: int) -> Path:
        suffix = ".h5" if self.kind == "export" and self.options["part_size"] is None else ""
        return Path(self.folder).expanduser() / f"shard-{shard:05}-{self.token}{suffix}"

    def busy(self) -> BusyError:
        why = "another export or checkpoint is under way"
        return BusyError(errno.EWOULDBLOCK, why, self.folder)


def save(client: ShardClient, request: SaveRequest) -> None:
    """The shards are polled, so the timeout bounds their silence, and not the work."""
    earlier = client.every("save", "earlier_parts", request).values()
    request, pause = request._replace(earlier=frozenset().union(*earlier)), 0.01
    try:
        while not all(client.every("save", "advance", request).values()):
            pause = min(2 * pause, 0.25)
            time.sleep(pause)
    except BaseException:
        with suppress(Error):
            client.every("save", "abandon", request, skip=True)
        raise
    client.every("save", "commit", request)
    client.every("save", "remove_earlier", request)


class PartWriter:
    """A shard's side. It writes on a thread, to go on serving. Each step may be repeated."""

    def __init__(self, buffer: ReplayBuffer, shard: int) -> None:
        self._buffer, self._shard = buffer, shard
        self._thread = ThreadPoolExecutor(1, "mmbuf-save")
        self._tokens: deque[str] = deque(maxlen=64)  # of the saves that it began, oldest first
        self._work: Future[None] | None = None

    def earlier_parts(self, request: SaveRequest) -> list[str]:
        """Those of the save in the folder, which must be ours, and hold nothing else."""
        folder = Path(request.folder).expanduser()
        names = set(os.listdir(folder) if folder.is_dir() else ())
        saved = describe_shards(folder) if NAME in names else None
        is_foreign = folder.is_file() or not all(map(_PART.fullmatch, names - {NAME}))
        if is_foreign or (saved and saved.get("kind") != request.kind):
            why = f"this is neither a sharded {request.kind} nor an empty folder"
            raise ExistsError(errno.EEXIST, why, str(folder))
        if saved and not request.overwrite and not self._is_own(request, saved):
            why = (
                f"this {request.kind} is not of this buffer, nor of one that it was restored from. "
                "To go on from it, use ShardedBuffer.restore; to keep it, give another folder; to "
                "replace it, pass overwrite=True"
            )
            raise ExistsError(errno.EEXIST, why, str(folder))
        return list(saved["parts"]) if saved else []

    def advance(self, request: SaveRequest) -> bool:
        """Start on the part, as after a restart too, and say whether it is whole."""
        if request.token not in self._tokens and (self._work is None or self._work.done()):
            self._tokens.append(request.token)
            self._work = self._thread.submit(self._write, request)
        if self._work is None or self._is_overtaken(request):
            raise request.busy()
        return self._work.done() and self._work.result() is None  # which raises its error

    def commit(self, request: SaveRequest) -> None:
        part, sharding = request.part(self._shard), request.sharding
        if self._is_overtaken(request) or not part.exists():
            raise request.busy()
        self.earlier_parts(request)  # Another buffer may have saved here meanwhile.
        description = {
            "kind": request.kind,
            "info": request.options.get("info"),
            "ancestry": sharding.ancestry,
            "id_offset": sharding.id_offset,
            "capacity": sharding.capacity,
            "streams": sharding.streams,
            "parts": [request.part(shard).name for shard in range(sharding.shards)],
        }
        write_shards(part.parent, part.with_name(f"{part.name}.draft"), description)

    def remove_earlier(self, request: SaveRequest) -> None:
        part = request.part(self._shard)
        # A shard that has restarted knows of a later save only from the folder.
        if self._is_overtaken(request) or part.name not in describe_shards(part.parent)["parts"]:
            return
        for name in {*request.earlier, *self._own_parts(request)} - {part.name}:
            _remove(part.with_name(name))

    def abandon(self, request: SaveRequest) -> None:
        """Remove the part, once the thread is done with it."""
        self._thread.submit(_remove, request.part(self._shard))

    def wait(self) -> None:
        """Until no part is being written."""
        self._thread.submit(lambda: None).result()

    def close(self) -> None:
        self._thread.shutdown()

    def _is_overtaken(self, request: SaveRequest) -> bool:
        return bool(self._tokens) and self._tokens[-1] != request.token

    def _is_own(self, request: SaveRequest, saved: dict[str, Any]) -> bool:
        """Whether this buffer wrote the save, or one that it was restored from."""
        if ancestry_in(saved)[-1] in request.sharding.ancestry:
            return True
        if "ancestry" in saved or self._shard >= len(saved["parts"]):
            return False
        # Format 1 names no writer, but each part of a checkpoint does.
        writers = ancestry_of(request.part(self._shard).with_name(saved["parts"][self._shard]))
        return bool(writers) and writers[-1] in ancestry_of(self._buffer.path)

    def _own_parts(self, request: SaveRequest) -> dict[str, str]:
        """The token of each part that this shard may remove. Nodes may share the folder."""
        return {
            name: match["token"]
            for name in os.listdir(request.part(self._shard).parent)
            if (match := _PART.fullmatch(name))
            and int(match["shard"]) % request.sharding.shards == self._shard
        }

    def _write(self, request: SaveRequest) -> None:
        part, earlier = request.part(self._shard), self.earlier_parts(request)
        part.parent.mkdir(parents=True, exist_ok=True)
        for name, token in self._own_parts(request).items():
            is_in_use = token in self._tokens or name in request.earlier or name in earlier
            if token == request.token or not is_in_use:  # A kill left it.
                _remove(part.with_name(name))
        if request.kind == "export":
            export_hdf5(self._buffer, part, **request.options)
            return
        base = part.with_name(earlier[self._shard]) if self._shard < len(earlier) else None
        if base is not None and not ancestry_of(base):  # It is on another node, or damaged.
            base = None
        checkpoint(self._buffer, part, base=base, **request.options)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)  # Nodes that share it may be doing the same.
    else:
        path.unlink(missing_ok=True)
