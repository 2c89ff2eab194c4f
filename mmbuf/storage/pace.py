"""How a learner and the actors on one machine learn of each other: by locks, which die with them.

A learner holds the byte whose number is how many rows may have been added. So even a read-only
handle can tell the actors, and with several learners the slowest counts.
"""

import threading
import time
from collections.abc import Callable

import numpy as np

from ..fields.values import Int64s
from .files.locks import ALLOWANCES, GATE, NAME, STREAMS, Locks
from .files.state import CLAIMED
from .kernels.tables import CHECKSUM, COMMITTED
from .store import Store

_PROBE_SECONDS = 0.1


def is_learner_behind(store: Store) -> bool:
    store.require_writable()
    return store.locks.has_allowance_within(int(store.state.view[:, COMMITTED].sum()))


class LocalActors:
    """Those with a claim through another handle, and the threads that add through this one.

    The learner's own thread is none of them. `store()` raises once the handle is closed.
    """

    def __init__(self, store: Callable[[], Store]) -> None:
        self._store, self._locks = store, Locks(store().folder / NAME, writable=False)
        store().learners.add(self._locks)
        self._threads: set[threading.Thread] = set()  # A new thread may get an old one's `ident`.
        self._allowed, self._ends = -1, self.bounds()[1]
        self._were_there, self._have_gone, self._probed = False, False, -np.inf
        self.have_gone()

    def count_this_thread(self) -> None:
        self._threads.add(threading.current_thread())

    def bounds(self) -> tuple[Int64s, Int64s]:
        return self._store().state.bounds()

    def have_gone(self) -> bool:
        ends = self.bounds()[1]
        is_recent = time.monotonic() < self._probed + _PROBE_SECONDS
        if not is_recent or (self._have_gone and not np.array_equal(ends, self._ends)):
            threads = self._threads.copy() - {threading.current_thread()}
            living = {thread for thread in threads if thread.is_alive()}
            self._threads -= threads - living
            is_alive = bool(living) or self._locks.run(GATE, self._has_live_claim, shared=True)
            self._were_there |= is_alive or bool(threads) or self._have_others_added(ends)
            self._have_gone = self._were_there and not is_alive
            self._ends, self._probed = ends, time.monotonic()
        return self._have_gone

    def allow(self, added: int) -> None:
        if (byte := ALLOWANCES + min(added, ALLOWANCES)) != self._allowed:
            self._locks.wait(byte, shared=True)
            self._locks.drop(self._allowed)
            self._allowed = byte

    def close(self) -> None:
        self._locks.close()

    def _have_others_added(self, ends: Int64s) -> bool:
        has_grown = ends > np.pad(self._ends, (0, len(ends) - len(self._ends)))
        if (writer := self._store().writer) is not None:
            has_grown &= ~writer.claims.is_claimed
        return bool(has_grown.any())

    def _has_live_claim(self) -> bool:
        """Under `GATE`, so that asking gets in the way of no claim."""
        store = self._store()
        is_others = store.state.view[:, CHECKSUM] == CLAIMED
        if (writer := store.writer) is not None:
            is_others &= ~writer.claims.is_claimed
        self._were_there |= bool(is_others.any())
        streams = np.flatnonzero(is_others).tolist()
        return any(self._locks.is_taken(STREAMS + stream, shared=True) for stream in streams)
