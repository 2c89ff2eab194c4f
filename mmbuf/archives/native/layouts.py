"""What a layout of an export is, and the `flat` one: which dataset holds what."""

import re
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from ...fields.dtypes import DType
from ...fields.ends import is_terminal
from ...fields.packing import Packing
from ...fields.schema import Leaf, Schema
from ...fields.values import Array
from ..containers.hdf5_reader import RowReader
from ..source import RowBatch

_D4RL_NAMES = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminals",
    "truncated": "timeouts",
}

_BOOL: DType = np.dtype(bool)
Shapes = dict[str, tuple[tuple[int, ...], DType]]


def mark_datasets(
    alpha: float | None, recovery_counts: bool = False
) -> dict[str, tuple[str, DType]]:
    """For the library's own datasets: the member of a batch that each holds, and its dtype."""
    marks = {"mmbuf/first": ("first", _BOOL), "mmbuf/has_next": ("has_next", _BOOL)}
    if alpha is not None:
        marks["mmbuf/priority"] = "priorities", np.dtype("<f4")
    return {**marks, "mmbuf/era": ("recovery_counts", np.dtype("u1"))} if recovery_counts else marks


class FileLayout(Protocol):
    """The datasets of one file, beside `mark_datasets`. Use a new one for each file."""

    names: dict[str, str]  # the dataset of each leaf, by its path
    datasets: Shapes  # the shape of a row, and the dtype
    derived: list[str]  # datasets that are only for other readers

    def split(self, batch: RowBatch, is_followed: bool) -> Iterator[tuple[str, Array]]:
        """The rows to append to each dataset. `is_followed`: whether the episode goes on after."""

    def join(self, readers: dict[str, RowReader], count: int) -> list[Array]:
        """The next `count` rows of each leaf."""


class Flat:
    """D4RL's names at the root, with a row for each transition in every dataset."""

    def __init__(self, schema: Schema, packing: Packing) -> None:
        self._schema, tree = schema, schema.tree
        by_role = _D4RL_NAMES | {f"next_{schema.observation}": "next_observations"}
        if not any(map(schema.roles.get, ("terminated", "truncated", "not_done"))):
            by_role["done"] = "terminals"
        wanted = {schema.roles.get(role): root for role, root in by_role.items()}
        taken, roots = {"mmbuf", "episode_terminals"}, {}
        for name in sorted(tree, key=lambda name: name not in wanted):
            root = wanted.get(name, escape(name))
            while root in taken:
                root += "_"
            roots[name] = root
            taken.add(root)
        self.names = {leaf.path: dataset_name(roots[leaf.name], leaf) for leaf in schema.leaves}
        self.derived = ["episode_terminals"]
        done = schema.playing("not_done") or schema.playing("done")
        flags = [schema.leaves[number] for number in done + schema.playing("truncated")]
        is_single = all(len(leaf.keys) == 1 and leaf.shape == () for leaf in flags)
        if "terminals" not in taken and done and is_single:
            self.derived.append("terminals")
        self.datasets: Shapes = {
            **{self.names[leaf.path]: (leaf.shape, leaf.dtype) for leaf in schema.leaves},
            **dict.fromkeys(self.derived, ((), _BOOL)),
        }

    def split(self, batch: RowBatch, is_followed: bool) -> Iterator[tuple[str, Array]]:
        yield from zip(self.names.values(), batch.arrays, strict=True)
        yield "episode_terminals", np.append(batch.first[1:], not is_followed)
        if "terminals" in self.derived:
            yield "terminals", is_terminal(self._schema, batch.arrays)

    def join(self, readers: dict[str, RowReader], count: int) -> list[Array]:
        return [
            readers[self.names[leaf.path]].take(count).view(leaf.dtype)
            for leaf in self._schema.leaves
        ]


def dataset_name(root: str, leaf: Leaf) -> str:
    return "/".join([root, *map(escape, leaf.keys[1:])])


def escape(key: Any) -> str:
    """A key as one HDF5 link name, which may not hold "/", be "." or be empty."""
    return re.sub(r"[%/\0]|^\.$", lambda found: f"%{ord(found[0]):02X}", str(key)) or "%"
