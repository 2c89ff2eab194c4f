"""The trajectories that a format describes, as a `Source`: scanned for a schema, and then read."""

import json
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from ....arguments import counted, format_size
from ....errors import ArgumentError, FormatError
from ....fields import dtypes, trees
from ....fields.ends import has_ended
from ....fields.roles import END_FLAGS, STEP_FIELDS
from ....fields.schema import Field, Leaf, Schema
from ....fields.values import Array, Bools, fit
from ...containers import hdf5
from ...containers.columns import BOOL, Column, as_flag, read_columns, scan
from ...containers.datasets import Hdf5Column
from ...containers.hdf5_reader import RowReader
from ...containers.images import DecodedFrames
from ...containers.video import VideoFrames
from ...source import PLAIN, Accepts, MemoryPlan, RowBatch, RowBatches, Source, row_bytes, spans
from ...streams import by_stream, common_field, mixes_scales, remedy
from .naming import STANDARD
from .reading import Archive, Reading, Trajectory
from .remarks import Remarks

_NUMBERS_TRIED = 16
_ATTRIBUTE_BYTES = 2_000_000  # which leaves half of a buffer's room for them to the user


class ArchiveSource(Source):
    def __init__(self, archive: Archive, reading: Reading, remarks: Remarks) -> None:
        self.format, self._archive, self._reading = archive.format, archive, reading
        found = SchemaScan(archive, reading)
        self.schema, self.lengths = found.schema, found.lengths
        self.stored_names, self._is_in_order = found.stored_names, found.is_in_order
        self.attributes, self.inferences = _fitting(reading), list(reading.inferences)
        self._remarks = remarks
        for name in self.attributes:  # A whole number among them is also listed as an array.
            reading.left_out.pop(name, None)
        remarks.add(reading, found.decoded_bytes)

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        if self._is_in_order or accepts.interleaved:
            return self._batches(plan)
        return by_stream(self._batches(plan), self, plan)

    def close(self) -> None:
        self._reading.resources.close()

    def _batches(self, plan: MemoryPlan) -> RowBatches:
        left, path = list(self.lengths), self._reading.path
        unfinished: dict[int, _EpisodeEdges] = {}
        with hdf5.read_errors(path), closing(self._archive.trajectories()) as trajectories:
            for trajectory in trajectories:
                edges = unfinished.pop(trajectory.stream, None)
                edges = edges or _EpisodeEdges(self.schema, self._reading.options.max_episode_steps)
                reader = closing(self._read(trajectory, edges, plan))
                with hdf5.read_errors(path / trajectory.name), reader as batches:
                    for batch in batches:
                        left[trajectory.stream] -= len(batch.first)
                        if len(batch.first):
                            yield batch
                if trajectory.goes_on:
                    unfinished[trajectory.stream] = edges
                elif 2 * edges.breaks > max(edges.rows, 10):
                    self._remarks.give_now(
                        path,
                        "most rows do not start from the next observation of the row before, so "
                        "each is an episode of its own",
                    )
            if any(left):
                raise ValueError("it changed while it was being read")

    def _read(self, trajectory: Trajectory, edges: "_EpisodeEdges", plan: MemoryPlan) -> RowBatches:
        schema, followed = self.schema, set(_followed(trajectory))
        columns = {trees.path_of(keys): column for keys, column in trees.walk(trajectory.fields)}
        columns = {path: column for path, column in columns.items() if path in schema.numbers}
        twinned = [path for path in columns if path.partition("/")[0] in followed]
        has_final = any(columns[path].rows > trajectory.rows for path in twinned)
        lacks_next_obs = "obs" in followed
        extras = {"ends": trajectory.ends, "skipped": trajectory.skipped}
        flags = {name: as_flag(column) for name, column in extras.items() if column}
        with read_columns([*columns.values(), *flags.values()], plan) as readers:
            leaves = {
                path: _LeafRows(schema.leaves[schema.numbers[path]], reader, column.rows)
                for (path, column), reader in zip(columns.items(), readers, strict=False)
            }
            flag_readers = dict(zip(flags, readers[len(columns) :], strict=True))
            done = 0
            for count in spans(trajectory.rows, plan.batch_rows(schema)):
                arrays = {}
                for path, leaf in leaves.items():
                    if path in twinned:
                        arrays[path], arrays[f"next_{path}"] = leaf.take_with_following(count)
                    else:
                        arrays[path] = leaf.take(count)
                ends, skipped = (
                    flag_readers[name].take(count) if name in flags else np.zeros(count, bool)
                    for name in extras
                )
                is_last = done + count == trajectory.rows and not trajectory.goes_on
                may_break = "next_obs" in trajectory.fields and not trajectory.knows_episodes
                first, ends = edges.find(arrays, ends | skipped, is_last, may_break)
                if trajectory.flags_timeouts:
                    arrays["terminated"] &= ~arrays["truncated"]
                if done == 0 and trajectory.is_wrapped:
                    first[0] = False
                lost = ends & (lacks_next_obs and not trajectory.keeps_finals)  # their successors
                if is_last:
                    lost[-1] = lacks_next_obs and not has_final
                for path in twinned:
                    arrays[f"next_{path}"][lost] = arrays[path][lost]
                kept = ~skipped if skipped.any() else slice(None)
                ordered = [arrays[leaf.path][kept] for leaf in schema.leaves]
                yield RowBatch(trajectory.stream, ordered, first[kept], ~lost[kept])
                done += count


