"""The calls of DI-engine's `Buffer`."""

import functools
import logging
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import torch
from ding.data import buffer as ding
from ding.data.buffer.middleware import PriorityExperienceReplay

from ... import trees
from ...arguments import PathArgument, absolute, parse_size, real_number, whole_number
from ...errors import (
    ArgumentError,
    Error,
    FormatError,
    MissingRowError,
    NotEnoughDataError,
    UnsupportedError,
)
from .._backing import holds_buffer, open_buffer
from .._columns import greatest_priority, rows_of
from . import _draws, _saves
from ._items import OWN, decode, encode
from ._priority import stand_in, without_priority
from ._rows import NUMBER, Rows, in_order, stream_count

_DELETING = ("use_time_check", "staleness_check")
_EPSILON = 1e-5  # DI-engine adds it to each updated priority.
# Windows do not span streams. Where that would leave out more than one in this many, scan.
_LOST_WINDOWS = 8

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
    `save_data` writes files of at most `part_size`.
    """

    def __init__(
        self,
        size: int,
        sliced: bool = False,
        *,
        path: PathArgument | None = None,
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
        if streams is None and (path is None or not holds_buffer(absolute(path))):
            streams = stream_count(self.size)
        self.mmbuf = open_buffer(
            self,
            path,
            self.size,
            streams=streams,
            memory=memory,
            # It follows `set_pkg_seed`, yet leaves the global generator as it is.
            seed=hash(random.getstate()[1]) % 2**63,
            # The middleware, and its exponent, come later. So a stored priority is the power.
            alpha=1,
            frame_stack=frame_stack,
            store_as=store_as,
            compress=compress,
        )
        if OWN not in (self.mmbuf.schema or [OWN]):
            self.close()
            raise FormatError(f"{path} holds a buffer that this adapter did not write")
        self._rows = Rows(self.mmbuf)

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
        return ding.BufferedData(data, str(self._rows.add(encode(data, stored), mass)), meta)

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
                return self._get([_id_of(index) for index in indices])
            size = whole_number("size", size, 1)
            most = self._rows.stream_rows * self.mmbuf.streams
            if size > most and not (replace or ignore_insufficient or self._priority):
                raise ArgumentError(f"a buffer of {most} will never have {size} to draw")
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
        """Set a priority, which is all that can change. False if the row is gone."""
        try:
            row_id = _id_of(index)
            own = self.mmbuf.get(row_id, fields=[OWN])[OWN]
        except MissingRowError:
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
            self._priority.max_priority = max(self._priority.max_priority, priority)
        return True

    def delete(self, indices: Any) -> NoReturn:
        raise UnsupportedError("rows cannot be deleted from the middle; clear() drops them all")

    @ding.apply_middleware("clear")  # type: ignore[untyped-decorator]
    @_in_turn
    def clear(self) -> None:
        self.mmbuf.clear()
        self._rows.restart()
        self._find_max_priority()

    def count(self) -> int:
        return len(self.mmbuf)

    @_in_turn
    def get(self, idx: int) -> Any:
        """By position, oldest first."""
        count, idx = self.count(), whole_number("idx", idx, None)
        if not -count <= idx < count:
            raise MissingRowError(f"there is no position {idx} among {count} transitions")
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
        _saves.save(self.mmbuf, absolute(file_name), self._part_size)

    @_in_turn
    def load_data(self, file_name: PathArgument) -> None:
        """Replace the rows with those that `save_data` wrote."""
        _saves.load(self._rows, absolute(file_name))
        self._find_max_priority()

    def close(self) -> None:
        self.mmbuf.close()

    def __copy__(self) -> "Buffer":
        """A view: the same rows, under middleware of its own."""
        view = type(self).__new__(type(self))
        # It keeps this buffer alive, and so any temporary folder.
        view.__dict__.update(self.__dict__, _middleware=[], _priority=None, _viewed=self)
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
        longest = 0 if self._rows.is_crowded else self._rows.stream_rows // _LOST_WINDOWS
        if is_usual and length and length <= longest:
            with suppress(NotEnoughDataError):  # Only the scan can be sure of that.
                batch = self.mmbuf.sample_sequences(size, length)
                return [decode(rows_of(batch, window)) for window in range(size)]
        span = self._span(positions)
        groups = _draws.groups(self.mmbuf, span, size, replace, key, length, self.sliced)
        return [self._get(ids) for ids in groups]

    def _mass(self, priority: Any) -> float:
        return float(real_number("priority", priority) ** self._priority.priority_power_factor)

    def _root(self, mass: float) -> float:
        power = self._priority.priority_power_factor
        return float(mass ** (1 / power)) if power else 1.0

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
