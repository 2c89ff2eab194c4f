"""Watching each I/O step, and making the folders that a power loss could leave behind."""

import os
from pathlib import Path

import numpy as np

from mmbuf.archives.containers import hdf5
from mmbuf.storage import system

CALLS = [
    *((system, name) for name in ("open_file", "write", "extend", "fill", "reserve", "release")),
    *((system, name) for name in ("reserve_ahead", "map_file", "sync", "sync_path", "replace")),
    *((system.OpenFolder, name) for name in ("open", "remove", "sync")),
    (hdf5, "open_file"),
    (Path, "mkdir"),
    (Path, "unlink"),
]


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


class Disk:
    """Keeps each state that a file or a folder under `home` has had since it was last synced."""

    def __init__(self, home):
        self.home, self._states, self._descriptors = home, {}, {}
        self.look(is_new=False)

    def look(self, is_new=True):
        pending = [self.home]
        for path in pending:
            inode = path.stat().st_ino
            if inode not in self._descriptors:  # Held open, its number is not used again.
                self._descriptors[inode] = os.open(path, os.O_RDONLY)
            if path.is_dir():
                pending += (entries := list(path.iterdir()))
                state = {entry.name: entry.stat().st_ino for entry in entries}
            else:
                state = path.read_bytes()
            states = self._states.setdefault(inode, [type(state)()] * is_new)
            if states[-1:] != [state]:
                states.append(state)

    def after(self, name, arguments):
        self.look()
        if name in ("sync", "sync_path"):
            synced = getattr(arguments[0], "_descriptor", arguments[0])
            del self._states.get(os.stat(synced).st_ino, [])[:-1]

    def wreck(self, target, random):
        """Each name, each file's size, and each sector is as it was at any time since its sync."""
        self._wreck(self.home.stat().st_ino, target, random, random.choice([0.02, 0.3, 1]))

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
