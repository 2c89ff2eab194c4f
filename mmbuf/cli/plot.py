"""`mmbuf info --plot`."""

import errno
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import ArgumentError, NotFoundError
from ..fields.values import Array
from .episodes import LEAST_SIDE, Episodes

_WIDTH, _CHART_HEIGHT = 11, 3.2  # in inches
_MEAN_OVER = 20  # The running mean spans this part of the episodes.


def new_figure(path: Path) -> Any:
    """Made before the source is read, so that what would stop the plot is found at once."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ArgumentError("--plot needs Matplotlib (the plot extra of mmbuf)") from None
    figure = Figure(layout="constrained")
    known = figure.canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in known:
        raise ArgumentError(f"--plot takes a name that ends in .png, .svg or .pdf, not {path.name}")
    if not path.parent.is_dir():
        raise NotFoundError(errno.ENOENT, "there is no such folder", str(path.parent))
    return figure


def draw(figure: Any, episodes: Episodes, title: str, streams: int) -> None:
    strips = {path: frames for path, frames in episodes.frames.items() if frames}
    heights = [_CHART_HEIGHT]
    for frames in strips.values():
        rows, columns = _picture(next(iter(frames.values()))).shape[:2]
        heights.append(min(_WIDTH / len(frames) * rows / columns, 2.5) + 0.5)
    figure.set_size_inches(_WIDTH, sum(heights) + 0.4)
    figure.suptitle(title, parse_math=False)
    charts, *panels = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    _, steps, lengths, returns = episodes.points[np.argsort(episodes.points[:, 1])].T
    series = {"Episode return": returns} if episodes.has_rewards else {}
    series["Episode length"] = lengths
    for axes, name in zip(charts.subplots(1, len(series), squeeze=False)[0], series, strict=True):
        _chart(axes, steps, series[name])
        axes.set(title=name, xlabel="step" if streams == 1 else "step in its stream")
    for panel, (path, frames) in zip(panels, strips.items(), strict=True):
        panel.suptitle(path, fontsize="medium", parse_math=False)
        row = panel.subplots(1, len(frames), squeeze=False)[0]
        for axes, (step, frame) in zip(row, frames.items(), strict=True):
            axes.imshow(_picture(frame), cmap="gray", interpolation="antialiased")
            axes.set(xticks=[], yticks=[])
            axes.set_xlabel(f"row {step:,}", fontsize="small")


def _chart(axes: Any, steps: Array, values: Array) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    if not len(steps):
        axes.text(0.5, 0.5, "no complete episode", ha="center", transform=axes.transAxes)
        axes.set(xticks=[], yticks=[])
        return
    window = len(steps) // _MEAN_OVER
    axes.grid(alpha=0.25)
    axes.plot(
        steps, values, ".", markersize=3 if window > 10 else 7, alpha=0.3 if window > 2 else 1
    )
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params(axis="x", nbins=5, integer=True)
    if window > 2:
        means = (np.convolve(each, np.ones(window) / window, "valid") for each in (steps, values))
        axes.plot(*means, color="C1", label=f"mean of {window:,}")
        axes.legend(frameon=False, loc="upper left")


def _picture(frame: Array) -> Array:
    """Grey or RGB, with the channels last. Of a stack, the newest frame."""
    sides = [axis for axis, size in enumerate(frame.shape) if size >= LEAST_SIDE]
    frame = np.moveaxis(frame, sides, [0, 1])
    channels = frame.reshape(*frame.shape[:2], -1)
    if channels.shape[2] % 3 or (frame.ndim > 3 and frame.shape[-1] == 1):
        return channels[..., -1]
    colour = channels[..., -3:]
    if colour.dtype == np.uint8:
        return colour
    colour = np.nan_to_num(colour.astype(float))
    return np.asarray((colour - colour.min()) / (np.ptp(colour) or 1))
