"""SplitMix64, whose whole state is one word, so that saving it cannot be torn."""

import numpy as np

from ...fields.values import Int64s
from .jit import helper
from .machine import add, high_product, shift_right, signed, times, unsigned

_GAMMA = signed(0x9E3779B97F4A7C15)
_MIX_1 = signed(0xBF58476D1CE4E5B9)
_MIX_2 = signed(0x94D049BB133111EB)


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


SCATTER = 0x2545F4914F6CDD1D  # odd, with well-mixed bits


def empty_set(most: int) -> Int64s:
    return np.full(most + most // 2 + 1, -1, np.int64)


@helper
def slot_of(members: Int64s, value: int) -> int:
    """Where `value` is, or would go."""
    at = high_product(times(value, SCATTER), len(members))
    while members[at] >= 0 and members[at] != value:
        at = at + 1 if at + 1 < len(members) else 0
    return at
