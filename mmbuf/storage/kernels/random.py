"""Random numbers for kernels, and the kernels that draw rows uniformly.

The generator is SplitMix64, whose whole state is one word, so that saving it cannot be torn.
NumPy's would take 11 µs for a batch's rows, not 2, and a fifth of the whole `sample`.
"""

import numpy as np

from ...fields.values import Int64s
from .jit import helper, kernel
from .machine import add, high_product, shift_right, signed, times, unsigned
from .records import bounds_of
from .tables import STREAM_SHIFT, StoreView

_GAMMA = signed(0x9E3779B97F4A7C15)
_MIX_1 = signed(0xBF58476D1CE4E5B9)
_MIX_2 = signed(0x94D049BB133111EB)
_SCATTER = 0x2545F4914F6CDD1D  # odd, with well-mixed bits
_FEISTEL_ROUNDS = 8


def initial_state(seed: int | None) -> int:
    """The state that a seed starts from. With None, one from the system's entropy."""
    return signed(int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]))


@helper
def mix(word: int) -> int:
    word = times(word ^ shift_right(word, 30), _MIX_1)
    word = times(word ^ shift_right(word, 27), _MIX_2)
    return word ^ shift_right(word, 31)


@helper
def random_word(state: Int64s) -> int:
    state[0] = word = add(state[0], _GAMMA)
    return mix(word)


@helper
def random_fraction(state: Int64s) -> float:
    return shift_right(random_word(state), 11) / (1 << 53)


@helper
def random_below(state: Int64s, bound: int) -> int:
    """Exactly uniform over range(bound), by Lemire's multiply-and-reject method."""
    while True:
        word = random_word(state)
        low = unsigned(times(word, bound))
        if low >= unsigned(bound) or low >= unsigned(-bound) % unsigned(bound):
            return high_product(word, bound)


def empty_set(most: int) -> Int64s:
    return np.full(most + most // 2 + 1, -1, np.int64)


@helper
def slot_of(members: Int64s, value: int) -> int:
    """Where `value` is, or would go."""
    at = high_product(times(value, _SCATTER), len(members))
    while members[at] >= 0 and members[at] != value:
        at = at + 1 if at + 1 < len(members) else 0
    return at


@kernel
def draw_rows(
    view: StoreView, random: Int64s, work: Int64s, stream: int, trim: int, seen: Int64s, ids: Int64s
) -> int:
    """Fill `ids` from one stream or, if that is -1, from all of them.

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
            for round_number in range(_FEISTEL_ROUNDS):
                noise = mix(add(key, times(right * _FEISTEL_ROUNDS + round_number, _SCATTER)))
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
