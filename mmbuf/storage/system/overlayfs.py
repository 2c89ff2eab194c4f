"""Linux's overlayfs, on which containers run. Opening a file of the image for writing copies it.

Descriptors that were open before then read the copy, but their maps stay on the original.
"""

import ctypes
import mmap
import os
import sys

if sys.platform == "linux":
    from . import posix

_MAGIC, _MAP_FIXED = 0x794C7630, 0x10


def is_on_overlay(descriptor: int) -> bool:
    is_overlay = False
    if sys.platform == "linux":
        facts = (ctypes.c_long * 32)()  # a `struct statfs`, which starts with the type
        is_overlay = posix.libc().fstatfs(descriptor, facts) == 0 and facts[0] == _MAGIC
    return is_overlay


def remap(descriptor: int, address: int, size: int) -> None:
    """Put the file as it is now in the place of a read-only map of it, in one step."""
    if sys.platform == "linux":
        fresh = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        try:
            flags = mmap.MAP_SHARED | _MAP_FIXED
            if posix.libc().mmap(address, size, mmap.PROT_READ, flags, fresh, 0) == -1:
                raise posix.last_error()
        finally:
            os.close(fresh)
