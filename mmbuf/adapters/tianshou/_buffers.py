"""The three buffers. Pickles of format 1 name this module, so they must stay in it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import tianshou.data
from tianshou.data import to_numpy

from ...arguments import PathArgument, real_number, whole_number
from ...errors import ArgumentError, UnsupportedError
from ..common import Array, LazyArray, Settings, checked_indices, greatest_priority, trees
from ._base import DiskBuffer, SubBuffer, stock_options
from ._snapshots import SavableBuffer
from ._steps import StepFitter, Tree

_PUBLIC_MODULE = "mmbuf.adapters.tianshou"  # Pickles name only what is public.
_LEAST_PRIORITY = np.finfo(np.float32).eps.item()  # which Tianshou adds to each


class ReplayBuffer(SavableBuffer, SubBuffer):
    """Tianshou's `ReplayBuffer`, in the folder `path` or in a temporary one.

    The steps in an existing folder are taken over only with `resume`. The other keyword-only
    arguments are those of `mmbuf.ReplayBuffer`.
    """

    __module__ = _PUBLIC_MODULE
    _SETTINGS = ("size",)

    def __init__(
        self,
        size: int,
        stack_num: int = 1,
        ignore_obs_next: bool = False,
        save_only_last_obs: bool = False,
        sample_avail: bool = False,
        random_seed: int = 42,
        *,
        path: PathArgument | None = None,
        resume: bool = False,
        memory: int | str | None = "auto",
        frame_stack: Any = None,
        store_as: Any = None,
        compress: str | Mapping[str, str] | None = None,
        mutable: Iterable[str] | None = None,
        **unknown: Any,
    ) -> None:
        _refuse(unknown)
        options = stack_num, ignore_obs_next, save_only_last_obs, sample_avail, random_seed
        super().__init__(1, **stock_options(*options))
        self._random_seed, self._fitter = random_seed, StepFitter(None)
        packing = {"frame_stack": frame_stack, "store_as": store_as}
        packing |= {"compress": compress, "mutable": mutable}
        self._open(whole_number("size", size, 1), path, resume=resume, memory=memory, **packing)

    @classmethod
    def from_data(
        cls,
        obs: Any,
        act: Any,
        rew: Any,
        terminated: Any,
        truncated: Any,
        done: Any,
        obs_next: Any,
        **options: Any,
    ) -> Self:
        """A full buffer from arrays or HDF5 datasets. `options` are the constructor's.

        A step that is `done` but not `terminated` is stored as truncated.
        """
        data = {"obs": obs, "act": act, "rew": rew, "obs_next": obs_next}
        data |= {"terminated": terminated, "truncated": truncated, "done": done}
        if any(len(each) != len(obs) for each in data.values()):
            raise ArgumentError("all datasets must have the same length")

        def fill(buffer: Self) -> None:
            buffer._extend(0, range(len(obs)), partial(trees.rows_of, data))

        path = options.pop("path", None)
        buffer = cls._filled(path, options | {"size": len(obs)}, fill)
        buffer._restart()
        return buffer

    def add(self, batch: Any, buffer_ids: Sequence[int] | Array | None = None) -> tuple[Array, ...]:
        """Store one step. Returns its index, and its episode's return, length and first index."""
        if buffer_ids is None:
            return self._add(batch, [0], is_batched=False)
        return self._add(batch, buffer_ids)

    def update(self, buffer: Any) -> Array:
        """Append the steps of another buffer, oldest first, and return their indices."""
        self._catch_up()
        stack_num, buffer.stack_num = buffer.stack_num, 1  # or `sample_avail` would skip some
        try:
            indices = buffer.sample_indices(0)
        finally:
            buffer.stack_num = stack_num
        start, restarts = self._insertion_idx, np.empty(0, int)
        if isinstance(buffer, DiskBuffer) and len(indices):
            restarts = np.flatnonzero(buffer._slots.cuts[indices]) + 1
        for first, stop in pairwise([0, *restarts, len(indices)]):
            if first:
                self._slots.cut_newest()
            self._extend(0, range(first, stop), lambda rows: buffer._meta[indices[rows]])
        return np.asarray((start + np.arange(len(indices))) % self.maxsize)

    def _settings(self) -> Tree:
        return {"size": self.maxsize}

    @classmethod
    def _arguments(cls, total: int, settings: Settings) -> Tree:
        if settings.streams != 1:
            return {"class": "VectorReplayBuffer"}
        return {"class": "ReplayBuffer", "size": settings.capacity}


