"""Reading the runs that a reader describes, as the transitions of a `Source`."""

from contextlib import closing
from typing import Any

import numpy as np

from ....errors import warn
from ....fields import trees
from ....fields.packing import Packing
from ....fields.roles import END_FLAGS
from ....fields.schema import Leaf, Schema
from ....fields.values import Array, fit
from ...containers import hdf5
from ...containers.columns import flags, read_columns
from ...containers.hdf5_reader import RowReader
from ...reshaping.regroup import in_turn, regrouped
from ...source import PLAIN, Accepts, Continuity, Flags, MemoryPlan, RowBatch, RowBatches, spans
from .runs import Archive, Request, Run
from .survey import Survey, followed

_LISTED = 20


class ArchiveSource:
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
        return batches if self._is_in_order else regrouped(in_turn(batches), self, plan)

    def close(self) -> None:
        """Files are open only while `batches` reads them."""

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
