"""The operating system's calls that Python does not offer portably. Linux only."""

import ctypes
import errno
import functools
import mmap
import os
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from ..errors import DiskError

if sys.platform == "linux":
    import fcntl

_KEEP_SIZE, _PUNCH_HOLE = 0x01, 0x02
_AT_FDCWD, _RENAME_NOREPLACE, _RENAME_EXCHANGE = -100, 1, 2
_UNSUPPORTED = (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)
_FLOCK = struct.Struct("hhqqi4x")


def require_supported() -> None:
    if sys.platform != "linux" or sys.byteorder != "little" or sys.maxsize < 2**32:
        raise DiskError(errno.ENOSYS, "mmbuf runs on 64-bit little-endian Linux only")


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    number, offset, pointer = ctypes.c_int, ctypes.c_int64, ctypes.c_void_p
    libc.mmap.argtypes = [pointer, ctypes.c_size_t, number, number, number, offset]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = [pointer, ctypes.c_size_t]
    libc.fallocate.argtypes = [number, number, offset, offset]
    return libc


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def map_file(descriptor: int, size: int, writable: bool = False) -> int:
    """Map the start of a file, and return the address.

    Unlike Python's `mmap`, this holds no descriptor, and may reach past the end of the file, so
    a map stays in place while its file grows.
    """
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address: int = _libc().mmap(None, size, protection, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise _last_error()
    return address


def unmap(address: int, size: int) -> None:
    _libc().munmap(address, size)


def reserve(descriptor: int, offset: int, size: int) -> None:
    """Take disk space now, in one piece, so that later writes there cannot run out of it."""
    os.posix_fallocate(descriptor, offset, size)


def release(descriptor: int, offset: int, size: int) -> None:
    """Give a range's disk space and cached pages back, where the file system can."""
    _fallocate(descriptor, _PUNCH_HOLE | _KEEP_SIZE, offset, size)


def reserve_ahead(descriptor: int, offset: int, size: int) -> None:
    """Take disk space without growing the file, where that can be done. Truncating returns it."""
    _fallocate(descriptor, _KEEP_SIZE, offset, size)


def _fallocate(descriptor: int, mode: int, offset: int, size: int) -> None:
    failed = _libc().fallocate(descriptor, mode, offset, size)
    if failed and ctypes.get_errno() not in _UNSUPPORTED:
        raise _last_error()


def sync(descriptor: int) -> None:
    """Wait until a file's data is on the disk, what was stored through maps included."""
    os.fdatasync(descriptor)


def sync_path(path: Path) -> None:
    """Make a file durable, or the entries of a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def disk_usage(path: Path) -> int:
    """The bytes of disk that a file or folder takes. Holes take none."""
    total = 0
    for each in (path, *path.rglob("*")):
        with suppress(FileNotFoundError):
            total += each.stat().st_blocks * 512
    return total


def rename(source: Path, target: Path, *, swap: bool) -> None:
    """Move `source` to a free name in one step or, with `swap`, exchange it with `target`."""
    flag = _RENAME_EXCHANGE if swap else _RENAME_NOREPLACE
    if hasattr(_libc(), "renameat2"):
        if _libc().renameat2(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target), flag) == 0:
            return
        if ctypes.get_errno() not in _UNSUPPORTED:
            raise _last_error()
    if swap:
        target.rename(source.with_name(f"{source.name}.replaced"))
    elif os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target))
    source.rename(target)


# These locks belong to the open file and not to the process, so two handles in one process
# exclude each other, and they lapse when the last copy of the descriptor closes.


def try_lock(descriptor: int, byte: int) -> bool:
    try:
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock(descriptor: int) -> None:
    """Drop every lock at once, even if a process that is being started has the descriptor."""
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, 0, 0, 0))


def is_locked(path: Path, byte: int) -> bool:
    try:
        with path.open("rb") as file:
            found = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0))
    except FileNotFoundError:
        return False
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def available_memory() -> int:
    """What the machine has free, or what the container's limit leaves if that is less."""
    return min([psutil.virtual_memory().available, *cgroup_headroom(Path("/"))])


def cgroup_headroom(root: Path) -> Iterator[int]:
    """For each memory limit on this process, what it leaves. File caches count as free."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        if not controllers:
            top, limit_name, used_name = "sys/fs/cgroup", "memory.max", "anon"
        elif "memory" in controllers.split(","):
            top, limit_name, used_name = (
                "sys/fs/cgroup/memory",
                "memory.limit_in_bytes",
                "total_rss",
            )
        else:
            continue
        inside = Path(group.lstrip("/"))
        for level in (inside, *inside.parents):
            folder = root / top / level
            with suppress(OSError, ValueError, KeyError):  # No limit at this level.
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(0, int((folder / limit_name).read_text()) - int(stats[used_name]))
