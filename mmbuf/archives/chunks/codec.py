"""HDF5's shuffle and gzip filters, outside HDF5, so that threads can run them side by side."""

from functools import partial
from typing import Any

import numpy as np

from ...storage.kernels.jit import kernel
from ...storage.kernels.tables import Bytes

try:
    from isal import igzip_lib
    from isal import isal_zlib as zlib

    # Unlike `decompressobj`, this takes its whole output at once, and does not grow it in steps.
    _inflater: Any = partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_ZLIB)
except ImportError:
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
    compressed: bytes = zlib.compress(chunk.data, LEVEL)
    return compressed


def decode(stored: bytes, size: int, deflated: bool, shuffle_bytes: int) -> Bytes:
    """The inverse of `encode`. Raises `ValueError` unless it gives exactly `size` sound bytes."""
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
def _shuffle(source: Bytes, target: Bytes, size: int, undo: bool) -> None:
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
