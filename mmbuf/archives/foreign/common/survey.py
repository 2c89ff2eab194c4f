"""Going through an archive's runs once, for its schema and the lengths of its streams."""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from ....arguments import counted, format_size
from ....errors import ArgumentError, FormatError
from ....fields import dtypes, trees
from ....fields.roles import END_FLAGS, STEP_FIELDS
from ....fields.schema import Field, Schema
from ...containers import hdf5
from ...containers.columns import BOOL, Column, flags, scan
from ...containers.datasets import Dataset
from ...containers.encoded import Frames
from .naming import STANDARD
from .runs import Archive, Request, Run


class Survey:
    def __init__(self, archive: Archive, request: Request) -> None:
        self._request = request
        self._fields: dict[str, Field] = {}
        self._template: dict[str, str] | None = None
        self._rows = self._jpeg_bytes = 0
        lengths: dict[int, int] = {}
        self.is_in_order, latest = True, 0
        with closing(archive.runs()) as runs:
            for run in runs:
                if run.rows:
                    self._add(run)
                    self.is_in_order &= run.stream >= latest
                    latest = run.stream
                lengths[run.stream] = lengths.get(run.stream, 0) + self._transitions(run)
        if not any(lengths.values()):
            raise FormatError(f"{request.path} ({archive.format}) holds no transitions")
        self.lengths = [lengths.get(stream, 0) for stream in range(max(lengths) + 1)]
        self.schema = self._schema()
        if self._jpeg_bytes:
            request.note(f"its JPEG frames take {format_size(self._jpeg_bytes)} once decoded")

    def _transitions(self, run: Run) -> int:
        if run.skipped is None:
            return run.rows
        skipped = scan([flags(np.asarray, run.skipped)], self._request.plan)
        return run.rows - sum(int(piece.sum()) for [piece] in skipped)

    def _add(self, run: Run) -> None:
        tree = dict(run.fields)
        for name in followed(run):
            tree[f"next_{name}"] = tree[name]
        columns = {trees.path_of(keys): column for keys, column in trees.walk(tree)}
        if self._template is None:
            self._template = trees.transform(tree, lambda keys, _: trees.path_of(keys))
            self._fields = {path: _field(path, column) for path, column in columns.items()}
        for path in [*self._fields, *(path for path in columns if path not in self._fields)]:
            self._merge(path, columns.get(path))
        self._rows += run.rows
        for keys, column in trees.walk(run.fields):
            for part in column.parts():
                self._inspect(part, keys[0] in ("obs", "next_obs", "action"))

    def _merge(self, path: str, column: Column | None) -> None:
        """Episodes may differ in a dtype, such as the width of a text, but in nothing else."""
        known, found = self._fields.get(path), None if column is None else _field(path, column)
        if known and found and known.shape == found.shape:
            dtype = dtypes.common(known.dtype, found.dtype)
            if dtype is not None:
                self._fields[path] = Field(known.shape, dtype)
                return
        if path.partition("/")[0] in STANDARD:
            raise FormatError(
                f"{self._request.path}: {path} is {known or 'missing'} at first, and "
                f"{found or 'missing'} after {counted(self._rows, 'row')}"
            )
        self._fields.pop(path, None)
        self._request.leave_out(path)

    def _inspect(self, column: Column, is_essential: bool) -> None:
        if isinstance(column, Frames):
            self._jpeg_bytes += column.rows * column.row_bytes
        if isinstance(column, Dataset) and hdf5.has_gaps(column.h5):
            if is_essential:
                raise ValueError(f"parts of {column} were never written")
            self._request.note(
                f"parts of {column.name} were never written, and read as {column.h5.fillvalue}"
            )

    def _schema(self) -> Schema:
        def field(_: trees.Keys, path: str) -> Field:
            shape, dtype = self._fields[path]
            other = path.removeprefix("next_") if path.startswith("next_") else f"next_{path}"
            if other in self._fields and other.partition("/")[0] not in STEP_FIELDS:
                # A pair shares one dtype, which must hold both.
                common = dtypes.common(dtype, self._fields[other].dtype)
                dtype = dtype if common is None else common
            return Field(shape, dtype)

        fields = trees.transform(trees.prune(self._template, list(self._fields)), field)
        if self._request.max_episode_steps is not None:
            if "truncated" in fields:
                path = self._request.path
                raise ArgumentError(f"{path} records timeouts, so max_episode_steps does not apply")
            fields["truncated"] = Field((), BOOL)
        return Schema.declare(fields)


def followed(run: Run) -> Iterator[str]:
    """The fields whose `next_` twin is their own following row."""
    for name, node in run.fields.items():
        is_longer = any(column.rows > run.rows for _, column in trees.walk(node))
        if f"next_{name}" not in run.fields and (name == "obs" or is_longer):
            yield name


def _field(path: str, column: Column) -> Field:
    name, shape, dtype = path.partition("/")[0], column.shape[1:], column.dtype
    if name in STEP_FIELDS and shape == (1,):
        shape = ()
    if name in END_FLAGS:
        dtype = BOOL
    elif name == "reward" and dtype.kind in "biu":
        dtype = np.promote_types(dtype, np.float32)
    return Field(shape, dtype)
