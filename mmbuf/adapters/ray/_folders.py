"""A sharded buffer's folder, as one node sees and changes it.

A new shard is a *draft*, with the buffer's name as a suffix, until all are whole. Once any node has
the buffer's label, opening completes the renaming. Until then, the next creation removes drafts.
"""

import os
import re
import shutil
import socket
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ... import ReplayBuffer, import_archive
from ...archives.native.shards import NAME, describe_shards
from ...arguments import PathArgument, absolute
from ...storage.files.folder import require_lasting
from ...storage.format.documents import Document
from ...storage.system import sync_path
from ._plan import Plan

LABEL, _FORMAT = "sharded.json", Document("mmbuf sharded buffer", version=2)
SIGN = "sign-"
_DRAFT = re.compile(r"shard-\d+\.([0-9a-f]{32})(\.partial)?")


class View(NamedTuple):
    """What one node sees at the path."""

    plans: set[Plan]
    shards: set[int]
    drafts: set[str]  # the names of their buffers
    foreign: list[str]
    host: str | None  # None if it could not have the folder


class Saved(NamedTuple):
    """What one node sees in an archive's folder."""

    content: dict[str, Any] | None
    written: int
    names: set[str]


def portable(path: PathArgument) -> str:
    """An absolute path, except that `~` is left for each node to expand."""
    whole = absolute(path)
    return os.fspath(path) if os.fspath(path).startswith("~") else str(whole)


def lasting(path: PathArgument) -> str:
    """The same, for a folder to write to."""
    require_lasting(Path(found := portable(path)))
    return found


def shard_folder(path: str, shard: int) -> Path:
    return Path(path).expanduser() / f"shard-{shard:05}"


def read_label(folder: Path) -> tuple[Plan, int | None]:
    """The plan, and the shard that this folder is, if it is one."""
    content = _FORMAT.read(folder / LABEL)
    plan = Plan(**{key: content[key] for key in Plan._fields if key in content})
    return plan._replace(ancestors=tuple(plan.ancestors)), content["shard"]


def _draft(path: str, name: str, shard: int) -> Path:
    return shard_folder(path, shard).with_suffix(f".{name}")


def look(path: str) -> View:
    root = Path(path).expanduser()
    nearest = next(folder for folder in (root, *root.parents) if os.path.exists(folder))
    host = socket.gethostname() if nearest.is_dir() and os.access(nearest, os.W_OK) else None
    view = View(set(), set(), set(), [], host)
    for entry in root.iterdir() if os.path.isdir(root) else ():
        if draft := _DRAFT.fullmatch(entry.name):
            view.drafts.add(draft[1])
        elif entry.name == LABEL:
            view.plans.add(read_label(root)[0])
        elif entry.name.startswith("shard-") and (entry / LABEL).is_file():
            plan, shard = read_label(entry)
            view.plans.add(plan)
            if shard is not None and entry == shard_folder(path, shard):
                view.shards.add(shard)
        elif not entry.name.startswith(LABEL):
            view.foreign.append(entry.name)
    return view


def set_sign(path: str, shard: int, sign: str, is_there: bool) -> None:
    file = shard_folder(path, shard) / sign
    if is_there:
        file.touch()
    else:
        file.unlink(missing_ok=True)


def is_signed(path: str, shard: int, sign: str) -> bool:
    return (shard_folder(path, shard) / sign).exists()


def create(path: str, plan: Plan, shard: int, options: dict[str, Any]) -> None:
    folder, streams = _draft(path, plan.name, shard), len(plan.streams_of(shard))
    capacity = plan.capacity // plan.streams * streams
    ReplayBuffer(folder, capacity, streams=streams, alpha=plan.alpha, **options).close()


def discard(path: str) -> None:
    for entry in list(Path(path).expanduser().glob("shard-*")):
        if _DRAFT.fullmatch(entry.name):
            shutil.rmtree(entry, ignore_errors=True)  # Nodes that share it are doing the same.


def look_at_archive(archive: str) -> Saved:
    folder = Path(archive).expanduser()
    names = set(os.listdir(folder) if os.path.isdir(folder) else ())
    if NAME not in names:
        return Saved(None, 0, names)
    return Saved(describe_shards(folder), (folder / NAME).stat().st_mtime_ns, names)


def restore(
    path: str, name: str, shard: int, archive: str, part: str, options: dict[str, Any]
) -> float | None:
    source = Path(archive).expanduser() / part
    with import_archive(source, _draft(path, name, shard), **options) as buffer:
        return buffer.alpha


def label(path: str, plan: Plan, shard: int | None) -> None:
    folder = Path(path).expanduser() if shard is None else _draft(path, plan.name, shard)
    draft = folder / f"{LABEL}.{uuid.uuid4().hex}"
    _FORMAT.write(folder / LABEL, {**plan._asdict(), "shard": shard}, draft)


def publish(path: str, plan: Plan) -> None:
    root = Path(path).expanduser()
    for draft in list(root.glob(f"shard-*.{plan.name}")):
        with suppress(FileNotFoundError):  # A node that shares it was quicker.
            draft.rename(draft.with_suffix(""))
        sync_path(root)
    with suppress(OSError):  # A node with no shard need not have the disk.
        root.mkdir(parents=True, exist_ok=True)
        label(path, plan, None)
