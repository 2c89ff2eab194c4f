"""Locks on the bytes of an empty file. They hold between handles, and lapse when a process dies."""

import errno
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ..errors import BusyError, disk_errors
from . import system

NAME = "writer.lock"

# In the order in which they may be taken. `docs/format.md` says what each guards.
GATE, TURN, BLOCKS, LEASE, PRIORITIES = range(5)
OPEN, RANDOM_STATE = 5, 6
STREAMS = 1 << 16  # and on: a byte for each
_WRITERS = 1 << 32  # and as many again: any one byte for each writable handle

_every: dict[int, "Locks"] = {}  # that are open

Result = TypeVar("Result")


class Locks:
    """Thread-safe. One that is not `writable` takes only shared locks, and where the file or
    locking is lacking, as on a read-only copy, it goes on without."""

    def __init__(self, path: Path, writable: bool) -> None:
        self.path, self._writable = path, writable
        self._descriptor: int | None = None
        self._identity: object = self
        self._forget()
        try:
            self._descriptor = system.open_file(path, writable, create=writable)
            facts = os.fstat(self._descriptor)
            self._identity = facts.st_dev, facts.st_ino
        except OSError:
            if writable:
                raise
        _every[id(self)] = self

    def take(self, byte: int, shared: bool = False, count: int = 1) -> bool:
        """Take a lock if it is free."""
        try:
            is_free = self._descriptor is None or system.try_lock(
                self._descriptor, byte, count, shared
            )
        except OSError:
            with disk_errors(self.path):
                if self._writable:
                    raise
            return True
        if is_free:
            self._taken[byte] = count, threading.get_ident()
        return is_free

    def wait(self, byte: int, shared: bool = False) -> None:
        """By polling, which Ctrl-C ends, and which on Windows blocks no other thread."""
        pause = 2e-5
        while not self.take(byte, shared):
            self._refuse_own(byte)
            time.sleep(pause)
            pause = min(1.5 * pause, 0.005)

    def drop(self, byte: int) -> None:
        try:
            if self._descriptor is not None:
                system.unlock(self._descriptor, byte, self._taken.get(byte, (1,))[0])
        except OSError:
            pass
        self._taken.pop(byte, None)

    def run(self, byte: int, call: Callable[..., Result], *arguments: Any) -> Result:
        """Call under a lock. For what is done so often that Ctrl-C would come to land between
        the lines of a context manager, and leave its lock held."""
        with self._threads[byte]:
            try:
                self.wait(byte)
                return call(*arguments)
            finally:
                try:
                    self.drop(byte)
                except BaseException:
                    self.drop(byte)
                    raise

    @contextmanager
    def held(self, byte: int, shared: bool = False) -> Iterator[None]:
        with self._threads[byte]:
            try:
                self.wait(byte, shared)
                yield
            finally:
                self.drop(byte)

    def is_held_here(self, *which: int) -> bool:
        """Whether this thread has one of the file's passing locks, through any handle.

        A finalizer or a signal handler must then wait for nothing that may wait for that lock.
        """
        me, passing = threading.get_ident(), which or range(PRIORITIES + 1)
        same = [each for each in _every.copy().values() if each._identity == self._identity]
        return any(each._taken.get(byte, (0, 0))[1] == me for each in same for byte in passing)

    def has_writers(self) -> bool:
        """Whether a writable handle is open. Hold `GATE`, and do not be one."""
        if not self.take(_WRITERS, True, _WRITERS):
            return True
        self.drop(_WRITERS)
        return False

    def arrive(self) -> None:
        """Count as a writable handle. Hold `GATE`."""
        while not self.take(seat := _WRITERS + 1 + secrets.randbelow(_WRITERS - 1)):
            pass
        self._seat = seat

    def depart(self) -> None:
        self.drop(self._seat)

    def lease(self) -> None:
        """Keep writers from reusing any space, until this closes. A waiting writer goes first."""
        with self.held(TURN, shared=True):
            self.wait(LEASE, shared=True)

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
        """Closing alone would leave the locks to a process that is being started, or on Windows
        drop them only in a while."""
        for byte in list(self._taken):
            self.drop(byte)
        descriptor, self._descriptor = self._descriptor, None
        _every.pop(id(self), None)
        if descriptor is not None:
            os.close(descriptor)

    def _refuse_own(self, byte: int) -> None:
        if self.is_held_here(byte):
            why = "this would wait for the export, checkpoint or other call that it interrupts"
            raise BusyError(errno.EDEADLK, why, str(self.path.parent))

    def _wait_for_leases(self) -> None:
        self._refuse_own(LEASE)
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
        self._taken: dict[int, tuple[int, int]] = {}  # by byte: how many, and by which thread
        self._threads = [threading.Lock() for _ in range(PRIORITIES + 1)]


def _after_fork() -> None:
    for locks in _every.values():
        locks._forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_being_written(folder: Path) -> bool:
    with closing(Locks(folder / NAME, writable=False)) as locks, locks.held(GATE, shared=True):
        return locks.has_writers()


def is_open(folder: Path) -> bool:
    """Whether any handle has the buffer in this folder open."""
    if not (folder / NAME).exists():
        return False
    with closing(Locks(folder / NAME, writable=True)) as locks:
        return not locks.take(OPEN)


@contextmanager
def leased(folder: Path) -> Iterator[None]:
    with closing(Locks(folder / NAME, writable=False)) as locks:
        locks.lease()
        yield
