"""Changing the capacity and the streams of all the shards.

Every shard first checks that it could. The new label of shard 0 then decides it. Each call and each
answer tells the size that its sender knows, so a shard that is behind catches up before it serves
the call. Whoever is killed, and whenever, the other handles or the next opening finish the work.
"""

import errno
from pathlib import Path

from ..buffer import ReplayBuffer
from ..errors import BusyError
from ..storage import resizing
from ..storage.format.manifest import Manifest
from .client import ShardClient
from .folders import Sharding


def resize(client: ShardClient, capacity: int | None, streams: int | None) -> None:
    bounds = client.every("bounds").values()
    longest, before = max(int((ends - oldest).max()) for oldest, ends in bounds), client.sharding
    asked = resizing.checked(Manifest(before.capacity, before.streams), capacity, streams, longest)
    if (asked.capacity, asked.streams) != (before.capacity, before.streams):
        after = before.learning((before.resizes + 1, asked.capacity, asked.streams))
        client.every("check_resize", after)
        client.one(0, "decide_resize", after)
    client.every("bounds")


def check(buffer: ReplayBuffer, capacity: int, streams: int) -> None:
    """Raise what would keep a shard from taking this size."""
    with buffer._handle.lock():
        store = buffer._handle.store
        files = store.reader.files if store.reader else None
        resizing.planned(store.manifest, capacity, streams, store.state, files, store.budget)
        if not store.locks.run_alone(lambda: None):
            why = (
                "resize needs the shard to itself; wait for any export or checkpoint, and close "
                "whatever else has its folder open"
            )
            raise BusyError(errno.EBUSY, why, str(store.folder))


def require_next(own: Sharding, after: Sharding, folder: Path) -> None:
    """A call that is sent again finds its own work done."""
    if own != after and own.resizes >= after.resizes:
        why = "another handle has resized the buffer meanwhile; try again"
        raise BusyError(errno.EBUSY, why, str(folder))


def carry_out(buffer: ReplayBuffer, capacity: int, streams: int) -> None:
    buffer._resize(capacity, streams)
    buffer._handle.store.state.note_clearing()  # Batches that were read ahead may have lost rows.
