"""Reading D4RL's HDF5 files: root datasets with a row for each step, in one stream."""

import warnings
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from .. import dtypes, trees
from ..errors import ArgumentError, FormatError
from ..packing import Packing
from ..schema import END_FLAGS, MAX_DEPTH, STEP_FIELDS, Field, Schema
from ..values import Array, fit
from . import hdf5
from .chunk_reader import Rows, read_rows
from .layouts import D4RL_NAMES
from .source import Continuity, Flags, Room, Slab, Slabs, spans

_FIELDS = {
    "observations": "obs",
    "next_observations": "next_obs",
    **{name: field for field, name in D4RL_NAMES.items()},
}
_REQUIRED = ("observations", "actions", "rewards", "terminals")
_EPISODE_ENDS = "episode_terminals"  # d3rlpy's addition


class D4rlSource:
    format = "D4RL"

    def __init__(self, path: Path, max_episode_steps: int | None, allow_external: bool) -> None:
        self._path, self._limit, self._allow_external = path, max_episode_steps, allow_external
        self.capacity: int | None = None
        self.alpha: float | None = None
        self.packing = Packing()
        with hdf5.read_errors(path):
            self._file = hdf5.open_file(path, "r")
            try:
                self._survey()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._file.close()

    def _survey(self) -> None:
        file, path = self._file, self._path
        hdf5.check_links(file, path, self._allow_external)
        if not all(name in file for name in _REQUIRED):
            raise FormatError(
                f"{path} is neither an mmbuf export nor a D4RL file, which would have "
                f"{', '.join(_REQUIRED)}; it has {', '.join(list(file)[:20]) or 'nothing'}"
            )
        if self._limit is not None and "timeouts" in file:
            raise ArgumentError(f"{path} records its timeouts, so max_episode_steps does not apply")
        self._left_out: list[str] = []
        rewards = next(trees.walk(self._members(file["rewards"], None)), ((), None))[1]
        self.lengths = [rewards.shape[0] if rewards is not None and rewards.shape else 0]

        found = {}
        for name in [*(name for name in _FIELDS if name in file), *file]:
            field = _FIELDS.get(name, name)
            if name in _FIELDS or name == _EPISODE_ENDS:
                found[field] = self._members(file[name], True)
            elif name == "metadata" or name.startswith("_") or name in _FIELDS.values():
                self._left_out.append(name)
            elif members := self._members(file[name], False):
                found[field] = members
        self._ends = found.pop(_EPISODE_ENDS, None)
        self._datasets = {trees.path_of(keys): dataset for keys, dataset in trees.walk(found)}
        self._has_next = "next_obs" in found
        self.schema = self._schema(found)
        self._warn()

    def _members(self, node: Any, required: bool | None, depth: int = 0) -> Any:
        """The tree of per-step datasets at `node`. With `required` None, of all datasets."""
        if isinstance(node, h5py.Group) and depth < MAX_DEPTH:
            members = {name: self._members(node[name], required, depth + 1) for name in node}
            return {name: member for name, member in members.items() if member}
        if not isinstance(node, h5py.Dataset):
            raise ValueError(f"{node.name} is not a dataset, or is nested too deep")
        hdf5.check_storage(node, self._allow_external)
        if required is None:
            return node
        if dtypes.is_storable(node.dtype) and node.shape and node.shape[0] == self.lengths[0]:
            return node
        if required:
            raise FormatError(
                f"{self._path}: {node.name} must have a row of fixed size for each of the "
                f"{self.lengths[0]:,} rewards, but is {node.dtype} of shape {node.shape}"
            )
        self._left_out.append(node.name.lstrip("/"))
        return None

    def _schema(self, found: dict[str, Any]) -> Schema:
        def field(keys: trees.Keys, dataset: Any) -> Field:
            shape, dtype, path = dataset.shape[1:], dataset.dtype, trees.path_of(keys)
            if keys[0] in STEP_FIELDS:
                shape = () if shape == (1,) else shape
                if keys[0] != "reward":
                    dtype = np.dtype(bool)
                elif dtype.kind != "f":
                    dtype = np.promote_types(dtype, np.float32)
            else:  # A pair shares one dtype, which must hold both.
                other = path.removeprefix("next_") if path.startswith("next_") else f"next_{path}"
                twin = self._datasets.get(other, dataset).dtype
                dtype = dtype if twin == dtype else np.promote_types(dtype, twin)
            return Field(shape, dtype)

        fields = trees.transform(found, field)
        fields.setdefault("next_obs", fields["obs"])
        if self._limit is not None:
            fields["truncated"] = Field((), np.dtype(bool))
        return Schema.declare(fields)

    def _warn(self) -> None:
        if self._left_out:
            names = ", ".join(self._left_out)
            warnings.warn(
                f"{self._path}: left out, as not data of each step: {names}", stacklevel=2
            )
        for path, dataset in self._datasets.items():
            if hdf5.has_gaps(dataset):
                if path.split("/")[0] in ("obs", "next_obs", "action"):
                    raise ValueError(f"parts of {dataset.name} were never written")
                warnings.warn(
                    f"{self._path}: parts of {dataset.name} were never written, "
                    f"and read as {dataset.fillvalue}",
                    stacklevel=2,
                )
        if not (self._has_next or self._ends or "truncated" in self.schema.tree):
            warnings.warn(
                f"{self._path} has no timeouts and no next_observations, so episodes that hit a "
                "step limit are joined; if there was one, give max_episode_steps "
                "(--max-episode-steps)",
                stacklevel=2,
            )

    def slabs(self, room: Room) -> Slabs:
        datasets = [*self._datasets.values(), *([self._ends] if self._ends else [])]
        with hdf5.read_errors(self._path), read_rows(datasets, room) as readers:
            episodes = _Episodes(self.schema, self._limit)
            own = dict(zip(self._datasets, readers, strict=False))
            ahead: dict[str, Array] = {}
            left = self.lengths[0]
            for count in spans(left, room.slab_rows(self.schema)):
                left -= count
                arrays = self._take(own, count, left > 0, ahead)
                ends = readers[-1].take(count) if self._ends else np.zeros(count, bool)
                ends = fit(ends.reshape(count), np.dtype(bool), _EPISODE_ENDS)
                ends[-1] |= left == 0
                yield episodes.slab(arrays, ends, self._has_next)

    def _take(
        self, readers: dict[str, Rows], count: int, has_more: bool, ahead: dict[str, Array]
    ) -> dict[str, Array]:
        """The next rows of each leaf. `ahead` carries the observation that was read too early."""
        arrays = {}
        for path, reader in readers.items():
            leaf = self.schema.leaves[self.schema.numbers[path]]
            if leaf.name == "obs" and not self._has_next:
                start = ahead[path] if path in ahead else reader.take(1)
                rows = np.concatenate([start, reader.take(count - 1 + has_more)], dtype=leaf.dtype)
                ahead[path] = rows[-1:].copy()
                arrays[path] = rows[:count]
                arrays[f"next_{path}"] = rows[np.minimum(np.arange(1, count + 1), len(rows) - 1)]
            else:
                arrays[path] = fit(reader.take(count).reshape(count, *leaf.shape), leaf.dtype, path)
        return arrays


