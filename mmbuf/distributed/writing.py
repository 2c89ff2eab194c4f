"""Adding rows. The caller checks them all, so that one shard cannot store what another refuses.

Ray sends a write again if the shard dies before it answers. Receipts make it count once.
"""

import errno
import itertools
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..buffer import ReplayBuffer
from ..errors import BusyError, DiskError
from ..fields.schema import Schema
from ..fields.trees import rows_of
from ..fields.values import Batch, Int64s
from ..storage.write.rows import checked_rows, first_schema

if TYPE_CHECKING:
    from .client import ShardClient

_NAME = "receipts.sqlite"
_TABLE = """CREATE TABLE IF NOT EXISTS receipts
    (writer TEXT PRIMARY KEY, session TEXT, number INTEGER, ids BLOB, places BLOB)"""


def write(
    client: "ShardClient", fields: dict[str, Any], lead: tuple[int, ...], streams: Int64s
) -> Int64s:
    """Store a row in each of `streams`, which are all the same or all different."""
    caller, routes = client.caller, client.sharding.routes(streams)
    ids = np.empty(len(streams), np.int64)
    if not routes:
        return ids
    schema = caller.schema or _agree_on_schema(client, min(routes), fields, lead)
    rows = checked_rows(fields, lead, schema, caller.encodings, client.sharding.alpha)
    # A shard that was away at the first write would otherwise guess a schema of its own.
    if unsure := routes.keys() - caller.shards_with_schema:
        client.each(dict.fromkeys(unsure, ("set_schema", schema)))
        caller.shards_with_schema |= unsure
    shows_breaks = "_first" in rows or schema.observation in schema.pairs
    with caller.write_lock:  # A shard keeps the receipt of only one write from each process.
        number, calls = next(caller.write_numbers), {}
        for shard, places in routes.items():
            part = rows_of(rows, places) if len(routes) > 1 else rows
            calls[shard] = "write", caller.name, number, streams[places], part, shows_breaks
        for shard, stored in client.each(calls).items():
            ids[routes[shard]] = stored
    return ids


def _agree_on_schema(
    client: "ShardClient", shard: int, fields: dict[str, Any], lead: tuple[int, ...]
) -> Schema:
    """Learn the schema that `shard` has. If it has none, shard 0 decides between first writers."""
    stored = client.one(shard, "manifest")
    if stored.layout is None:
        stored = client.one(0, "manifest")
        if stored.layout is None:
            own = first_schema(fields, lead, stored.roles, stored.packing, stored.alpha)
            stored = client.one(0, "set_schema", own)
        client.every("set_schema", stored.layout.schema, skip=True)
    schema: Schema = stored.layout.schema
    client.caller.encodings = stored.packing.encodings(schema)
    client.caller.schema = schema  # last, since another thread may be looking
    return schema


class ShardWriter:
    """A shard's side. A change of caller is a break, as it is where that takes a reopening."""

    def __init__(self, buffer: ReplayBuffer, receipts: "Receipts") -> None:
        self._buffer, self._receipts = buffer, receipts
        self._last_callers: dict[int, str] = {}  # by stream

    def write(
        self, caller: str, number: int, streams: Int64s, rows: Batch, shows_breaks: bool
    ) -> Int64s:
        def store(start: int) -> Int64s:
            rest = slice(start, None)
            return self._add(caller, streams[rest], rows_of(rows, rest), shows_breaks)

        return self._receipts.write(self._buffer, caller, number, streams, store)

    def _add(self, caller: str, streams: Int64s, rows: Batch, shows_breaks: bool) -> Int64s:
        numbers, firsts = np.unique(streams, return_index=True)
        is_break = np.zeros(len(streams), bool)
        if not shows_breaks:
            is_break[firsts] = [self._last_callers.get(s, caller) != caller for s in numbers]
        self._last_callers |= dict.fromkeys(streams[is_break].tolist(), "")  # in case it fails
        # A `_first` of False would overrule the end flags, so the other rows go apart.
        edges, ids = [0, *(np.flatnonzero(np.diff(is_break)) + 1), len(streams)], []
        for start, stop in itertools.pairwise(edges):
            part, own = rows_of(rows, slice(start, stop)), streams[start:stop]
            if is_break[start]:
                part["_first"] = is_break[start:stop]
            target = int(own[0]) if own[0] == own[-1] else own
            ids.append(self._buffer._add_rows(part, len(own), target))
        self._last_callers |= dict.fromkeys(numbers.tolist(), caller)
        return np.concatenate(ids)