class VectorReplayBuffer(SavableBuffer, tianshou.data.VectorReplayBuffer):  # type: ignore[misc]
    """Tianshou's `VectorReplayBuffer`, with a stream for each environment. See `ReplayBuffer`."""

    __module__ = _PUBLIC_MODULE
    _SETTINGS: tuple[str, ...] = ("total_size", "buffer_num")

    def __init__(
        self,
        total_size: int,
        buffer_num: int,
        *,
        stack_num: int = 1,
        ignore_obs_next: bool = False,
        save_only_last_obs: bool = False,
        sample_avail: bool = False,
        random_seed: int = 42,
        path: PathArgument | None = None,
        resume: bool = False,
        memory: int | str | None = "auto",
        frame_stack: Any = None,
        store_as: Any = None,
        compress: str | Mapping[str, str] | None = None,
        mutable: Iterable[str] | None = None,
        **unknown: Any,
    ) -> None:
        _refuse(unknown)
        count = whole_number("buffer_num", buffer_num, 1)
        total = whole_number("total_size", total_size, 1)
        options = stack_num, ignore_obs_next, save_only_last_obs, sample_avail, random_seed
        sub_buffers = [SubBuffer(1, **stock_options(*options)) for _ in range(count)]
        tianshou.data.ReplayBufferManager.__init__(self, sub_buffers)
        self._random_seed, self._fitter = random_seed, StepFitter(self._reserved_keys)
        packing = {"frame_stack": frame_stack, "store_as": store_as}
        packing |= {"compress": compress, "mutable": mutable}
        self._open(total, path, resume=resume, memory=memory, **packing)
        self._offset = self._slots.offsets
        self._extend_offset = np.append(self._offset, self.maxsize)

    def add(self, batch: Any, buffer_ids: Sequence[int] | Array | None = None) -> tuple[Array, ...]:
        """Store one step for each environment, or for each listed one."""
        return self._add(batch, range(self.buffer_num) if buffer_ids is None else buffer_ids)

    def prev(self, index: Any) -> Any:
        """The index of the step before, or the same one at the start of an episode."""
        streams, slots = np.divmod(np.asarray(index) % self.maxsize, self._slots.size)
        return self._offset[streams] + self._slots.before(slots, streams)

    def next(self, index: Any) -> Any:
        """The index of the step after, or the same one at the end of an episode."""
        streams, slots = np.divmod(np.asarray(index) % self.maxsize, self._slots.size)
        return self._offset[streams] + self._slots.after(slots, streams)

    def update(self, buffer: Any) -> Array:
        raise UnsupportedError("a vector buffer has no update(), in Tianshou either; use add()")

    def _compile(self) -> None:
        """The stock `prev` and `next` take seconds to compile, and a pass for each ring to run."""

    def _update_totals(self) -> None:
        super()._update_totals()
        self._lengths, self.last_index = self._slots.lengths, self._slots.newest

    def _settings(self) -> Tree:
        return {"total_size": self.maxsize, "buffer_num": self.buffer_num}

    @classmethod
    def _arguments(cls, total: int, settings: Settings) -> Tree:
        capacity, count = settings.capacity, settings.streams or 1
        is_rounded_up = capacity is not None and 0 <= capacity - total < count
        return {"total_size": total if is_rounded_up else capacity, "buffer_num": count}