class _Episodes:
    """Works out where episodes start and end, from one slab to the next."""

    def __init__(self, schema: Schema, limit: int | None) -> None:
        self._schema, self._limit = schema, limit
        self._own, self._following = (
            [schema.leaves[number].path for number in schema.under(name)]
            for name in ("obs", "next_obs")
        )
        self._continuity = Continuity()
        self._steps = 0  # in the episode that the last slab left open

    def slab(self, arrays: dict[str, Array], ends: Flags, has_next: bool) -> Slab:
        count = len(ends)
        ends = ends | self._flagged(arrays, count)
        first = np.append(self._steps == 0, ends[:-1])
        if has_next:
            pair = ([arrays[path] for path in paths] for paths in (self._own, self._following))
            first |= ~self._continuity.continues(*pair)
        rows = np.arange(count)
        steps = rows + 1 - np.maximum.accumulate(np.where(first, rows, -self._steps))
        if self._limit is not None:
            arrays["truncated"] = steps % self._limit == 0
            ends |= arrays["truncated"]
            first[1:] |= ends[:-1]
        self._steps = 0 if ends[-1] else int(steps[-1])
        if not has_next:
            for own, following in zip(self._own, self._following, strict=True):
                arrays[following][ends] = arrays[own][ends]
        leaves = [arrays[leaf.path] for leaf in self._schema.leaves]
        return Slab(0, leaves, first, has_next | ~ends)

    def _flagged(self, arrays: dict[str, Array], count: int) -> Flags:
        """The rows in which every agent has an end flag set."""
        ended = np.zeros((count, 1), bool)
        for name in END_FLAGS:
            paths = sorted(self._schema.leaves[number].path for number in self._schema.under(name))
            if flags := [arrays[path].reshape(count, -1) for path in paths if path in arrays]:
                ended = ended | np.hstack(flags)
        return np.asarray(ended.all(axis=1))
