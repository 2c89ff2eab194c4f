"""Locks on the bytes of an empty file. They hold between handles, and lapse when a process dies."""

import errno
import os
import secrets
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ..errors import BusyError, disk_errors
from . import system

NAME = "writer.lock"

# In the order in which they may be taken. `docs/format.md` says what each guards.
GATE, TURN, BLOCKS, LEASE, PRIORITIES = range(5)
STREAMS = 1 << 16  # and on: a byte for each
_WRITERS = 1 << 32  # and as many again: any one byte for each writable handle

_every: "weakref.WeakSet[Locks]" = weakref.WeakSet()


class _ThreadState(threading.local):
    depth = 0


_thread = _ThreadState()


def is_holding() -> bool:
    """Whether this thread holds a lock, which a finalizer or a signal handler must not wait for."""
    return _thread.depth > 0


class Locks:
    """Thread-safe. One that is not `writable` takes only shared locks, and where the file or
    locking is lacking, as on a read-only copy, it goes on without."""

    def __init__(self, path: Path, writable: bool) -> None:
        self.path, self._writable = path, writable
        self._descriptor: int | None = None
        self._lessee: int | None = None  # the thread
        self._forget()
        try:
            self._descriptor = system.open_file(path, writable, create=writable)
        except OSError:
            if writable:
                raise
        _every.add(self)

    def take(self, byte: int, shared: bool = False, count: int = 1) -> bool:
        """Take a lock if it is free."""
        if self._descriptor is None:
            return True
        try:
            return system.try_lock(self._descriptor, byte, count, shared)
        except OSError:
            with disk_errors(self.path):
                if self._writable:
                    raise
            return True

    def wait(self, byte: int, shared: bool = False) -> None:
        """By polling, which Ctrl-C ends, and which on Windows blocks no other thread."""
        pause = 2e-5
        while not self.take(byte, shared):
            time.sleep(pause)
            pause = min(1.5 * pause, 0.005)

    def drop(self, byte: int, count: int = 1) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                system.unlock(self._descriptor, byte, count)

    @contextmanager
    def held(self, byte: int, shared: bool = False) -> Iterator[None]:
        depth = _thread.depth
        try:
            _thread.depth = depth + 1
            with self._threads[byte]:
                try:
                    self.wait(byte, shared)
                    yield
                finally:
                    self.drop(byte)
        finally:
            _thread.depth = depth

    def has_writers(self) -> bool:
        """Whether a writable handle is open. Hold `GATE`, and do not be one."""
        if not self.take(_WRITERS, True, _WRITERS):
            return True
        self.drop(_WRITERS, _WRITERS)
        return False

    def arrive(self) -> None:
        """Count as a writable handle. Hold `GATE`."""
        while not self.take(seat := _WRITERS + secrets.randbelow(_WRITERS)):
            pass
        self._seat = seat

    def depart(self) -> None:
        self.drop(self._seat)

    def lease(self) -> None:
        """Keep writers from reusing any space, until this closes. A waiting writer goes first."""
        with self.held(TURN, shared=True):
            self.wait(LEASE, shared=True)
        self._lessee = threading.get_ident()

    @contextmanager
    def unleased(self, patient: bool = False) -> Iterator[bool]:
        """Yields whether there is no lease, and then keeps any from being taken."""
        if patient:
            self._wait_for_leases()
        try:
            with self.held(BLOCKS):  # so that writers do not take each other for leases
                try:
                    yield self.take(LEASE)
                finally:
                    self.drop(LEASE)
        finally:
            if patient:
                self.drop(TURN)

    def is_leased(self) -> bool:
        with self.unleased() as is_free:
            return not is_free

    def close(self) -> None:
        descriptor, self._descriptor, self._lessee = self._descriptor, None, None
        if descriptor is not None:
            with suppress(OSError):
                system.unlock_all(descriptor)
            os.close(descriptor)

    def _wait_for_leases(self) -> None:
        me = threading.get_ident()
        if any(each._lessee == me and each.path == self.path for each in list(_every)):
            raise BusyError(
                errno.EDEADLK,
                "this thread's own export still needs those rows",
                str(self.path.parent),
            )
        try:
            self.wait(TURN)
            while self.is_leased():
                time.sleep(0.005)
        except BaseException:
            self.drop(TURN)
            raise

    def _forget(self) -> None:
        """In a forked child, let go of the copy that would keep a dead parent's locks alive."""
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._seat = None, _WRITERS
        self._lessee = None
        self._threads = [threading.Lock() for _ in range(PRIORITIES + 1)]


def _after_fork() -> None:
    for locks in _every:
        locks._forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_being_written(folder: Path) -> bool:
    with closing(Locks(folder / NAME, writable=False)) as locks, locks.held(GATE, shared=True):
        return locks.has_writers()


@contextmanager
def leased(folder: Path) -> Iterator[None]:
    with closing(Locks(folder / NAME, writable=False)) as locks:
        locks.lease()
        yield
