"""Creating the shards' folders, and finding them again.

A node's id lasts only as long as its cluster, so each node is asked which folders it has.
"""

import errno
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...archives.native.shards import ancestry_in
from ...arguments import counted
from ...errors import (
    ArgumentError,
    DiskError,
    Error,
    ExistsError,
    FormatError,
    NotFoundError,
    disk_errors,
)
from ...fields.roles import Roles
from ...storage.format.ids import new_offset
from . import _folders as folders
from ._folders import SIGN, View, shard_folder
from ._plan import Plan

STARTING_SECONDS = 120  # allowed for a new process, however short the timeout


def pinned(node: str) -> dict[str, Any]:
    """Options for a task or an actor. With no CPU of its own, it starts on a busy node too."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


class Cluster:
    """The live nodes, as far as they answer, and what each has at `path`."""

    def __init__(self, path: str, resource: str, timeout: float) -> None:
        self._path, self._resource, self._timeout = path, resource, timeout
        if not isinstance(resource, str):
            raise ArgumentError(f"resource must be the name of one, not {resource!r}")
        if not ray.is_initialized():
            raise ArgumentError("call ray.init() before opening a ShardedBuffer")
        self._survey()
        self._own = ray.get_runtime_context().get_node_id()
        self.host = self._views[self._own].host if self._own in self._views else None

    @property
    def plan(self) -> Plan | None:
        plans = {plan for view in self._views.values() for plan in view.plans}
        if len(plans) > 1:
            places = (
                self._places(n for n, v in self._views.items() if p in v.plans) for p in plans
            )
            raise FormatError(
                f"the nodes have different buffers in {self._path}: one on "
                f"{', and one on '.join(sorted(places))}; move all but one elsewhere"
            )
        return next(iter(plans), None)

    def create(self, plan: Plan, options: dict[str, Any]) -> list[str | None]:
        """Deal the shards to the nodes in turn, and return each one's node."""
        with self._drafting():
            nodes = self._dealt([self._hosts] * plan.shards)
            self._run(
                folders.create, [(at, self._path, plan, n, options) for n, at in enumerate(nodes)]
            )
        self._establish(plan, nodes)
        return nodes

    def restore(self, archive: str, memory: Any, roles: Roles | None) -> None:
        with self._drafting():
            answers = self._run(folders.look_at_archive, [(node, archive) for node in self._views])
            content, name = _chosen(answers, archive), uuid.uuid4().hex
            parts, found = content["parts"], dict(zip(self._views, answers, strict=True))
            nodes = self._dealt([[n for n in found if part in found[n].names] for part in parts])
            if None in nodes:
                raise FormatError(
                    f"no live node has {parts[nodes.index(None)]} in {archive}; start its node, "
                    "or copy that part into the folder on another"
                )
            options = {"memory": memory, "roles": roles}
            calls = [
                (nodes[n], self._path, name, n, archive, part, options)
                for n, part in enumerate(parts)
            ]
            alpha = self._run(folders.restore, calls)[0]
        # Any other copy counts its rows from zero, so an old id would name the wrong one.
        is_exact = content.get("kind") == "checkpoint" and not roles
        offset = content.get("id_offset", 0) if is_exact else new_offset()
        settings = content["capacity"], len(parts), content["streams"], alpha
        self._establish(Plan(name, *settings, offset, ancestry_in(content), self.host), nodes)

    def find(self, plan: Plan) -> list[str | None]:
        """Each shard's node, or None for one that has not turned up within the timeout."""
        deadline = time.monotonic() + self._timeout
        while None in (nodes := self._placed(plan)) and time.monotonic() < deadline:
            time.sleep(0.5)
            self._survey()
        if None not in nodes and self._was_deleted(plan):
            self._run(folders.publish, [(self._own, self._path, plan)])
        return nodes

    def require_not_deleted(self, plan: Plan) -> None:
        """Deleting a folder starts any other buffer afresh, so its user expects that here too."""
        if self._was_deleted(plan):
            others = self._places(node for node, view in self._views.items() if view.plans)
            why = (
                f"this folder is gone from this node, but still has a buffer on {others}. To start "
                "afresh, delete it there too; to resume that buffer, open it once with no capacity"
            )
            raise ExistsError(errno.EEXIST, why, self._path)

    def _was_deleted(self, plan: Plan) -> bool:
        own = self._views.get(self._own)
        return bool(own and own.host and own.host == plan.host and not own.plans)

    @contextmanager
    def _drafting(self) -> Iterator[None]:
        self._require_vacant()
        self._run(
            folders.discard, [(n, self._path) for n, view in self._views.items() if view.drafts]
        )
        try:
            yield
        except Error:
            self._run(folders.discard, [(node, self._path) for node in self._views])
            raise

    def _require_vacant(self) -> None:
        if self._silent:
            why = f"{counted(self._silent, 'node')} did not say whether a buffer is here"
            raise DiskError(errno.ETIMEDOUT, why, self._path)
        if self.plan is not None:
            why = (
                "there is a sharded buffer here. To go on with its rows, open it with "
                "ShardedBuffer(path); to restore, give another path, or delete it on every node"
            )
            raise ExistsError(errno.EEXIST, why, self._path)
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
        self._run(
            folders.label, [(node, self._path, plan, shard) for shard, node in enumerate(nodes)]
        )
        self._run(folders.publish, [(node, self._path, plan) for node in self._views])

    def _placed(self, plan: Plan) -> list[str | None]:
        _ = self.plan  # which raises if a node that has just joined is of another buffer
        if behind := [node for node, view in self._views.items() if plan.name in view.drafts]:
            self._run(folders.publish, [(node, self._path, plan) for node in behind])
            self._survey()
        choices = [
            [node for node, view in self._views.items() if shard in view.shards]
            for shard in range(plan.shards)
        ]
        self._require_one_copy({shard: at for shard, at in enumerate(choices) if len(at) > 1})
        return self._dealt(choices)

    def _require_one_copy(self, choices: dict[int, list[str]]) -> None:
        """Nodes share a folder if they see a new file in it. Inodes and times tell nothing: a
        clone of a disk has the same, and with gcsfuse each mount has its own."""
        sign = SIGN + uuid.uuid4().hex
        signers = [(nodes[0], self._path, shard, sign) for shard, nodes in choices.items()]
        lookers = [(n, self._path, shard, sign) for shard, at in choices.items() for n in at[1:]]
        try:
            self._run(folders.set_sign, [(*each, True) for each in signers])
            seen = self._run(folders.is_signed, lookers)
        finally:
            self._run(folders.set_sign, [(*each, False) for each in signers])
        if not all(seen):
            shard = lookers[seen.index(False)][2]
            raise FormatError(
                f"there are different copies of {shard_folder(self._path, shard).name} in "
                f"{self._path}, on {self._places(choices[shard])}; "
                "move all but the newest elsewhere"
            )

    def _places(self, nodes: Iterable[str]) -> str:
        return ", ".join(sorted({self._addresses[node] for node in nodes}))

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
        asked = {
            _task.options(**pinned(node)).remote(folders.look, self._path): node for node in nodes
        }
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


def _chosen(views: list[folders.Saved], archive: str) -> dict[str, Any]:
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
    raise FormatError(f"the nodes have different archives in {archive}; move the others away")
