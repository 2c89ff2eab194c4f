"""What the machine has: cores and free memory."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def core_count() -> int:
    allowed = getattr(os, "sched_getaffinity", None)
    return len(allowed(0)) if allowed else os.cpu_count() or 1


def available_memory() -> int:
    """What the machine has free, or what the container's limit leaves if that is less."""
    return min([psutil.virtual_memory().available, *cgroup_headroom(Path("/"))])


def cgroup_headroom(root: Path) -> Iterator[int]:
    """For each memory limit on this process, what it leaves. File caches count as free."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            top, limit_name, used_name = "sys/fs/cgroup", "memory.max", "anon"
        elif "memory" in controllers.split(","):
            top, limit_name, used_name = (
                "sys/fs/cgroup/memory",
                "memory.limit_in_bytes",
                "total_rss",
            )
        else:
            continue
        inside = Path(group.lstrip("/"))
        for level in (inside, *inside.parents):
            folder = root / top / level
            with suppress(OSError, ValueError, KeyError):  # No limit at this level.
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(0, int((folder / limit_name).read_text()) - int(stats[used_name]))
