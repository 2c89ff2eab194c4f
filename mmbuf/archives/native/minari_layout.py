"""The `minari` layout of an export: which dataset of an episode's group holds what."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import ArgumentError, warn
from ...fields.ends import flag_of, is_terminal
from ...fields.schema import Field, Leaf, Schema
from ...fields.values import Array
from ..source import RowBatch
from .layouts import Shapes, dataset_name, escape

PRIORITY = "mmbuf/priority"
_BOOL = Field((), np.dtype(bool))
_FLAGS = {"terminated": "terminations", "truncated": "truncations"}


class MinariLayout:
    """The observation has one row more than the rest. Fields that Minari lacks are `infos`."""

    def __init__(self, schema: Schema, has_priorities: bool) -> None:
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
        self.names = [self._name(leaf) for leaf in schema.leaves]
        self.datasets: Shapes = {"rewards": ((), np.dtype(np.float32))}
        self.datasets |= dict.fromkeys(_FLAGS.values(), _BOOL)
        self.texts: dict[str, set[str]] = {}  # the letters that each has held
        for name, leaf in zip(self.names, schema.leaves, strict=True):
            self.datasets[name] = leaf.shape, leaf.dtype
            if leaf.name not in self._roots:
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
        if role in _FLAGS and leaf[2:] == _BOOL:
            return _FLAGS[role]
        return dataset_name(f"infos/{escape(leaf.name)}", leaf)

    def warn(self) -> None:
        """Of what Minari requires, and so must be made up."""
        if "rewards" not in self.names:
            warn("Minari needs rewards, so they are written as zeros")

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
