"""Applying each write once, although Ray sends it again if the shard dies before it answers."""

import errno
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ... import ReplayBuffer
from ...errors import BusyError, DiskError
from ...fields.values import Int64s
from ...storage.format.manifest import Manifest

_NAME = "receipts.sqlite"
_TABLE = """CREATE TABLE IF NOT EXISTS receipts
    (writer TEXT PRIMARY KEY, session TEXT, number INTEGER, ids BLOB, places BLOB)"""


class Receipts:
    """Each writer's last write: the id of each row, or -1 for one that is not stored.

    While a write is under way, its receipt has the stream and serial number that each row is to
    get, so the buffer's bounds tell how far it came. Receipts have to survive only a kill: a
    node that loses power leaves the cluster. Their lock keeps a second actor out of the folder.
    """

    def __init__(self, folder: Path, session: str) -> None:
        self._path, self._session, self._is_settled = folder / _NAME, session, False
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
        writer: str,
        number: int,
        streams: Int64s,
        store: Callable[[int], Int64s],
    ) -> Int64s:
        """Have a row stored in each of `streams`, which are all the same or all different.

        `store(start)` adds the rows from `start` on. One that is cut short keeps its earlier rows.
        """
        self.settle(buffer)
        ids = np.full(len(streams), -1, np.int64)
        for last, known in self._run("SELECT number, ids FROM receipts WHERE writer = ?", writer):
            if last > number:  # An echo, whose answer nobody waits for.
                return ids
            if last == number:
                ids = np.frombuffer(known, np.int64).copy()
        if (start := np.count_nonzero(ids >= 0)) < len(ids):
            rest = streams[start:]
            serials = buffer.bounds()[1][rest] + np.arange(len(rest)) * (rest[0] == rest[-1])
            self._is_settled = False
            receipt = (
                writer,
                self._session,
                number,
                ids.tobytes(),
                np.stack([rest, serials]).tobytes(),
            )
            self._run("REPLACE INTO receipts VALUES (?, ?, ?, ?, ?)", *receipt)
            ids[start:] = store(int(start))
            self._finish(writer, ids)
            self._is_settled = True
        return ids

    def settle(self, buffer: ReplayBuffer) -> None:
        """Complete the receipt of a write that was cut short, before the bounds move again."""
        if self._is_settled:
            return
        for writer, known, places in self._run(
            "SELECT writer, ids, places FROM receipts WHERE places IS NOT NULL"
        ):
            ids = np.frombuffer(known, np.int64).copy()
            streams, serials = np.frombuffer(places, np.int64).reshape(2, -1)
            start, newest = len(ids) - len(streams), buffer.bounds()[1][streams] - 1
            if count := np.count_nonzero(serials <= newest):
                # A long write evicts its own first rows, but a run's stored ids are consecutive.
                last = buffer.take(newest[:count], stream=streams[:count], fields=["_id"])["_id"]
                own = Manifest.read(buffer.path).ids
                stored = own.resolve(last) - (newest - serials)[:count]
                ids[start : start + count] = own.issue(stored)
            self._finish(writer, ids)
        self._is_settled = True

    def close(self) -> None:
        if self._database is not None:
            self._database.close()

    def _finish(self, writer: str, ids: Int64s) -> None:
        self._run(
            "UPDATE receipts SET ids = ?, places = NULL WHERE writer = ?", ids.tobytes(), writer
        )

    def _run(self, statement: str, *values: Any) -> list[Any]:
        try:
            if self._database is None:
                self._database = sqlite3.connect(self._path, timeout=5, isolation_level=None)
            return self._database.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            if "locked" in str(error):
                why = "another ShardedBuffer has this shard open; pass its handle, or close it"
                raise BusyError(errno.EWOULDBLOCK, why, str(self._path.parent)) from None
            code = errno.ENOSPC if "full" in str(error) else errno.EIO
            raise DiskError(code, str(error), str(self._path)) from None
