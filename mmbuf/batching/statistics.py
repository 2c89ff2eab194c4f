"""Statistics of each component of some fields, from rows that pass by once."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..fields import dtypes, trees
from ..fields.schema import Field, Leaf
from ..fields.values import Array, Batch, Floats

QUANTILES = {"q01": 0.01, "q99": 0.99}
_TAIL_SHARE = 0.01
_KEPT_VALUES = 200_000  # in the low tails of all components together, and as many in the high ones
_LEAST_KEPT, _VALUES_AT_ONCE, _LEAST_IMAGE_SIDE = 8, 1 << 17, 8


def has_statistics(leaf: Leaf) -> bool:
    dtype = leaf.field.dtype
    return (dtype.kind in "biu" or dtypes.is_float(dtype)) and 0 not in leaf.field.shape


class Statistics:
    """For `leaves` of numbers, with so many `rows`; or for one whose first axis varies, so many
    `elements` along that, by its path."""

    def __init__(self, leaves: Iterable[Leaf], rows: int, elements: Mapping[str, int]) -> None:
        self._forms = {leaf.keys: _Form(leaf.field) for leaf in leaves}
        components = sum(form.components for form in self._forms.values())
        kept, random = (
            max(_LEAST_KEPT, _KEPT_VALUES // max(1, components)),
            np.random.default_rng(0),
        )
        self._summaries: dict[trees.Keys, _Histogram | _Moments] = {}
        for keys, form in self._forms.items():
            count = elements.get(trees.path_of(keys), rows) * form.pixels
            self._summaries[keys] = (
                _Histogram(form.components)
                if form.pixels > 1 and form.dtype == np.uint8
                else _Moments(form.components, _Tails(form.components, count, kept, random))
            )

    def take(self, batch: Batch) -> None:
        """Rows as a draw gives them, with `_length` for arrays that vary."""
        lengths = dict(trees.walk(batch.get("_length", {})))
        for keys, array in trees.walk(batch):
            if keys in lengths:
                array = array[np.arange(array.shape[1]) < lengths[keys][:, np.newaxis]]
            if keys in self._forms:
                table = self._forms[keys].table(array)
                step = max(1, _VALUES_AT_ONCE // table.shape[1])
                for start in range(0, len(table), step):
                    self._summaries[keys].take(table[start : start + step])

    def result(self, keys: trees.Keys) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            found = self._summaries[keys].result()
        return {name: array.reshape(self._forms[keys].shape) for name, array in found.items()}


class _Form:
    """Which of a field's axes are its components. An image's are its channels."""

    def __init__(self, field: Field) -> None:
        shape, self.dtype = tuple(size for size in field.shape if size is not None), field.dtype
        self._is_channels_first = len(shape) == 3 and shape[2] > 4 and shape[0] <= shape[2]
        sides = shape[-2:] if self._is_channels_first or len(shape) == 2 else shape[-3:-1]
        has_image_axes = len(shape) >= 3 or (len(shape) == 2 and self.dtype.kind == "u")
        self.shape, self.pixels = shape, 1
        if has_image_axes and min(sides) >= _LEAST_IMAGE_SIDE:
            self.shape = () if len(shape) == 2 else (shape[0 if self._is_channels_first else -1],)
            self.pixels = math.prod(shape) // math.prod(self.shape)
        self.components = math.prod(self.shape)

    def table(self, rows: Array) -> Array:
        """With a column for each component."""
        if self.pixels > 1 and self._is_channels_first:
            rows = np.moveaxis(rows, 1, -1)
        return rows.reshape(-1, self.components)


class _Histogram:
    """For bytes, exactly."""

    def __init__(self, components: int) -> None:
        self._counts = np.zeros((components, 256), np.int64)

    def take(self, table: Array) -> None:
        for counts, column in zip(self._counts, table.T, strict=True):
            counts += np.bincount(column, minlength=256)

    def result(self) -> dict[str, Array]:
        count, values, totals = (
            self._counts.sum(axis=1),
            np.arange(256),
            self._counts.cumsum(axis=1),
        )
        mean = self._counts @ values / count
        variance = (self._counts * (values - mean[:, np.newaxis]) ** 2).sum(axis=1) / count

        def at(ranks: Array) -> Array:
            return np.where(count, (totals <= ranks[:, np.newaxis]).sum(axis=1), np.nan)

        return {
            **{"count": count, "min": at(0 * count), "max": at(count - 1)},
            **{"mean": mean, "std": np.sqrt(variance)},
            **{name: _between(at, share * (count - 1)) for name, share in QUANTILES.items()},
            **{"nan": 0 * count, "inf": 0 * count},
        }


class _Tails:
    """The least and the greatest hundredth of each component, in a sample of `count` values.

    The sample is all of them, if a hundredth is no more than can be `kept`.
    """

    def __init__(self, components: int, count: int, kept: int, random: np.random.Generator) -> None:
        self._size, self._random = min(kept, math.ceil(count * _TAIL_SHARE)) + 2, random
        self._unseen, self._wanted = count, min(count, int(kept / _TAIL_SHARE))
        self._finite = np.zeros(components, np.int64)
        # The high one is negated. Each is a list of pieces, which are joined now and then.
        self._tails = [[np.full((self._size, components), np.inf)] for _ in range(2)]

    def take(self, values: Floats) -> None:
        """Those that are not finite must be NaN."""
        if self._wanted < self._unseen:
            due = min(len(values), self._unseen) * self._wanted / self._unseen
            count = min(int(due + self._random.random()), self._wanted)
            self._unseen, self._wanted = self._unseen - len(values), self._wanted - count
            values = values[self._random.choice(len(values), count, replace=False)]
        self._finite += np.count_nonzero(values == values, axis=0)
        for tail, own in zip(self._tails, (values, -values), strict=True):
            tail.append(own)
            if sum(map(len, tail)) >= 2 * self._size:  # NaN goes last.
                tail[:] = [
                    np.partition(np.concatenate(tail), self._size, axis=0)[: self._size].copy()
                ]

    def quantiles(self) -> dict[str, Array]:
        def of(pieces: list[Array]) -> Array:
            tail = np.sort(np.concatenate(pieces), axis=0)
            ranks = _TAIL_SHARE * np.maximum(self._finite - 1, 0)
            found = _between(lambda at: tail[at.astype(int), np.arange(len(at))], ranks)
            return np.where(self._finite, found, np.nan)

        return dict(zip(QUANTILES, (of(self._tails[0]), -of(self._tails[1])), strict=True))


class _Moments:
    """Of the finite values. Pieces are merged by their means, so a large offset costs no digits."""

    def __init__(self, components: int, tails: _Tails) -> None:
        self._count, self._nan, self._inf = np.zeros((3, components), np.int64)
        self._mean, self._squares = np.zeros((2, components))
        self._least, self._greatest = np.full((2, components), np.nan)
        self._tails = tails

    def take(self, table: Array) -> None:
        values = dtypes.widened(table)
        is_finite = np.isfinite(values)
        count = np.count_nonzero(is_finite, axis=0)
        if count.sum() < values.size:
            self._nan += np.count_nonzero(np.isnan(values), axis=0)
            self._inf += np.count_nonzero(np.isinf(values), axis=0)
            values[~is_finite] = np.nan
        self._least = np.fmin(self._least, np.fmin.reduce(values))
        self._greatest = np.fmax(self._greatest, np.fmax.reduce(values))
        with np.errstate(all="ignore"):
            mean = values.sum(axis=0, where=is_finite) / np.maximum(count, 1)
            share, shift = count / np.maximum(self._count + count, 1), mean - self._mean
            self._squares += ((values - mean) ** 2).sum(axis=0, where=is_finite)
            self._squares += shift * self._count * share * shift
            self._mean += shift * share
        self._count += count
        self._tails.take(values)

    def result(self) -> dict[str, Array]:
        return {
            **{"count": self._count, "min": self._least, "max": self._greatest},
            "mean": np.where(self._count, self._mean, np.nan),
            "std": np.sqrt(self._squares / self._count),
            **self._tails.quantiles(),
            **{"nan": self._nan, "inf": self._inf},
        }


def _between(value_at: Any, ranks: Floats) -> Floats:
    """Interpolate, as `np.quantile` does."""
    below, above = value_at(np.floor(ranks)), value_at(np.ceil(ranks))
    return np.asarray(below + (above - below) * (ranks % 1))
