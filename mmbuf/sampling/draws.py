"""Kernels that draw rows uniformly. Steps are dense, so that takes arithmetic and no reads."""

from ..storage.kernels.jit import helper, kernel
from ..storage.kernels.machine import high_product, times
from ..storage.kernels.tables import COMMITTED, ERA, FLOOR, STREAM_SHIFT, Int64s
from .random import random_below

_SCATTER = 0x2545F4914F6CDD1D  # odd, with well-mixed bits


@kernel
def draw(
    counters: Int64s,
    hidden: Int64s,
    stream_rows: int,
    random: Int64s,
    work: Int64s,
    stream: int,
    seen: Int64s,
    ids: Int64s,
) -> int:
    """Fill `ids`, less their eras, from one stream or, if that is -1, from all of them.

    See `_draw_ranks` for `seen`. Returns how many rows there were to draw from; if too few,
    nothing is drawn.
    """
    first, stop = (0, len(counters)) if stream < 0 else (stream, stream + 1)
    starts, bases = work[0], work[1]
    total = 0
    for each in range(first, stop):
        is_hidden = counters[each, ERA] == hidden[each, 0]
        end = hidden[each, 1] if is_hidden else counters[each, COMMITTED]
        oldest = min(max(counters[each, FLOOR], end - stream_rows), end)
        starts[each], bases[each] = total, (each << STREAM_SHIFT) + oldest - total
        total += end - oldest
    if total < (len(ids) if len(seen) else 1):
        return total
    _draw_ranks(random, total, seen, ids)
    if stop - first == 1:
        base = bases[first]
        for row in range(len(ids)):
            ids[row] += base
        return total
    for row in range(len(ids)):
        # The last stream that starts at or before the rank, found without a branch to mispredict.
        found, count = first, stop - first
        while count > 1:
            half = count >> 1
            found += half * (starts[found + half] <= ids[row])
            count -= half
        ids[row] += bases[found]
    return total


@kernel
def draw_ranks(random: Int64s, total: int, seen: Int64s, ranks: Int64s) -> None:
    _draw_ranks(random, total, seen, ranks)


@helper
def _draw_ranks(random: Int64s, total: int, seen: Int64s, ranks: Int64s) -> None:
    """Fill `ranks` from range(total): with replacement if `seen` is empty.

    Otherwise `seen` is all -1 and longer than `ranks`, and is the hash set of Floyd's algorithm.
    """
    if len(seen) == 0:
        for row in range(len(ranks)):
            ranks[row] = random_below(random, total)
        return
    for row in range(len(ranks)):
        top = total - len(ranks) + row
        rank = random_below(random, top + 1)
        if not _insert(seen, rank):
            rank = top
            _insert(seen, rank)
        other = random_below(random, row + 1)  # Floyd's set is uniform, but its order is not.
        ranks[row] = ranks[other]
        ranks[other] = rank


@helper
def _insert(seen: Int64s, value: int) -> bool:
    at = high_product(times(value, _SCATTER), len(seen))
    while seen[at] >= 0:
        if seen[at] == value:
            return False
        at = at + 1 if at + 1 < len(seen) else 0
    seen[at] = value
    return True
