"""A ring of slots. Each environment is a stream, and a slot holds one row of each."""

import copy
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from ... import ReplayBuffer, export_hdf5
from ...arguments import PathArgument, absolute, switch, whole_number
from ...errors import (
    ClosedError,
    NotEnoughDataError,
    SchemaError,
    UnsupportedError,
    warn,
)
from ...fields import trees
from .._backing import Settings, claiming, holds_buffer, open_buffer, remove_with, require_same
from .._callers import loading_model
from .._lazy import LazyArray
from .._parcel import Outgoing
from .._ring import Ring
from .history import begin_stretch, history_of, includes
from .spaces import described, each, leaf, sampled_shape
from .unpacking import Snapshot

Array = NDArray[Any]

FLAGS = ("terminated", "truncated")
FIELDS = ("obs", "action", "reward", "next_obs", *FLAGS)
_TIMEOUT = "TimeLimit.truncated"
_FINALS = ("_final_obs", "_final_observation")  # Gymnasium's masks of the episodes that ended


class SlotBuffer:
    """Its counters are read from the buffer each time, so they cannot disagree with it."""

    # What a snapshot leaves out, and `_attach` makes anew.
    _LOCAL: tuple[str, ...] = (
        *("_path", "_resume", "_options", "_schema", "_buffer", "_is_closed"),
        *("_origin", "_starts", "_has_added", "_has_stretch"),
    )

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any,
        n_envs: int,
        optimize_memory_usage: bool,
        handle_timeout_termination: bool,
        path: PathArgument | None,
        resume: bool,
        **options: Any,
    ) -> None:
        self.n_envs = whole_number("n_envs", n_envs, 1)
        self._capacity = max(whole_number("buffer_size", buffer_size, 1), self.n_envs)
        self.buffer_size = self._capacity // self.n_envs
        self.observation_space, self.action_space = observation_space, action_space
        self.device, self.optimize_memory_usage = device, optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._attach(None if path is None else absolute(path), switch("resume", resume), options)
        self.obs_shape = each(self.observation_space, lambda space, _: sampled_shape(space))
        self.action_dim = int(np.prod(action_space.shape))

    def _attach(self, path: Path | None, resume: bool, options: dict[str, Any]) -> None:
        self._path, self._resume, self._options = path, resume, options
        self._schema = _schema_of(self)
        self._buffer: ReplayBuffer | None = None
        self._is_closed = self._has_added = self._has_stretch = False
        self._origin = 0  # of the ring
        # Which of the next rows start an episode, even if they seem to follow the stored ones.
        self._starts: Any = True

    @property
    def mmbuf(self) -> ReplayBuffer:
        """The buffer underneath. It opens at first use, since loading a model builds one anew."""
        if self._buffer is None:
            if self._is_closed:
                raise ClosedError("the buffer is closed")
            self._require_own_rows()
            options = {"streams": self.n_envs, "schema": self._schema, **self._options}
            self._buffer = open_buffer(
                self,
                self._path,
                self._capacity,
                resume=self._is_resuming(),
                arguments=_arguments,
                **options,
            )
            oldest, ends = self._buffer.bounds()
            held, self._origin = ends - oldest, self._ring().origin
            if held.max() > held.min() + 1:  # A kill inside `add` leaves a difference of one.
                warn(
                    f"the streams in {self._path} hold from {held.min():,} to {held.max():,} "
                    "transitions; the oldest of the longer ones will not be sampled"
                )
        return self._buffer

    def _is_resuming(self) -> bool:
        """Whether any rows at `path` are this run's."""
        return self._resume

    def _require_own_rows(self) -> None:
        """For a refusal that can say more than `open_buffer`'s."""

    def _note_stretch(self) -> None:
        """The newest rows have become this run's."""

    def close(self) -> None:
        """Flush, and let go of the folder."""
        self._is_closed = True
        if self._buffer is not None:
            self._buffer.close()

    def _let_go(self) -> None:
        """Of the folder at `path`, until the next use."""
        if self._buffer is not None:
            self._buffer.close()
            self._buffer, self._resume = None, True

    def size(self) -> int:
        """The slots in use."""
        return self._ring().held

    @property
    def pos(self) -> int:
        return self._ring().cursor

    @pos.setter
    def pos(self, _: int) -> None:
        _refuse_counter("pos")

    @property
    def full(self) -> bool:
        return self.size() == self.buffer_size

    @full.setter
    def full(self, _: bool) -> None:
        _refuse_counter("full")

    def reset(self) -> None:
        """Drop every transition, from the disk too, whichever run stored it."""
        if self._exists():
            self._resume = True
            claiming(self.mmbuf.clear)
            begin_stretch(self.mmbuf, {})
            self._origin, self._has_stretch = self._ring().origin, False

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Store one step of each environment."""
        done, timeouts = self._rows("done", done, ()), self._timeouts(infos)
        if not self.handle_timeout_termination:
            timeouts = timeouts & (done != 0)
        steps = {
            "obs": self._observations("obs", obs),
            "action": self._rows("action", action, self.action_space.shape),
            "reward": self._rows("reward", reward, ()),
            "next_obs": self._observations("next_obs", next_obs),
            "terminated": done * ~timeouts,
            "truncated": timeouts,
        }
        if self._starts is not None:
            steps["_first"] = np.full(self.n_envs, self._starts, bool)
        if self._has_stretch:
            claiming(self.mmbuf.add_batch, steps)
        else:
            self._add_first(steps)
        self._starts, self._has_added = _ended_in(infos), True

    def _add_first(self, steps: dict[str, Any]) -> None:
        """The stretch comes second, since only a write claims the folder."""
        before = history_of(self.mmbuf)
        self._require_own_rows()  # Another run may have come and gone since the folder was opened.
        claiming(self.mmbuf.add_batch, steps)
        begin_stretch(self.mmbuf, before, self.n_envs)
        self._has_stretch = self._resume = True
        self._note_stretch()

    def _observations(self, name: str, obs: Any) -> Any:
        def rows(space: Any, key: str | None) -> Array:
            if key is not None and not (isinstance(obs, Mapping) and key in obs):
                raise SchemaError(f"missing field '{name}/{key}'")
            array = np.asarray(obs if key is None else obs[key])
            if space.shape == ():
                return self._rows(name, array, ())
            # Any other reshaping would let an image with its channels last pass for a stack.
            return array[np.newaxis] if array.shape == space.shape else array

        return each(self.observation_space, rows)

    def _rows(self, name: str, value: Any, shape: tuple[int, ...]) -> Array:
        try:
            return np.asarray(value).reshape(self.n_envs, *shape)
        except ValueError as error:
            raise SchemaError(f"{name} does not fit {self.n_envs} environments: {error}") from None

    def _timeouts(self, infos: Any) -> Array:
        if infos is None or isinstance(infos, Mapping):  # Gymnasium has an array for each key.
            found = (infos or {}).get(_TIMEOUT, [False] * self.n_envs)
        else:
            found = [info.get(_TIMEOUT, False) for info in infos]
        if not self.handle_timeout_termination and not np.any(found):
            return np.zeros(self.n_envs, bool)
        return self._rows("infos", found, ()).astype(bool)

    def _draw(self, batch_size: int) -> Array:
        """Slots, from the same calls to NumPy's global generator as the originals make."""
        batch_size, ring = whole_number("batch_size", batch_size), self._ring()
        if (size := ring.held) == 0:
            raise NotEnoughDataError("cannot sample from an empty buffer")
        if self.optimize_memory_usage and size == self.buffer_size > 1:
            return (np.random.randint(1, size, size=batch_size) + ring.cursor) % size
        return np.random.randint(0, size, size=batch_size)

    def _choose(self, slots: Array) -> tuple[Array, Array, Array]:
        """Draw an environment for each slot. Gives those, the serial numbers, and the newest."""
        envs, ring = np.random.randint(0, self.n_envs, size=len(slots)), self._ring()
        return envs, ring.serials(np.asarray(slots), envs), ring.ends[envs] - 1

    def _take(self, serials: Array, envs: Array, fields: tuple[str, ...]) -> dict[str, Any]:
        """Rows in the shapes of a sample. With `next_obs` come `dones`."""
        has_next = "next_obs" in fields
        batch = self.mmbuf.take(serials, stream=envs, fields=fields + ("_has_next",) * has_next)
        if has_next:
            if not (batch["_has_next"] | batch["terminated"]).all():
                raise UnsupportedError(
                    f"the buffer in {self._path} has transitions with no next observation; "
                    "only .mmbuf.sample() can leave those out"
                )
            ended = batch["terminated"] if self.handle_timeout_termination else has_ended(batch)
            batch["dones"] = ended.astype(np.float32)[:, np.newaxis]
        for name in {"obs", "next_obs"}.intersection(fields):
            batch[name] = self._shaped(batch[name])
        if "action" in fields:
            batch["action"] = batch["action"].reshape(len(serials), self.action_dim)
        if "reward" in fields:
            batch["reward"] = batch["reward"][:, np.newaxis]
        return batch

    def _tensors(self, arrays: Any) -> Any:
        """All but images are copied to torch's alignment, on which its rounding may depend."""

        def tensor(_: trees.Keys, array: Array) -> Any:
            make = torch.as_tensor if array.dtype == np.uint8 else torch.tensor
            return make(array, device=self.device)

        return trees.transform(arrays, tensor)

    def _shaped(self, obs: Any) -> Any:
        def shaped(space: Any, key: str | None) -> Any:
            array = obs if key is None else obs[key]
            return array.reshape(len(array), *sampled_shape(space))

        return each(self.observation_space, shaped)

    def _exists(self) -> bool:
        """Whether there is anything to open. Merely looking at a buffer makes no folder."""
        is_stored = self._buffer is None and self._path and holds_buffer(self._path)
        return bool(self._buffer is not None or self._is_closed or is_stored)

    def _ring(self) -> Ring:
        if not self._exists():
            return Ring(self.buffer_size, 0, 0, np.zeros(self.n_envs, np.int64))
        return Ring.of(*self.mmbuf.bounds(), self.buffer_size, self._origin)

    @property
    def observations(self) -> Any:
        return self._observation_views("obs")

    @property
    def next_observations(self) -> Any:
        return self._observation_views("next_obs")

    @property
    def actions(self) -> LazyArray:
        return self._view(["action"], (self.action_dim,), self._schema["action"][1])

    @property
    def rewards(self) -> LazyArray:
        return self._view(["reward"], (), np.float32)

    @property
    def dones(self) -> LazyArray:
        return self._view(list(FLAGS), (), np.float32)

    @property
    def timeouts(self) -> LazyArray:
        return self._view(["truncated"] if self.handle_timeout_termination else [], (), np.float32)

    def _observation_views(self, name: str) -> Any:
        def view(space: Any, key: str | None) -> LazyArray:
            path = name if key is None else f"{name}/{key}"
            return self._view([path], sampled_shape(space), space.dtype)

        return each(self.observation_space, view)

    def _view(self, paths: list[str], shape: tuple[int, ...], dtype: Any) -> LazyArray:
        """Of one field, or of the sum of flags that exclude each other. Unused slots are zeros."""

        def read(slots: Array) -> Array:
            ring, envs = self._ring(), np.arange(self.n_envs)
            values = np.zeros((len(slots), len(envs), *shape), dtype)
            if paths and (is_used := slots < ring.held).any():
                serials = ring.serials(slots[is_used, np.newaxis], envs)
                batch = self.mmbuf.take(serials, stream=envs, fields=paths)
                first, *others = (array for keys, array in trees.walk(batch) if keys != ("_id",))
                values[is_used] = sum(others, first).reshape(len(first), len(envs), *shape)
            return values

        return LazyArray(read, (self.buffer_size, self.n_envs, *shape), dtype)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle is a snapshot: it holds the rows, and names no folder."""
        attributes = {name: value for name, value in vars(self).items() if name not in self._LOCAL}
        return {
            "rows": Outgoing(partial(export_hdf5, self.mmbuf, layout="compact"), self.mmbuf.path),
            "pos": self.pos,
            "history": history_of(self.mmbuf),
            "memory": self._options["memory"],
            "attributes": attributes,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])
        model, slots = loading_model(), self.buffer_size
        with closing(state["rows"]) as parcel:
            self._attach(None, True, {"memory": state["memory"]})
            replaced = self._succeed(model)
            snapshot = Snapshot(parcel.file(), state.get("history"), self._capacity, self._options)
            if self._path is None:
                self._path = snapshot.unpack()
                remove_with(self, self.mmbuf)
                self._path = None
            else:
                is_resuming = not replaced._has_added and replaced._is_resuming()
                snapshot.unpack_to(self._path, is_resuming, replaced._let_go)
                _ = self.mmbuf  # which may refuse the folder
                replaced.close()
        self._note_stretch()
        if self.size() == self.buffer_size == slots and includes(
            snapshot.history, history_of(self.mmbuf)
        ):
            self._origin = int(self._ring().ends[0]) - state["pos"]

    def _succeed(self, model: Any) -> Any:
        """Take the place and the settings of the loading model's buffer, and return that one."""
        if (replaced := getattr(model, "replay_buffer", None)) is not None:
            saved, given = (
                _arguments(Settings(None, buffer.n_envs, None, _schema_of(buffer)))
                for buffer in (self, replaced)
            )
            require_same("the snapshot", saved, given)
        if isinstance(replaced, SlotBuffer):
            self._path, self._options = replaced._path, replaced._options
            self._capacity, self.buffer_size = replaced._capacity, replaced.buffer_size
        return replaced

    def __copy__(self) -> "SlotBuffer":
        return copy.deepcopy(self)


def has_ended(batch: dict[str, Any]) -> Array:
    ended: Array = batch["terminated"] | batch["truncated"]
    return ended


def _ended_in(infos: Any) -> Any:
    """CleanRL's scripts pass no truncations, but Gymnasium's infos tell."""
    if isinstance(infos, Mapping):
        return next((infos[key] for key in _FINALS if key in infos), None)
    return None


def _schema_of(buffer: Any) -> dict[str, Any]:
    obs = each(buffer.observation_space, lambda space, _: leaf(space))
    shape, dtype = leaf(buffer.action_space)
    action = shape, np.dtype(np.float32) if dtype == np.float64 else dtype
    return dict(zip(FIELDS, (obs, action, np.float32, obs, bool, bool), strict=True))


def _arguments(settings: Settings) -> dict[str, Any]:
    schema = settings.schema or {}
    return {
        "buffer_size": settings.capacity,
        "n_envs": settings.streams,
        "observation_space": described(schema.get("obs")),
        "action_space": described(schema.get("action")),
    }


def _refuse_counter(name: str) -> NoReturn:
    raise UnsupportedError(f"{name} follows from what is stored; only add() and reset() change it")
