"""What involves every shard and is no draw: adding up their statistics, and saving them."""

import time
import uuid
from contextlib import suppress
from typing import Any

from ...errors import Error
from ._links import Links
from ._saving import Job

_SUMMED = ("transitions", "added", "evicted", "episodes", "ignored_updates", "disk_bytes")
_OF_A_SHARD = ("node", "pid", "path", "transitions", "disk_bytes", "memory_bytes")


def stats(links: Links) -> dict[str, Any]:
    plan, answers = links.plan, links.every("stats", skip=links.skips)
    shards, lengths = list(answers.values()), [0] * plan.streams
    for shard, answer in answers.items():
        lengths[shard :: plan.shards] = answer["stream_lengths"]
    budgets = [each["memory_bytes"] for each in shards]
    return {
        **{name: sum(each[name] for each in shards) for name in _SUMMED},
        "capacity": plan.capacity,
        "streams": plan.streams,
        "stream_lengths": lengths,
        "transition_bytes": max((each["transition_bytes"] for each in shards), default=0),
        **{name: _summary(shards, name) for name in ("episode_length", "episode_return")},
        "memory_bytes": None if None in budgets else sum(budgets),
        "shards": [
            {name: answers[shard][name] for name in _OF_A_SHARD} if shard in answers else None
            for shard in range(plan.shards)
        ],
    }


def _summary(shards: list[dict[str, Any]], name: str) -> dict[str, float] | None:
    if not (parts := [(each[name], each["episodes"]) for each in shards if each[name]]):
        return None
    return {
        "min": min(part["min"] for part, _ in parts),
        "mean": sum(part["mean"] * count for part, count in parts) / sum(c for _, c in parts),
        "max": max(part["max"] for part, _ in parts),
    }


def save(links: Links, kind: str, folder: str, options: dict[str, Any], overwrite: bool) -> None:
    """The shards are polled, so the timeout bounds their silence, and not the work."""
    job, pause = Job(uuid.uuid4().hex[:8], kind, folder, options, overwrite), 0.01
    job = job._replace(earlier=frozenset().union(*links.every("save", "earlier", job).values()))
    try:
        while not all(links.every("save", "advance", job).values()):
            time.sleep(pause := min(2 * pause, 0.25))
    except BaseException:
        with suppress(Error):
            links.every("save", "abandon", job, skip=True)
        raise
    links.every("save", "commit", job)
    links.every("save", "sweep", job)
