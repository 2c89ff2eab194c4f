"""The `minari` layout of an export: a folder that Minari loads, and mmbuf reads back exactly."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...errors import ArgumentError, warn
from ...fields.ends import flag_of, is_terminal
from ...fields.schema import Field, Leaf, Schema
from ...fields.values import Array
from ...storage import system
from ..containers import datasets, hdf5
from ..containers.columns import read_columns
from ..containers.hdf5_writer import ChunkWriter
from ..foreign.minari import MAIN_FILE, METADATA_FILE, main_file
from ..source import PLAIN, Accepts, Continuity, MemoryPlan, RowBatch, RowBatches, Source, spans
from .export_writer import FORMAT, Contents, attribute_of
from .layouts import dataset_name, escape
from .variable_leaves import Shapes

PRIORITY = "mmbuf/priority"
_BOOL = Field((), np.dtype(bool))
_FLAGS = {"terminated": "terminations", "truncated": "truncations"}


class MinariLayout:
    """The observation has one row more than the rest. Fields that Minari lacks are `infos`.

    With `shares_infos`, so are the members of a field of that name. If they have successors, they
    too have one row more.
    """

    def __init__(self, schema: Schema, has_priorities: bool, shares_infos: bool) -> None:
        if schema.observation is None or not schema.playing("action"):
            raise ArgumentError(
                "the minari layout needs the fields obs and action; rename (--rename) can give "
                f"those names to any of {', '.join(schema.tree)}"
            )
        self._schema = schema
        self.own = schema.under(schema.observation)
        self.following = schema.under(twin := schema.pairs.get(schema.observation))
        roots = {schema.observation: "observations", schema.roles["action"]: "actions"}
        self._roots = roots | {twin: "observations"}
        spaces = set(self._roots)
        if shares_infos:
            self._roots["infos"] = "infos"
            if self.following and (twin := schema.pairs.get("infos")):
                self._roots[twin] = "infos"
                self.own = [*self.own, *schema.under("infos")]
                self.following = [*self.following, *schema.under(twin)]
        self.names = [self._name(leaf) for leaf in schema.leaves]
        self.datasets: Shapes = {"rewards": ((), np.dtype(np.float32))}
        self.datasets |= dict.fromkeys(_FLAGS.values(), _BOOL)
        self.texts: dict[str, set[str]] = {}  # the letters that each has held
        for name, leaf in zip(self.names, schema.leaves, strict=True):
            self.datasets[name] = leaf.shape, leaf.dtype
            if leaf.name not in spaces:
                continue
            if leaf.dtype.kind == "U" and not leaf.shape:  # UTF-8 takes no more than NumPy does.
                self.datasets[name], self.texts[name] = ((), np.dtype(f"S{leaf.nbytes}")), set()
            elif leaf.dtype.kind not in "biuf" or leaf.dtype.isbuiltin == 2:
                raise ArgumentError(f"Minari has no space for {leaf.path!r}, of {leaf.dtype}")
        if has_priorities:
            self.datasets[PRIORITY] = (), np.dtype("<f4")
        self._ranges: dict[str, tuple[int, int]] = {}  # of each discrete action

    def _name(self, leaf: Leaf) -> str:
        if leaf.name in self._roots:
            node, parts = self._schema.tree[leaf.name], [self._roots[leaf.name]]
            for key in leaf.keys[1:]:
                parts.append(f"_index_{key}" if type(node) is tuple else escape(key))
                node = node[key]
            return "/".join(parts)
        role = next((role for role, name in self._schema.roles.items() if name == leaf.path), "")
        if role == "reward" and leaf.dtype.kind == "f" and leaf.dtype.isbuiltin != 2:
            return "rewards"
        if role in _FLAGS and leaf.field == _BOOL:
            return _FLAGS[role]
        return dataset_name(f"infos/{escape(leaf.name)}", leaf)

    def split(self, batch: RowBatch) -> dict[str, Array]:
        """The rows to append to each dataset, with `obs` as the observation."""
        arrays = {
            name: self._encoded(name, batch.arrays[number])
            for number, name in enumerate(self.names)
            if number not in self.following
        }
        arrays.setdefault("rewards", np.zeros(len(batch.first), np.float32))
        arrays["terminations"] = is_terminal(self._schema, batch.arrays)
        arrays["truncations"] = np.asarray(flag_of(self._schema, batch.arrays, "truncated").all(1))
        return arrays if batch.priorities is None else arrays | {PRIORITY: batch.priorities}

    def finals(self, batch: RowBatch) -> Iterator[tuple[str, Array]]:
        """The observation after the last row. Without next observations, the last one again."""
        for number in self.following or self.own:
            name = self.names[number]
            yield name, self._encoded(name, batch.arrays[number][-1:])

    def _encoded(self, name: str, array: Array) -> Array:
        if name in self.texts:
            self.texts[name].update(*array.tolist())
            return np.char.encode(array, "utf-8").astype(self.datasets[name][1])
        if name.startswith("actions") and array.dtype.kind in "iu" and array.ndim == 1:
            low, high = self._ranges.get(name, (0, 0))
            self._ranges[name] = min(low, int(array.min())), max(high, int(array.max()))
        return array

    def space(self, role: str) -> str:
        """The Gymnasium space, as Minari writes it. A box is as wide as its dtype."""

        def described(node: Any) -> str:
            if type(node) is tuple:
                return f'{{"type": "Tuple", "subspaces": [{", ".join(map(described, node))}]}}'
            if type(node) is dict:
                pairs = (f"{json.dumps(escape(key))}: {described(node[key])}" for key in node)
                return f'{{"type": "Dict", "subspaces": {{{", ".join(pairs)}}}}}'
            return self._leaf_space(self.names[node], self._schema.leaves[node])

        return described(self._schema.template[self._schema.roles[role]])

    def _leaf_space(self, name: str, leaf: Leaf) -> str:
        if name in self.texts:
            letters, most = "".join(sorted(self.texts[name])), leaf.nbytes // 4
            return json.dumps(
                {"type": "Text", "max_length": most, "min_length": 0, "charset": letters}
            )
        if name in self._ranges and self._ranges[name][1] - self._ranges[name][0] < 1 << 62:
            low, high = self._ranges[name]
            return json.dumps(
                {"type": "Discrete", "dtype": "int64", "start": low, "n": high - low + 1}
            )
        bounds = ["-Infinity", "Infinity"] if leaf.dtype.kind == "f" else ["0", "1"]
        if leaf.dtype.kind in "iu":
            bounds = [str(np.iinfo(leaf.dtype).min), str(np.iinfo(leaf.dtype).max)]
        for size in reversed(leaf.shape):  # As Python lists, an image's bounds would be far larger.
            bounds = [f"[{','.join([bound] * size)}]" for bound in bounds]
        head = {"type": "Box", "dtype": leaf.dtype.name, "shape": leaf.shape}
        return f'{json.dumps(head)[:-1]}, "low": {bounds[0]}, "high": {bounds[1]}}}'


ATTRIBUTE = "mmbuf_minari"
# Minari 0.5.3 takes every image for JPEG, and refuses what says that it is newer.
_VERSION, _VERSION_WITH_IMAGES = "0.5.0", "0.5.4"


def write_minari(
    batches: Iterable[RowBatch], contents: Contents, folder: Path, name: str, plan: MemoryPlan
) -> None:
    """Write to a new `folder`, durably. `name` is the data set's."""
    schema = contents.schema
    shares_infos = _can_share_infos(schema)
    layout = MinariLayout(schema, contents.alpha is not None, shares_infos)
    if "rewards" not in layout.names:
        warn("Minari needs rewards, so they are written as zeros")
    data, episodes = folder / "data", 0
    data.mkdir(parents=True)
    main = data / MAIN_FILE
    with hdf5.write_errors(main), hdf5.NewFile(main, 16_384 * len(layout.datasets)) as file:
        for _, pieces in itertools.groupby(_numbered(batches, layout), lambda piece: piece[0]):
            _write_episode(file, episodes, (batch for _, batch in pieces), layout, plan)
            episodes += 1
        counts = {"episodes": episodes, "stream_lengths": contents.lengths}
        description = attribute_of(contents.describe() | counts | {"shares_infos": shares_infos})
        file.reserve(2 * len(description))
        file.h5.attrs[ATTRIBUTE] = description
    has_images = any(leaf.dtype == np.uint8 and len(leaf.shape) > 1 for leaf in schema.leaves)
    name = re.sub(r"[^\w-]", "_", name)
    metadata = {
        "dataset_id": name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0",
        "total_episodes": episodes,
        "total_steps": sum(contents.lengths),
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "dataset_size": round(main.stat().st_size / 1e6, 1),
        "minari_version": _VERSION_WITH_IMAGES if has_images else _VERSION,
        "observation_space": layout.space("obs"),
        "action_space": layout.space("action"),
    }
    with (data / METADATA_FILE).open("w", encoding="utf-8") as text_file:
        json.dump(metadata, text_file)
    for path in (main, data / METADATA_FILE, data, folder):
        system.sync_path(path)