def _fitting(reading: Reading) -> dict[str, Any]:
    """The archive's attributes, without the largest if a buffer could not hold them all."""
    sizes = {name: len(json.dumps(value)) for name, value in reading.attributes.items()}
    while sum(sizes.values()) > _ATTRIBUTE_BYTES:
        name = max(sizes, key=sizes.__getitem__)
        reading.note(f"its attribute {name} takes {format_size(sizes.pop(name))}, and is left out")
    return {name: reading.attributes[name] for name in sizes}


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


class _EpisodeEdges:
    """Works out where episodes start and end, from one batch to the next."""

    def __init__(self, schema: Schema, limit: int | None) -> None:
        self._schema, self._limit = schema, limit
        own = (schema.leaves[number] for number in schema.under("obs"))
        shapes = {leaf.path: leaf.shape for leaf in schema.leaves}
        self._own = [leaf.path for leaf in own if shapes.get(f"next_{leaf.path}") == leaf.shape]
        self._last: list[tuple[Array, Array]] | None = None  # obs and next_obs of the newest row
        self.rows = 0
        self.breaks = 0  # that no flag explains
        self._steps = 0  # in the episode that the last batch left open

    def find(
        self, arrays: dict[str, Array], ends: Bools, is_last: bool, may_break: bool
    ) -> tuple[Bools, Bools]:
        """The first and the last rows of episodes. With a step limit, this adds `truncated`."""
        rows = np.arange(len(ends))
        self.rows += len(ends)
        if self._limit is not None:
            arrays["truncated"] = np.zeros(len(ends), bool)
        ends = ends | has_ended(self._schema, [arrays[leaf.path] for leaf in self._schema.leaves])
        ends[-1] |= is_last
        first = np.append(self._steps == 0, ends[:-1])
        if may_break and self._own:
            is_break = self._jumps(arrays) & ~first
            self.breaks += int(is_break.sum())
            first |= is_break
        else:
            self._last = None
        steps = rows + 1 - np.maximum.accumulate(np.where(first, rows, -self._steps))
        if self._limit is not None:
            arrays["truncated"] = steps % self._limit == 0
            ends |= arrays["truncated"]
            first[1:] |= ends[:-1]
        self._steps = 0 if ends[-1] else int(steps[-1])
        return first, ends

    def _jumps(self, arrays: dict[str, Array]) -> Bools:
        """The rows whose `obs` is not the `next_obs` of the row before."""
        pairs = [(arrays[path], arrays[f"next_{path}"]) for path in self._own]
        jumps = np.zeros(len(pairs[0][0]), bool)
        for number, (own, following) in enumerate(pairs):
            jumps[1:] |= _differs(own[1:], following[:-1], own[:-1])
            if self._last is not None:
                before, expected = self._last[number]
                jumps[:1] |= _differs(own[:1], expected, before)
        self._last = [(own[-1:].copy(), following[-1:].copy()) for own, following in pairs]
        return jumps


