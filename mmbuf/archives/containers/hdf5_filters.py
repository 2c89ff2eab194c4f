"""HDF5's shuffle, gzip and Fletcher-32 filters, outside HDF5, so that threads can run them."""

from functools import partial
from typing import Any

import numpy as np

from ...fields.values import Bytes
from ...storage.kernels.jit import helper, kernel

try:
    from isal import igzip_lib
    from isal import isal_zlib as zlib

    # Unlike `decompressobj`, this takes its whole output at once, and does not grow it in steps.
    _inflater: Any = partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_ZLIB)
except ImportError:  # ISA-L is a dependency only on the processors for which it has wheels.
    import zlib  # type: ignore[no-redef, unused-ignore]

    _inflater = zlib.decompressobj

LEVEL = 1


def encode(chunk: Bytes, shuffle_bytes: int) -> bytes:
    """Compress a chunk, first grouping the bytes of its items if `shuffle_bytes` is above one."""
    if shuffle_bytes > 1:
        planes = np.empty_like(chunk)
        chunk.flags.writeable = False
        _shuffle(chunk, planes, shuffle_bytes, False)
        chunk = planes
    # ISA-L's `compress` left the heap in pieces: an export of 400 MB took 100 MB, and this 15 MB.
    compressor = zlib.compressobj(LEVEL)
    compressed: bytes = compressor.compress(chunk.data) + compressor.flush()
    return compressed + checksum(compressed)


def checked(stored: bytes) -> memoryview:
    """A chunk less its Fletcher-32, which covers the compressed bytes.

    Deflate's own Adler-32 covers the data, where one flipped bit of the stream can swap runs of
    bytes and keep both of its sums.
    """
    body = memoryview(stored)[:-4]
    own = checksum(body)
    if stored[-4:] not in (own, own[1::-1] + own[:1:-1]):  # as HDF5 wrote it before 1.6.3
        raise ValueError("a chunk does not match its checksum")
    return body


def checksum(data: bytes | memoryview) -> bytes:
    return _fletcher32(np.frombuffer(data, np.uint8)).to_bytes(4, "little")


def decode(stored: bytes | memoryview, size: int, deflated: bool, shuffle_bytes: int) -> Bytes:
    """Undo `encode`, after `checked`. Raises `ValueError` unless that gives `size` sound bytes."""
    if deflated:
        inflater = _inflater()
        try:
            stored = inflater.decompress(stored, size + 1)
        except zlib.error as error:
            raise ValueError(f"a chunk cannot be decompressed: {error}") from error
        if not inflater.eof:
            raise ValueError("a compressed chunk does not end where it should")
    if len(stored) != size:
        raise ValueError(f"a chunk has {len(stored):,} bytes, not {size:,}")
    planes = np.frombuffer(stored, np.uint8)
    if shuffle_bytes <= 1:
        return planes
    chunk = np.empty_like(planes)
    _shuffle(planes, chunk, shuffle_bytes, True)
    return chunk


@kernel
def _fletcher32(data: Bytes) -> int:
    """Over big-endian words, the last padded with zero. Only zeros give a sum of zero.

    NumPy's sum and dot product took 310 µs for a chunk of 256 kB, and this 110 µs.
    """
    low = high = 0
    for start in range(0, len(data) - 1, 1 << 16):
        block = data[start : start + (1 << 16)]
        count, plain, weighted = len(block) // 2, 0, 0
        for at in range(count):  # No sum depends on another, so LLVM vectorises this.
            word = 256 * block[2 * at] + block[2 * at + 1]
            plain, weighted = plain + word, weighted + (count - at) * word
        low, high = _folded(low + plain), _folded(high + count * low + weighted)
    if len(data) % 2:
        low = _folded(low + 256 * data[-1])
        high = _folded(high + low)
    return high << 16 | low


@helper
def _folded(total: int) -> int:
    return (total - 1) % 0xFFFF + 1 if total else 0


@kernel
def _shuffle(source: Bytes, target: Bytes, size: int, undo: bool) -> None:
    """NumPy's transpose of 256 kB of floats took 130 µs, and 620 µs back; this took 35 and 22."""
    count = len(source) // size
    if size == 4:  # With a constant stride, LLVM vectorises the commonest case.
        a, b, c, d = 0, count, 2 * count, 3 * count
        if undo:
            first, second, third, fourth = source[a:], source[b:], source[c:], source[d:]
            for item in range(count):
                target[4 * item], target[4 * item + 1] = first[item], second[item]
                target[4 * item + 2], target[4 * item + 3] = third[item], fourth[item]
        else:
            one, two, three, four = target[a:], target[b:], target[c:], target[d:]
            for item in range(count):
                one[item], two[item] = source[4 * item], source[4 * item + 1]
                three[item], four[item] = source[4 * item + 2], source[4 * item + 3]
        return
    for byte in range(size):
        for item in range(count):
            if undo:
                target[item * size + byte] = source[byte * count + item]
            else:
                target[byte * count + item] = source[item * size + byte]
