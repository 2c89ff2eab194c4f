"""`ShardedBuffer`: the front door."""

import copy
import json
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import ray

from ...arguments import PathArgument, checked_seed, field_names, real_number, switch, whole_number
from ...batching.assembly import reshaped
from ...batching.prefetch import Beta, beta_schedule
from ...batching.tensors import Device
from ...errors import ArgumentError, UnsupportedError
from ...fields.roles import checked_roles
from ...fields.schema import Schema
from ...fields.values import Int64s, integers, stream_list
from ...sampling.request import Request, Window, optional_window
from ...steps import merged, priority_updates, row_count
from ...storage.format.ids import serials_and_streams
from .._columns import rows_of
from . import _whole
from ._batches import Batch, joined
from ._cluster import Cluster
from ._draws import Draws
from ._folders import lasting, portable
from ._intake import Intake, agreed_intake, check_priorities
from ._links import require_own_ray
from ._opening import close_shards, open_shards


class ShardedBuffer:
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
    def capacity(self) -> int:
        return self._plan.capacity

    @property
    def shards(self) -> int:
        return self._plan.shards

    @property
    def streams(self) -> int:
        return self._plan.streams

    @property
    def alpha(self) -> float | None:
        return self._plan.alpha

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

    def add(
        self, step: Mapping[str, Any] | None = None, /, *, stream: int = 0, **fields: Any
    ) -> int:
        """Store one transition, and return its id once the shard has it."""
        fields = merged(() if step is None else step, fields)
        return int(self._write(fields, np.array([self._stream(stream)]), ())[0])

    def add_batch(
        self,
        steps: Mapping[str, Any] | None = None,
        /,
        *,
        streams: Sequence[int] | Int64s | None = None,
        **fields: Any,
    ) -> Int64s:
        """Store one transition for each stream, or for each listed one, and return the ids."""
        numbers = stream_list(range(self.streams) if streams is None else streams, self.streams)
        return self._write(merged(() if steps is None else steps, fields), numbers, numbers.shape)

    def extend(
        self, steps: Mapping[str, Any] | None = None, /, *, stream: int = 0, **fields: Any
    ) -> Int64s:
        """Store consecutive transitions of one stream in one call, and return their ids."""
        fields = merged(() if steps is None else steps, fields)
        numbers = np.full(row_count(fields), self._stream(stream))
        return self._write(fields, numbers, numbers.shape)

    def sample(
        self,
        n: int,
        *,
        n_step: int | None = None,
        gamma: float = 0.99,
        beta: float = 0.4,
        replace: bool = True,
        stream: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """Draw `n` transitions from the whole buffer, uniformly or by priority."""
        request = Request.checked(n, None, n_step, gamma, replace, self._or_all(stream), fields)
        return self._draws.draw(request, real_number("beta", beta))

    def sample_sequences(
        self,
        n: int,
        length: int,
        *,
        pad: bool = False,
        cross_episodes: bool = False,
        n_step: int | None = None,
        gamma: float = 0.99,
        beta: float = 0.4,
        replace: bool = True,
        stream: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """Draw `n` windows of consecutive steps, uniformly or by the priority of the first."""
        window = Window(length, pad, cross_episodes)
        request = Request.checked(n, window, n_step, gamma, replace, self._or_all(stream), fields)
        return self._draws.draw(request, real_number("beta", beta))

    def sample_episodes(
        self,
        n: int,
        *,
        replace: bool = True,
        stream: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """Draw `n` complete episodes uniformly, padded with zeros to the longest, with `_mask`."""
        request = Request.checked(n, None, None, 1, replace, self._or_all(stream), fields)
        return self._draws.draw(request, None)

    def batches(
        self,
        n: int,
        *,
        length: int | None = None,
        epochs: int | None = None,
        prefetch: int = 2,
        device: Any = None,
        pad: bool = False,
        cross_episodes: bool = False,
        n_step: int | None = None,
        gamma: float = 0.99,
        beta: Beta = 0.4,
        replace: bool = True,
        stream: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Generator[Batch, None, None]:
        """Iterate over samples, or over sequences of `length`, with `prefetch` on their way."""
        window = optional_window(length, pad, cross_episodes)
        n, depth = whole_number("n", n, 1), whole_number("prefetch", prefetch)
        request = Request.checked(n, window, n_step, gamma, replace, self._or_all(stream), fields)
        epochs = None if epochs is None else whole_number("epochs", epochs)
        betas, on = beta_schedule(beta), None if device is None else Device(device)
        return self._draws.batches(request, betas, epochs, self._random, depth, on)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set a priority for each id. Evicted rows, and ids of -1, are ignored."""
        if self.alpha is None:
            raise ArgumentError("update_priorities needs a buffer that was created with alpha=")
        stored, priorities = priority_updates(self._plan.ids.resolve(ids), priorities)
        stored, priorities = stored[stored != -1], priorities[stored != -1]
        check_priorities(priorities, self.alpha)
        ids, routes = (
            self._plan.ids.issue(stored),
            self._plan.routes(serials_and_streams(stored)[1]).items(),
        )
        calls = {shard: ("update_priorities", ids[at], priorities[at]) for shard, at in routes}
        self._links.each(calls, self._links.skips)

    def read(
        self,
        start: int = 0,
        stop: int | None = None,
        *,
        stream: int | None = None,
        fields: Iterable[str] | None = None,
    ) -> Batch:
        """A stream's transitions, oldest first. `start` and `stop` work as in a slice."""
        stream = self._stream(self._named(stream))
        options = {"stream": stream, "fields": None if fields is None else field_names(fields)}
        return joined([self._links.one(stream % self.shards, "read", start, stop, options)])

    def get(self, ids: Any, *, fields: Iterable[str] | None = None) -> Batch:
        """The rows with these ids, and zeros for -1. Their shape leads that of each array."""
        streams = self.locate(ids)[1].ravel()
        streams[streams < 0] = streams.max(initial=0)  # Padding needs no shard of its own.
        return self._gather("get", self._plan.routes(streams), [integers("ids", ids)], fields)

    def take(
        self, serials: Any, *, stream: Any = None, fields: Iterable[str] | None = None
    ) -> Batch:
        """The transitions with these serial numbers. `stream` broadcasts with `serials`."""
        given = integers("serials", serials), integers("stream", self._named(stream))
        try:
            serials, streams = np.broadcast_arrays(*given)
        except ValueError:
            raise ArgumentError("the shapes of serials and stream do not match") from None
        if ((streams < 0) | (streams >= self.streams)).any():
            raise ArgumentError(f"stream must hold numbers from 0 to {self.streams - 1}")
        return self._gather("take", self._plan.routes(streams.ravel()), [serials, streams], fields)

    def bounds(self) -> tuple[Int64s, Int64s]:
        """For each stream, the serial numbers of its oldest row and of the next to be added."""
        both = np.empty((2, self.streams), np.int64)
        for shard, answer in self._links.every("bounds").items():
            both[:, shard :: self.shards] = answer
        return both[0], both[1]

    def locate(self, ids: Any) -> tuple[Int64s, Int64s]:
        """The serial number and the stream of each id, held or not. Both are -1 for padding."""
        return serials_and_streams(self._plan.ids.resolve(ids))

    def stats(self) -> dict[str, Any]:
        """Those of `ReplayBuffer` for the whole, and under `shards`, where each one is."""
        return _whole.stats(self._links)

    def clear(self, stream: int | None = None, *, before: int | None = None) -> None:
        """Drop the transitions of one stream or of all, or a stream's `before` a serial number."""
        if stream is None and before is None:
            self._links.every("clear", None, None)
        else:
            stream = self._stream(self._named(stream))
            self._links.one(stream % self.shards, "clear", stream, before)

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

    def __enter__(self) -> "ShardedBuffer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _links=copy.copy(state["_links"]), _owner=None)
        self._draws, self._random = Draws(self._links), np.random.default_rng()

    def __repr__(self) -> str:
        counts = f"{self.capacity}, shards={self.shards}, streams={self.streams}"
        return f"ShardedBuffer({self.path!r}, {counts})"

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

    def _named(self, stream: Any) -> Any:
        if stream is None and self.streams > 1:
            raise ArgumentError(f"the buffer has {self.streams} streams; say which with stream=")
        return 0 if stream is None else stream

    def _stream(self, stream: Any) -> int:
        return whole_number("stream", stream, 0, self.streams - 1)

    def _or_all(self, stream: Any) -> int:
        return -1 if stream is None else self._stream(stream)


def _checked_patience(timeout: Any, on_lost: Any) -> tuple[float, bool]:
    if on_lost not in ("raise", "skip"):
        raise ArgumentError(f'on_lost must be "raise" or "skip", not {on_lost!r}')
    if not real_number("timeout", timeout, 1e9):
        raise ArgumentError("timeout must be above zero")
    return float(timeout), on_lost == "skip"