def _can_share_infos(schema: Schema) -> bool:
    """Whether `infos` is a dict with no role, and none of its keys is another field's name."""
    infos = schema.tree.get("infos")
    if type(infos) is not dict or "infos" in schema.roles.values():
        return False
    return not infos.keys() & schema.tree.keys()


def _numbered(batches: Iterable[RowBatch], layout: MinariLayout) -> Iterator[tuple[int, RowBatch]]:
    """Batches cut wherever one list of observations cannot go on, with their group's number."""
    continuity, number, stream, has_next = Continuity(), 0, -1, True
    for batch in batches:
        starts = batch.first | ~np.append(has_next and batch.stream == stream, batch.has_next[:-1])
        if layout.following:
            pair = (
                [batch.arrays[n] for n in numbers] for numbers in (layout.own, layout.following)
            )
            starts |= ~continuity.continues(*pair)
        stream, has_next = batch.stream, bool(batch.has_next[-1])
        edges = np.flatnonzero(np.concatenate([[True], starts[1:], [True]]))
        for start, stop in itertools.pairwise(map(int, edges)):
            number += bool(starts[start])
            yield number, batch.slice(start, stop)


def _write_episode(
    file: hdf5.NewFile,
    number: int,
    batches: Iterator[RowBatch],
    layout: MinariLayout,
    plan: MemoryPlan,
) -> None:
    batch, following = next(batches), next(batches, None)
    # Chunks are no longer than a short episode needs, which is then seen whole.
    most_rows = sum(len(each.first) for each in (batch, following) if each is not None) + 1
    file.reserve(0)
    group, is_first, rows = file.h5.create_group(f"episode_{number}"), batch.first[0], 0
    with closing(ChunkWriter(file, len(layout.datasets), 0, plan.writing)) as writer:
        datasets = {
            name: writer.dataset(f"episode_{number}/{name}", shape, dtype, most_rows)
            for name, (shape, dtype) in layout.datasets.items()
        }
        while following is not None:
            for name, array in layout.split(batch).items():
                datasets[name].append(array)
            rows += len(batch.first)
            batch, following = following, next(batches, None)
        arrays = layout.split(batch)
        # Those who read Minari's episodes end to end need a flag on the last row of each.
        is_cut_off = not (arrays["terminations"][-1] or arrays["truncations"][-1])
        arrays["truncations"][-1] |= is_cut_off
        for name, array in (*arrays.items(), *layout.finals(batch)):
            datasets[name].append(array)
        writer.finish()
    group.attrs["id"], group.attrs["total_steps"] = number, rows + len(batch.first)
    group.attrs["mmbuf"] = np.array([batch.stream, is_first, batch.has_next[-1], is_cut_off], "<i4")


