"""The one compile policy for every kernel."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels avoid Numba's parallel layers, which are not fork-safe. They never allocate, so
# they run without Numba's reference counting, which would cost an atomic add for each array
# handed to a helper.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# Numba's cache notices an edit to a kernel's own file, but not to its helpers' files.
_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_DIGEST = zlib.crc32(b"".join(map(Path.read_bytes, _SOURCES)))

_compiled: dict[Any, Any] = {}


def kernel(function: Function, **changes: Any) -> Function:
    """Compile a function that Python calls, and cache it on disk where that is possible."""
    function.__qualname__ += f"_{_DIGEST:08x}"
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS | changes)(function))
    except RuntimeError:  # Neither the package nor the home folder is writable.
        return cast(Function, numba.njit(**_OPTIONS | changes)(function))


def kernel_with_gil(function: Function) -> Function:
    """Like `kernel`, for one that reads Python objects."""
    return kernel(function, nogil=False)


def bound(function: Function, *example: Any) -> Function:
    """A kernel compiled for the types of `example`, which later calls must match exactly.

    It skips Numba's look-up of the argument types, which takes 2 µs for a `StoreView`.
    """
    key = function, _kind(example)
    if key not in _compiled:
        _compiled[key] = cast(Any, function).compile(tuple(map(numba.typeof, example)))
    return cast(Function, _compiled[key])


def address_of_code(function: Any, *example: Any) -> int:
    """Where `bound`'s kernel is, for another kernel to call in Numba's own convention."""
    entry = bound(function, *example)
    [found] = (each for each in function.overloads.values() if each.entry_point is entry)
    return int(found.library.get_pointer_to_function(found.fndesc.llvm_func_name))


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    """A view that has the same Numba type for readers and writers, and so the same kernel."""
    view = array.view()
    view.flags.writeable = False
    return view


def _kind(value: Any) -> Any:
    """All that decides Numba's type for a value, which Numba takes milliseconds to work out."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.ndim, value.flags.c_contiguous, value.flags.writeable
    return (type(value), *map(_kind, value)) if isinstance(value, tuple) else type(value)


def routine(function: Function) -> Function:
    """Like `helper`, for one that does too much to gain from a copy in each caller."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def helper(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))
