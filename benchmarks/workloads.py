"""The presets as random floats that, unlike a `Rollout`'s, never repeat; in episodes of 1,000."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import mmbuf
from mmbuf.cli.workloads import PRESETS

from .measure import require_disk

SMALL = {"": PRESETS["small"].obs.shape}
WIDE = {key: field.shape for key, field in PRESETS["wide"].obs.items()}
WIDE_BYTES = sum(4 * math.prod(shape) for shape in WIDE.values())
_EPISODE = 1000


def pieces(
    shapes: dict[str, tuple[int, ...]], rows: int, piece_rows: int
) -> Iterator[dict[str, Any]]:
    """Consecutive transitions, with each leaf under its path."""
    random = np.random.default_rng(0)
    last = {key: random.standard_normal((1, *shape), np.float32) for key, shape in shapes.items()}
    for start in range(0, rows, piece_rows):
        steps = np.arange(start, min(rows, start + piece_rows))
        piece: dict[str, Any] = {}
        for key, shape in shapes.items():
            following = random.standard_normal((len(steps), *shape), np.float32)
            own = np.concatenate([last[key], following[:-1]])
            resets = steps % _EPISODE == 0
            own[resets] = random.standard_normal((resets.sum(), *shape), np.float32)
            last[key] = following[-1:].copy()
            piece[f"obs/{key}".rstrip("/")], piece[f"next_obs/{key}".rstrip("/")] = own, following
        piece["action"] = random.uniform(-1, 1, (len(steps), 6)).astype(np.float32)
        piece["reward"] = steps.astype(np.float32)  # which tells a sampled row's origin
        piece["terminated"] = np.zeros(len(steps), bool)
        piece["truncated"] = steps % _EPISODE == _EPISODE - 1
        yield piece


def nested(piece: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, array in piece.items():
        name, _, key = path.partition("/")
        tree[name] = {**tree.get(name, {}), key: array} if key else array
    return tree


def wide_buffer(folder: Path, rows: int) -> mmbuf.ReplayBuffer:
    """A full buffer of wide transitions, with memory="64MB"."""
    require_disk(folder, 1.1 * rows * WIDE_BYTES)
    buffer = mmbuf.ReplayBuffer(folder / "replay", rows, memory="64MB")
    for piece in pieces(WIDE, rows, 1000):
        buffer.extend(nested(piece))
    return buffer


def cpprb_fields(piece: dict[str, Any]) -> dict[str, Any]:
    return {
        name: {"shape": each.shape[1:] or 1, "dtype": each.dtype} for name, each in piece.items()
    }
