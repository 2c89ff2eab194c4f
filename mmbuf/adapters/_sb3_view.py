"""What stands in for the arrays of a Stable-Baselines3 buffer, such as `observations`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from ..errors import UnsupportedError

_READ_ONLY = "stored transitions cannot be changed; change them before add()"


class View(NDArrayOperatorsMixin):
    """A read-only array of shape `(slots, n_envs, ...)`. It reads the slots that are indexed."""

    def __init__(self, slots: int, read: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        self._read = read
        nothing = read(np.empty(0, np.int64))
        self.shape, self.dtype, self.ndim = (slots, *nothing.shape[1:]), nothing.dtype, nothing.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        first, *others = (key or (...,)) if isinstance(key, tuple) else (key,)
        if isinstance(first, slice):
            return self._read(np.arange(*first.indices(len(self))))[(slice(None), *others)]
        if first is None or first is ... or isinstance(first, bool | np.bool_):
            return self[:][key]
        first = np.asarray(first)
        if first.dtype == bool:
            if first.shape != self.shape[: first.ndim]:
                raise IndexError(f"a mask of shape {first.shape} does not match {self.shape}")
            return self[(*first.nonzero(), *others)]
        if first.size and (
            first.dtype.kind not in "iu" or not -len(self) <= first.min() <= first.max() < len(self)
        ):
            raise IndexError(f"slots are whole numbers from 0 to {len(self) - 1:,}, not {first}")
        slots, places = np.unique(first.astype(np.int64) % len(self), return_inverse=True)
        return self._read(slots)[(places.reshape(first.shape), *others)]

    def __setitem__(self, key: Any, value: Any) -> None:
        raise UnsupportedError(_READ_ONLY)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("the transitions are on disk, and reading them makes a copy")
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        targets = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(target, View) for target in targets):
            raise UnsupportedError(_READ_ONLY)
        arrays = (each[:] if isinstance(each, View) else each for each in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __repr__(self) -> str:
        return f"View(shape={self.shape}, dtype={self.dtype})"
