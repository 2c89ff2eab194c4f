"""A framework's ring of slots, laid over the serial numbers of a buffer's streams."""

from typing import Any, NamedTuple

import numpy as np

from ...fields.values import Int64s


class Ring(NamedTuple):
    """The slots at one moment. Each stream has `size` of them, and each array an entry for it."""

    size: int
    oldest: Int64s  # the serial number of the oldest row that has a slot
    ends: Int64s  # the next serial number
    origins: Int64s  # a serial number that falls in slot 0

    @classmethod
    def of(cls, oldest: Int64s, ends: Int64s, size: int, origins: Any = 0) -> "Ring":
        """From a buffer's bounds, for streams that each go at their own pace.

        The bounds tell an origin only until its ring is full. So a caller that clears or loads
        the buffer passes the `origins` of the ring before.
        """
        return cls(size, oldest, ends, np.where(ends - oldest < size, oldest, origins))

    @classmethod
    def in_step(cls, oldest: Int64s, ends: Int64s, size: int, origin: int = 0) -> "Ring":
        """For streams that share one cursor. `origin` is that of the first stream.

        They need not be equally long: the oldest rows of a longer one have no slot.
        """
        held = int((ends - oldest).min())
        written = held if held < size else int(ends[0]) - origin
        return cls(size, ends - held, ends, ends - written)

    @classmethod
    def empty(cls, size: int, streams: int = 1) -> "Ring":
        return cls(size, *np.zeros((3, streams), np.int64))

    @property
    def lengths(self) -> Int64s:
        """The slots in use."""
        return self.ends - self.oldest

    @property
    def cursors(self) -> Int64s:
        """The next slot to fill."""
        return (self.ends - self.origins) % self.size

    # These four are of the first stream, and so of all that are in step.

    @property
    def held(self) -> int:
        return int(self.ends[0] - self.oldest[0])

    @property
    def origin(self) -> int:
        return int(self.origins[0])

    @property
    def written(self) -> int:
        """Since the ring was last empty."""
        return int(self.ends[0] - self.origins[0])

    @property
    def cursor(self) -> int:
        return self.written % self.size

    def serials(self, slots: Int64s, streams: Any = 0) -> Int64s:
        """Of the newest row in each slot. One below `oldest` means that the slot is unused."""
        newest = self.ends[streams] - 1
        serials: Int64s = newest - (newest - self.origins[streams] - slots) % self.size
        return serials

    def slots(self, serials: Int64s, streams: Any = 0) -> Int64s:
        """-1 for a row that has none."""
        is_held = (serials >= self.oldest[streams]) & (serials < self.ends[streams])
        return np.where(is_held, (serials - self.origins[streams]) % self.size, -1)