def _differs(found: Array, expected: Array, before: Array) -> Bools:
    """Floats that were rounded to float32, or were read twice, differ by far less than one step
    moves them."""
    differs: Bools = (row_bytes(found) != row_bytes(expected)).any(axis=1)
    if found.dtype.kind == expected.dtype.kind == "f" and differs.any():
        arrays = [each.reshape(len(each), -1) for each in (found, expected, before)]
        # A few numbers settle most rows, which matters where nearly all differ.
        stride = max(1, arrays[0].shape[1] // _NUMBERS_TRIED)
        doubtful = differs & _is_near([each[:, ::stride] for each in arrays], 1 / 2)
        differs[doubtful] = ~_is_near([each[doubtful] for each in arrays], 1 / 10)
    return differs


def _is_near(arrays: list[Array], share: float) -> Bools:
    found, expected, before = arrays
    with np.errstate(all="ignore"):
        gap, move, size = (
            np.abs(each).sum(axis=1, dtype=np.float64)
            for each in (found - expected, expected - before, expected)
        )
        return np.asarray(gap <= move * share + size * np.finfo(np.float32).eps)


class SchemaScan:
    """Goes through an archive's trajectories once, for its schema and its streams' lengths."""

    def __init__(self, archive: Archive, reading: Reading) -> None:
        self._reading = reading
        self._fields: dict[str, Field] = {}
        self._template: dict[str, str] | None = None
        self._rows = self.decoded_bytes = 0
        self.stored_names: dict[str, str] = {}
        self.is_in_order = True  # whether each stream's rows come before the next one's
        lengths: dict[int, int] = {}
        latest = 0
        with closing(archive.trajectories()) as trajectories:
            for trajectory in trajectories:
                stream = trajectory.stream
                if trajectory.rows:
                    self._add(trajectory)
                    self.is_in_order &= stream >= latest
                    latest = stream
                lengths[stream] = lengths.get(stream, 0) + self._transitions(trajectory)
        if not any(lengths.values()):
            raise FormatError(f"{reading.path} ({archive.format}) holds no transitions")
        self.lengths = [lengths.get(stream, 0) for stream in range(max(lengths) + 1)]
        self.schema = self._schema()
        for path in self.stored_names.keys() - self._fields.keys():
            del self.stored_names[path]

    def _transitions(self, trajectory: Trajectory) -> int:
        if trajectory.skipped is None:
            return trajectory.rows
        skipped = scan([as_flag(trajectory.skipped)], self._reading.plan)
        return trajectory.rows - sum(int(piece.sum()) for [piece] in skipped)

    def _add(self, trajectory: Trajectory) -> None:
        tree = dict(trajectory.fields)
        for name in _followed(trajectory):
            tree[f"next_{name}"] = tree[name]
        columns = {trees.path_of(keys): column for keys, column in trees.walk(tree)}
        if self._template is None:
            self._template = trees.transform(tree, lambda keys, _: trees.path_of(keys))
            self._fields = {path: _field(path, column) for path, column in columns.items()}
            for keys, column in trees.walk(trajectory.fields):
                if not any(part.is_computed for part in column.parts()):
                    self.stored_names[trees.path_of(keys)] = column.name
        for path in [*self._fields, *(path for path in columns if path not in self._fields)]:
            self._merge(path, columns.get(path), trajectory)
        self._rows += trajectory.rows
        for keys, column in trees.walk(trajectory.fields):
            for part in column.parts():
                self._inspect(part, keys[0] in ("obs", "next_obs", "action"), trajectory)

    def _merge(self, path: str, column: Column | None, trajectory: Trajectory) -> None:
        """Episodes may differ in a dtype, such as the width of a text, but in nothing else."""
        known, found = self._fields.get(path), None if column is None else _field(path, column)
        if known and found and (both := common_field(known, found)) is not None:
            self._fields[path] = both
            return
        wanted = self._reading.options.fields
        is_wanted = wanted is None or f"{path}/".startswith(tuple(f"{name}/" for name in wanted))
        if is_wanted and (path.partition("/")[0] in STANDARD or mixes_scales(known, found)):
            name = trajectory.name
            place = f"in {name}" if name else f"after {counted(self._rows, 'row')}"
            raise FormatError(
                f"{self._reading.path}: {path} is {known or 'missing'} at first, and "
                f"{found or 'missing'} {place}{remedy(known, found)}"
            )
        self._fields.pop(path, None)
        self._reading.leave_out(path)

    def _inspect(self, column: Column, is_essential: bool, trajectory: Trajectory) -> None:
        if isinstance(column, DecodedFrames | VideoFrames):
            self.decoded_bytes += column.rows * column.row_bytes
        if trajectory.is_part_filled:
            return
        if isinstance(column, Hdf5Column) and hdf5.has_gaps(column.h5):
            if is_essential:
                raise ValueError(f"parts of {column} were never written")
            self._reading.note(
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
        if self._reading.options.max_episode_steps is not None:
            if "truncated" in fields:
                path = self._reading.path
                raise ArgumentError(f"{path} records timeouts, so max_episode_steps does not apply")
            fields["truncated"] = Field((), BOOL)
        # The format has said which flags end episodes. One that it has kept under a name of its
        # own, such as robomimic's `dones`, must not get that role by its spelling.
        schema = Schema.declare(fields)
        if "terminated" in fields and schema.roles.get("done", "done") != "done":
            return Schema.declare(fields, {"done": None})
        return schema


def _followed(trajectory: Trajectory) -> Iterator[str]:
    """The fields whose `next_` twin is their own following row."""
    for name, node in trajectory.fields.items():
        is_longer = any(column.rows > trajectory.rows for _, column in trees.walk(node))
        is_derived = name == "obs" and trajectory.derives_next_obs
        if f"next_{name}" not in trajectory.fields and (is_derived or is_longer):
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