class PrioritizedVectorReplayBuffer(
    VectorReplayBuffer,
    tianshou.data.PrioritizedVectorReplayBuffer,  # type: ignore[misc]
):
    """Tianshou's `PrioritizedVectorReplayBuffer`, with mmbuf's priorities in the place of its tree.

    `options` are those of `VectorReplayBuffer`.
    """

    __module__ = _PUBLIC_MODULE
    _SETTINGS = (*VectorReplayBuffer._SETTINGS, "alpha", "beta", "weight_norm")
    _max_prio: float

    def __init__(
        self,
        total_size: int,
        buffer_num: int,
        *,
        alpha: float,
        beta: float,
        weight_norm: bool = True,
        **options: Any,
    ) -> None:
        self._alpha, self._beta = real_number("alpha", alpha), real_number("beta", beta)
        if self._alpha == 0:
            raise ArgumentError("alpha must be above 0; VectorReplayBuffer draws uniformly")
        self._weight_norm = bool(weight_norm)
        super().__init__(total_size, buffer_num, **options)
        self.options.update(alpha=self._alpha, beta=self._beta, weight_norm=self._weight_norm)

    def update_weight(self, index: Any, new_weight: Any) -> None:
        """Set the priorities at `index` to the magnitudes of `new_weight`."""
        priorities = np.abs(to_numpy(new_weight)) + _LEAST_PRIORITY
        ids = self._slots.read(checked_indices(index, self.maxsize), ["_id"], blank=-1)["_id"]
        self.mmbuf.update_priorities(ids, priorities)
        self._max_prio = float(priorities.max(initial=self._max_prio))

    def init_weight(self, index: Any) -> None:
        self.update_weight(index, self._max_prio - _LEAST_PRIORITY)

    def get_weight(self, index: Any) -> Any:
        """Importance weights, relative to that of the least likely step."""
        # Any draw tells the least mass, because its weight at beta=1 is that over its own.
        drawn = self.mmbuf.sample(1, beta=1, fields=["_priority"])
        least = drawn["_weight"].item() * drawn["_priority"].item() ** self._alpha
        return (self.weight[index] / least) ** -self._beta

    def __getitem__(self, index: Any) -> Any:
        indices = self._resolved(index)
        batch = super().__getitem__(indices)
        if indices.size and not self._weight_norm:
            batch.weight = self.get_weight(indices)
        else:
            masses = self.weight[indices]
            batch.weight = (masses / masses.min(initial=np.inf)) ** -self._beta
        return batch

    @property
    def weight(self) -> LazyArray:
        """Each slot's `priority ** alpha`, to read."""

        def read(indices: Array) -> Array:
            priorities = self._slots.read(indices, ["_priority"])["_priority"]
            return np.asarray(priorities.astype(float) ** self._alpha)

        return LazyArray(read, (self.maxsize,), float)

    def _open(self, total: int, path: PathArgument | None, **options: Any) -> None:
        super()._open(total, path, alpha=self._alpha, seed=self._random_seed, **options)

    @classmethod
    def _arguments(cls, total: int, settings: Settings) -> Tree:
        kind = "PrioritizedVectorReplayBuffer" if settings.alpha else "VectorReplayBuffer"
        return {"class": kind, **super()._arguments(total, settings), "alpha": settings.alpha}

    def _first_priorities(self, count: int) -> Tree:
        return {"_priority": np.full(count, self._max_prio)}

    def _draw(self, count: int) -> Array:
        ids = self.mmbuf.sample(count, fields=["_id"])["_id"]
        return self._slots.indices(*self.mmbuf.locate(ids))

    def _rescan(self, cursors: Sequence[int] | None = None) -> None:
        super()._rescan(cursors)
        self._max_prio = max(1.0, greatest_priority(self.mmbuf))

    def _settings(self) -> Tree:
        own = {"alpha": self._alpha, "beta": self._beta, "weight_norm": self._weight_norm}
        return super()._settings() | own

    def _state(self) -> Tree:
        return super()._state() | {"max_priority": self._max_prio}

    def _restore(self, state: Tree, file: Any) -> None:
        super()._restore(state, file)
        self._max_prio = state["max_priority"]


def _refuse(unknown: Tree) -> None:
    if unknown:
        raise UnsupportedError(f"this buffer has no option {', '.join(unknown)}; leave it out")
