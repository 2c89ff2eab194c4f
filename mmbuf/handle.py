"""The life of an open buffer: its settings, its random state, its lock, forks, and closing."""

import atexit
import errno
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .arguments import PathArgument, real_number, whole_number
from .errors import ArgumentError, BusyError, ClosedError
from .packing import Packing
from .sampling.choice import too_few
from .sampling.random import initial_state
from .sampling.sampler import Sampler
from .schema import Schema
from .storage.budget import Budget
from .storage.flusher import THREAD_NAME
from .storage.folder import holds_buffer
from .storage.manifest import Manifest
from .storage.state import JUST_RESTORED, RANDOM, SEED, SEEDED
from .storage.store import Store
from .storage.tools import zstd

_open_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()


class Handle:
    """Calls take turns: kernels release the GIL, and closing unmaps their memory."""

    def __init__(self, store: Store, seed: int | None, is_copy: bool = False) -> None:
        self._lock: Any = threading.RLock()
        self._reading: Any = threading.RLock()
        self._sampler: Sampler | None = None
        self.folder = store.folder
        self._store: Store | None = store
        self._unclosed: Store | None = store
        header, start = store.state.header, initial_state(seed)
        continues = header[SEEDED] and not is_copy and (seed is None or header[SEED] == start)
        if header[SEEDED] == JUST_RESTORED:
            continues = continues and store.writable
            if continues:
                header[SEEDED] = 0
        self.random = np.array([header[RANDOM] if continues else start], np.int64)
        # A copy saves no random state, nor does a handle that has drawn nothing.
        self._saved: int | None = None if is_copy else int(self.random[0])
        if store.writable and seed is not None and not continues:
            header[[RANDOM, SEED, SEEDED]] = start, start, 1
        _open_handles.add(self)

    @property
    def store(self) -> Store:
        if self._store is None:
            raise ClosedError(f"the buffer in {self.folder} is closed")
        return self._store

    def sampler(self, stream: int = -1) -> Sampler:
        """Raises if the buffer has no schema, and so no rows in `stream` or any other."""
        if self._sampler is None:
            store = self.store
            if store.layout is None or store.reader is None:
                raise too_few(1, 0, stream)
            self._sampler = Sampler(store.reader, self.random, store.manifest.alpha)
        return self._sampler

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Keep the files open for a thread with a reader of its own, without a turn."""
        with self._reading:
            _ = self.store  # which raises if the buffer is closed
            yield

    def turn(self) -> Any:
        """The lock to hold while using `store`."""
        if self._lock._is_owned():
            raise BusyError(errno.EDEADLK, "a signal handler interrupted a call on this buffer")
        return self._lock

    def flush(self) -> None:
        is_nested = self._is_nested()
        with self._lock:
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
            self._store = self._sampler = None
            return
        with self._lock, self._reading:
            store, self._unclosed, self._store, self._sampler = self._unclosed, None, None, None
            if store is not None:
                self._save_random(store)
                store.close()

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
        if self._is_nested() or threading.current_thread().name == THREAD_NAME:
            threading.Thread(target=self.close, daemon=False).start()
        else:
            self.close()

    def after_fork(self) -> None:
        self._lock, self._reading, self._sampler = threading.RLock(), threading.RLock(), None
        self.random[0], self._saved = initial_state(None), None
        if self._unclosed is not None:
            self._unclosed.after_fork()


def _after_fork() -> None:
    for handle in _open_handles:
        handle.after_fork()


@atexit.register
def _close_all() -> None:
    for handle in list(_open_handles):
        handle.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def absolute(path: PathArgument) -> Path:
    """A path that stays the same if the working directory changes."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise ArgumentError(f"expected a path, not {path!r}")
    return Path(path).expanduser().absolute()


def checked_seed(seed: Any) -> int | None:
    return None if seed is None else whole_number("seed", seed)


def create_or_resume(
    folder: Path,
    budget: Budget,
    capacity: int | None,
    streams: int | None,
    alpha: float | None,
    packing: Packing,
    schema: Schema | None,
) -> Store:
    """Open a folder for writing. A setting that is None means the stored one."""
    capacity = None if capacity is None else whole_number("capacity", capacity, 1)
    streams = None if streams is None else whole_number("streams", streams, 1)
    alpha = None if alpha is None else real_number("alpha", alpha)
    new = None
    if not holds_buffer(folder):
        if capacity is None:
            raise ArgumentError(f"there is no buffer in {folder}; give a capacity to create one")
        new = Manifest(capacity, streams or 1, alpha, packing)
        if packing.compress == "zstd":
            zstd()  # which raises if it is not installed
        if schema is not None and (layout := new.with_schema(schema).layout):
            budget.mapped_records(layout)  # Refuse before anything is created.
    store = Store(folder, budget, writable=True, new=new)
    try:
        stored = store.manifest
        _agree(folder, "capacity", stored.capacity, capacity)
        _agree(folder, "streams", stored.streams, streams)
        _agree(folder, "alpha", stored.alpha, alpha)
        store.settle(schema, packing)  # Until there is a schema, the options may change.
        if (layout := store.layout) is not None:
            given = packing.over(layout.packing).resolved(layout.schema)
            for name, own, other in zip(Packing._fields, layout.packing, given, strict=True):
                _agree(folder, name, own or False, other or False)
            _agree(folder, "schema", layout.schema.tree, schema and schema.tree)
    except BaseException:
        store.close()
        raise
    return store


def _agree(folder: Path, name: str, stored: Any, given: Any) -> None:
    if given is not None and given != stored:
        remedy = ", or make a copy with mmbuf.convert" if name != "schema" else ""
        raise ArgumentError(
            f"the buffer in {folder} has {name}={stored}, not {given}; "
            f"leave {name} out to resume it, or use another folder{remedy}"
        )
