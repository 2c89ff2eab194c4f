"""Starting an actor for each shard, of a new buffer or of one that is resumed."""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import ray

from ...arguments import real_number, whole_number
from ...errors import ArgumentError, Error, warn
from ...storage.format.ids import new_offset
from ._cluster import STARTING_SECONDS, Cluster, pinned
from ._folders import shard_folder
from ._links import Links, require_own_ray, successes
from ._plan import Plan
from ._shard import ASIDE, Shard, ShardLostError

_MOST_STREAMS = 1 << 16
_Actor = ray.remote(
    max_restarts=-1, max_task_retries=-1, enable_task_events=False, concurrency_groups={ASIDE: 1}
)(Shard)


def open_shards(
    path: str,
    settings: dict[str, Any],
    options: dict[str, Any],
    seed: int | None,
    resource: str,
    timeout: float,
    skips: bool,
) -> Links:
    """`settings` are a `Plan`'s, with None for the stored one. `options` go to the shards."""
    given = {name: _checked(name, value) for name, value in settings.items() if value is not None}
    require_own_ray()
    cluster = Cluster(path, resource, timeout)
    if (plan := cluster.plan) is None:
        plan = _new_plan(path, given, cluster.host)
        nodes = cluster.create(plan, options)
    else:
        if "capacity" in given:
            cluster.require_not_deleted(plan)
        for name, value in given.items():
            if value != getattr(plan, name):
                raise ArgumentError(
                    f"the buffer in {path} has {name}={getattr(plan, name)}, not {value}; "
                    f"leave {name} out to resume it, or use another folder"
                )
        nodes = cluster.find(plan)
    if missing := [shard_folder(path, n).name for n, node in enumerate(nodes) if node is None]:
        message = f"after {timeout:g} s, no live node has {', '.join(missing)} in {path}"
        if not skips or not any(nodes):
            raise ShardLostError(
                f'{message}; start its node, move its folder to another, or pass on_lost="skip". '
                "To start afresh, delete the folder on every node"
            )
        warn(f"{message}; going on without")
    session = uuid.uuid4().hex
    actors = [
        node
        and _Actor.options(**pinned(node)).remote(
            path, plan, shard, session, options | {"seed": _seed_of(shard, seed)}
        )
        for shard, node in enumerate(nodes)
    ]
    links = Links(path, plan, session, actors, max(timeout, STARTING_SECONDS), skips)
    answers: dict[int, Any] = {}
    try:
        answers = links.attempt(dict.fromkeys(range(plan.shards), ("bounds",)), patient=True)
        if not successes(answers, skips):
            raise ShardLostError(f"every shard of {path} is lost")
    except BaseException:
        opened = [shard for shard, answer in answers.items() if not isinstance(answer, Error)]
        with suppress(Error):  # The first error says more.
            close_shards(links, opened, skip=True)
        raise
    links.timeout = timeout
    return links


def close_shards(links: Links, shards: Iterable[int], skip: bool) -> None:
    """Close those of `shards` that can be closed, and end all the actors."""
    actors = {shard: actor for shard, actor in enumerate(links.actors or ()) if actor is not None}
    try:
        links.each({shard: ("close",) for shard in shards if shard in actors}, skip)
    finally:
        links.actors = None
        for actor in actors.values():
            ray.kill(actor)


def _checked(name: str, value: Any) -> Any:
    if name == "alpha":
        return real_number(name, value)
    return whole_number(name, value, 1, None if name == "capacity" else _MOST_STREAMS)


def _new_plan(path: str, given: dict[str, Any], host: str | None) -> Plan:
    if not {"capacity", "shards"} <= given.keys():
        raise ArgumentError(
            f"no live node has a buffer in {path}; give a capacity and shards to create one"
        )
    streams = given.get("streams", given["shards"])
    settings = given["capacity"], given["shards"], streams, given.get("alpha")
    plan = Plan(uuid.uuid4().hex, *settings, new_offset(), (), host)
    if not plan.shards <= plan.streams <= plan.capacity:
        raise ArgumentError(
            "each shard needs a stream, and each stream a row; not "
            f"capacity={plan.capacity}, shards={plan.shards}, streams={plan.streams}"
        )
    return plan


def _seed_of(shard: int, seed: int | None) -> int | None:
    if seed is None:
        return None
    return int(np.random.SeedSequence(seed, spawn_key=[shard]).generate_state(1, np.uint64)[0])
