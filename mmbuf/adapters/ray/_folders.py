"""Creating the shards' folders, and finding them again.

A node's id lasts only as long as its cluster, so each node is asked which folders it has.
"""

import errno
import json
import os
import re
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ... import ReplayBuffer, import_archive
from ...archives.shards import NAME, describe_shards
from ...arguments import PathArgument, absolute
from ...errors import (
    ArgumentError,
    DiskError,
    Error,
    ExistsError,
    FormatError,
    NotFoundError,
    disk_errors,
)
from ...storage.manifest import VERSION, checksum, parse_description
from ...storage.system import write_durably
from ._plan import Plan

LABEL, _KIND = "sharded.json", "mmbuf sharded buffer"
STARTING_SECONDS = 120  # allowed for a new process, however short the timeout
_OUR_NAMES = re.compile(rf"shard-\d+(\.partial)?|{LABEL}.*")


class View(NamedTuple):
    """What one node sees at the path."""

    plans: set[Plan]
    shards: dict[int, tuple[int, int]]  # Nodes that share a disk see the same inode and time.
    foreign: list[str]


class _Saved(NamedTuple):
    """What one node sees in an archive's folder."""

    content: dict[str, Any] | None
    written: int
    names: set[str]


def portable(path: PathArgument) -> str:
    """An absolute path, except that `~` is left for each node to expand."""
    whole = absolute(path)
    return os.fspath(path) if os.fspath(path).startswith("~") else str(whole)


def shard_folder(path: str, shard: int) -> Path:
    return Path(path).expanduser() / f"shard-{shard:05}"


def pinned(node: str) -> dict[str, Any]:
    """Options for a task or an actor. With no CPU of its own, it starts on a busy node too."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def read_label(folder: Path) -> tuple[Plan, int | None]:
    """The plan, and the shard that this folder is, if it is one."""
    content = parse_description((folder / LABEL).read_bytes(), _KIND, folder / LABEL)
    return Plan(*(content[key] for key in Plan._fields)), content["shard"]


class Cluster:
    """The live nodes, as far as they answer, and what each has at `path`."""

    def __init__(self, path: str, resource: str, timeout: float) -> None:
        self._path, self._resource, self._timeout = path, resource, timeout
        if not ray.is_initialized():
            raise ArgumentError("call ray.init() before opening a ShardedBuffer")
        self._survey()

    @property
    def plan(self) -> Plan | None:
        plans = {plan for view in self._views.values() for plan in view.plans}
        if len(plans) > 1:
            raise FormatError(f"the nodes have shards of {len(plans)} buffers in {self._path}")
        return next(iter(plans), None)

    def create(self, plan: Plan, options: dict[str, Any]) -> list[str | None]:
        """Deal the shards to the nodes in turn, and return each one's node."""
        self._require_vacant()
        nodes = self._dealt([self._hosts] * plan.shards)
        self._run(_create, [(node, self._path, plan, n, options) for n, node in enumerate(nodes)])
        self._establish(plan, nodes)
        return nodes

    def restore(self, archive: str, memory: Any) -> None:
        self._require_vacant()
        answers = self._run(_look_at_archive, [(node, archive) for node in self._views])
        content = _chosen(answers, archive)
        parts, found = content["parts"], dict(zip(self._views, answers, strict=True))
        nodes = self._dealt([[n for n in found if part in found[n].names] for part in parts])
        if None in nodes:
            raise FormatError(f"no live node has {parts[nodes.index(None)]} in {archive}")
        calls = [(nodes[n], self._path, n, archive, part, memory) for n, part in enumerate(parts)]
        alpha = self._run(_import, calls)[0]
        plan = Plan(uuid.uuid4().hex, content["capacity"], len(parts), content["streams"], alpha)
        self._establish(plan, nodes)

    def find(self, plan: Plan) -> list[str | None]:
        """Each shard's node, or None for one that has not turned up within the timeout."""
        deadline = time.monotonic() + self._timeout
        while None in (nodes := self._placed(plan)) and time.monotonic() < deadline:
            time.sleep(0.5)
            self._survey()
        return nodes

    def _require_vacant(self) -> None:
        if self._silent:
            why = f"{self._silent} of the nodes did not say whether they have a buffer here"
            raise DiskError(errno.ETIMEDOUT, why, self._path)
        if self.plan is not None:
            raise ExistsError(errno.EEXIST, "there is a sharded buffer here", self._path)
        if foreign := [name for view in self._views.values() for name in view.foreign]:
            raise FormatError(
                f"{self._path} holds other files ({min(foreign)}); "
                "a new sharded buffer needs a new or empty folder"
            )
        if not self._hosts:
            raise ArgumentError(f"no live node has the resource {self._resource!r}")

    def _establish(self, plan: Plan, nodes: list[str | None]) -> None:
        """Only now is there a buffer. Every node learns of it, so that any one of them can keep a
        later cluster from starting it afresh while the shards' nodes are away."""
        self._run(_label, [(node, self._path, plan, shard) for shard, node in enumerate(nodes)])
        self._run(_mark, [(node, self._path, plan) for node in self._views])

    def _placed(self, plan: Plan) -> list[str | None]:
        _ = self.plan  # which raises if a node that has just joined is of another buffer
        choices = []
        for shard in range(plan.shards):
            seen = {
                n: view.shards[shard] for n, view in self._views.items() if shard in view.shards
            }
            if len(set(seen.values())) > 1:
                places = ", ".join(self._addresses[node] for node in seen)
                raise FormatError(
                    f"there are different copies of {shard_folder(self._path, shard).name} in "
                    f"{self._path}, on {places}; remove all but the newest"
                )
            choices.append(list(seen))
        return self._dealt(choices)

    def _dealt(self, choices: list[list[str]]) -> list[str | None]:
        """For each shard, that one of its choices which has the resource and the fewest shards."""
        nodes: list[str | None] = []
        for each in choices:
            load = Counter(nodes)
            nodes.append(min(each, key=lambda n: (n not in self._hosts, load[n]), default=None))
        return nodes

    def _survey(self) -> None:
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        self._addresses = {name: node["NodeManagerAddress"] for name, node in nodes.items()}
        asked = {_task.options(**pinned(node)).remote(_look, self._path): node for node in nodes}
        self._views: dict[str, View] = {}
        patience = max(self._timeout, STARTING_SECONDS)
        for answer in ray.wait(list(asked), num_returns=len(asked), timeout=patience)[0]:
            with suppress(ray.exceptions.TaskUnschedulableError):  # It has just died.
                self._views[asked[answer]] = _raised(ray.get(answer))
        self._silent = len(nodes) - len(self._views)
        self._hosts = [n for n in sorted(self._views) if nodes[n]["Resources"].get(self._resource)]

    def _run(self, work: Callable[..., Any], calls: list[tuple[Any, ...]]) -> list[Any]:
        """Each call is a node, and then the arguments."""
        tasks = [_task.options(**pinned(node)).remote(work, *rest) for node, *rest in calls]
        return [_raised(result) for result in ray.get(tasks)]


