"""Statistics of each component of a field, from rows that pass by once.

Memory does not grow with the rows. The sums are kept in the arrays that are returned, and a wide
field is worked on in strips of columns.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np

from ..fields import dtypes
from ..fields.schema import Field, Leaf
from ..fields.values import Array, Floats

_NAMES = ("count", "min", "max", "mean", "std", "q01", "q99", "nan", "inf")
_COUNTS = ("count", "nan", "inf")
_TAIL_SHARE = 0.01
_KEPT_VALUES = 200_000  # in the low tails of all components together, and as many in the high ones
_LEAST_KEPT = 4  # Both tails then take less than the 16 rows that any budget has room for.
_VALUES_AT_ONCE, _STRIP_COLUMNS = 1 << 17, 1 << 15
_LEAST_IMAGE_SIDE, _MOST_COLOURS = 8, 4

Found = dict[str, Array]  # for each of _NAMES, an entry for each component


def has_statistics(field: Field) -> bool:
    return (field.dtype.kind in "biu" or dtypes.is_float(field.dtype)) and 0 not in field.shape


def tail_length(leaves: Iterable[Leaf]) -> int:
    """How many of its least values each component of these leaves may keep."""
    components = sum(_Components(leaf.field).count for leaf in leaves)
    return max(_LEAST_KEPT, _KEPT_VALUES // max(1, components))


class LeafStatistics:
    """Of so many `rows`. Those of an array that varies are its elements along that axis."""

    def __init__(self, field: Field, rows: int, tail: int) -> None:
        self._components = components = _Components(field)
        self._found = {
            name: np.zeros(components.count, np.int64 if name in _COUNTS else np.float64)
            for name in _NAMES
        }
        self._strips: list[tuple[slice, _Histogram | _Moments]] = []
        for start in range(0, components.count, _STRIP_COLUMNS):
            columns = slice(start, start + _STRIP_COLUMNS)
            found = {name: array[columns] for name, array in self._found.items()}
            if components.is_image and field.dtype == np.uint8:
                self._strips.append((columns, _Histogram(found)))
            else:
                tails = _Tails(found, field.dtype, rows * components.values_in_row, tail)
                self._strips.append((columns, _Moments(found, tails)))

    def take(self, rows: Array) -> None:
        table = self._components.table(rows)
        step = _VALUES_AT_ONCE // min(table.shape[1], _STRIP_COLUMNS)
        for columns, summary in self._strips:
            for start in range(0, len(table), step):
                summary.take(table[start : start + step, columns])

    def result(self) -> Found:
        """It ends the pass."""
        with np.errstate(all="ignore"):
            while self._strips:
                self._strips.pop()[1].finish()
        for name in set(_NAMES) - set(_COUNTS):
            self._found[name][self._found["count"] == 0] = np.nan
        return {name: array.reshape(self._components.shape) for name, array in self._found.items()}


class _Components:
    """What a field has statistics for: an image's channels, or else each of its numbers."""

    def __init__(self, field: Field) -> None:
        shape = tuple(size for size in field.shape if size is not None)
        self.shape, self.is_image, self._is_channels_first = shape, False, False
        if len(shape) == 2 and field.dtype.kind == "u" and min(shape) >= _LEAST_IMAGE_SIDE:
            self.shape, self.is_image = (), True
        elif len(shape) >= 3:
            is_first = _MOST_COLOURS < shape[-1] >= shape[-3]
            channels, *sides = shape[-3:] if is_first else shape[:-4:-1]
            if min(sides) >= _LEAST_IMAGE_SIDE:
                self.shape, self.is_image, self._is_channels_first = (channels,), True, is_first
        self.count = math.prod(self.shape)
        self.values_in_row = math.prod(shape) // self.count  # of each component

    def table(self, rows: Array) -> Array:
        """With a column for each."""
        rows = np.moveaxis(rows, -3, -1) if self._is_channels_first else rows
        return rows.reshape(-1, self.count)


class _Histogram:
    """For bytes, exactly."""

    def __init__(self, found: Found) -> None:
        self._found, self._counts = found, np.zeros((len(found["count"]), 256), np.int64)

    def take(self, table: Array) -> None:
        for counts, column in zip(self._counts, table.T, strict=True):
            counts += np.bincount(column, minlength=256)

    def finish(self) -> None:
        found, values, totals = self._found, np.arange(256), self._counts.cumsum(axis=1)

        def value_at(ranks: Array) -> Array:
            return np.asarray((totals <= ranks[:, np.newaxis]).sum(axis=1))

        found["count"][:] = count = totals[:, -1]
        found["mean"][:] = mean = self._counts @ values / count
        squares = (self._counts * (values - mean[:, np.newaxis]) ** 2).sum(axis=1)
        found["std"][:] = np.sqrt(squares / count)
        for name, share in {"min": 0, "q01": _TAIL_SHARE, "q99": 1 - _TAIL_SHARE, "max": 1}.items():
            found[name][:] = _interpolated(value_at, share * (count - 1))


