"""The `flat` and `compact` layouts of an export: which dataset holds what."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ..dtypes import DType
from ..schema import Leaf, Schema
from ..values import Array
from .chunk_reader import Rows
from .source import Continuity, Slab

D4RL_NAMES = {
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminals",
    "truncated": "timeouts",
}

_BOOL, _INDEX = np.dtype(bool), np.dtype("<i8")
Shapes = dict[str, tuple[tuple[int, ...], DType]]


def mark_datasets(alpha: float | None) -> Shapes:
    """The datasets for a slab's members from `first` on, in their order."""
    marks: Shapes = {"mmbuf/first": ((), _BOOL), "mmbuf/has_next": ((), _BOOL)}
    return marks if alpha is None else {**marks, "mmbuf/priority": ((), np.dtype("<f4"))}


class FileLayout(Protocol):
    """The datasets of one file, beside `mark_datasets`. Use a new one for each file."""

    names: dict[str, str]  # the dataset of each leaf, by its path
    datasets: Shapes  # the shape of a row, and the dtype
    derived: list[str]  # datasets that are only for other readers

    def split(self, slab: Slab, is_followed: bool) -> Iterator[tuple[str, Array]]:
        """The rows to append to each dataset. `is_followed`: whether the episode goes on after."""

    def join(self, readers: dict[str, Rows], count: int) -> list[Array]:
        """The next `count` rows of each leaf."""


class Flat:
    """D4RL's names at the root, with a row for each transition in every dataset."""

    def __init__(self, schema: Schema) -> None:
        self._schema, tree = schema, schema.tree
        wanted = dict(D4RL_NAMES)
        if schema.observation:
            wanted[schema.observation] = "observations"
            wanted[f"next_{schema.observation}"] = "next_observations"
        if "terminated" not in tree and "truncated" not in tree:
            wanted["done"] = "terminals"
        taken, roots = {"mmbuf", "episode_terminals"}, {}
        for name in sorted(tree, key=lambda name: name not in wanted):
            root = wanted.get(name, _escape(name))
            while root in taken:
                root += "_"
            roots[name] = root
            taken.add(root)
        self.names = {leaf.path: _dataset_name(roots[leaf.name], leaf) for leaf in schema.leaves}
        self.derived = ["episode_terminals"]
        self._done_and_truncated = [schema.numbers.get(name, -1) for name in ("done", "truncated")]
        if "terminals" not in taken and all(
            number >= 0 and schema.leaves[number].shape == () for number in self._done_and_truncated
        ):
            self.derived.append("terminals")
        self.datasets: Shapes = {
            **{self.names[leaf.path]: (leaf.shape, leaf.dtype) for leaf in schema.leaves},
            **dict.fromkeys(self.derived, ((), _BOOL)),
        }

    def split(self, slab: Slab, is_followed: bool) -> Iterator[tuple[str, Array]]:
        yield from zip(self.names.values(), slab.arrays, strict=True)
        yield "episode_terminals", np.append(slab.first[1:], not is_followed)
        if "terminals" in self.derived:
            done, truncated = (slab.arrays[number] != 0 for number in self._done_and_truncated)
            yield "terminals", done & ~truncated

    def join(self, readers: dict[str, Rows], count: int) -> list[Array]:
        return [
            readers[self.names[leaf.path]].take(count).view(leaf.dtype)
            for leaf in self._schema.leaves
        ]


class Compact:
    """For each pair, X is `frames/X[index/X]` and next_X is the frame after it."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._pairs = [_Pair(schema, name) for name in schema.pairs if schema.under(name)]
        self.names = {
            leaf.path: _dataset_name(f"steps/{_escape(leaf.name)}", leaf) for leaf in schema.leaves
        }
        for pair in self._pairs:
            for numbers in (pair.own, pair.following):
                paths = [schema.leaves[number].path for number in numbers]
                self.names.update(zip(paths, pair.frames, strict=True))
        self._unpaired = [
            (number, self.names[leaf.path])
            for number, leaf in enumerate(schema.leaves)
            if self.names[leaf.path].startswith("steps/")
        ]
        self.derived: list[str] = []
        self.datasets: Shapes = {
            **{self.names[leaf.path]: (leaf.shape, leaf.dtype) for leaf in schema.leaves},
            **{pair.index: ((), _INDEX) for pair in self._pairs},
        }

    def split(self, slab: Slab, is_followed: bool) -> Iterator[tuple[str, Array]]:
        for number, name in self._unpaired:
            yield name, slab.arrays[number]
        for pair in self._pairs:
            yield from pair.split(slab.arrays)

    def join(self, readers: dict[str, Rows], count: int) -> list[Array]:
        arrays = {number: readers[name].take(count) for number, name in self._unpaired}
        for pair in self._pairs:
            arrays.update(pair.join(readers, count))
        return [arrays[number].view(leaf.dtype) for number, leaf in enumerate(self._schema.leaves)]


class _Pair:
    def __init__(self, schema: Schema, name: str) -> None:
        self.own, self.following = schema.under(name), schema.under(f"next_{name}")
        self.index = f"index/{_escape(name)}"
        root = f"frames/{_escape(name)}"
        self.frames = [_dataset_name(root, schema.leaves[number]) for number in self.own]
        self._continuity = Continuity()
        self._count = 0  # frames written or read so far
        self._last: dict[str, Array] = {}  # the last of them, when reading

    def split(self, arrays: Sequence[Array]) -> Iterator[tuple[str, Array]]:
        own, following = ([arrays[n] for n in numbers] for numbers in (self.own, self.following))
        is_new = ~self._continuity.continues(own, following)
        places = np.cumsum(1 + is_new) - 1  # of each next_X, among the frames that are added
        yield self.index, (self._count + places - 1).astype(_INDEX)
        self._count += int(places[-1]) + 1
        for name, first, second in zip(self.frames, own, following, strict=True):
            frames = np.empty((places[-1] + 1, *first.shape[1:]), first.dtype)
            frames[places], frames[places[is_new] - 1] = second, first[is_new]
            yield name, frames

    def join(self, readers: dict[str, Rows], count: int) -> Iterator[tuple[int, Array]]:
        index = readers[self.index].take(count)
        gaps = np.diff(index, prepend=self._count - 2)
        if index[0] < 0 or not ((gaps == 1) | (gaps == 2)).all():
            raise ValueError(f"{self.index} does not run through the frames in order")
        added = int(index[-1]) + 2 - self._count
        for name, own, following in zip(self.frames, self.own, self.following, strict=True):
            frames = readers[name].take(added)
            second = frames[index + 1 - self._count]
            first = frames[index - self._count]
            if index[0] < self._count:
                first[:1] = self._last[name]
            self._last[name] = frames[-1:].copy()
            yield from ((own, first), (following, second))
        self._count += added


LAYOUTS: dict[str, Callable[[Schema], FileLayout]] = {"flat": Flat, "compact": Compact}


def _dataset_name(root: str, leaf: Leaf) -> str:
    return "/".join([root, *map(_escape, leaf.keys[1:])])


def _escape(key: Any) -> str:
    """A key as one HDF5 link name, which may not hold "/", be "." or be empty."""
    return re.sub(r"[%/\0]|^\.$", lambda found: f"%{ord(found[0]):02X}", str(key)) or "%"
