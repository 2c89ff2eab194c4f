"""`store_as`: keeping floats as float16, or as integer codes over a range."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from . import dtypes
from .errors import SchemaError
from .values import Array, fit

_PIECE = 1 << 15  # elements at a time, so that the float64 copies stay small


@dataclass(frozen=True)
class Narrowing:
    """How values of `dtype` become codes. Encoding a decoded value loses nothing more."""

    dtype: dtypes.DType
    code: dtypes.DType
    low: float = -math.inf  # These two are values of `dtype`.
    high: float = math.inf

    @property
    def table_bytes(self) -> int:
        return self.dtype.itemsize << 8 * self.code.itemsize

    @functools.cached_property
    def table(self) -> Array:
        """The value of each code, by its bits."""
        bits = np.arange(1 << 8 * self.code.itemsize).astype(f"u{self.code.itemsize}")
        with np.errstate(all="ignore"):
            if self.code.kind == "f":
                return bits.view(self.code).astype(self.dtype)
            shares = bits / bits[-1]
            values = self.low * (1 - shares) + self.high * shares
            return np.asarray(np.clip(values, self.low, self.high).astype(self.dtype))

    def decode(self, codes: Array) -> Array:
        values = np.empty(codes.shape, self.dtype)
        source, target = codes.view(f"u{self.code.itemsize}").reshape(-1), values.reshape(-1)
        for at in range(0, len(source), _PIECE):
            target[at : at + _PIECE] = self.table.take(source[at : at + _PIECE])
        return values

    def encode(self, values: Array, path: str) -> Array:
        """The codes of an array of `dtype`."""
        if values.size <= _PIECE:
            return self._encode(values, path)
        codes = np.empty(values.shape, self.code)
        source, target = values.reshape(-1), codes.reshape(-1)
        for at in range(0, len(source), _PIECE):
            target[at : at + _PIECE] = self._encode(source[at : at + _PIECE], path)
        return codes

    def _encode(self, values: Array, path: str) -> Array:
        if self.code.kind == "f":
            try:
                return fit(values, self.code, path)
            except SchemaError:
                with np.errstate(all="ignore"):
                    lost = np.isfinite(values) & ~np.isfinite(values.astype(self.code))
                raise _misfit(path, "float16", values[lost].flat[0]) from None
        with np.errstate(all="ignore"):
            wide = values.astype(np.float64)
            if wide.size and not (wide.min() >= self.low and wide.max() <= self.high):
                outside = ~((wide >= self.low) & (wide <= self.high))
                span = f"{self.code} from {self.low:g} to {self.high:g}"
                raise _misfit(path, span, values[outside].flat[0])
            shares = (wide - self.low) / (self.high - self.low)
            return np.asarray(np.rint(shares * (256**self.code.itemsize - 1)).astype(self.code))


def _misfit(path: str, form: str, value: object) -> SchemaError:
    return SchemaError(f"field {path!r} is stored as {form}, which cannot hold {value!s}")
