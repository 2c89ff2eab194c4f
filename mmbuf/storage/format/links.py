"""What step records say about their frames, for Python. `kernels/frames.py` has it for kernels."""

from typing import NamedTuple

import numpy as np

from ...errors import warn
from ...fields.values import Bytes, Int64s
from ..kernels.tables import APART, LINK_SHIFT, SHARED
from .layout import Layout

_WATCHED_ROWS = 64, 1024  # the least to judge by, and the most to look at


class Links(NamedTuple):
    """Of some rows, into one frame log."""

    words: Int64s
    frames: Int64s  # how many each row has
    records: Int64s  # and how many records those take

    @property
    def firsts(self) -> Int64s:
        return self.words >> LINK_SHIFT

    @property
    def shared(self) -> Int64s:
        return self.words & SHARED


def links_of(layout: Layout, number: int, steps: Bytes) -> Links:
    log, at = layout.logs[number], layout.links_at[number]
    padded = np.zeros((len(steps), 16), np.uint8)
    padded[:, : log.link_bytes] = steps[:, at : at + log.link_bytes]
    words, records = padded.view("<i8").T
    frames = log.depth + log.paired * np.where(words & APART, log.depth, 1)
    return Links(words, frames, records if log.is_compressed else frames)


class ShiftWatch:
    """Looks at a writer's first rows, and warns once if most of their stacks do not shift."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._rows = layout, 0
        self._misses = {number: 0 for number, log in enumerate(layout.logs) if log.depth > 1}
        self._least = _WATCHED_ROWS[0] + 2 * layout.streams * any(
            not layout.logs[number].paired for number in self._misses
        )
        self.is_watching = bool(self._misses)

    def see(self, steps: Bytes) -> None:
        self._rows += len(steps)
        self.is_watching = self._rows < max(self._least, _WATCHED_ROWS[1])
        for number in self._misses:
            log, bits = self._layout.logs[number], steps[:, self._layout.links_at[number]]
            misses = bits & APART if log.paired else ~bits & SHARED
            self._misses[number] += int(np.count_nonzero(misses))
            if self._rows >= self._least and 2 * self._misses[number] > self._rows:
                self.is_watching = False
                warn(
                    f"frame_stack looks wrong for {', '.join(log.fields)}: most stacks do not "
                    f"shift by one of {log.depth} frames. They are kept exactly, but little "
                    "space is saved; check the depth and the axis"
                )
                return
