"""`Dataset`: a buffer's rows by index, each with its neighbours, for a data loader."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .arguments import PathArgument, field_names
from .batching import lookup, scan
from .buffer import ReplayBuffer, open
from .errors import ArgumentError, MissingRowError, NotEnoughDataError
from .fields import trees
from .fields.schema import Schema
from .fields.values import Batch, Int64s, integers
from .sampling.request import Names
from .storage.files.episode_attributes import key_of
from .storage.files.state import LAST_DROP
from .storage.format.ids import ALL_STREAMS, ids_at
from .storage.kernels.tables import RECOVERY_MASK, RECOVERY_SHIFT, SERIAL_MASK
from .storage.read import episodes as episode_log
from .storage.read.reader import Projection
from .storage.store import Store

_MOST_OFFSETS = 1 << 20


class _Gather(NamedTuple):
    """Fields that are read from the same rows."""

    fields: Names
    offsets: Int64s


class Dataset:
    """An item for each row that a buffer, or the buffer in a folder, holds now.

    `offsets` gives some fields a first axis, over the rows at those distances. Beyond the episode
    they repeat its edge, and are False in `_mask`. `episodes` are numbers from `episodes()`, and
    `transform` is applied to each item. It has a read-only handle of its own in each process.
    """

    def __init__(
        self,
        source: ReplayBuffer | PathArgument,
        *,
        offsets: Mapping[str, Iterable[int]] | None = None,
        fields: Iterable[str] | None = None,
        episodes: Any = None,
        transform: Callable[[Batch], Any] | None = None,
        memory: int | str | None = "auto",
    ) -> None:
        if transform is not None and not callable(transform):
            raise ArgumentError(f"transform must be a function of one item, not {transform!r}")
        if isinstance(source, ReplayBuffer):
            store = source._handle.store
            store.require_in_place()
            source, memory = source.path, store.budget.total if memory == "auto" else memory
        self._buffer, self._transform = open(source, memory=memory), transform
        try:
            handle = self._buffer._handle
            if (layout := handle.store.layout) is None:
                raise NotEnoughDataError(f"the buffer in {source} is empty, and has no schema yet")
            self._plan(layout.schema, _checked_offsets(offsets), fields)
            while not handle.undisturbed(self._index, handle.store, episodes):
                pass
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, index: Any) -> Any:
        """An item; or for an array of indices or a slice, a batch of them."""
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        indices = integers("index", index)
        if indices.ndim == 0:
            return self.__getitems__(indices.reshape(1))[0]
        if self._transform is None or not indices.size:
            return self._batch(indices)
        return _stacked(self.__getitems__(indices.ravel()), indices.shape)

    def __getitems__(self, indices: Sequence[int] | Int64s) -> list[Any]:
        """Several items, which are read together. PyTorch's `DataLoader` calls it."""
        items = _split(self._batch(integers("index", indices)))
        return items if self._transform is None else list(map(self._transform, items))

    def close(self) -> None:
        """Let go of the folder. Dropping the last reference does so too."""
        self._buffer.close()

    def __repr__(self) -> str:
        return f"Dataset({str(self._buffer.path)!r}, {len(self):,} items)"

    def _plan(
        self, schema: Schema, offsets: dict[str, Int64s], fields: Iterable[str] | None
    ) -> None:
        names = tuple(schema.tree) if fields is None else field_names(fields)
        row_keys = [name for name in names if name.startswith("_")]
        self._template = schema.select([*(n for n in names if n not in row_keys), *offsets])
        self._numbers = {leaf.keys: number for number, leaf in enumerate(schema.leaves)}
        own = dict.fromkeys(number for _, number in trees.walk(self._template))
        by_offsets: dict[bytes, _Gather] = {}
        self._masks: list[tuple[trees.Keys, int]] = []  # each with the number of its gather
        for path, distances in offsets.items():
            numbers = [number for _, number in trees.walk(schema.select([path]))]
            if not own.keys() >= set(numbers):
                raise ArgumentError(
                    f"offsets names {path!r} twice: alone, and within another field"
                )
            for number in numbers:
                del own[number]
            gather = by_offsets.get(distances.tobytes(), _Gather((), distances))
            by_offsets[distances.tobytes()] = gather._replace(fields=(*gather.fields, path))
            keys = schema.leaves[numbers[0]].keys
            while trees.path_of(keys) != path:
                keys = keys[:-1]
            self._masks.append((keys, list(by_offsets).index(distances.tobytes())))
        self._own = (*(schema.leaves[number].path for number in own), *row_keys)
        self._gathers = list(by_offsets.values())

    def _index(self, store: Store, episodes: Any) -> bool:
        """Note each episode's last row, and where its items start. False if a writer got ahead."""
        assert store.reader is not None
        files, self._drop = store.reader.files, store.known_drop
        parts = [np.empty((3, 0), np.int64)]
        for span in episode_log.spans(files, episode_log.held_episodes(files, ALL_STREAMS)):
            lasts = ids_at(span.streams, span.stops - 1)
            if store.reader.read_if_held(lasts, Projection(files.layout, [])) is None:
                return False
            parts.append(np.stack([key_of(span.streams, span.numbers), lasts, span.lengths]))
        keys, lasts, lengths = table = np.concatenate(parts, axis=1)
        if episodes is not None:
            _, lasts, lengths = table[
                :, scan.chosen(store.episode_attributes.public(keys), episodes)
            ]
        self._lasts, self._edges = lasts.copy(), np.cumsum(np.append(0, lengths))
        return True

    def _batch(self, indices: Int64s) -> Batch:
        size = len(self)
        if indices.size and not -size <= indices.min() <= indices.max() < size:
            wrong = indices[(indices < -size) | (indices >= size)].flat[0]
            raise MissingRowError(f"index {wrong} is out of range for a data set of {size:,} items")
        with (handle := self._buffer._handle).lock():
            return handle.undisturbed(self._read, np.where(indices < 0, indices + size, indices))

    def _read(self, indices: Int64s) -> Batch:
        assembler, which = self._buffer._assembler(), self._edges.searchsorted(indices, "right") - 1
        lasts = self._lasts[which]
        may_be_dropped = assembler.reader.files.state.words[LAST_DROP] != self._drop
        if may_be_dropped and (assembler.reader.held_ids(lasts.ravel()) < 0).any():
            raise MissingRowError(
                "an episode has been evicted or dropped since the Dataset was made"
            )
        before, after = indices - self._edges[which], self._edges[which + 1] - 1 - indices
        ids = (lasts & ~(RECOVERY_MASK << RECOVERY_SHIFT)) - after
        parts, masks = [lookup.take(assembler, ids.copy(), self._own)], []
        for fields, offsets in self._gathers:
            within = offsets.clip(-before[..., np.newaxis], after[..., np.newaxis])
            parts.append(lookup.take(assembler, ids[..., np.newaxis] + within, fields))
            masks.append(within == offsets)
        return self._joined(parts, masks) if masks else parts[0]

    def _joined(self, parts: list[Batch], masks: list[Any]) -> Batch:
        leaves: Any = {
            self._numbers[keys]: array
            for part in parts
            for keys, array in trees.walk(part)
            if keys in self._numbers
        }
        batch: Batch = trees.fill(self._template, leaves)
        batch |= {name: value for name, value in parts[0].items() if name.startswith("_")}
        if lengths := [leaf for part in parts for leaf in trees.walk(part.get("_length", {}))]:
            batch["_length"] = trees.nest(lengths)
        batch["_mask"] = trees.nest((keys, masks[at].copy()) for keys, at in self._masks)
        return batch


