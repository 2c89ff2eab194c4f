"""Shuffled passes over every window, with no permutation in memory."""

from collections.abc import Iterator

import numpy as np

from ..storage.files.logs import LogFiles
from ..storage.format.ids import Ranges
from ..storage.kernels.tables import STREAM_SHIFT
from ..storage.kernels.uniform import permute
from .choice import NOTHING, Choice, Chooser, too_few
from .request import Window

_RANKS_AT_ONCE = 4096


def shuffled_pass(
    files: LogFiles, chooser: Chooser, n: int, window: Window, stream: int
) -> Iterator[Choice]:
    """Each window that is held at the start, and still when its turn comes, once, `n` at a time."""
    if not chooser.fits_any(window, stream):
        raise too_few(n, 0, stream, window.name)
    oldest, ends = files.state.bounds()
    streams = np.arange(len(ends)) if stream < 0 else np.array([stream])
    firsts = streams << STREAM_SHIFT | oldest[streams]
    counts = np.maximum((ends - oldest)[streams] - window.least_rows + 1, 0)
    key, total, waiting = chooser.ranks(1, 1 << 62).item(), int(counts.sum()), NOTHING
    for done in range(0, total, _RANKS_AT_ONCE):
        ranks = np.empty(min(total - done, _RANKS_AT_ONCE), np.int64)
        permute(key, total, done, ranks)
        starts = Ranges(firsts, counts).at(ranks)[1]
        waiting = waiting.joined(chooser.fitting(starts, np.ones(len(starts)), window))
        least = 1 if done + len(ranks) == total else n
        while len((waiting := waiting.only(files.state.holds(waiting.starts))).starts) >= least:
            yield waiting.only(slice(n))
            waiting = waiting.only(slice(n, None))
