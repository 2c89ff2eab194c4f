"""The form in which a leaf is stored: cut into frames or whole, narrowed or exact."""

import math
from typing import NamedTuple

import numpy as np

from .dtypes import DType
from .narrowing import Narrowing
from .schema import Leaf
from .values import Array


class Form(NamedTuple):
    """A value is `depth` equal frames, joined along `axis`."""

    leaf: Leaf
    depth: int = 1
    axis: int = 0
    narrowing: Narrowing | None = None

    @classmethod
    def plain(cls, shape: tuple[int, ...], dtype: DType) -> "Form":
        """For an array of the library's own."""
        return cls(Leaf((), "", shape, dtype))

    @property
    def dtype(self) -> DType:
        """As stored."""
        return self.leaf.dtype if self.narrowing is None else self.narrowing.code

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """It lacks the axis where a frame is one element deep."""
        shape, axis = self.leaf.shape, self.axis
        if self.depth == 1:
            return shape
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
        return values if self.narrowing is None else self.narrowing.encode(values, self.leaf.path)

    def decode(self, codes: Array) -> Array:
        return codes if self.narrowing is None else self.narrowing.decode(codes)

    def split(self, rows: Array) -> Array:
        """Rows of values as stored frames, of shape (rows, depth, *frame_shape)."""
        return np.moveaxis(
            self.encode(rows).reshape(len(rows), *self.split_shape), 1 + self.axis, 1
        )

    def join(self, frames: Array) -> Array:
        """The inverse of `split`."""
        codes = np.ascontiguousarray(np.moveaxis(frames, 1, 1 + self.axis))
        return self.decode(codes.reshape(len(frames), *self.leaf.shape))
