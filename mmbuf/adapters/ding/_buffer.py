"""The calls of DI-engine's `Buffer`."""

import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import torch
from ding.data import buffer as ding
from ding.data.buffer.middleware import PriorityExperienceReplay

from ... import ReplayBuffer
from ...arguments import PathArgument, absolute, counted, parse_size, real_number, whole_number
from ...errors import (
    ArgumentError,
    Error,
    MissingRowError,
    NotEnoughDataError,
    UnsupportedError,
)
from ...fields import trees
from ..common import greatest_priority, rows_of
from . import _draws, _saves
from ._folder import Folder
from ._items import OWN, decode, encode
from ._priority import require_power, stand_in, without_priority
from ._rows import NUMBER, Rows, in_order

_DELETING = ("use_time_check", "staleness_check")
_EPSILON = 1e-5  # DI-engine adds it to each updated priority.

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _in_turn(method: _Method) -> _Method:
    """With `async_mode`, one thread could evict the rows that another has just chosen."""

    @functools.wraps(method)
    def locked(self: "Buffer", *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return method(self, *args, **kwargs)

    return cast(_Method, locked)


class SampleError(Error, RuntimeError):
    """A draw failed, and not for lack of data. DI-engine would swallow a `ValueError`."""


class Buffer(ding.Buffer):  # type: ignore[misc]
    """Keeps the newest `size` transitions, in `path` or in a temporary folder.

    Up to `streams` environments may interleave their steps, and still share observations.
    `save_data` writes files of at most `part_size`. Only with `resume` may `path` hold rows.
    """

    def __init__(
        self,
        size: int,
        sliced: bool = False,
        *,
        path: PathArgument | None = None,
        resume: bool = False,
        memory: int | str | None = "auto",
        streams: int | None = None,
        part_size: int | str = "1GB",
        frame_stack: Any = None,
        store_as: Any = None,
        compress: str | None = None,
    ) -> None:
        super().__init__(whole_number("size", size, 1))
        self.sliced, self._part_size = sliced, parse_size("part_size", part_size)
        self._priority: Any = None
        self._lock = threading.RLock()
        self._saving = threading.RLock()  # Pushes and draws go on during a save, but no load.
        packing = {"frame_stack": frame_stack, "store_as": store_as, "compress": compress}
        self._folder = Folder(self.size, path, resume, streams, memory=memory, **packing)

    @property
    def mmbuf(self) -> ReplayBuffer:
        """The buffer underneath. `load_data` closes it, and puts another in its place."""
        return self._rows.buffer

    @property
    def _rows(self) -> Rows:
        return self._folder.rows

    @property
    def _power(self) -> Any:
        return None if self._priority is None else self._priority.priority_power_factor

    @_in_turn
    def use(self, func: Callable[..., Any]) -> "Buffer":
        if (name := getattr(func, "__module__", "").rpartition(".")[2]) in _DELETING:
            raise UnsupportedError(
                f"{name} deletes from the middle, and stored rows do not change; "
                "a smaller size limits the age and the reuse of a transition"
            )
        if isinstance(func, PriorityExperienceReplay):
            if self._priority is not None:
                raise UnsupportedError("this buffer has a PriorityExperienceReplay already")
            subject = f"the buffer in {self.mmbuf.path}"
            require_power(self.mmbuf, func.priority_power_factor, subject)
            func, self._priority = stand_in(func, self), func
            self._find_max_priority()
        self._middleware.append(func)
        return self

    @ding.apply_middleware("push")  # type: ignore[untyped-decorator]
    @_in_turn
    def push(self, data: Any, meta: dict[str, Any] | None = None) -> Any:
        stored, mass = {} if meta is None else dict(meta), 1.0
        meta = dict(stored)
        if self._priority is not None:
            if "priority" not in meta:
                has_own = hasattr(data, "keys") and "priority" in data
                meta["priority"] = data.pop("priority") if has_own else self._priority.max_priority
            stored, mass = without_priority(stored), self._mass(meta["priority"])
        row_id = self._rows.add(encode(data, stored), mass, self._power)
        return ding.BufferedData(data, str(row_id), meta)

    @ding.apply_middleware("sample")  # type: ignore[untyped-decorator]
    @_in_turn
    def sample(
        self,
        size: int | None = None,
        indices: Sequence[str] | None = None,
        replace: bool = False,
        sample_range: slice | None = None,
        ignore_insufficient: bool = False,
        groupby: str | None = None,
        unroll_len: int | None = None,
    ) -> list[Any]:
        """Only a lack of data raises `ValueError`."""
        try:
            if unroll_len and not groupby:
                raise ArgumentError("unroll_len needs groupby")
            if indices:
                if groupby or size not in (None, len(indices)):
                    raise ArgumentError("indices go with neither groupby nor another size")
                if sample_range is not None:
                    raise UnsupportedError("indices do not go with sample_range")
                return self._get([_id_of(index) for index in indices])
            size = whole_number("size", size, 1)
            most = self._rows.stream_rows * self.mmbuf.streams
            if size > most and not (replace or ignore_insufficient or self._priority):
                raise ArgumentError(f"a buffer of size={self.size} will never have {size} to draw")
            if self._priority is not None:
                return self._sample_by_priority(size, groupby or sample_range)
            if groupby:
                return self._sample_groups(size, replace, sample_range, groupby, unroll_len)
            return decode(_draws.steps(self.mmbuf, self._span(sample_range), size, replace))
        except NotEnoughDataError as error:
            if not ignore_insufficient:
                raise
            logging.getLogger(__name__).warning("no sample was drawn: %s", error)
            return []
        except (ValueError, AssertionError) as error:
            raise SampleError(str(error)) from error

    @ding.apply_middleware("update")  # type: ignore[untyped-decorator]
    @_in_turn
    def update(self, index: str, data: Any = None, meta: dict[str, Any] | None = None) -> bool:
        """Set a priority, which is all that can change. False if this buffer has no such row."""
        try:
            row_id = _id_of(index)
            own = self.mmbuf.get(row_id, fields=[OWN])[OWN]
        except (MissingRowError, NotEnoughDataError):
            return False
        fixed = meta if meta is None or self._priority is None else without_priority(meta)
        if data is not None or not (fixed is None or _is_same(fixed, own["meta"])):
            raise UnsupportedError(
                "stored rows do not change; only meta['priority'] can, "
                "and only under PriorityExperienceReplay"
            )
        if self._priority is not None and meta is not None and "priority" in meta:
            priority = real_number("priority", meta["priority"]) + _EPSILON
            self.mmbuf.update_priorities([row_id], self._mass(priority))
            self._rows.is_weighted = True
            self._priority.max_priority = max(self._priority.max_priority, priority)
        return True

    def delete(self, indices: Any) -> NoReturn:
        raise UnsupportedError("rows cannot be deleted from the middle; clear() drops them all")

    @ding.apply_middleware("clear")  # type: ignore[untyped-decorator]
    @_in_turn
    def clear(self) -> None:
        self.mmbuf.clear()
        self._folder.rows = Rows(self.mmbuf)
        self._find_max_priority()

    @_in_turn
    def count(self) -> int:
        return len(self.mmbuf)

    @_in_turn
    def get(self, idx: int) -> Any:
        """By position, oldest first."""
        count, idx = self.count(), whole_number("idx", idx, None)
        if not -count <= idx < count:
            raise MissingRowError(
                f"there is no position {idx} among {counted(count, 'transition')}"
            )
        serials = self._rows.edges(idx % count)
        streams = np.flatnonzero(serials < self.mmbuf.bounds()[1])
        rows = self.mmbuf.take(serials[streams], stream=streams, fields=[NUMBER])
        return self._get([rows["_id"][np.argmin(rows[OWN]["number"])]])[0]

    def get_by_index(self, index: str) -> Any:
        return self._get([_id_of(index)])[0]

    def __iter__(self) -> Iterator[Any]:
        for batch, row in in_order(self.mmbuf):
            yield self._decode(rows_of(batch, slice(row, row + 1)))[0]

    def save_data(self, file_name: PathArgument) -> None:
        """Write a folder of compressed HDF5 parts. An earlier save stays until that is whole."""
        with self._saving:
            _saves.save(self.mmbuf, absolute(file_name), self._part_size)

    def load_data(self, file_name: PathArgument) -> None:
        """Replace the rows with those that `save_data` wrote, whole or not at all.

        Rows that this run resumed stay if they go on from that save, and otherwise refuse it.
        """
        with self._saving, self._lock:
            _saves.load(self._folder, absolute(file_name), self._power)
            self._find_max_priority()

    def close(self) -> None:
        self.mmbuf.close()

    def __copy__(self) -> "Buffer":
        """A view: the same rows, under middleware of its own."""
        view = type(self).__new__(type(self))
        view.__dict__.update(self.__dict__, _middleware=[], _priority=None)
        return view

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("a pickle or a deep copy would hold no rows; use save_data or view")

    def _get(self, ids: Any) -> list[Any]:
        return self._decode(self.mmbuf.get(ids))

    def _decode(self, batch: dict[str, Any]) -> list[Any]:
        items = decode(batch)
        if self._priority is not None:
            for item, mass in zip(items, batch["_priority"].tolist(), strict=True):
                item.meta["priority"] = self._root(mass)
        return items

    def _span(self, positions: slice | None) -> _draws.Span:
        if positions is None:
            return self.mmbuf.bounds()
        start, stop, step = positions.indices(self.count())
        if step != 1:
            raise UnsupportedError("sample_range cannot have a step")
        return self._rows.edges(start), self._rows.edges(max(start, stop))

    def _sample_by_priority(self, size: int, restriction: Any) -> list[Any]:
        if restriction:
            raise UnsupportedError("priorities go with neither groupby nor sample_range")
        settings, fields = self._priority, [*(self.mmbuf.schema or ()), "_priority"]
        batch = self.mmbuf.sample(size, beta=settings.IS_weight_power_factor, fields=fields)
        items = self._decode(batch)
        if settings.IS_weight:
            weights = batch["_weight"]
            for row, item in enumerate(items):
                item.meta["priority_IS"] = float(weights[row])
                item.data["priority_IS"] = torch.from_numpy(weights[row : row + 1])
            annealed = settings.IS_weight_power_factor + settings.delta_anneal
            settings.IS_weight_power_factor = min(1.0, annealed)
        return items

    def _sample_groups(
        self, size: int, replace: bool, positions: slice | None, key: str, length: int | None
    ) -> list[list[Any]]:
        schema = self.mmbuf.schema
        if schema is not None and key not in schema[OWN]["meta"]:
            raise ArgumentError(
                f"the transitions have no meta[{key!r}] to group by; "
                "data_pusher(..., group_by_env=True) gives them meta['env']"
            )
        length = whole_number("unroll_len", length, 1, self.size) if length else None
        is_usual = key == "env" and replace and positions is None and not self.sliced
        rows = self._rows
        if is_usual and length and length <= rows.longest_window() and not rows.is_weighted:
            with suppress(NotEnoughDataError):  # Only the scan can be sure of that.
                batch = self.mmbuf.sample_sequences(size, length)
                return [decode(rows_of(batch, window)) for window in range(size)]
        span = self._span(positions)
        groups = _draws.groups(self.mmbuf, span, size, replace, key, length, self.sliced)
        return [self._get(ids) for ids in groups]

    def _mass(self, priority: Any) -> float:
        return float(real_number("priority", priority) ** self._power)

    def _root(self, mass: float) -> float:
        return float(mass ** (1 / self._power)) if self._power else 1.0

    def _find_max_priority(self) -> None:
        if self._priority is not None:
            self._priority.max_priority = max(1.0, self._root(greatest_priority(self.mmbuf)))


def _id_of(index: str) -> int:
    if not (isinstance(index, str) and index.isdecimal() and int(index) < 2**63):
        raise MissingRowError(f"{index!r} is not an index of this buffer")
    return int(index)


def _is_same(meta: dict[str, Any], stored: dict[str, Any]) -> bool:
    given, held = (dict(trees.walk(each)) for each in (encode({}, meta)[OWN]["meta"], stored))
    return given.keys() == held.keys() and all(
        np.array_equal(given[keys], array, equal_nan=array.dtype.kind == "f")
        for keys, array in held.items()
    )