def _attempt(work: Callable[..., Any], path: str, *arguments: Any) -> Any:
    """An error is returned, since Ray would wrap one that is raised."""
    try:
        with disk_errors(path):
            return work(path, *arguments)
    except Error as error:
        return error


_task = ray.remote(_attempt)


def _raised(result: Any) -> Any:
    if isinstance(result, Error):
        raise result
    return result


def _look(path: str) -> View:
    root, view = Path(path).expanduser(), View(set(), {}, [])
    if os.path.isdir(root):
        view.foreign.extend(e.name for e in root.iterdir() if not _OUR_NAMES.fullmatch(e.name))
        for label in [*root.glob(LABEL), *root.glob(f"shard-*/{LABEL}")]:
            plan, shard = read_label(label.parent)
            view.plans.add(plan)
            if shard is not None and label.parent == shard_folder(path, shard):
                view.shards[shard] = label.stat().st_ino, label.stat().st_ctime_ns
    return view


def _create(path: str, plan: Plan, shard: int, options: dict[str, Any]) -> None:
    folder, streams = shard_folder(path, shard), len(plan.streams_of(shard))
    capacity = plan.capacity // plan.streams * streams
    with ReplayBuffer(folder, capacity, streams=streams, alpha=plan.alpha, **options) as buffer:
        if buffer.bounds()[1].any():
            raise ExistsError(errno.EEXIST, f"this buffer has rows, but no {LABEL}", str(folder))


def _look_at_archive(archive: str) -> _Saved:
    folder = Path(archive).expanduser()
    names = set(os.listdir(folder) if os.path.isdir(folder) else ())
    if NAME not in names:
        return _Saved(None, 0, names)
    return _Saved(describe_shards(folder), (folder / NAME).stat().st_mtime_ns, names)


def _chosen(views: list[_Saved], archive: str) -> dict[str, Any]:
    """The description to restore. A save that was cut short may have replaced only some nodes'.

    Each of those nodes then has a part of both saves, and either is right. One that has no part
    of another node's save has an unrelated archive, and nothing tells which the user means.
    """
    described = sorted((view for view in views if view.content), key=lambda view: -view.written)
    if not (contents := [view.content for view in described if view.content]):
        raise NotFoundError(errno.ENOENT, "no live node has a sharded archive here", archive)
    for content in contents:
        parts = content["parts"]
        if all(view.content == content or view.names.intersection(parts) for view in described):
            return content
    raise FormatError(f"the nodes have different archives in {archive}; remove all but one")


def _import(path: str, shard: int, archive: str, part: str, memory: Any) -> float | None:
    source = Path(archive).expanduser() / part
    with import_archive(source, shard_folder(path, shard), memory=memory) as buffer:
        return buffer.alpha


def _label(path: str, plan: Plan, shard: int | None) -> None:
    folder = Path(path).expanduser() if shard is None else shard_folder(path, shard)
    content = {"format": _KIND, "version": VERSION, **plan._asdict(), "shard": shard}
    text = json.dumps(content | {"checksum": checksum(content)}, indent=1) + "\n"
    write_durably(folder / LABEL, folder / f"{LABEL}.{uuid.uuid4().hex}", text.encode())


def _mark(path: str, plan: Plan) -> None:
    with suppress(OSError):  # A node with no shard need not have the disk.
        Path(path).expanduser().mkdir(parents=True, exist_ok=True)
        _label(path, plan, None)