class _Tails:
    """The least and the greatest hundredth of each component, in a sample of its `count` values.

    The sample is all of them, if a hundredth is no more than can be `kept`.
    """

    def __init__(self, found: Found, dtype: dtypes.DType, count: int, kept: int) -> None:
        self._found, self._random = found, np.random.default_rng(0)
        self._unseen, self._wanted = count, min(count, int(kept / _TAIL_SHARE))
        self._dtype = np.float32 if np.can_cast(dtype, np.float32) else np.float64
        shape = len(found["count"]), math.ceil(self._wanted * _TAIL_SHARE) + 1
        self._low, self._negated_high = np.full((2, *shape), np.inf, self._dtype)
        self._finite = np.zeros(shape[0], np.int32)

    def take(self, table: Floats) -> None:
        """The values that are not finite must be NaN, which sorts last."""
        values = self._sampled(table).T.astype(self._dtype)
        if values.size:
            self._finite += np.count_nonzero(~np.isnan(values), axis=1)
            for tail, new in (self._low, values), (self._negated_high, np.negative(values)):
                both, length = np.concatenate([tail, new], axis=1), tail.shape[1]
                both.partition(length)
                tail[:] = both[:, :length]

    def finish(self) -> None:
        self._found["q01"][:] = self._quantile(self._low)
        self._found["q99"][:] = 0 - self._quantile(self._negated_high)

    def _sampled(self, table: Floats) -> Floats:
        """Each piece gives its share, rounded at random so as not to fall in step with episodes."""
        if self._wanted >= self._unseen:
            return table
        due = min(len(table), self._unseen) * self._wanted / self._unseen
        count = min(int(due + self._random.random()), self._wanted)
        self._unseen, self._wanted = self._unseen - len(table), self._wanted - count
        return table[self._random.choice(len(table), count, replace=False)]

    def _quantile(self, tail: Array) -> Floats:
        tail.sort()
        # A writer may have replaced rows by longer ones since their elements were counted.
        ranks = np.clip(_TAIL_SHARE * (self._finite - 1), 0, tail.shape[1] - 1)
        return _interpolated(lambda at: tail[np.arange(len(at)), at].astype(float), ranks)


class _Moments:
    """Of the finite values. Pieces are merged by their means, so a large offset costs no digits."""

    def __init__(self, found: Found, tails: _Tails) -> None:
        self._found, self._tails = found, tails
        self._squares = found["std"]  # of the distances from the mean, until it finishes
        found["min"][:] = found["max"][:] = np.nan

    def take(self, table: Array) -> None:
        found, values = self._found, dtypes.widened(table)
        if len(values) > values.shape[1]:  # NumPy is slow where its inner loop is short.
            values = np.asfortranarray(values)
        is_finite = np.isfinite(values)
        count = np.count_nonzero(is_finite, axis=0)
        if count.sum() < values.size:
            found["nan"] += np.count_nonzero(np.isnan(values), axis=0)
            found["inf"] += np.count_nonzero(np.isinf(values), axis=0)
            values[~is_finite] = np.nan
        np.fmin(found["min"], np.fmin.reduce(values), out=found["min"])
        np.fmax(found["max"], np.fmax.reduce(values), out=found["max"])
        with np.errstate(all="ignore"):
            mean = values.sum(axis=0, where=is_finite) / np.maximum(count, 1)
            share, shift = count / np.maximum(found["count"] + count, 1), mean - found["mean"]
            self._squares += ((values - mean) ** 2).sum(axis=0, where=is_finite)
            self._squares += shift * found["count"] * share * shift
            found["mean"] += shift * share
        found["count"] += count
        self._tails.take(values)

    def finish(self) -> None:
        self._found["std"][:] = np.sqrt(self._squares / self._found["count"])
        self._tails.finish()


def _interpolated(value_at: Callable[[Array], Array], ranks: Array) -> Floats:
    """Between the values at the two nearest ranks, as in `np.quantile`."""
    below, above = value_at(np.floor(ranks).astype(int)), value_at(np.ceil(ranks).astype(int))
    return np.asarray(below + (above - below) * (ranks % 1))
