"""DI-engine's `save_data`: a hickle file around a pickled deque, with an object for each step."""

import io
from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

import numpy as np

from ...errors import FormatError
from ...fields import dtypes, trees
from ...fields.values import Array
from ..containers import datasets
from ..containers.columns import Column, Held, Tree, each
from ..containers.pickled import array_of, arrays_in, entries
from ..containers.pickles import Payload, Pickle
from ..containers.raw import Container
from .common import naming
from .common.reading import Archive, Probe, Request, Run, Runs

_DEQUE = "data/data0"
_WAITING_BYTES = 1_000_000
_LEAF_BYTES = 400  # what Python takes to hold a small array

Step = dict[trees.Keys, Array | None]


def read(probe: Probe, request: Request) -> Archive | None:
    if not probe.has(_DEQUE) or "HICKLE_VERSION" not in probe.hdf5.attrs:
        return None
    return Archive("DI-engine", lambda: _runs(request))


def _runs(request: Request) -> Runs:
    """Steps wait in memory until there are enough of them to stack."""
    lanes, size = _Lanes(), 0
    waiting: dict[int, list[Step]] = {}
    with closing(_steps(request)) as steps:
        for step, env in steps:
            done = step.get(("done",))
            stream = lanes.place(env, done is not None and bool(done.all()))
            waiting.setdefault(stream, []).append(step)
            size += sum(_LEAF_BYTES + getattr(array, "nbytes", 0) for array in step.values())
            if size > _WAITING_BYTES:
                size = 0
                for stream, rows in waiting.items():
                    if len(rows) > 1:  # The last one stays, and gives the others a successor.
                        yield _run(rows, stream, True, request)
                        del rows[:-1]
    for stream, rows in waiting.items():
        yield _run(rows, stream, False, request)


def _steps(request: Request) -> Generator[tuple[Step, Any], None, None]:
    """Each step, and what it says of its environment."""
    with datasets.opened(request.path, request.allow_external) as file:
        stored = datasets.datasets_in(file[_DEQUE], request.allow_external, _DEQUE)
        if not isinstance(stored, datasets.Dataset) or stored.shape != (stored.h5.nbytes,):
            raise FormatError(f"{request.path} is a hickle file, but not a DI-engine buffer")
        container = Container(
            _DEQUE, lambda: io.BufferedReader(_Bytes(stored), 1 << 16), stored.rows
        )
        with container.open() as payloads:

            def fetch(payload: Payload) -> bytes:
                payloads.seek(payload.offset)
                return bytes(payloads.read(payload.size))

            for state in Pickle(container).states("BufferedData"):
                step, meta = arrays_in(state["data"], fetch), entries(state["meta"]) or {}
                if type(step) is not dict:
                    raise FormatError(f"{request.path}: each item must be one step, as a dict")
                request.leave_out(*(f"meta/{name}" for name in meta if name != "env"))
                env = array_of(meta["env"]) if "env" in meta else step.get("env_data_id")
                yield dict(trees.walk(step)), env.tobytes() if isinstance(env, np.ndarray) else None


def _run(steps: list[Step], stream: int, goes_on: bool, request: Request) -> Run:
    found: Tree = {}
    for keys in {keys: None for step in steps for keys in step}:
        branch = found
        for key in keys[:-1]:
            branch = branch.setdefault(str(key), {})
        branch[str(keys[-1])] = _stacked(trees.path_of(keys), (step.get(keys) for step in steps))
    fields = naming.done_as_terminated(naming.standard_fields(found, request))
    if "obs" not in fields:
        raise naming.unknown_layout(found, request)
    fields = naming.per_step(fields, len(steps), request)
    rows = len(steps) - goes_on
    for name in fields:
        if name != "obs" or "next_obs" in fields:
            fields[name] = each(fields[name], lambda column: column.cut(0, rows))
    return Run(fields, rows, stream, goes_on=goes_on)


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
    return Held(name, np.stack(rows))


class _Lanes:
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


class _Bytes(io.RawIOBase):
    """A dataset of bytes as a file."""

    def __init__(self, stored: datasets.Dataset) -> None:
        self._dataset, self._position = stored.h5, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def readinto(self, target: Any) -> int:
        data = self._dataset[self._position : self._position + len(target)].tobytes()
        target[: len(data)] = data
        self._position += len(data)
        return len(data)
