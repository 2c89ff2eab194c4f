"""Kinds of file that hold arrays. A new one is a module here, and one line in `CONTAINERS`.

The module has a function `(path, workspace) -> Listing | None`, which returns None for what is not
its own. It only lists lazy columns. What they mean is worked out in `foreign/`, alike for all.
"""

from collections.abc import Callable
from pathlib import Path

from . import arrow, datasets, delimited, json_lines, npy, pickles, tensordicts, zarr_stores
from .listing import Listing, Workspace

# They are tried in this order.
CONTAINERS: list[Callable[[Path, Workspace], Listing | None]] = [
    datasets.list_arrays,
    arrow.list_arrays,
    pickles.list_arrays,
    zarr_stores.list_arrays,
    tensordicts.list_arrays,
    npy.list_arrays,
    delimited.list_arrays,
    json_lines.list_arrays,
]


def list_arrays(path: Path, workspace: Workspace) -> Listing | None:
    return next(filter(None, (container(path, workspace) for container in CONTAINERS)), None)
