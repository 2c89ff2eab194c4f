"""The actor: one ordinary buffer, which speaks the whole buffer's stream numbers and ids."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import ray

from ... import ReplayBuffer, proposals
from ...errors import ClosedError, Error, disk_errors
from .._columns import rows_of
from ._batches import Batch, joined
from ._folders import LABEL, read_label, shard_folder
from ._plan import Int64s, Plan
from ._receipts import Receipts
from ._saving import Saver


class ShardLostError(Error, ConnectionError):
    """A shard did not answer within the timeout, or its node or its folder is gone."""


class Shard:
    """Ray restarts it with the same arguments, so it never creates a folder. Calls take turns."""

    def __init__(
        self, path: str, plan: Plan, number: int, session: str, options: dict[str, Any]
    ) -> None:
        self._folder, self._plan, self._number = shard_folder(path, number), plan, number
        self._session, self._options = session, options
        self._resources: ExitStack | None = None
        self._passes: dict[str, _Pass] = {}
        self._greatest_elsewhere, self._is_closed = 0.0, False

    def call(self, call: tuple[Any, ...]) -> Any:
        """Run a method. An error is returned, since Ray would wrap one that is raised.

        Its name and arguments come as one, since Ray serializes each argument at a fixed cost.
        """
        if self._is_closed:
            return ClosedError(f"the buffer in {self._folder.parent} is closed")
        try:
            with disk_errors(self._folder):
                if self._resources is None:
                    self._open()
                return getattr(self, call[0])(*call[1:])
        except Error as error:
            if isinstance(error, OSError) and error.strerror:
                message = self._plan.global_message(self._number, error.strerror)
                return type(error)(error.errno, f"shard {self._number}: {message}", error.filename)
            return type(error)(self._plan.global_message(self._number, str(error)))

    def _open(self) -> None:
        label = self._folder / LABEL
        if not label.is_file() or read_label(self._folder) != (self._plan, self._number):
            raise ShardLostError(f"shard {self._number} is no longer in {self._folder}")
        with ExitStack() as stack:
            self._receipts = stack.enter_context(closing(Receipts(self._folder, self._session)))
            self._buffer = stack.enter_context(ReplayBuffer(self._folder, **self._options))
            self._saver = stack.enter_context(
                closing(Saver(self._buffer, self._plan, self._number))
            )
            label.touch()  # which tells this folder from any clone of its disk
            self._resources = stack.pop_all()

    def settle(self, schema: Any) -> tuple[Any, Any]:
        """Take `schema` unless there is one. Returns the schema, and what narrows its values."""
        if schema is not None and self._buffer.schema is None:
            ReplayBuffer(self._folder, schema=schema, memory=self._options["memory"]).close()
        description = json.loads((self._folder / "mmbuf.json").read_bytes())
        return self._buffer.schema, description["store_as"]

    def write(self, writer: str, number: int, streams: Int64s, rows: Batch) -> Any:
        buffer, own = self._buffer, streams // self._plan.shards
        greatest = self._greatest_elsewhere
        if (
            greatest
            and "_priority" not in rows
            and greatest > proposals.propose(buffer, 0).greatest_priority
        ):
            rows["_priority"] = np.full(len(own), greatest)

        def store(start: int) -> Int64s:
            rest = rows_of(rows, slice(start, None))
            if own[0] == own[-1]:
                return buffer.extend(rest, stream=int(own[0]))
            return buffer.add_batch(rest, streams=own[start:])

        ids = self._receipts.write(buffer, writer, number, own, store)
        return self._plan.global_ids(self._number, ids)

    def propose(
        self, n: int, options: dict[str, Any], greatest_elsewhere: float | None, accepts: bool
    ) -> tuple[Any, Batch | None]:
        """A proposal and, if no other shard competes with it, its batch."""
        if greatest_elsewhere is not None:
            self._greatest_elsewhere = greatest_elsewhere
        proposal = proposals.propose(self._buffer, n, **self._local(options))
        return proposal, self.accept(proposal, n) if accepts and len(proposal.times) == n else None

    def accept(self, proposal: Any, count: int) -> Batch:
        return self._global(proposals.accept(self._buffer, proposal, count))

    def begin_pass(self, name: str, n: int, options: dict[str, Any]) -> int:
        """Returns how many rows the pass is over, and so at most how many windows."""
        options, (oldest, ends) = self._local(options), self._buffer.bounds()
        self._passes[name] = _Pass(self._buffer.batches(n, epochs=1, prefetch=0, **options))
        return int((ends - oldest)[options["stream"]].sum())

    def continue_pass(self, name: str, count: int) -> Batch | None:
        if name not in self._passes:
            raise ShardLostError(f"shard {self._number} restarted, and lost its place in the epoch")
        batch = self._passes[name].take(count)
        return None if batch is None else self._global(batch)

    def end_pass(self, name: str) -> None:
        self._passes.pop(name, None)

    def update_priorities(self, ids: Int64s, priorities: Any) -> None:
        self._buffer.update_priorities(self._plan.local_ids(ids), priorities)

    def read(self, start: int, stop: int | None, options: dict[str, Any]) -> Batch:
        return self._global(self._buffer.read(start, stop, **self._local(options)))

    def get(self, ids: Int64s, fields: Any) -> Batch:
        return self._global(self._buffer.get(self._plan.local_ids(ids), fields=fields))

    def take(self, serials: Int64s, streams: Int64s, fields: Any) -> Batch:
        own = streams // self._plan.shards
        return self._global(self._buffer.take(serials, stream=own, fields=fields))

    def bounds(self) -> tuple[Int64s, Int64s]:
        return self._buffer.bounds()

    def stats(self) -> dict[str, Any]:
        node = ray.get_runtime_context().get_node_id()
        return self._buffer.stats() | {"node": node, "pid": os.getpid(), "path": str(self._folder)}

    def clear(self, stream: int | None, before: int | None) -> None:
        self._receipts.settle(self._buffer)
        self._buffer.clear(None if stream is None else stream // self._plan.shards, before=before)

    def flush(self) -> None:
        self._buffer.flush()

    def save(self, step: str, job: Any) -> Any:
        return getattr(self._saver, step)(job)

    def close(self) -> None:
        assert self._resources is not None
        self._is_closed = True
        self._resources.close()

    def _local(self, options: dict[str, Any]) -> dict[str, Any]:
        stream = options["stream"]
        return options | {"stream": None if stream is None else stream // self._plan.shards}

    def _global(self, batch: Batch) -> Batch:
        return batch | {"_id": self._plan.global_ids(self._number, batch["_id"])}


class _Pass:
    """A shuffled pass, handed out in pieces of any size."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches, self._waiting = batches, [next(batches)]  # The first fixes its rows.

    def take(self, count: int) -> Batch | None:
        while sum(len(batch["_id"]) for batch in self._waiting) < count:
            if (batch := next(self._batches, None)) is None:
                break
            self._waiting.append(batch)
        rows = joined(self._waiting)
        self._waiting = [rows_of(rows, slice(count, None))]
        return rows_of(rows, slice(count)) if len(rows["_id"]) else None
