"""`save_data` and `load_data`."""

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ... import ReplayBuffer, export_hdf5, import_archive
from ...errors import FormatError, UnsupportedError
from .._columns import rows_of
from ._items import OWN
from ._rows import Rows, in_order

Saved = Iterator[tuple[dict[str, Any], float, int]]  # the arguments of `Rows.add`


def save(buffer: ReplayBuffer, target: Path, part_size: int) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if buffer.schema is None:  # Nothing has been pushed, and an export needs a field.
            empty = ReplayBuffer(_scratch(buffer, stack), 1, schema={OWN: bool})
            buffer = stack.enter_context(empty)
        export_hdf5(
            buffer, target, layout="compact", part_size=part_size, overwrite=_is_hickle(target)
        )


def load(rows: Rows, source: Path) -> None:
    """Push the saved rows again in their order, so that any size and streams will do."""
    if _is_hickle(source):
        raise UnsupportedError(
            f"{source} is a pickle that DequeBuffer wrote, and loading one can run code; "
            "docs/adapters/ding.md shows how to convert it, under 'Files of DequeBuffer'"
        )
    with ExitStack() as stack:
        saved = _exported(source, rows.buffer, stack)
        first = list(itertools.islice(saved, 1))
        for row in first:  # If it does not fit, this raises while nothing is lost.
            rows.add(*row)
        rows.buffer.clear()
        rows.restart()
        stack.callback(rows.restart)
        for row in itertools.chain(first, saved):
            rows.add(*row)


def _is_hickle(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        return "HICKLE_VERSION" in file.attrs


def _scratch(buffer: ReplayBuffer, stack: ExitStack) -> Path:
    """A place on the buffer's own disk, which lasts as long as `stack`."""
    folder = tempfile.mkdtemp(prefix=f"{buffer.path.name}.scratch-", dir=buffer.path.parent)
    stack.callback(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder, "rows")


def _exported(source: Path, buffer: ReplayBuffer, stack: ExitStack) -> Saved:
    """Through a temporary buffer, which checks all of the save before a row is replaced."""
    memory = buffer.stats()["memory_bytes"]
    saved = stack.enter_context(import_archive(source, _scratch(buffer, stack), memory=memory))
    if OWN not in (names := saved.schema or {}):
        raise FormatError(f"{source} was not written by save_data")
    for batch, row in in_order(saved):
        fields = rows_of({name: batch[name] for name in names}, np.s_[row, ...])
        yield fields, batch["_priority"][row], int(fields[OWN]["run"])
