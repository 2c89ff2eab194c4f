"""The runs that a foreign format describes, as a `Source`: scanned for a schema, then read."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from ....arguments import counted, format_size
from ....errors import ArgumentError, FormatError, warn
from ....fields import dtypes, trees
from ....fields.packing import Packing
from ....fields.roles import END_FLAGS, STEP_FIELDS
from ....fields.schema import Field, Leaf, Schema
from ....fields.values import Array, fit
from ...containers import hdf5
from ...containers.columns import BOOL, Column, flags, read_columns, scan
from ...containers.datasets import Dataset, Frames
from ...containers.hdf5_reader import RowReader
from ...source import (
    PLAIN,
    Accepts,
    Continuity,
    Flags,
    MemoryPlan,
    RowBatch,
    RowBatches,
    Source,
    spans,
)
from ...streams import by_stream
from .naming import STANDARD
from .reading import Archive, Request, Run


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


_LISTED = 20


class ArchiveSource(Source):
    def __init__(self, archive: Archive, request: Request) -> None:
        self.format, self._archive, self._request = archive.format, archive, request
        self.capacity: int | None = None
        self.alpha: float | None = None
        self.packing = Packing()
        self.attributes: dict[str, Any] = {}
        survey = Survey(archive, request)
        self.schema, self.lengths = survey.schema, survey.lengths
        self._may_warn = True
        self._is_in_order = survey.is_in_order
        notes = list(request.notes)
        if names := list(request.left_out):
            more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
            notes.insert(
                0, f"left out, as not data of each step: {', '.join(names[:_LISTED])}{more}"
            )
        for note in notes:
            warn(f"{request.path}: {note}")

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        batches = self._batches(plan)
        return batches if self._is_in_order else by_stream(batches, self, plan)

    def _batches(self, plan: MemoryPlan) -> RowBatches:
        left = list(self.lengths)
        unfinished: dict[int, _Episodes] = {}
        with hdf5.read_errors(self._request.path), closing(self._archive.runs()) as runs:
            for run in runs:
                episodes = unfinished.pop(run.stream, None)
                episodes = episodes or _Episodes(self.schema, self._request.max_episode_steps)
                with closing(self._read(run, episodes, plan)) as batches:
                    for batch in batches:
                        left[run.stream] -= len(batch.first)
                        if len(batch.first):
                            yield batch
                if self._may_warn and 2 * episodes.breaks > max(run.rows, 10) and not run.goes_on:
                    self._may_warn = False
                    warn(
                        f"{self._request.path}: most rows do not start from the next observation "
                        "of the row before, so each is an episode of its own"
                    )
                if run.goes_on:
                    unfinished[run.stream] = episodes
            if any(left):
                raise ValueError("it changed while it was being read")

    def _read(self, run: Run, episodes: "_Episodes", plan: MemoryPlan) -> RowBatches:
        columns = {trees.path_of(keys): column for keys, column in trees.walk(run.fields)}
        columns = {path: column for path, column in columns.items() if path in self.schema.numbers}
        marks = {"ends": run.ends, "skipped": run.skipped}
        marking = {name: flags(np.asarray, each) for name, each in marks.items() if each}
        names = set(followed(run))
        with read_columns([*columns.values(), *marking.values()], plan) as opened:
            leaves = {
                path: _LeafRows(self.schema.leaves[self.schema.numbers[path]], rows, column.rows)
                for (path, column), rows in zip(columns.items(), opened, strict=False)
            }
            markers = dict(zip(marking, opened[len(columns) :], strict=True))
            twinned = [path for path in leaves if path.partition("/")[0] in names]
            has_final = any(columns[path].rows > run.rows for path in twinned)
            done = 0
            for count in spans(run.rows, plan.batch_rows(self.schema)):
                arrays = {}
                for path, leaf in leaves.items():
                    if path in twinned:
                        arrays[path], arrays[f"next_{path}"] = leaf.take_with_following(count)
                    else:
                        arrays[path] = leaf.take(count)
                ends, skipped = (
                    markers[name].take(count) if name in markers else np.zeros(count, bool)
                    for name in marks
                )
                is_last = done + count == run.rows and not run.goes_on
                first, ends = episodes.edges(arrays, ends | skipped, is_last, "obs" not in names)
                if run.flags_timeouts:
                    arrays["terminated"] &= ~arrays["truncated"]
                first[0] &= done > 0 or not run.is_wrapped
                lost = ends & ("obs" in names and not run.keeps_finals)
                if is_last:
                    lost[-1] = "obs" in names and not has_final
                for path in twinned:
                    arrays[f"next_{path}"][lost] = arrays[path][lost]
                done, kept = done + count, ~skipped if skipped.any() else slice(None)
                ordered = [arrays[leaf.path][kept] for leaf in self.schema.leaves]
                yield RowBatch(run.stream, ordered, first[kept], ~lost[kept])


class _LeafRows:
    """The `count` rows of a column, in the shape and dtype of its leaf."""

    def __init__(self, leaf: Leaf, rows: RowReader, count: int) -> None:
        self._leaf, self._rows, self._left = leaf, rows, count
        self._ahead: Array | None = None

    def take(self, count: int) -> Array:
        self._left -= count
        leaf = self._leaf
        return fit(self._rows.take(count).reshape(count, *leaf.shape), leaf.dtype, leaf.path)

    def take_with_following(self, count: int) -> tuple[Array, Array]:
        """Some rows, and the one after each. After the column's last comes that one again."""
        start = self.take(1) if self._ahead is None else self._ahead
        parts = [start, self.take(min(count, self._left))]
        rows = np.concatenate(parts, dtype=self._leaf.dtype)
        self._ahead = rows[-1:].copy()
        return rows[:count], rows[np.minimum(np.arange(1, count + 1), len(rows) - 1)]


