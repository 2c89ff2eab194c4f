"""What the plots share: a new figure, and making pictures of a field's values."""

import errno
import math
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ArgumentError, NotFoundError
from ..fields import images
from ..fields.encodings import FieldEncoding
from ..fields.schema import Leaf
from ..fields.values import Array

WIDTH, STRIP_FRAMES = 11, 8  # The first is in inches.
_LEAST_SIDE = 16


def new_figure(path: Path, plays: bool = False) -> Any:
    """Made before the source is read, so that what would stop the plot is found at once."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ArgumentError("--plot needs Matplotlib (the plot extra of mmbuf)") from None
    figure = Figure(layout="constrained")
    known = figure.canvas.get_supported_filetypes()
    if not plays and path.suffix[1:].lower() not in known.keys() - {"gif"}:
        raise ArgumentError(
            "--plot takes a name that ends in .png, .svg or .pdf, or for info's --episode N also "
            f"in .gif; not {path.name}"
        )
    if not path.parent.is_dir():
        raise NotFoundError(errno.ENOENT, "there is no such folder", str(path.parent))
    return figure


def thumbnail(encoding: FieldEncoding, value: Any, side: int = 120) -> Array:
    """Two dozen of a camera's frames would not fit a small budget."""
    leaf = encoding.leaf
    frame = images.decode([value], leaf.shape, leaf.dtype)[0] if encoding.is_variable else value
    step = max(1, min(size for size in leaf.shape if size >= _LEAST_SIDE) // side)
    return np.array(
        frame[tuple(slice(None, None, step if size >= _LEAST_SIDE else 1) for size in leaf.shape)]
    )


def is_image(leaf: Leaf) -> bool:
    """Bytes with two long axes; or any numbers with those, and short axes for colour or a stack."""
    sides = [size for size in leaf.shape if size >= _LEAST_SIDE]
    has_pixels = leaf.dtype == np.uint8 or (leaf.dtype.kind in "iuf" and len(leaf.shape) > 2)
    return has_pixels and len(sides) == 2 and math.prod(leaf.shape) > 0


def picture(frame: Array) -> Array:
    """Grey or RGB, with the channels last. Of a stack, the newest frame."""
    sides = [axis for axis, size in enumerate(frame.shape) if size >= _LEAST_SIDE]
    frame = np.moveaxis(frame, sides, [0, 1])
    channels = frame.reshape(*frame.shape[:2], -1)
    if channels.shape[2] % 3 or (frame.ndim > 3 and frame.shape[-1] == 1):
        return channels[..., -1]
    colour = channels[..., -3:]
    if colour.dtype == np.uint8:
        return colour
    colour = np.nan_to_num(colour.astype(float))
    return np.asarray((colour - colour.min()) / (np.ptp(colour) or 1))
