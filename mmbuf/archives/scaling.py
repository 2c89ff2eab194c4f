"""Giving images another height and width, as `resize` asks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arguments import whole_number
from ..errors import ArgumentError
from ..fields import images
from ..fields.schema import Leaf
from ..fields.values import Array

Size = tuple[int, int]
_DTYPES = ("uint8", "uint16", "float16", "float32", "float64")


def checked_sizes(resize: Any) -> dict[str, Size]:
    resize = {} if resize is None else resize
    if not isinstance(resize, Mapping) or not all(
        isinstance(name, str) and isinstance(size, tuple | list) and len(size) == 2
        for name, size in resize.items()
    ):
        raise ArgumentError(
            f'resize must be a dict such as {{"obs/cam": (height, width)}}, not {resize!r}'
        )
    return {
        name: (
            whole_number("a height in resize", height, 1, 65_500),
            whole_number("a width in resize", width, 1, 65_500),
        )
        for name, (height, width) in resize.items()
    }


def scaled_shape(leaf: Leaf, size: Size) -> tuple[int, ...]:
    if len(leaf.shape) < 2 or not leaf.nbytes or leaf.dtype.name not in _DTYPES:
        raise ArgumentError(
            f"resize cannot scale {leaf.path!r}: it is {leaf.field}, and must have a height and a "
            "width, in uint8, uint16 or floats; name only the images"
        )
    images.libraries()
    at = _height_axis(leaf.shape)
    return (*leaf.shape[:at], *size, *leaf.shape[at + 2 :])


def scaled(frame: Array, shape: tuple[int, ...]) -> Array:
    """Each channel by itself, since a fourth may be a stack's frame and no alpha."""
    pillow, at = images.libraries()[1], _height_axis(frame.shape)
    result = np.empty(shape, frame.dtype)
    sources, targets = (np.moveaxis(each, (at, at + 1), (-2, -1)) for each in (frame, result))
    for index in np.ndindex(sources.shape[:-2]):
        plane = sources[index].astype(np.uint8 if frame.dtype == np.uint8 else np.float32)
        image = pillow.fromarray(plane).resize((shape[at + 1], shape[at]), pillow.BILINEAR)
        targets[index] = np.rint(image) if frame.dtype.name == "uint16" else np.asarray(image)
    return result


def _height_axis(shape: tuple[int, ...]) -> int:
    """Channels are last if they are as few as colours, or fewer than the rows and the columns."""
    has_channels_last = len(shape) > 2 and (shape[-1] <= 4 or shape[-1] < min(shape[-3:-1]))
    return len(shape) - 2 - has_channels_last
