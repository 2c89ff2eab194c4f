"""How a leaf is stored: cut into frames or whole, compressed or not, and exact or quantized."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import SchemaError
from . import dtypes, images
from .dtypes import DType
from .schema import Leaf
from .values import Array, fit

# What a step record has of a value that takes only its own bytes: where those are, in the byte log.
REFERENCE: DType = np.dtype([("start", "<i8"), ("size", "<u4"), ("checksum", "<u4")])

_PIECE = 1 << 15  # elements at a time, so that the float64 copies stay small


@dataclass(frozen=True)
class Quantizer:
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


class FieldEncoding(NamedTuple):
    """A value is `depth` equal frames, joined along `axis`."""

    leaf: Leaf
    depth: int = 1
    axis: int = 0
    quantizer: Quantizer | None = None
    codec: str | None = None
    is_mutable: bool = False

    @classmethod
    def plain(cls, shape: tuple[int, ...], dtype: DType) -> "FieldEncoding":
        """For an array of the library's own."""
        return cls(Leaf((), "", shape, dtype))

    @property
    def is_variable(self) -> bool:
        """Whether each value takes only its own bytes, and rows come as a column of objects."""
        return self.leaf.variable is not None or self.codec in images.CODECS

    @property
    def dtype(self) -> DType:
        """As stored."""
        if self.is_variable:
            return REFERENCE
        return self.leaf.dtype if self.quantizer is None else self.quantizer.code

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """It lacks the axis where a frame is one element deep."""
        shape, axis = self.leaf.shape, self.axis
        if self.depth == 1:
            return () if self.is_variable else shape
        size = shape[axis] // self.depth
        return shape[:axis] + (size,) * (size > 1) + shape[axis + 1 :]

    @property
    def frame_bytes(self) -> int:
        return math.prod(self.frame_shape) * self.dtype.itemsize

    @property
    def split_shape(self) -> tuple[int, ...]:
        """The leaf's shape, with an axis over its frames before `axis`."""
        return (*self.frame_shape[: self.axis], self.depth, *self.frame_shape[self.axis :])

    def encode(self, values: Array) -> Array:
        return values if self.quantizer is None else self.quantizer.encode(values, self.leaf.path)

    def decode(self, codes: Array) -> Array:
        return codes if self.quantizer is None else self.quantizer.decode(codes)

    def split(self, rows: Array) -> Array:
        """Rows of values as stored frames, of shape (rows, depth, *frame_shape)."""
        return np.moveaxis(
            self.encode(rows).reshape(len(rows), *self.split_shape), 1 + self.axis, 1
        )

    def join(self, frames: Array) -> Array:
        """The inverse of `split`."""
        codes = np.ascontiguousarray(np.moveaxis(frames, 1, 1 + self.axis))
        return self.decode(codes.reshape(len(frames), *self.leaf.shape))
