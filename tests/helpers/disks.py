"""Watching each I/O step, and making the folders that a power loss could leave behind."""

import errno
import itertools
import os
import sqlite3
import stat
from pathlib import Path

import numpy as np

from mmbuf.archives.containers import hdf5
from mmbuf.storage import system
from mmbuf.storage.files import episode_attributes

CALLS = [
    *((system, name) for name in ("open_file", "write", "extend", "fill", "reserve", "release")),
    *((system, name) for name in ("reserve_ahead", "map_file", "sync", "sync_path", "replace")),
    *((system.OpenFolder, name) for name in ("open", "remove", "sync")),
    (hdf5, "open_file"),
    (sqlite3, "connect"),
    (Path, "mkdir"),
    (Path, "unlink"),
]
SEED = int(os.environ.get("SEED", 0))


def stride(usual):
    """Of how many steps one is tried. For a run by hand, STRIDE=1 tries them all."""
    return int(os.environ.get("STRIDE", usual))


def watch(patch, before, after=lambda *_: None):
    """Call `before(name)` and `after(name, arguments)` around each step."""

    def watched(name, call):
        def step(*arguments, **keywords):
            before(name)
            result = call(*arguments, **keywords)
            after(name, arguments)
            return result

        return step

    for owner, name in CALLS:
        patch.setattr(owner, name, watched(name, getattr(owner, name)))


class Failure:
    """For `watch`: fails the step of one number, as a full or a broken disk would."""

    def __init__(self, number):
        self._number, self._steps, self.has_happened = number, itertools.count(), False

    def __call__(self, name):
        if next(self._steps) == self._number:
            self.has_happened = True
            if name == "connect":
                raise sqlite3.OperationalError("database or disk is full")
            code = errno.ENOSPC if self._number % 2 else errno.EIO
            raise OSError(code, os.strerror(code))


def skip_syncs(patch):
    """They are still steps that can fail, and the model of the disk still sees them."""
    patch.setattr(system, "sync", lambda _: None)
    patch.setattr(os, "fsync", lambda _: None)


class Disk:
    """Keeps each state that a file or a folder under `home` has had since it was last synced.

    SQLite syncs for itself. It is never seen within a change, so its file is durable when seen.
    """

    def __init__(self, home):
        self.home, self._states, self._descriptors = home, {}, {}
        self.look(is_new=False)

    def look(self, is_new=True):
        pending, states = [self.home], {}
        for path in pending:
            inode = path.stat().st_ino
            if inode not in self._descriptors:  # Held open, its number is not used again.
                self._descriptors[inode] = os.open(path, os.O_RDONLY)
            if path.is_dir():
                pending += (entries := list(path.iterdir()))
                states[inode] = {entry.name: entry.stat().st_ino for entry in entries}
        for inode, descriptor in self._descriptors.items():  # One that lost its name may return.
            facts = os.fstat(descriptor)
            if not stat.S_ISDIR(facts.st_mode):
                states[inode] = os.pread(descriptor, facts.st_size, 0)
        for inode, state in states.items():
            earlier = self._states.setdefault(inode, [type(state)()] * is_new)
            if earlier[-1:] != [state]:
                earlier.append(state)
        for path in pending:
            if path.name.startswith(episode_attributes.NAME):  # or its journal
                del self._states[inode := path.stat().st_ino][:-1]
                for entries in self._states[path.parent.stat().st_ino]:
                    entries[path.name] = inode

    def after(self, name, arguments):
        self.look()
        if name in ("sync", "sync_path"):
            synced = getattr(arguments[0], "_descriptor", arguments[0])
            del self._states.get(os.stat(synced).st_ino, [])[:-1]

    def wreck(self, target, random, is_power_lost=True):
        """Each name, each file's size, and each sector is as it was at any time since its sync.

        After a mere kill, each is as it was last seen.
        """
        share = random.choice([0.02, 0.3, 1]) * is_power_lost
        self._wreck(self.home.stat().st_ino, target, random, share)

    def _wreck(self, inode, target, random, share):
        states = self._states[inode]

        def pick():
            return states[random.integers(len(states)) if random.random() < share else -1]

        if isinstance(states[0], dict):
            os.mkdir(target)
            for name in sorted(set().union(*states)):
                if (child := pick().get(name)) is not None:
                    self._wreck(child, target / name, random, share)
            return
        size, sector = len(pick()), int(random.choice([512, 4096]))
        content = bytearray(states[-1][:size].ljust(size, b"\0"))
        for at in (
            np.flatnonzero(random.random(-(-size // sector)) < share * (len(states) > 1)) * sector
        ):
            stop = min(at + sector, size)
            content[at:stop] = states[random.integers(len(states))][at:stop].ljust(stop - at, b"\0")
        target.write_bytes(content)

    def close(self):
        for descriptor in self._descriptors.values():
            os.close(descriptor)
