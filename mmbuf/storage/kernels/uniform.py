"""Kernels that draw rows uniformly. Steps are dense, so that takes arithmetic and no reads."""

from ...fields.values import Int64s
from .jit import helper, kernel
from .machine import add, times
from .random import SCATTER, mix, random_below, slot_of
from .records import bounds_of
from .tables import STREAM_SHIFT, StoreView

_FEISTEL_ROUNDS = 8


@kernel
def draw(
    view: StoreView, random: Int64s, work: Int64s, stream: int, trim: int, seen: Int64s, ids: Int64s
) -> int:
    """Fill `ids`, less their eras, from one stream or, if that is -1, from all of them.

    The newest `trim` rows of each stream are left out. See `_draw_ranks` for `seen`. Returns how
    many rows there were to draw from; if too few, nothing is drawn.
    """
    first, stop = (0, len(view.counters)) if stream < 0 else (stream, stream + 1)
    starts, bases = work[0], work[1]
    total = 0
    for each in range(first, stop):
        oldest, end = bounds_of(view, each)
        starts[each], bases[each] = total, (each << STREAM_SHIFT) + oldest - total
        total += max(0, end - oldest - trim)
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


@kernel
def permute(key: int, total: int, start: int, ranks: Int64s) -> None:
    """Fill `ranks` with the items from `start` on of a shuffle of range(total), chosen by `key`.

    The shuffle is a Feistel network, applied again while its result is out of range, so it takes
    no memory.
    """
    bits = 3  # in each half
    while 1 << 2 * bits < total:
        bits += 1
    mask = (1 << bits) - 1
    for row in range(len(ranks)):
        rank = start + row
        while True:
            left, right = rank >> bits, rank & mask
            for turn in range(_FEISTEL_ROUNDS):
                noise = mix(add(key, times(right * _FEISTEL_ROUNDS + turn, SCATTER)))
                left, right = right, add(left, noise) & mask
            rank = left << bits | right
            if rank < total:
                break
        ranks[row] = rank


@helper
def _draw_ranks(random: Int64s, total: int, seen: Int64s, ranks: Int64s) -> None:
    """Fill `ranks` from range(total): with replacement if `seen` is empty.

    Otherwise `seen` is an empty set with room for `ranks`, for Floyd's algorithm.
    """
    if len(seen) == 0:
        for row in range(len(ranks)):
            ranks[row] = random_below(random, total)
        return
    for row in range(len(ranks)):
        top = total - len(ranks) + row
        rank = random_below(random, top + 1)
        rank = top if seen[slot_of(seen, rank)] == rank else rank
        seen[slot_of(seen, rank)] = rank
        other = random_below(random, row + 1)  # Floyd's set is uniform, but its order is not.
        ranks[row] = ranks[other]
        ranks[other] = rank
