"""The working memory of one thread's kernels, and Zstandard's functions for them to call."""

import functools
from typing import Any

import numpy as np

from ...errors import ArgumentError
from ..format.layout import Layout
from ..kernels.tables import (
    FRAMES,
    MATCHES,
    MATCHES_BYTES,
    MOST_RANGES,
    RANGES,
    SLACK_BYTES,
    WAS_COLD,
    ZSTD_PACK,
    ZSTD_PACKER,
    ZSTD_UNPACK,
    ZSTD_UNPACKER,
    StoreView,
)

_SCRATCH_BYTES = 256 * 1024  # small enough to stay in the processor's cache


class Scratch:
    """`view` has the addresses of memory that lasts only as long as this object."""

    def __init__(self, layout: Layout, shared: StoreView) -> None:
        widest = max(log.row_records * log.record_bytes for log in layout.logs)
        scratch = np.empty(max(_SCRATCH_BYTES, widest), np.uint8)
        addresses = np.zeros(WAS_COLD + len(layout.logs), np.int64)
        self._memory: list[Any] = [np.zeros((1 + MOST_RANGES, 2), np.int64)]
        addresses[RANGES] = self._memory[0].ctypes.data
        if compressed := [log.parts * log.frame_bytes for log in layout.logs if log.is_compressed]:
            for name, size in ((FRAMES, max(compressed) + SLACK_BYTES), (MATCHES, MATCHES_BYTES)):
                self._memory.append(np.empty(size, np.uint8))
                addresses[name] = self._memory[-1].ctypes.data
        if layout.packing.compress == "zstd":
            ffi, lib = zstd()
            pointers = {
                ZSTD_PACK: ffi.addressof(lib, "ZSTD_compressCCtx"),
                ZSTD_PACKER: ffi.gc(lib.ZSTD_createCCtx(), lib.ZSTD_freeCCtx),
                ZSTD_UNPACK: ffi.addressof(lib, "ZSTD_decompressDCtx"),
                ZSTD_UNPACKER: ffi.gc(lib.ZSTD_createDCtx(), lib.ZSTD_freeDCtx),
            }
            if not all(pointers.values()):
                raise MemoryError
            self._memory += pointers.values()
            addresses[list(pointers)] = [int(ffi.cast("intptr_t", p)) for p in pointers.values()]
        self.view = shared._replace(scratch=scratch, workspace=addresses)


@functools.cache
def zstd() -> tuple[Any, Any]:
    """Only the package's CFFI backend gives the addresses of the C functions."""
    try:
        from zstandard import backend_cffi
    except ImportError:
        raise ArgumentError(
            'compress="zstd" needs zstandard and cffi: install them, or mmbuf\'s extra named zstd'
        ) from None
    return backend_cffi.ffi, backend_cffi.lib
