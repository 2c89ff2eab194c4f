"""A framework's ring of slots, laid over streams that advance together."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


class Ring(NamedTuple):
    """The slots at one moment. Every stream's newest row is in the slot before the cursor.

    So the streams need not be equally long: the oldest rows of a longer one have no slot.
    """

    rows: int  # slots for each stream
    held: int  # those in use
    origin: int  # a serial number of the first stream that falls in slot 0
    ends: Numbers  # each stream's next serial number

    @classmethod
    def of(cls, oldest: Numbers, ends: Numbers, rows: int, origin: int = 0) -> "Ring":
        """From a buffer's bounds. They tell the origin only until the ring is full, so a caller
        that clears the buffer keeps that of the ring before."""
        held = int((ends - oldest).min())
        return cls(rows, held, int(ends[0]) - held if held < rows else origin, ends)

    @property
    def written(self) -> int:
        """To each stream, since the ring was last empty."""
        return int(self.ends[0]) - self.origin

    @property
    def cursor(self) -> int:
        """The next slot to fill."""
        return self.written % self.rows

    def serials(self, slots: Numbers, streams: Any = 0) -> Numbers:
        serials: Numbers = self.ends[streams] - 1 - (self.cursor - 1 - slots) % self.rows
        return serials

    def slots(self, serials: Numbers, streams: Numbers) -> Numbers:
        """-1 for a row that has none."""
        ages = self.ends[streams] - serials
        return np.where((ages > 0) & (ages <= self.held), (self.cursor - ages) % self.rows, -1)
