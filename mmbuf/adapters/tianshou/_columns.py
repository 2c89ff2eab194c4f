"""`buffer.obs` and its siblings: arrays in appearance, which read only the rows asked for."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from tianshou.data import Batch

from ... import trees
from ...errors import MissingRowError, UnsupportedError
from ._rows import KEYS, Array, batch_of
from ._slots import Slots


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


class Column(NDArrayOperatorsMixin):
    """One array for each of `indices`. Anything but indexing reads them all."""

    def __init__(
        self, read: Callable[[Any], Array], indices: range, shape: tuple[int, ...], dtype: Any
    ) -> None:
        self._read, self._indices = read, indices
        self.shape, self.ndim, self.dtype = (len(indices), *shape), 1 + len(shape), np.dtype(dtype)

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        first, *rest = index if isinstance(index, tuple) else (index,)
        if first is None or first is ... or any(np.ndim(each) for each in rest):
            raise UnsupportedError("pick the rows first, as in buffer.obs[rows][..., columns]")
        indices = checked_indices(first, len(self))
        rows = self._read(np.asarray(indices + self._indices.start))
        return rows[(*[slice(None)] * indices.ndim, *rest)]

    __setitem__ = refuse_rewrite

    def __getattr__(self, name: str) -> Any:
        """The methods of an array, on a copy that is read-only so that no write seems to work."""
        if name.startswith("_") or not callable(getattr(np.ndarray, name, None)):
            raise AttributeError(f"a column on disk has no {name!r}; index it first")

        def call(*arguments: Any, **options: Any) -> Any:
            array = self[:]
            array.flags.writeable = False
            return getattr(array, name)(*arguments, **options)

        return call

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(each, Column) for each in written):
            refuse_rewrite()
        arrays = (each[:] if isinstance(each, Column) else each for each in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self[:],)

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.shape} on disk>"


class Columns(Batch):  # type: ignore[misc]
    """What Tianshou knows as `_meta`."""

    __setitem__ = refuse_rewrite

    def __setattr__(self, key: str, value: Any) -> None:
        if key != "rew":  # Multi-agent algorithms swap in each agent's rewards for a moment.
            refuse_rewrite()
        super().__setattr__(key, value)


def columns(slots: Slots, indices: range) -> Any:
    def column(keys: trees.Keys, field: Any) -> Column:
        return Column(partial(_read_leaf, slots, keys), indices, field.shape, field.dtype)

    lazy = trees.transform(slots.schema or {}, column)
    found = {KEYS.get(name, name): node for name, node in lazy.items()}
    for key, array in slots.arrays.items():
        found[key] = array[indices.start : indices.stop]
        found[key].flags.writeable = False
    return batch_of(found, Columns)


def _read_leaf(slots: Slots, keys: trees.Keys, indices: Array) -> Any:
    node: Any = slots.read(indices, [trees.path_of(keys)])
    for key in keys:
        node = node[key]
    return node