class Receipts:
    """Each caller's last write: the id of each row, or -1 for one that is not stored.

    While a write is under way, its receipt has the stream and serial number that each row is to
    get, so the buffer's bounds tell how far it came. Receipts have to survive only a kill: a
    node that loses power leaves the cluster. Their lock keeps a second actor out of the folder.
    """

    def __init__(self, folder: Path, session: str) -> None:
        self._path, self._session = folder / _NAME, session
        self._may_be_unfinished = True
        self._database: sqlite3.Connection | None = None
        try:
            self._run("PRAGMA locking_mode = EXCLUSIVE")
            self._run("PRAGMA journal_mode = WAL")
            self._run("PRAGMA synchronous = NORMAL")
            self._run(_TABLE)
            self._run("DELETE FROM receipts WHERE session != ?", session)
        except BaseException:
            self.close()
            raise

    def write(
        self,
        buffer: ReplayBuffer,
        caller: str,
        number: int,
        streams: Int64s,
        store: Callable[[int], Int64s],
    ) -> Int64s:
        """Have a row stored in each of `streams`, unless an earlier try of this write did that.

        `store(start)` adds the rows from `start` on. One that is cut short keeps its earlier rows.
        """
        self.recover(buffer)
        ids = np.full(len(streams), -1, np.int64)
        for last, known in self._run("SELECT number, ids FROM receipts WHERE writer = ?", caller):
            if last > number:  # An echo, whose answer nobody waits for.
                return ids
            if last == number:
                ids = np.frombuffer(known, np.int64).copy()
        if (start := int(np.count_nonzero(ids >= 0))) < len(ids):
            rest = streams[start:]
            serials = buffer.bounds()[1][rest]
            if rest[0] == rest[-1]:
                serials += np.arange(len(rest))
            places = np.stack([rest, serials])
            receipt = caller, self._session, number, ids.tobytes(), places.tobytes()
            self._may_be_unfinished = True
            self._run("REPLACE INTO receipts VALUES (?, ?, ?, ?, ?)", *receipt)
            ids[start:] = store(start)
            self._finish(caller, ids)
            self._may_be_unfinished = False
        return ids

    def recover(self, buffer: ReplayBuffer) -> None:
        """Complete the receipt of a write that was cut short, before the bounds move again."""
        if not self._may_be_unfinished:
            return
        unfinished = self._run("SELECT writer, ids, places FROM receipts WHERE places IS NOT NULL")
        for caller, known, places in unfinished:
            ids = np.frombuffer(known, np.int64).copy()
            streams, serials = np.frombuffer(places, np.int64).reshape(2, -1)
            start, newest = len(ids) - len(streams), buffer.bounds()[1][streams] - 1
            if count := np.count_nonzero(serials <= newest):
                # A long write evicts its own first rows, but a run's stored ids are consecutive.
                last = buffer.take(newest[:count], stream=streams[:count], fields=["_id"])["_id"]
                stored = buffer._ids.resolve(last) - (newest - serials)[:count]
                ids[start : start + count] = buffer._ids.issue(stored)
            self._finish(caller, ids)
        self._may_be_unfinished = False

    def close(self) -> None:
        if self._database is not None:
            self._database.close()

    def _finish(self, caller: str, ids: Int64s) -> None:
        statement = "UPDATE receipts SET ids = ?, places = NULL WHERE writer = ?"
        self._run(statement, ids.tobytes(), caller)

    def _run(self, statement: str, *values: Any) -> list[Any]:
        try:
            if self._database is None:
                self._database = sqlite3.connect(self._path, timeout=5, isolation_level=None)
            return self._database.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:  # It has a code only from Python 3.11 on.
            if "locked" in str(error):
                why = "another ShardedBuffer has this shard open; pass its handle, or close it"
                raise BusyError(errno.EWOULDBLOCK, why, str(self._path.parent)) from None
            code = errno.ENOSPC if "full" in str(error) else errno.EIO
            raise DiskError(code, str(error), str(self._path)) from None
