"""The streams that a handle may add to, with their blocks and the thread that flushes them."""

import errno
import weakref
from collections.abc import Callable
from contextlib import nullcontext

import numpy as np

from ...errors import BusyError, disk_errors, stated
from ...fields.values import Int64s
from ..blocks import Blocks
from ..files.episode_attributes import key_of
from ..files.locks import GATE, STREAMS, Locks
from ..files.state import CLAIMED
from ..kernels.tables import (
    CHECKSUM,
    EPISODES_RECLAIMED,
)
from ..read.extents import LiveExtents
from ..read.reader import Reader
from ..recovery import repair
from .flusher import Flusher


class Claims:
    """Not thread-safe. `adopt` learns where the logs of newly claimed streams end."""

    def __init__(self, reader: Reader, locks: Locks, adopt: Callable[[LiveExtents], None]) -> None:
        self.reader, self.locks = reader, locks
        self._adopt = weakref.WeakMethod(adopt)  # A cycle would keep files mapped after `close`.
        self._files, self._state = reader.files, reader.files.state
        self.is_claimed = np.zeros(reader.layout.streams, bool)
        self.blocks = Blocks(reader.files, locks)
        self.flusher = Flusher(reader.files, locks, self.blocks, self.is_claimed)

    def claim(self, streams: Int64s) -> None:
        """Become the writer of all of these streams, or of no more than before."""
        with disk_errors(self._files.folder):
            self._files.require_undeleted()
            self.locks.run(GATE, self._claim, streams[~self.is_claimed[streams]])
        self.flusher.start()

    def drain(self) -> None:
        """Write out the claimed streams' tails. Safe inside any call."""
        self._files.drain(np.flatnonzero(self.is_claimed))

    def close(self) -> None:
        """Mark the claimed streams as closed in good order. They must have been flushed."""
        streams = np.flatnonzero(self.is_claimed)
        evicted = key_of(streams, self._state.view[streams, EPISODES_RECLAIMED] - 1)
        self._files.forget_episodes(evicted)
        self._state.mark_closed(streams)
        self.give_up_all()

    def give_up_all(self) -> None:
        self.give_up(np.flatnonzero(self.is_claimed))

    def require(self, streams: int | Int64s) -> None:
        if np.count_nonzero(~self.is_claimed[streams]):
            self.claim(np.atleast_1d(streams))

    def give_up(self, streams: Int64s) -> None:
        self.is_claimed[streams] = False
        for stream in streams.tolist():
            self.locks.drop(STREAMS + stream)

    def _claim(self, streams: Int64s) -> None:
        try:
            for stream in streams.tolist():
                if not self.locks.take(STREAMS + stream):
                    raise stated(
                        BusyError,
                        "another handle is writing to stream {stream}; close it first",
                        errno=errno.EWOULDBLOCK,
                        folder=self._files.folder,
                        stream=stream,
                    )
            is_lost = (self._state.view[streams, CHECKSUM] == CLAIMED).any()
            with self.flusher.lock if is_lost else nullcontext():
                found, adopt = repair.resume(self.reader, self.blocks, streams), self._adopt()
                assert adopt is not None
                adopt(found)
            self._state.counters[streams, CHECKSUM] = CLAIMED
        except BaseException:
            self.give_up(streams)
            raise
        self.is_claimed[streams] = True
