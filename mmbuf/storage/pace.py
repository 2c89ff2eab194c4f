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
    return store.locks.is_taken(ALLOWANCES, int(store.state.view[:, COMMITTED].sum()) + 1)


class LocalActors:
    """Those with a claim through another handle, and the thread that last added through this one.

    `store()` raises once the handle is closed, and `adder()` is that thread's identity.
    """

    def __init__(self, store: Callable[[], Store], adder: Callable[[], int | None]) -> None:
        self._store, self._adder = store, adder
        self._locks = Locks(store().folder / NAME, writable=False)
        store().learners.add(self._locks)
        self._allowed, self._added = -1, self.bounds()[1].sum()
        self._were_there, self._have_gone, self._probed = False, False, -np.inf
        self.have_gone()

    def bounds(self) -> tuple[Int64s, Int64s]:
        return self._store().state.bounds()

    def have_gone(self) -> bool:
        added = self.bounds()[1].sum()
        is_recent = time.monotonic() < self._probed + _PROBE_SECONDS
        if not is_recent or (self._have_gone and added != self._added):
            is_alive = any(thread.ident == self._adder() for thread in threading.enumerate())
            is_alive = is_alive or self._locks.run(GATE, self._has_live_claim, shared=True)
            self._were_there |= is_alive or added != self._added
            self._have_gone = self._were_there and not is_alive
            self._added, self._probed = added, time.monotonic()
        return self._have_gone

    def allow(self, added: int) -> None:
        if (byte := ALLOWANCES + min(added, ALLOWANCES)) != self._allowed:
            self._locks.wait(byte, shared=True)
            self._locks.drop(self._allowed)
            self._allowed = byte

    def close(self) -> None:
        self._locks.close()

    def _has_live_claim(self) -> bool:
        """Under `GATE`, so that asking gets in the way of no claim."""
        store = self._store()
        is_others = store.state.view[:, CHECKSUM] == CLAIMED
        if (writer := store.writer) is not None:
            is_others &= ~writer.claims.is_claimed
        self._were_there |= bool(is_others.any())
        streams = np.flatnonzero(is_others).tolist()
        return any(self._locks.is_taken(STREAMS + stream, shared=True) for stream in streams)
