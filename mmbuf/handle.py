"""The life of an open buffer: its random state, its lock, forks, and closing."""

import atexit
import errno
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from .batching.batcher import Batcher
from .errors import BusyError, ClosedError, Error, NotFoundError
from .sampling.request import Request
from .storage.files.locks import HEARTBEAT_THREAD, LEASE, RANDOM_STATE, lessees
from .storage.files.state import JUST_RESTORED, LAST_DROP, RANDOM, SEED, SEEDED
from .storage.format.ids import Ids
from .storage.index import Index
from .storage.kernels.random import initial_state
from .storage.store import Store
from .storage.write.flusher import FLUSHER_THREAD

_open_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()

Result = TypeVar("Result")


class Handle:
    """Calls run one at a time: kernels release the GIL, and closing unmaps their memory."""

    def __init__(self, store: Store, seed: int | None, is_copy: bool = False) -> None:
        self._lock: Any = threading.RLock()
        self._reading: Any = threading.RLock()
        self._batcher: Batcher | None = None
        self.folder, self._last_ids = store.folder, store.state.ids
        self._store: Store | None = store
        self._unclosed: Store | None = store
        header, start = store.state.header, initial_state(seed)
        is_same_run = store.writable if seed is None else header[SEED] == start
        continues = header[SEEDED] and is_same_run and not is_copy
        if header[SEEDED] == JUST_RESTORED:
            continues = continues and store.writable
            if continues:
                header[SEEDED] = 0
        self.random = np.array([header[RANDOM] if continues else start], np.int64)
        # A copy saves no random state, nor does a handle that has drawn nothing.
        self._saved: int | None = None if is_copy else int(self.random[0])
        if store.writable and seed is not None and not continues:
            header[[RANDOM, SEED, SEEDED]] = start, start, 1
        self._has_seed, self._has_drawn = seed is not None, False
        _open_handles.add(self)

    @property
    def store(self) -> Store:
        if (store := self._store) is None:
            raise ClosedError(f"the buffer in {self.folder} is closed")
        state = store.state
        if state.watch is not None:
            state.watch.follow()
        if state.words[LAST_DROP] != store.known_drop:
            store.follow_drops()
        return store

    @property
    def ids(self) -> Ids:
        """It needs no lock, and outlasts `close`."""
        if self._store is not None:
            self._last_ids = self.store.state.ids
        return self._last_ids

    def undisturbed(self, read: Callable[..., Result], *arguments: Any) -> Result:
        """Call again if another handle dropped its newest rows meanwhile, since other rows may
        then have taken their place."""
        while True:
            words, drop = (store := self.store).state.words, store.known_drop
            try:
                result = read(*arguments)
                if words[LAST_DROP] == drop:
                    return result
            except Error:
                if words[LAST_DROP] == drop:
                    raise

    def resize(self, capacity: int | None, streams: int | None) -> None:
        with self.lock(), self._reading:
            self._batcher = None
            self.store.resize(capacity, streams)

    def batcher(self) -> Batcher | None:
        """None while the buffer has no schema, and so no rows."""
        store = self.store
        if self._batcher is None and store.layout is not None and store.reader is not None:
            self._batcher = Batcher(
                Index(store.reader, store.priorities, self.random), store.reader
            )
        return self._batcher

    def drawing(self, request: Request) -> Batcher:
        """The batcher, ready for this draw.

        Of the handles with no seed, only the first to draw keeps the stored random state. Workers
        that each open the folder would otherwise all draw the same rows.
        """
        if (batcher := self.batcher()) is None:
            raise request.too_few(0)
        if not self._has_drawn:
            if self.store.writable and self._saved is not None:
                is_keeper = self.store.locks.take(RANDOM_STATE)
                if is_keeper and not self._has_seed:  # A worker may end without saving its state.
                    self.store.state.header[RANDOM] = self._saved = initial_state(None)
                elif not self._has_seed:
                    self.random[0], self._saved = initial_state(None), None
            self._has_drawn = True
        return batcher

    def reading(self) -> Any:
        """The lock that keeps the files open for a thread with a reader of its own. With it held,
        ask for `store`, which raises if they are closed."""
        return self._reading

    def lock(self) -> Any:
        """The lock to hold while using `store`."""
        if self._lock._is_owned():
            raise BusyError(errno.EDEADLK, "a signal handler interrupted a call on this buffer")
        return self._cautious_lock() if lessees else self._lock

    def flush(self) -> None:
        is_nested = self._is_nested()
        with self._cautious_lock():
            store = self.store
            if store.writable:
                self._save_random(store)
                (store.sync if is_nested else store.flush)()

    def close(self) -> None:
        """Inside another call, as from a signal handler, flush, and leave the rest to the next
        `close`: at the latest when the handle is dropped or the program ends."""
        if self._is_nested():
            if self._store is not None:
                self.flush()
            self._store = self._batcher = None
            return
        with self._lock, self._reading:
            store, self._unclosed = self._unclosed, None
            self._store = self._batcher = None
            if store is not None:
                self._save_random(store)
                store.close()

    def _cautious_lock(self) -> Any:
        """An export's `progress` must not wait for an `add` that waits for that export."""
        if self._unclosed is None or not (locks := self._unclosed.locks).is_held_here(LEASE):
            return self._lock
        return _held_unless(self._lock, locks.awaits_leases)

    def _is_nested(self) -> bool:
        is_holding = self._unclosed is not None and self._unclosed.locks.is_held_here()
        return bool(is_holding or self._lock._is_owned() or self._reading._is_owned())

    def _save_random(self, store: Store) -> None:
        if store.writable and self._saved not in (None, self.random[0]):
            store.state.header[RANDOM] = self._saved = int(self.random[0])

    def __del__(self) -> None:
        """The collector may run anywhere, and closing must wait for the locks and the flusher."""
        if self._unclosed is None:
            return
        if self._is_nested() or threading.current_thread().name in (
            FLUSHER_THREAD,
            HEARTBEAT_THREAD,
        ):
            threading.Thread(target=self.abandon, daemon=False).start()
        else:
            self.abandon()

    def abandon(self) -> None:
        """Close for an owner who did not, and who may have deleted the folder on purpose."""
        with suppress(NotFoundError):
            self.close()

    def after_fork(self) -> None:
        self._lock, self._reading, self._batcher = threading.RLock(), threading.RLock(), None
        self.random[0], self._saved = initial_state(None), None
        if self._unclosed is not None:
            self._unclosed.after_fork()


@contextmanager
def _held_unless(lock: Any, is_deadlock: Callable[[], bool]) -> Iterator[None]:
    while not lock.acquire(timeout=0.05):
        if is_deadlock():
            why = "another thread's add waits for this export; let progress use a handle of its own"
            raise BusyError(errno.EDEADLK, why)
    try:
        yield
    finally:
        lock.release()


def _after_fork() -> None:
    for handle in _open_handles:
        handle.after_fork()


@atexit.register
def _close_all() -> None:
    for handle in list(_open_handles):
        handle.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
