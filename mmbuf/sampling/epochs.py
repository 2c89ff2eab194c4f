"""Shuffled passes over every window, with no permutation in memory."""

from collections.abc import Iterator

import numpy as np

from ..storage.files import Files
from ..storage.kernels.tables import STREAM_SHIFT
from .choice import CANDIDATES, NOTHING, Choice, Chooser, Window, ranked, too_few
from .draws import permute


def shuffled_pass(
    files: Files, chooser: Chooser, n: int, window: Window, stream: int
) -> Iterator[Choice]:
    """Each window that is held at the start, and still when its turn comes, once, `n` at a time."""
    oldest, ends = files.state.bounds()
    streams = np.arange(len(ends)) if stream < 0 else np.array([stream])
    firsts = streams << STREAM_SHIFT | oldest[streams]
    counts = np.maximum((ends - oldest)[streams] - window.least_rows + 1, 0)
    key, total = chooser.ranks(1, 1 << 62).item(), int(counts.sum())
    waiting, done, has_any = NOTHING, 0, False
    while done < total:
        ranks = np.empty(min(n - len(waiting.starts), total - done, CANDIDATES), np.int64)
        permute(key, total, done, ranks)
        done += len(ranks)
        starts = ranked(firsts, counts, ranks)[1]
        waiting = waiting.joined(chooser.fitting(starts, np.ones(len(starts)), window))
        if len(waiting.starts) == n or (done == total and len(waiting.starts)):
            yield waiting
            waiting, has_any = NOTHING, True
    if not has_any:
        raise too_few(n, 0, stream, window.name)
