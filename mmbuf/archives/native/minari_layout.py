"""Which dataset of a Minari episode holds what, and the spaces that describe them."""

from typing import Any

import numpy as np

from ...errors import ArgumentError
from ...fields.ends import flag_of, is_terminal
from ...fields.packing import Packing
from ...fields.schema import Field, Leaf, Schema
from ...fields.values import Array
from ..source import (
    RowBatch,
    Source,
    image_codecs,
)
from .layouts import dataset_name, escape
from .minari_objects import CHECKS, checks_name, checks_of, stored_values
from .variable_leaves import Shapes

PRIORITY = "mmbuf/priority"
_BOOL = Field((), np.dtype(bool))
_FLAGS = {"terminated": "terminations", "truncated": "truncations"}


def minari_codecs(source: Source) -> dict[str, str]:
    """The leaves that can be files. In its spaces, Minari decodes all of its images or none."""
    schema, codecs = source.schema, image_codecs(source)
    spaces = [schema.leaves[number] for number in schema.playing("obs") + schema.playing("action")]
    pictures = {leaf.path for leaf in spaces if _is_image(leaf)}
    others = {
        leaf.path for leaf in schema.leaves if schema.own(leaf) == leaf and leaf not in spaces
    }
    kept = {path: codec for path, codec in codecs.items() if path in pictures | others}
    return dict.fromkeys(sorted(pictures), "png") | kept if pictures & kept.keys() else kept


def _is_image(leaf: Leaf) -> bool:
    is_shaped = len(leaf.shape) >= 2 and leaf.shape[2:] in ((), (3,))
    return is_shaped and min(leaf.shape[:2]) >= 32 and leaf.dtype == np.uint8


class MinariLayout:
    """The observation has one row more than the rest. Fields that Minari lacks are `infos`.

    With `shares_infos`, so are the members of a field of that name. If they have successors, they
    too have one row more.
    """

    def __init__(
        self, schema: Schema, packing: Packing, has_priorities: bool, shares_infos: bool
    ) -> None:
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
        self.objects: dict[str, Leaf] = {}  # text and files, which are not among `datasets`
        self._longest: dict[str, int] = {}  # of each text
        for name, encoding in zip(self.names, packing.encodings(schema), strict=True):
            leaf = encoding.leaf
            if leaf.variable and not leaf.variable.is_text:
                raise ArgumentError(
                    f"Minari has no place for {leaf.path!r}, whose length varies; choose the other "
                    "fields with fields (--fields), or another layout"
                )
            if encoding.is_variable:
                self.objects[name], self.datasets[checks_name(name)] = leaf, CHECKS
                if leaf.variable and leaf.name in spaces:
                    self.texts[name] = set()
                continue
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
        if batch.priorities is not None:
            arrays[PRIORITY] = batch.priorities
        return self._with_checks(arrays)

    def finals(self, batch: RowBatch) -> dict[str, Array]:
        """The observation after the last row. Without next observations, the last one again."""
        lasts = {self.names[n]: batch.arrays[n][-1:] for n in self.following or self.own}
        return self._with_checks({name: self._encoded(name, last) for name, last in lasts.items()})

    def has_files(self, role: str) -> bool:
        leaves = [self.objects.get(self.names[number]) for number in self._schema.playing(role)]
        return any(leaf and leaf.variable is None for leaf in leaves)

    def _with_checks(self, arrays: dict[str, Array]) -> dict[str, Array]:
        names = [name for name in self.objects if name in arrays]
        return arrays | {checks_name(name): checks_of(arrays[name]) for name in names}

    def _encoded(self, name: str, array: Array) -> Array:
        if name in self.texts:
            self.texts[name].update(*array.tolist())
            longest = max(map(len, array)) if name in self.objects else array.itemsize // 4
            self._longest[name] = max(longest, self._longest.get(name, 1))
        if name in self.objects:
            return stored_values(self.objects[name], array)
        if name in self.texts:
            return np.char.encode(array, "utf-8").astype(self.datasets[name][1])
        if name.startswith("actions") and array.dtype.kind in "iu" and array.ndim == 1:
            low, high = self._ranges.get(name, (0, 0))
            self._ranges[name] = min(low, int(array.min())), max(high, int(array.max()))
        return array

    def space(self, role: str) -> dict[str, Any]:
        """The Gymnasium space, as Minari has it, but with no bounds for a box."""

        def described(node: Any) -> dict[str, Any]:
            if type(node) is tuple:
                return {"type": "Tuple", "subspaces": list(map(described, node))}
            if type(node) is dict:
                inner = {escape(key): described(child) for key, child in node.items()}
                return {"type": "Dict", "subspaces": inner}
            return self._leaf_space(self.names[node], self._schema.leaves[node])

        return described(self._schema.template[self._schema.roles[role]])

    def _leaf_space(self, name: str, leaf: Leaf) -> dict[str, Any]:
        if name in self.texts:
            letters, most = "".join(sorted(self.texts[name])), self._longest.get(name, 1)
            return {"type": "Text", "max_length": most, "min_length": 0, "charset": letters}
        if name in self._ranges and self._ranges[name][1] - self._ranges[name][0] < 1 << 62:
            low, high = self._ranges[name]
            return {"type": "Discrete", "dtype": "int64", "start": low, "n": high - low + 1}
        return {"type": "Box", "dtype": leaf.dtype.name, "shape": leaf.shape}
