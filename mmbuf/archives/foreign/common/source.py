"""The trajectories that a format describes, as a `Source`: scanned for a schema, and then read."""

from contextlib import closing
from typing import Any

import numpy as np

from ....fields import images, trees, variable
from ....fields.encodings import FieldEncoding
from ....fields.ends import has_ended
from ....fields.roles import STEP_FIELDS
from ....fields.schema import Schema
from ....fields.values import Array, Bools, fit
from ...containers import hdf5
from ...containers.columns import Column, as_flag, comparable, read_columns
from ...containers.hdf5_reader import RowReader
from ...source import (
    PLAIN,
    Accepts,
    MemoryPlan,
    RowBatch,
    RowBatches,
    Source,
    row_bytes,
    spans,
    unread,
)
from ...streams import by_stream
from . import attributes
from .reading import Archive, Reading, Trajectory
from .remarks import Remarks
from .scan import SchemaScan, followed_fields

_NUMBERS_TRIED = 16
_DICT_BYTES = 200  # for each row, as each may be an episode with attributes of its own
_ATTRIBUTE_BYTES = 2_000_000  # which leaves half of a buffer's room for them to the user


class ArchiveSource(Source):
    def __init__(self, archive: Archive, reading: Reading, remarks: Remarks) -> None:
        self.format, self._archive, self._reading = archive.format, archive, reading
        found = SchemaScan(archive, reading)
        self.schema, self.lengths = found.schema, found.lengths
        self.stored_names, self._is_in_order = found.stored_names, found.is_in_order
        self.attributes = attributes.fitting(reading.attributes, _ATTRIBUTE_BYTES, "its", reading)
        self.packing, self.inferences = found.packing, list(reading.inferences)
        self._encodings = {each.leaf.path: each for each in self.packing.encodings(self.schema)}
        self._remarks = remarks
        for name in self.attributes:  # A whole number among them is also listed as an array.
            reading.left_out.pop(name, None)
        remarks.add(reading, found.video_bytes)

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        if self._is_in_order or accepts.interleaved:
            return self._batches(plan, accepts)
        return by_stream(self._batches(plan, PLAIN), self, plan)

    def close(self) -> None:
        self._reading.resources.close()

    def _batches(self, plan: MemoryPlan, accepts: Accepts) -> RowBatches:
        left, path = list(self.lengths), self._reading.path
        unfinished: dict[int, _EpisodeEdges] = {}
        with hdf5.read_errors(path), closing(self._archive.trajectories()) as trajectories:
            for trajectory in trajectories:
                edges = unfinished.pop(trajectory.stream, None)
                edges = edges or _EpisodeEdges(self.schema, self._reading.options.max_episode_steps)
                offset = self.lengths[trajectory.stream] - left[trajectory.stream]
                unneeded = accepts.unneeded(trajectory.stream, offset) if accepts.unneeded else 0
                reader = closing(self._read(trajectory, edges, plan, unneeded >= trajectory.rows))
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

    def _read(
        self, trajectory: Trajectory, edges: "_EpisodeEdges", plan: MemoryPlan, skims: bool
    ) -> RowBatches:
        schema, followed = self.schema, set(followed_fields(trajectory))
        columns = {trees.path_of(keys): column for keys, column in trees.walk(trajectory.fields)}
        columns = {path: column for path, column in columns.items() if path in schema.numbers}
        twinned = [path for path in columns if path.partition("/")[0] in followed]
        has_final = any(columns[path].rows > trajectory.rows for path in twinned)
        lacks_next_obs = "obs" in followed
        may_break = "next_obs" in trajectory.fields and not trajectory.knows_episodes
        if skims:
            used = {*schema.step_fields, *STEP_FIELDS, *(("obs", "next_obs") if may_break else ())}
            columns = {
                path: each for path, each in columns.items() if path.partition("/")[0] in used
            }
            twinned = [path for path in twinned if path in columns]
        extras = {"ends": trajectory.ends, "skipped": trajectory.skipped}
        flags = {name: as_flag(column) for name, column in extras.items() if column}
        fixed, described = attributes.split(trajectory.attributes, self._reading)
        read = [*columns.values(), *flags.values(), *described.values()]
        size = sum(column.row_bytes for column in [*read, *(columns[p] for p in twinned)])
        size += _DICT_BYTES * bool(trajectory.attributes)
        most_rows = max(1, min(plan.batch_rows(schema), plan.batch_bytes // max(1, size)))
        if skims and not may_break:
            most_rows = max(1, min(plan.skimmed_rows(schema), plan.batch_bytes // max(1, size)))
        with read_columns(read, plan) as opened:
            readers = iter(opened)
            leaves = {
                p: _LeafRows(self._encodings[p], next(readers), c) for p, c in columns.items()
            }
            flag_readers = {name: next(readers) for name in flags}
            attribute_readers = {name: next(readers) for name in described}
            done = 0
            for count in spans(trajectory.rows, most_rows):
                arrays = dict.fromkeys(schema.numbers, unread(count)) if skims else {}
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
                first, ends = edges.find(arrays, ends | skipped, is_last, may_break)
                if trajectory.flags_timeouts:
                    arrays["terminated"] &= ~arrays["truncated"]
                own = None
                if trajectory.attributes or edges.attributes:
                    taken = {name: rows.take(count) for name, rows in attribute_readers.items()}
                    own = attributes.by_rows(fixed, taken, first, edges.attributes)
                    edges.attributes = own[-1]
                if done == 0 and trajectory.is_wrapped:
                    first[0] = False
                lost = ends & (lacks_next_obs and not trajectory.keeps_finals)  # their successors
                if is_last:
                    lost[-1] = lacks_next_obs and not has_final
                for path in twinned:
                    arrays[f"next_{path}"][lost] = arrays[path][lost]
                kept = ~skipped if skipped.any() else slice(None)
                ordered = [arrays[leaf.path][kept] for leaf in schema.leaves]
                own = None if own is None else own[kept]
                yield RowBatch(trajectory.stream, ordered, first[kept], ~lost[kept], attributes=own)
                done += count


class _LeafRows:
    """The rows of a column, as a `RowBatch` has those of its leaf."""

    def __init__(self, encoding: FieldEncoding, rows: RowReader, column: Column) -> None:
        self._leaf, self._rows, self._left = encoding.leaf, rows, column.rows
        self._field = column.field
        self._decodes = column.objects is not None and not encoding.is_variable
        self._ahead: Array | None = None

    def take(self, count: int) -> Array:
        self._left -= count
        leaf, rows = self._leaf, self._rows.take(count)
        if leaf.variable and leaf.variable.is_text:
            return rows.astype(object)
        if leaf.variable:
            return variable.column([fit(row, leaf.variable.dtype, leaf.path) for row in rows])
        if self._decodes:
            rows = images.decode(rows.tolist(), *self._field)
        elif rows.dtype.hasobject:
            return rows
        return fit(rows.reshape(count, *leaf.shape), leaf.dtype, leaf.path)

    def take_with_following(self, count: int) -> tuple[Array, Array]:
        """Some rows, and the one after each. After the column's last comes that one again."""
        start = self.take(1) if self._ahead is None else self._ahead
        parts = [start, self.take(min(count, self._left))]
        rows = np.concatenate(parts, dtype=start.dtype)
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
        self.attributes: dict[str, Any] | None = None  # of the newest episode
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
        pairs = [
            (comparable(arrays[path]), comparable(arrays[f"next_{path}"])) for path in self._own
        ]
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
