"""The actor: one ordinary buffer, which speaks the whole buffer's stream numbers and ids."""

import itertools
import os
from contextlib import ExitStack, closing, suppress
from typing import Any

import numpy as np
import ray

from ... import ReplayBuffer
from ...distributed import proposals
from ...errors import ClosedError, Error, disk_errors
from ...fields.schema import Schema
from ...fields.values import Int64s
from ...sampling.request import Request
from ...storage.budget import Budget
from ...storage.format.manifest import Manifest
from ...storage.store import Store
from ..common import rows_of
from ._batches import Batch, first_ids, joined
from ._folders import LABEL, SIGN, read_label, shard_folder
from ._plan import Plan
from ._receipts import Receipts
from ._saving import Saver
from ._translation import Translation

ASIDE = "aside"  # the concurrency group of the one call that does not wait its turn
Hint = tuple[int, float]  # a shard's last clearing, and the greatest priority elsewhere since then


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
        self._hint: Hint = 0, 0.0
        self._translation: Translation | None = None
        self._writers: dict[int, str] = {}  # the last of each stream
        self._is_closed = False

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
            told = str if self._translation is None else self._translation.message
            if isinstance(error, OSError) and error.strerror:
                message = f"shard {self._number}: {told(error.strerror)}"
                return type(error)(error.errno, message, error.filename)
            return type(error)(told(str(error)))

    @ray.method(concurrency_group=ASIDE)  # type: ignore[untyped-decorator]
    def last_clearing(self) -> int | None:
        """None if only a call can tell. A learner asks this, and must not wait for a read."""
        with suppress(Error):
            return None if self._resources is None else proposals.last_clearing(self._buffer)
        return None

    def _open(self) -> None:
        label = self._folder / LABEL
        if not label.is_file() or read_label(self._folder) != (self._plan, self._number):
            raise ShardLostError(f"shard {self._number} is no longer in {self._folder}")
        own = Manifest.read(self._folder).ids
        self._translation = translation = Translation(self._plan, self._number, self._folder, own)
        self._inward, self._outward = translation.inward, translation.outward
        with ExitStack() as stack:
            self._receipts = stack.enter_context(closing(Receipts(self._folder, self._session)))
            self._buffer = stack.enter_context(ReplayBuffer(self._folder, **self._options))
            self._saver = stack.enter_context(
                closing(Saver(self._buffer, self._plan, self._number))
            )
            for sign in self._folder.glob(f"{SIGN}*"):  # A kill left it.
                sign.unlink(missing_ok=True)
            self._resources = stack.pop_all()

    def settle(self, schema: Any) -> tuple[Any, Any, Any]:
        """Take `schema`, as JSON and so with its very roles, unless there is one.

        Returns the schema, what narrows its values, and the roles that were asked for.
        """
        if schema is not None and self._buffer.schema is None:
            budget = Budget.parse(self._options["memory"])
            with closing(Store(self._folder, budget, writable=True)) as store:
                store.set_schema(Schema.from_json(schema))
        stored = Manifest.read(self._folder)
        known = stored.layout and stored.layout.schema.to_json()
        return known, stored.packing.store_as, stored.roles

    def write(
        self, writer: str, number: int, streams: Int64s, rows: Batch, shows_breaks: bool
    ) -> Any:
        buffer, own = self._buffer, streams // self._plan.shards
        clearing, greatest = self._hint
        if (
            greatest
            and "_priority" not in rows
            and clearing == proposals.last_clearing(buffer)
            and greatest > proposals.propose(buffer, Request(0)).greatest_priority
        ):
            rows["_priority"] = np.full(len(own), greatest)

        def store(start: int) -> Int64s:
            rest = rows_of(rows, slice(start, None))
            return self._add_in_turn(writer, rest, own[start:], shows_breaks)

        return self._outward(self._receipts.write(buffer, writer, number, own, store))

    def _add(self, rows: Batch, streams: Int64s) -> Int64s:
        if streams[0] == streams[-1]:
            return self._buffer.extend(rows, stream=int(streams[0]))
        return self._buffer.add_batch(rows, streams=streams)

    def _add_in_turn(self, writer: str, rows: Batch, streams: Int64s, shows_breaks: bool) -> Int64s:
        """A change of writer is a break, as it is where that takes a reopening."""
        numbers, places = np.unique(streams, return_index=True)
        firsts, ids = np.zeros(len(streams), bool), []
        if not shows_breaks:
            firsts[places] = [
                self._writers.get(each, writer) != writer for each in numbers.tolist()
            ]
        self._writers |= dict.fromkeys(streams[firsts].tolist(), "")  # in case the write fails
        # A `_first` of False would overrule the end flags, so the other rows go apart.
        for start, stop in itertools.pairwise(
            [0, *np.flatnonzero(np.diff(firsts)) + 1, len(firsts)]
        ):
            marks = {"_first": firsts[start:stop]} if firsts[start] else {}
            ids.append(self._add(rows_of(rows, slice(start, stop)) | marks, streams[start:stop]))
        self._writers |= dict.fromkeys(numbers.tolist(), writer)
        return np.concatenate(ids)

    def propose(self, request: Request, hint: Hint | None, accepts: bool) -> tuple[Any, Any]:
        """A proposal and, if no other shard competes with it, its batch."""
        self._hint = hint or self._hint
        own = request._replace(stream=request.stream // self._plan.shards)  # -1 stays so.
        proposal = proposals.propose(self._buffer, own)
        is_whole = accepts and proposal.choice.size == request.n
        return proposal, self.accept(proposal, request.n) if is_whole else None

    def accept(self, proposal: Any, count: int) -> Batch:
        return self._global(proposals.accept(self._buffer, proposal, count))

    def begin_pass(self, name: str, n: int, options: dict[str, Any], pulse: Any) -> int:
        """Returns how many rows the pass is over, and so at most how many windows.

        `pulse` is an object of the client's, which is lost if that is killed before `end_pass`.
        """
        self._passes = {key: each for key, each in self._passes.items() if each.has_client()}
        options, (oldest, ends) = self._local(options), self._buffer.bounds()
        self._passes[name] = _Pass(self._buffer, n, options, pulse)
        return int((ends - oldest)[options["stream"]].sum())

    def continue_pass(self, name: str, count: int) -> tuple[Batch | None, int]:
        """Some rows, and the last clearing before they were found to be held."""
        if name not in self._passes:
            raise ShardLostError(f"shard {self._number} restarted, and lost its place in the epoch")
        batch = self._passes[name].take(count)
        return batch and self._global(batch), proposals.last_clearing(self._buffer)

    def end_pass(self, name: str) -> None:
        self._passes.pop(name, None)

    def update_priorities(self, ids: Int64s, priorities: Any) -> None:
        self._buffer.update_priorities(self._inward(ids), priorities)

    def read(self, start: int, stop: int | None, options: dict[str, Any]) -> Batch:
        return self._global(self._buffer.read(start, stop, **self._local(options)))

    def get(self, ids: Int64s, fields: Any) -> Batch:
        return self._global(self._buffer.get(self._inward(ids), fields=fields))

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
        return batch | {"_id": self._outward(batch["_id"])}


class _Pass:
    """A shuffled pass, handed out in pieces of any size."""

    def __init__(self, buffer: ReplayBuffer, n: int, options: dict[str, Any], pulse: Any) -> None:
        self._pulse = pulse
        self._buffer, self._batches = buffer, buffer.batches(n, epochs=1, prefetch=0, **options)
        self._waiting = next(self._batches)  # The first fixes its rows.

    def has_client(self) -> bool:
        try:
            with suppress(ray.exceptions.GetTimeoutError):
                ray.get(self._pulse, timeout=0.1)
        except ray.exceptions.ObjectLostError:
            return False
        return True

    def take(self, count: int) -> Batch | None:
        serials, streams = self._buffer.locate(first_ids(self._waiting))
        is_held = serials >= self._buffer.bounds()[0][streams]
        parts = [self._waiting if is_held.all() else rows_of(self._waiting, is_held)]
        while sum(len(part["_id"]) for part in parts) < count:
            if (batch := next(self._batches, None)) is None:
                break
            parts.append(batch)
        rows = joined(parts)
        self._waiting = rows_of(rows, slice(count, None))
        return rows_of(rows, slice(count)) if len(rows["_id"]) else None
