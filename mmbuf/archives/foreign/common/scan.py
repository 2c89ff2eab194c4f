"""A first pass through an archive's trajectories, which reads next to no rows."""

import math
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from ....arguments import counted
from ....errors import ArgumentError, FormatError
from ....fields import dtypes, trees
from ....fields.packing import Packing
from ....fields.roles import END_FLAGS, STEP_FIELDS
from ....fields.schema import Field, Schema
from ...containers import hdf5
from ...containers.columns import BOOL, Column, as_flag, cut, scan, values
from ...containers.datasets import Hdf5Column
from ...containers.video import JpegFrames
from ...streams import common_field, mixes_scales, remedy
from . import attributes
from .naming import STANDARD
from .reading import Archive, Reading, Trajectory


class SchemaScan:
    """Goes through an archive's trajectories once, for its schema and its streams' lengths."""

    def __init__(self, archive: Archive, reading: Reading) -> None:
        self._reading = reading
        self._fields: dict[str, Field] = {}
        self._codecs: dict[str, str | None] = {}  # of the leaves that are image files throughout
        self._template: dict[str, str] | None = None
        self._rows = self.video_bytes = 0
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
        self.packing = self._packing()
        for path in self.stored_names.keys() - self._fields.keys():
            del self.stored_names[path]

    def _transitions(self, trajectory: Trajectory) -> int:
        if trajectory.skipped is None:
            return trajectory.rows
        skipped = scan([as_flag(trajectory.skipped)], self._reading.plan)
        return trajectory.rows - sum(int(piece.sum()) for [piece] in skipped)

    def _add(self, trajectory: Trajectory) -> None:
        tree = dict(trajectory.fields)
        for name in followed_fields(trajectory):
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
        for path, column in columns.items():
            codec = column.objects.codec if column.objects else None
            self._codecs[path] = codec and self._codecs.get(path, codec)
        attributes.split(trajectory.attributes, self._reading)  # for its warnings
        self._rows += trajectory.rows
        for keys, column in trees.walk(trajectory.fields):
            for part in column.parts():
                if isinstance(part, JpegFrames):
                    self.video_bytes += self._video_size(trees.path_of(keys), part)
                self._inspect(part, keys[0] in ("obs", "next_obs", "action"), trajectory)

    def _merge(self, path: str, column: Column | None, trajectory: Trajectory) -> None:
        """Episodes may differ in a dtype, or in the length of a list, but in nothing else."""
        known, found = self._fields.get(path), None if column is None else _field(path, column)
        if known and found and (both := _common(path, known, found)) is not None:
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

    def _video_size(self, path: str, frames: Column) -> int:
        """Judged by its first frame."""
        [first] = values(cut(frames, 0, 1), self._reading.plan)
        asked = self._reading.options.resize.items()
        sizes = [size for name, size in asked if f"{path}/".startswith(f"{name}/")]
        share = math.prod(sizes[0]) / math.prod(frames.field.shape[:2]) if sizes else 1
        return round(frames.rows * len(first) * share)

    def _inspect(self, column: Column, is_essential: bool, trajectory: Trajectory) -> None:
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
                own, twin = self._fields[path], self._fields[other]
                if both := _common(path, own, twin):
                    return both
                common = dtypes.common(dtype, twin.dtype)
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

    def _packing(self) -> Packing:
        """Files stay files, unless the other of a pair has pixels."""
        owners = [(leaf.path, self.schema.own(leaf)) for leaf in self.schema.leaves]
        raw = {own.path for path, own in owners if not self._codecs.get(path)}
        codecs = {own.path: str(self._codecs[own.path]) for _, own in owners if own.path not in raw}
        return Packing(compress=codecs).resolved(self.schema) if codecs else Packing()


def _common(path: str, first: Field, second: Field) -> Field | None:
    """Vectors of two widths in a standard field are more likely of two tasks than a list."""
    if first.is_text or second.is_text:
        return first if first == second else None
    shapes = first.shape, second.shape
    if all(shapes) and shapes[0][0] != shapes[1][0]:
        is_list = len(first.shape) == 2 or path.partition("/")[0] not in STANDARD
        if path.partition("/")[0] in STEP_FIELDS or not (is_list or first.varies or second.varies):
            return None
        first, second = (Field((None, *each.shape[1:]), each.dtype) for each in (first, second))
    return common_field(first, second)


def followed_fields(trajectory: Trajectory) -> Iterator[str]:
    """The fields whose `next_` twin is their own following row."""
    for name, node in trajectory.fields.items():
        is_longer = any(column.rows > trajectory.rows for _, column in trees.walk(node))
        is_derived = name == "obs" and trajectory.derives_next_obs
        if f"next_{name}" not in trajectory.fields and (is_derived or is_longer):
            yield name


def _field(path: str, column: Column) -> Field:
    name, (shape, dtype) = path.partition("/")[0], column.field
    if name in STEP_FIELDS and shape == (1,):
        shape = ()
    if name in END_FLAGS:
        dtype = BOOL
    elif name == "reward" and dtype.kind in "biu":
        dtype = np.promote_types(dtype, np.float32)
    return Field(shape, dtype)
