"""DI-engine's `save_data`: a hickle file around a pickled deque, with an object for each step."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...errors import FormatError
from ...fields import dtypes, trees
from ...fields.values import Array
from ..containers import datasets
from ..containers.columns import Column, InMemory, cut
from ..containers.pickles.files import ParsedPickle, parsed_from
from ..containers.pickles.nodes import entries
from ..containers.pickles.rows import Leaves, leaves_of
from ..containers.pickles.values import plain
from ..containers.raw import ByteSource, SeekableReader
from .common import naming
from .common.reading import Archive, Reading, Trajectories, Trajectory

_DEQUE = "data/data0"
_WAITING_BYTES = 1_000_000
_LEAF_BYTES = 400  # what Python takes to hold a small array


def read(reading: Reading) -> Archive | None:
    if not reading.has(_DEQUE) or "HICKLE_VERSION" not in reading.hdf5.attrs:
        return None
    pickle = _parsed(reading)
    return Archive("DI-engine", lambda: _trajectories(pickle, reading))


def _trajectories(pickle: ParsedPickle, reading: Reading) -> Trajectories:
    """Steps wait in memory until there are enough of them to stack."""
    streams, size = _StreamNumbers(), 0
    waiting: dict[int, list[Leaves]] = {}
    for step, env in _steps(pickle, reading):
        done = step.get(("done",))
        stream = streams.place(env, done is not None and bool(done.all()))
        waiting.setdefault(stream, []).append(step)
        size += sum(_LEAF_BYTES + array.nbytes for array in step.values())
        if size > _WAITING_BYTES:
            size = 0
            for stream, rows in waiting.items():
                if len(rows) > 1:  # The last one stays, and gives the others a successor.
                    yield _trajectory(rows, stream, True, reading)
                    del rows[:-1]
    for stream, rows in waiting.items():
        yield _trajectory(rows, stream, False, reading)


def _parsed(reading: Reading) -> ParsedPickle:
    file = reading.resources.enter_context(reading.open_hdf5())
    stored = reading.datasets_in(file[_DEQUE], _DEQUE)
    if not isinstance(stored, datasets.Hdf5Column) or stored.shape != (stored.h5.nbytes,):
        raise FormatError(f"{reading.path} is a hickle file, but not a DI-engine buffer")
    source = ByteSource(
        _DEQUE, lambda: io.BufferedReader(_DatasetFile(stored), 1 << 16), stored.rows
    )
    return parsed_from(source, 0, reading.workspace)


def _steps(pickle: ParsedPickle, reading: Reading) -> Iterator[tuple[Leaves, bytes | None]]:
    """Each step, and what it says of its environment."""
    for item in plain(pickle.root, pickle.shelf):
        data, meta = item.state["data"], entries(item.state["meta"]) or {}
        if entries(data) is None:
            raise FormatError(f"{reading.path}: each item must be one step, as a dict")
        reading.leave_out(*(f"meta/{name}" for name in meta if name != "env"))
        step = leaves_of(data, pickle.shelf)
        env = leaves_of(meta.get("env"), pickle.shelf).get((), step.get(("env_data_id",)))
        yield step, None if env is None else env.tobytes()


def _trajectory(steps: list[Leaves], stream: int, goes_on: bool, reading: Reading) -> Trajectory:
    found = trees.nest(
        (keys, _stacked(trees.path_of(keys), (step.get(keys) for step in steps)))
        for keys in {keys: None for step in steps for keys in step}
    )
    fields = naming.done_as_terminated(naming.standard_fields(found, reading))
    if "obs" not in fields:
        raise naming.unknown_layout(found, reading)
    fields = naming.per_step(fields, len(steps), reading)
    rows = len(steps) - goes_on
    for name in fields:
        if name != "obs" or "next_obs" in fields:
            fields[name] = cut(fields[name], 0, rows)
    return Trajectory(fields, rows, stream, goes_on=goes_on)


def _stacked(name: str, arrays: Iterable[Array | None]) -> Column:
    """Not an array unless every step has it, in one shape."""
    rows: list[Array] = []
    for array in arrays:
        first = rows[0] if rows else array
        if array is None or first is None or array.shape != first.shape:
            return Column(name)
        if dtypes.common(array.dtype, first.dtype) is None:
            return Column(name)
        rows.append(array)
    return InMemory(name, np.stack(rows))


class _StreamNumbers:
    """A stream for each environment. The collector gives each new episode a new number."""

    def __init__(self) -> None:
        self._streams: dict[Any, int] = {}
        self._ended: dict[Any, None] = {}

    def place(self, env: Any, is_done: bool) -> int:
        self._ended.pop(env, None)
        if env not in self._streams and self._ended:
            earlier = next(iter(self._ended))
            del self._ended[earlier]
            self._streams[env] = self._streams.pop(earlier)
        if is_done:
            self._ended[env] = None
        return self._streams.setdefault(env, len(self._streams))


class _DatasetFile(SeekableReader):
    """A dataset of bytes as a file."""

    def __init__(self, stored: datasets.Hdf5Column) -> None:
        self._dataset = stored.h5

    def read_at(self, offset: int, most: int) -> bytes:
        return bytes(self._dataset[offset : offset + most].data)
