"""What stands in for a framework's arrays, such as `buffer.observations`."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ...errors import MissingRowError, UnsupportedError
from ...fields.values import Array


def refuse_rewrite(*_: Any, **__: Any) -> NoReturn:
    raise UnsupportedError(
        "stored steps cannot be changed or removed; transform steps before adding them, or "
        "batches after sampling them"
    )


def checked_indices(index: Any, length: int) -> Array:
    """The rows that NumPy would pick from an array of that length, as numbers from zero."""
    if isinstance(index, slice):
        return np.arange(*index.indices(length))
    indices = np.asarray(index)
    if indices.dtype == bool and indices.shape == (length,):
        return np.flatnonzero(indices)
    if indices.size and indices.dtype.kind not in "iu":
        raise MissingRowError(f"an index must be made of integers, not {index!r}")
    for extreme in (indices.min(), indices.max()) if indices.size else ():
        if not -length <= extreme < length:
            raise MissingRowError(f"index {extreme} is outside a buffer of {length} slots")
    return np.asarray(indices.astype(np.int64) % length)


class LazyArray(NDArrayOperatorsMixin):
    """A read-only array. Indexing reads the slots that the first index names; all else, all."""

    def __init__(self, read: Callable[[Array], Array], shape: tuple[int, ...], dtype: Any) -> None:
        self._read, self.shape, self.ndim, self.dtype = read, shape, len(shape), np.dtype(dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        first, *others = (key or (...,)) if isinstance(key, tuple) else (key,)
        if isinstance(first, slice):
            return self._read(checked_indices(first, len(self)))[(slice(None), *others)]
        if first is None or first is ... or isinstance(first, bool | np.bool_):
            return self[:][key]
        first = np.asarray(first)
        if first.dtype == bool:
            if first.shape != self.shape[: first.ndim]:
                raise MissingRowError(f"a mask of shape {first.shape} does not match {self.shape}")
            return self[(*first.nonzero(), *others)]
        slots, places = np.unique(checked_indices(first, len(self)), return_inverse=True)
        return self._read(slots)[(places.reshape(first.shape), *others)]

    def __setitem__(self, key: Any, value: Any) -> None:
        refuse_rewrite()

    def __getattr__(self, name: str) -> Any:
        """The methods of an array, on a copy that is read-only so that no write seems to work."""
        if name.startswith("_") or not callable(getattr(np.ndarray, name, None)):
            raise AttributeError(f"an array on disk has no {name!r}; index it first")

        def call(*arguments: Any, **options: Any) -> Any:
            array = self[:]
            array.flags.writeable = False
            return getattr(array, name)(*arguments, **options)

        return call

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("the transitions are on disk, and reading them makes a copy")
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        targets = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(target, LazyArray) for target in targets):
            refuse_rewrite()
        arrays = (each[:] if isinstance(each, LazyArray) else each for each in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[:],)

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.shape} on disk>"