def is_minari_export(path: Path) -> bool:
    """Once Minari has added episodes to it, it is an ordinary data set of Minari's."""
    return describe_minari(path) is not None


class MinariExportSource(Source):
    format = "mmbuf export (minari)"

    def __init__(self, path: Path) -> None:
        self._path, description = main_file(path) or path, describe_minari(path) or {}
        with hdf5.read_errors(self._path):
            Contents.read(description).apply_to(self)
        shares_infos = description.get("shares_infos", False)
        self._layout = MinariLayout(self.schema, self.alpha is not None, shares_infos)
        self.stored_names = dict(zip(self.schema.numbers, self._layout.names, strict=True))

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        left = list(self.lengths)
        with datasets.opened(self._path, allow_external=False) as file:
            for number in range(len(file)):
                for batch in self._episode(file[f"episode_{number}"], plan):
                    left[batch.stream] -= len(batch.first)
                    yield batch
            if any(left):
                raise ValueError("its episodes are not those that its description gives")

    def _episode(self, group: Any, plan: MemoryPlan) -> RowBatches:
        layout, leaves = self._layout, self.schema.leaves
        stream, is_first, has_next, is_cut_off = group.attrs["mmbuf"].tolist()
        rows, observed = int(group.attrs["total_steps"]), {layout.names[n] for n in layout.own}
        columns = {name: datasets.Hdf5Column(group[name], name, False) for name in layout.datasets}
        for name, column in columns.items():
            shape, dtype = layout.datasets[name]
            expected = (rows + (name in observed), *shape), hdf5.stored_dtype(dtype)
            if (column.shape, column.dtype) != expected or hdf5.has_gaps(column.h5):
                raise ValueError(f"{group.name}/{name} is not as its description gives")
        with read_columns(list(columns.values()), plan) as opened:
            readers = dict(zip(columns, opened, strict=True))
            ahead = {name: readers[name].take(1) for name in observed}
            done = 0
            for count in spans(rows, plan.batch_rows(self.schema)):
                taken = {name: reader.take(count) for name, reader in readers.items()}
                first, going_on = np.zeros(count, bool), np.ones(count, bool)
                first[0], done = is_first and not done, done + count
                if done == rows:
                    going_on[-1] = has_next
                    taken["truncations"][-1] &= not is_cut_off
                arrays = []
                for number, (name, leaf) in enumerate(zip(layout.names, leaves, strict=True)):
                    array = taken[name]
                    if number in layout.own:
                        array = np.concatenate([ahead[name], array[:-1]], dtype=array.dtype)
                    if name in layout.texts:
                        array = np.char.decode(array, "utf-8").astype(leaf.dtype)
                    arrays.append(array.view(leaf.dtype))
                ahead = {name: taken[name][-1:].copy() for name in observed}
                yield RowBatch(stream, arrays, first, going_on, taken.get(PRIORITY))


def describe_minari(given: Path) -> dict[str, Any] | None:
    path = main_file(given) or given
    if not path.is_file() or not h5py.is_hdf5(path):
        return None
    with hdf5.read_errors(path), hdf5.open_file(path, "r") as file:
        if ATTRIBUTE not in file.attrs:
            return None
        description = FORMAT.loads(file.attrs[ATTRIBUTE], path)
        return description if description["episodes"] == len(file) else None
