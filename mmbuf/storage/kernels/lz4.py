"""The LZ4 block format.

Through the `lz4` package, which has no C interface, an Atari frame takes 3.5 µs to read, not 1.0.

A block is a series of sequences: a token with two lengths, bytes to copy as they are, and the
distance back to bytes that repeat. The last has no repeat. Tests check both ways against `lz4`.
"""

from .jit import helper, routine
from .machine import (
    copy,
    fill,
    load8,
    load16,
    load32,
    load64,
    move16,
    move32,
    shift_right,
    signed,
    store8,
    store16,
    store32,
    times,
    trailing_zeros,
)
from .tables import MATCHES_BYTES

_LEAST_MATCH, _FARTHEST = 4, 0xFFFF
# The format's rules for the end: no repeat starts in the last 12 bytes, or covers the last 5.
_NO_START, _NO_MATCH = 12, 5
_HASH_BITS = (MATCHES_BYTES // 8).bit_length() - 1  # for each of two tables of four-byte places
_SCATTER = signed(0xCF1BBCDCB7A56463)


@routine
def compress(source: int, size: int, target: int, room: int, matches: int) -> int:
    """Returns the size of the block, or zero if it needs more than `room`.

    It takes the longest of three candidates: the last place with the same four bytes, the same
    eight, and the last distance, which in an image is often one line.
    """
    fill(matches, 0, MATCHES_BYTES)
    at, anchor, end = source + 1, source, source + size
    out, out_end, distance, misses = target, target + room, 1, 0
    while at <= end - _NO_START:
        length, (short, long) = 0, _entries(matches, at)
        for candidate in (at - distance, source + load32(long), source + load32(short)):
            if 0 < at - candidate <= _FARTHEST and load32(candidate + length) == load32(
                at + length
            ):
                common = _common(candidate, at, end - _NO_MATCH)
                if common > length:
                    length, distance = common, at - candidate
        store32(short, at - source)
        store32(long, at - source)
        if length < _LEAST_MATCH:
            at, misses = at + 1 + (misses >> 5), misses + 1  # Hurry over what does not compress.
            continue
        while at > anchor and at - distance > source and load8(at - 1) == load8(at - 1 - distance):
            at, length = at - 1, length + 1
        if out + (at - anchor) + (at - anchor + length) // 255 + 5 > out_end:
            return 0
        extra = length - _LEAST_MATCH
        out = _put_literals(out, anchor, at - anchor, min(extra, 15))
        store16(out, distance)
        out = _put_length(out + 2, extra)
        # Noting a repeat's last places too makes Atari frames up to 6% smaller.
        for inside in range(at + length - 3, min(at + length, end - _NO_START)):
            short, long = _entries(matches, inside)
            store32(short, inside - source)
            store32(long, inside - source)
        at = anchor = at + length
        misses = 0
    if out + (end - anchor) + (end - anchor) // 255 + 2 > out_end:
        return 0
    return _put_literals(out, anchor, end - anchor, 0) - target


@helper
def _entries(matches: int, at: int) -> tuple[int, int]:
    """Where the last place with the same four bytes is noted, and with the same eight."""
    word = load64(at)
    return matches + 4 * _hash(word << 32), matches + MATCHES_BYTES // 2 + 4 * _hash(word)


@helper
def _hash(word: int) -> int:
    return shift_right(times(word, _SCATTER), 64 - _HASH_BITS)


@helper
def _common(earlier: int, at: int, limit: int) -> int:
    length = 0
    while at + length + 8 <= limit:
        difference = load64(earlier + length) ^ load64(at + length)
        if difference != 0:
            return length + (trailing_zeros(difference) >> 3)
        length += 8
    while at + length < limit and load8(earlier + length) == load8(at + length):
        length += 1
    return length


@helper
def _put_literals(out: int, source: int, count: int, match_nibble: int) -> int:
    store8(out, min(count, 15) << 4 | match_nibble)
    out = _put_length(out + 1, count)
    copy(out, source, count)
    return out + count


@helper
def _put_length(out: int, length: int) -> int:
    """What a length has beyond the 15 that its half of the token can say."""
    length -= 15
    while length >= 0:
        store8(out, min(length, 255))
        out, length = out + 1, length - 255
    return out


@routine
def decompress(source: int, size: int, target: int, expected: int) -> bool:
    """Whether the block gave exactly `expected` bytes. It may spoil `SLACK_BYTES` after them.

    Whatever the block holds, and even if it changes meanwhile, nothing else is read or written.
    """
    end, out, out_end = source + size, target, target + expected
    while source < end:
        token, source = load8(source), source + 1
        count = token >> 4
        if count < 15 and source + 16 <= end and out + count <= out_end:
            move16(out, source)
        else:
            if count == 15:
                count, source = _get_length(source, end)
            if count > end - source or count > out_end - out:
                return False
            copy(out, source, count)
        source, out = source + count, out + count
        if source + 2 > end:
            break
        distance, length, source = load16(source), token & 15, source + 2
        if length == 15:
            length, source = _get_length(source, end)
        length += _LEAST_MATCH
        if distance == 0 or distance > out - target or length > out_end - out:
            return False
        _repeat(out, distance, length)
        out += length
    return source == end and out == out_end


@helper
def _get_length(source: int, end: int) -> tuple[int, int]:
    length, byte = 15, 255
    while byte == 255 and source < end:
        byte, source = load8(source), source + 1
        length += byte
    return length, source


@helper
def _repeat(out: int, distance: int, length: int) -> None:
    earlier = out - distance
    if distance >= 32 and length <= 64:
        move32(out, earlier)
        move32(out + 32, earlier + 32)
    elif distance == 1:
        fill(out, load8(earlier), length)
    else:
        while length > 0:  # What may be copied at once doubles each time.
            count = min(length, out - earlier)
            copy(out, earlier, count)
            out, length = out + count, length - count