class _Episodes:
    """Works out where episodes start and end, from one batch to the next."""

    def __init__(self, schema: Schema, limit: int | None) -> None:
        self._schema, self._limit = schema, limit
        self._own, self._following = (
            [schema.leaves[number].path for number in schema.under(name)]
            for name in ("obs", "next_obs")
        )
        self._continuity = Continuity()
        self.breaks = 0  # that no flag explains
        self._steps = 0  # in the episode that the last batch left open

    def edges(
        self, arrays: dict[str, Array], ends: Flags, is_last: bool, may_break: bool
    ) -> tuple[Flags, Flags]:
        """The first and the last rows of episodes. With a step limit, this adds `truncated`."""
        count = len(ends)
        ends = ends | self._flagged(arrays, count)
        ends[-1] |= is_last
        first = np.append(self._steps == 0, ends[:-1])
        if may_break and self._own:
            pair = ([arrays[path] for path in paths] for paths in (self._own, self._following))
            is_break = ~self._continuity.continues(*pair) & ~first
            self.breaks += int(is_break.sum())
            first |= is_break
        rows = np.arange(count)
        steps = rows + 1 - np.maximum.accumulate(np.where(first, rows, -self._steps))
        if self._limit is not None:
            arrays["truncated"] = steps % self._limit == 0
            ends |= arrays["truncated"]
            first[1:] |= ends[:-1]
        self._steps = 0 if ends[-1] else int(steps[-1])
        return first, ends

    def _flagged(self, arrays: dict[str, Array], count: int) -> Flags:
        """The rows in which every agent has an end flag set."""
        ended = np.zeros((count, 1), bool)
        for name in END_FLAGS:
            paths = sorted(self._schema.leaves[number].path for number in self._schema.under(name))
            if found := [arrays[path].reshape(count, -1) for path in paths if path in arrays]:
                ended = ended | np.hstack(found)
        return np.asarray(ended.all(axis=1))
