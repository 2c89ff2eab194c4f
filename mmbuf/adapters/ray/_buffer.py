"""`ShardedBuffer`: the front door."""

import copy
import json
import os
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import Any, Literal

import numpy as np
import ray

from ...arguments import PathArgument, checked_seed, field_names, real_number, switch
from ...base import BaseBuffer
from ...batching.assembly import reshaped
from ...batching.tensors import Device
from ...errors import ArgumentError, UnsupportedError
from ...fields.roles import checked_roles
from ...fields.schema import Schema
from ...fields.values import Floats, Int64s
from ...sampling.request import Names, Request
from ...storage.format.ids import ALL_STREAMS, serials_and_streams
from ..common import rows_of
from . import _whole
from ._batches import Batch, joined
from ._cluster import Cluster
from ._draws import Draws
from ._folders import lasting, portable
from ._intake import Intake, agreed_intake, check_priorities
from ._links import require_own_ray
from ._opening import close_shards, open_shards


class ShardedBuffer(BaseBuffer):
    """A `ReplayBuffer` whose streams are dealt in turn to `shards` Ray actors.

    Each keeps an ordinary buffer under `path` on its own node, which is created or resumed, within
    a `memory` of its own. New shards go to the nodes that have `resource`. A shard that is silent
    for `timeout` seconds raises `ShardLostError`, or with `on_lost="skip"` is left out of draws.
    Threads may share the handle, and it may be passed to any tasks and actors.
    """

    def __init__(
        self,
        path: PathArgument,
        capacity: int | None = None,
        *,
        shards: int | None = None,
        streams: int | None = None,
        memory: int | str | None = "auto",
        schema: Any = None,
        roles: Mapping[str, str | None] | None = None,
        seed: int | None = None,
        alpha: float | None = None,
        frame_stack: int | Mapping[str, Any] | None = None,
        store_as: Any = None,
        compress: str | None = None,
        resource: str = "CPU",
        timeout: float = 120,
        on_lost: Literal["raise", "skip"] = "raise",
    ) -> None:
        settings = {"capacity": capacity, "shards": shards, "streams": streams, "alpha": alpha}
        options = {"frame_stack": frame_stack, "store_as": store_as, "compress": compress}
        options |= {"memory": memory, "schema": schema, "roles": checked_roles(roles)}
        seed = checked_seed(seed)
        patience = _checked_patience(timeout, on_lost)
        self._links = open_shards(lasting(path), settings, options, seed, resource, *patience)
        self._plan, self._draws = self._links.plan, Draws(self._links)
        self._capacity, self._streams = self._plan.capacity, self._plan.streams
        self._alpha, self._ids = self._plan.alpha, self._plan.ids
        self._intake: Intake | None = None
        self._random, self._owner = np.random.default_rng(seed), os.getpid()

    @classmethod
    def restore(
        cls,
        archive: PathArgument,
        path: PathArgument,
        *,
        roles: Mapping[str, str | None] | None = None,
        memory: int | str | None = "auto",
        resource: str = "CPU",
        timeout: float = 120,
        on_lost: Literal["raise", "skip"] = "raise",
    ) -> "ShardedBuffer":
        """A new buffer from a sharded checkpoint or export, each shard where its part is."""
        timeout, roles = _checked_patience(timeout, on_lost)[0], checked_roles(roles)
        require_own_ray()
        Cluster(lasting(path), resource, timeout).restore(portable(archive), memory, roles)
        return cls(path, memory=memory, resource=resource, timeout=timeout, on_lost=on_lost)

    @property
    def path(self) -> str:
        """The folder that has a node's shards."""
        return self._links.path

    @property
    def shards(self) -> int:
        return self._plan.shards

    @property
    def schema(self) -> dict[str, Any] | None:
        """The fields as nested (shape, dtype) pairs, or None before the first transition."""
        stored = self._stored_schema()
        return None if stored is None else Schema.from_json(stored).tree

    def options(
        self, *, timeout: float | None = None, on_lost: Literal["raise", "skip"] | None = None
    ) -> "ShardedBuffer":
        """Another handle on the same shards, which treats a lost one differently."""
        other = copy.copy(self)
        links = other._links
        links.timeout, links.skips = _checked_patience(
            links.timeout if timeout is None else timeout,
            ("skip" if links.skips else "raise") if on_lost is None else on_lost,
        )
        return other

    def __len__(self) -> int:
        answers = self._links.every("bounds", skip=self._links.skips)
        return sum(int((ends - oldest).sum()) for oldest, ends in answers.values())

    def bounds(self) -> tuple[Int64s, Int64s]:
        """For each stream, the serial numbers of its oldest row and of the next to be added."""
        both = np.empty((2, self.streams), np.int64)
        for shard, answer in self._links.every("bounds").items():
            both[:, shard :: self.shards] = answer
        return both[0], both[1]

    def stats(self) -> dict[str, Any]:
        """Those of `ReplayBuffer` for the whole, and under `shards`, where each one is."""
        return _whole.stats(self._links)

    def export_hdf5(
        self,
        folder: PathArgument,
        *,
        layout: str = "flat",
        part_size: int | str | None = None,
        overwrite: bool = False,
    ) -> None:
        """Have every shard export to `folder` at once. `import_archive` reads the parts as one."""
        if layout == "minari":
            raise UnsupportedError("a Minari data set has no parts; export, and then mmbuf.convert")
        self._save("export", folder, {"layout": layout, "part_size": part_size}, overwrite)

    def checkpoint(
        self, folder: PathArgument, *, info: Any = None, overwrite: bool = False
    ) -> None:
        """Have every shard save what the checkpoint in `folder` lacks, which stays whole until the
        new one is. `import_archive` reads the parts as one."""
        try:
            info = json.loads(json.dumps(info, default=lambda number: number.tolist()))
        except (TypeError, ValueError, AttributeError, RecursionError) as error:
            raise ArgumentError(f"info must be JSON: {error}") from error
        self._save("checkpoint", folder, {"info": info}, overwrite)

    def flush(self) -> None:
        """Wait until every transition would survive a power loss."""
        self._links.every("flush", skip=self._links.skips)

    def close(self) -> None:
        """The handle that opened the buffer flushes and ends the shards. Any other only lets go."""
        if self._owner == os.getpid() and self._links.actors is not None and ray.is_initialized():
            close_shards(self._links, range(self.shards), self._links.skips)
        self._links.actors = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _links=copy.copy(state["_links"]), _owner=None)
        self._draws, self._random = Draws(self._links), np.random.default_rng()

    def __repr__(self) -> str:
        counts = f"{self.capacity}, shards={self.shards}, streams={self.streams}"
        return f"ShardedBuffer({self.path!r}, {counts})"

    def _add(self, fields: dict[str, Any], stream: int) -> int:
        return int(self._write(fields, np.array([stream]), ())[0])

    def _add_rows(self, fields: dict[str, Any], rows: int, streams: int | Int64s) -> Int64s:
        return self._write(fields, np.full(rows, streams), (rows,))

    def _sample(self, request: Request) -> Batch:
        return self._draws.draw(request)

    def _batches(
        self,
        request: Request,
        beta: Callable[[int], float],
        epochs: int | None,
        prefetch: int,
        device: Device | None,
    ) -> Generator[Batch, None, None]:
        return self._draws.batches(request, beta, epochs, self._random, prefetch, device)

    def _update_priorities(self, ids: Int64s, priorities: Floats) -> None:
        stored, priorities = ids[ids != -1], priorities[ids != -1]
        check_priorities(priorities, self._alpha or 0)
        ids, routes = self._ids.issue(stored), self._plan.routes(serials_and_streams(stored)[1])
        calls = {s: ("update_priorities", ids[at], priorities[at]) for s, at in routes.items()}
        self._links.each(calls, self._links.skips)

    def _read(self, stream: int, rows: slice, fields: Names | None) -> Batch:
        call = "read", rows.start, rows.stop, {"stream": stream, "fields": fields}
        return joined([self._links.one(stream % self.shards, *call)])

    def _get(self, ids: Int64s, fields: Names | None) -> Batch:
        streams = serials_and_streams(ids.ravel())[1]
        streams[streams < 0] = streams.max(initial=0)  # Padding needs no shard of its own.
        issued = np.where(ids < 0, -1, self._ids.issue(ids.ravel()).reshape(ids.shape))
        return self._gather("get", self._plan.routes(streams), [issued], fields)

    def _take(self, serials: Int64s, streams: Int64s, fields: Names | None) -> Batch:
        serials, streams = np.broadcast_arrays(serials, streams)
        return self._gather("take", self._plan.routes(streams.ravel()), [serials, streams], fields)

    def _clear(self, stream: int, before: int | None) -> None:
        if stream == ALL_STREAMS:
            self._links.every("clear", None, None)
        else:
            self._links.one(stream % self.shards, "clear", stream, before)

    def _write(self, fields: dict[str, Any], streams: Int64s, lead: tuple[int, ...]) -> Int64s:
        ids, routes = np.empty(len(streams), np.int64), self._plan.routes(streams)
        if not routes:
            return ids
        self._intake = self._intake or agreed_intake(self._links, min(routes), fields, lead)
        rows, caller = self._intake.rows(fields, lead), self._links.caller
        parts = {s: rows_of(rows, at) if len(routes) > 1 else rows for s, at in routes.items()}
        self._intake.settle(self._links, routes)
        schema = self._intake.schema
        shows_breaks = "_first" in rows or schema.observation in schema.pairs
        with caller.writing:  # A shard keeps the receipt of only one write from each process.
            call = "write", caller.name, next(caller.numbers)
            calls = {s: (*call, streams[at], parts[s], shows_breaks) for s, at in routes.items()}
            for shard, stored in self._links.each(calls).items():
                ids[routes[shard]] = stored
        return ids

    def _gather(
        self, call: str, routes: dict[int, Int64s], keys: list[Int64s], fields: Iterable[str] | None
    ) -> Batch:
        routes, names = routes or {0: np.arange(0)}, None if fields is None else field_names(fields)
        calls = {s: (call, *(each.ravel()[at] for each in keys), names) for s, at in routes.items()}
        parts = self._links.each(calls)
        return reshaped(joined(list(parts.values()), list(routes.values())), keys[0].shape)

    def _save(
        self, kind: str, folder: PathArgument, options: dict[str, Any], overwrite: bool
    ) -> None:
        target, overwrite = lasting(folder), switch("overwrite", overwrite)
        self._links.every("settle", self._stored_schema())  # so that an empty shard has one too
        _whole.save(self._links, kind, target, options, overwrite)

    def _stored_schema(self) -> Any:
        answers = self._links.every("settle", None, skip=self._links.skips)
        return next((schema for schema, *_ in answers.values() if schema is not None), None)


def _checked_patience(timeout: Any, on_lost: Any) -> tuple[float, bool]:
    if on_lost not in ("raise", "skip"):
        raise ArgumentError(f'on_lost must be "raise" or "skip", not {on_lost!r}')
    if not real_number("timeout", timeout, 1e9):
        raise ArgumentError("timeout must be above zero")
    return float(timeout), on_lost == "skip"