def _checked_offsets(offsets: Any) -> dict[str, Int64s]:
    example = 'as in {"obs": [-1, 0], "action": range(16)}'
    if not isinstance(offsets, Mapping | None):
        raise ArgumentError(f"offsets must be a dict from fields to distances, {example}")
    checked = {}
    for path, given in (offsets or {}).items():
        if not (
            isinstance(path, str) and hasattr(given, "__len__") and getattr(given, "ndim", 1) > 0
        ):
            raise ArgumentError(f"offsets needs a list of distances for {path!r}, {example}")
        if not 0 < len(given) <= _MOST_OFFSETS:
            raise ArgumentError(f"{path!r} needs from 1 to {_MOST_OFFSETS:,} offsets")
        checked[path] = integers(f"the offsets of {path!r}", given).clip(-SERIAL_MASK, SERIAL_MASK)
        if checked[path].ndim != 1:
            raise ArgumentError(f"offsets needs a flat list of distances for {path!r}, {example}")
    return checked


def _split(node: Any) -> list[Any]:
    """A tree of arrays as a tree for each row."""
    if not trees.is_branch(node):
        return list(node)
    members = {key: _split(child) for key, child in trees.children(node)}
    rows = max(map(len, members.values()), default=0)
    columns = [column or [node[key]] * rows for key, column in members.items()]  # An empty branch.
    if type(node) is tuple:
        return list(zip(*columns, strict=True))
    return [dict(zip(members, row)) for row in zip(*columns)]  # noqa: B905 (a keyword is slower)


def _stacked(items: list[Any], lead: tuple[int, ...]) -> Any:
    """The reverse, for items that a transform has made."""
    columns = zip(*([leaf for _, leaf in trees.walk(item)] for item in items), strict=True)
    arrays = (np.stack(column) for column in columns)
    return trees.transform(
        items[0], lambda *_: (each := next(arrays)).reshape(*lead, *each.shape[1:])
    )
