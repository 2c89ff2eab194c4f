"""What the three buffers share: Tianshou's own cursors and index logic, over rows on disk."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import tianshou.data
from tianshou.data import Batch

from ...arguments import PathArgument, counted, field_names, whole_number
from ...errors import ArgumentError, NotEnoughDataError, SchemaError, UnsupportedError, warn
from ..common import (
    Array,
    Folder,
    FolderOwner,
    Settings,
    checked_indices,
    refuse_rewrite,
    stream_list,
    trees,
)
from ._slots import MIRRORED, LazyBatch, Slots
from ._steps import FIELDS, KEYS, StepFitter, Tree, batch_of, is_numeric, tree_of

_STACKED = ("obs", "next_obs", "info", "policy")
_REJECTION_ROUNDS = 64


class SubBuffer(tianshou.data.ReplayBuffer):  # type: ignore[misc]
    """The stock cursor and episode statistics of one stream. Its episodes also stop at cuts."""

    _slots: Slots
    _stream: int

    def prev(self, index: Any) -> Any:
        """The index of the step before, or the same one at the start of an episode."""
        return self._slots.before(index, self._stream)

    def next(self, index: Any) -> Any:
        """The index of the step after, or the same one at the end of an episode."""
        return self._slots.after(index, self._stream)

    def unfinished_index(self) -> Array:
        """The last step of each episode that has no end."""
        newest = super().unfinished_index()
        return np.union1d(newest, np.flatnonzero(self._slots.cuts[self._slots.span(self._stream)]))


class DiskBuffer(FolderOwner, tianshou.data.ReplayBuffer):  # type: ignore[misc]
    """A subclass runs the stock constructor with one slot for each stream, and then `_open`."""

    _fitter: StepFitter

    def _open(self, total: int, path: PathArgument | None, **options: Any) -> None:
        if options["frame_stack"] and self._save_only_last_obs:
            raise ArgumentError(
                "save_only_last_obs leaves no stack for frame_stack to share; use one of them"
            )
        if options["mutable"] and "reward" in field_names(options["mutable"], "mutable"):
            raise UnsupportedError("Tianshou reads rewards from a copy, so they cannot be mutable")
        streams = len(self._sub_buffers)
        size, arguments = -(-total // streams), partial(self._arguments, total)
        self._folder = Folder(
            path, arguments=arguments, capacity=size * streams, streams=streams, **options
        )
        self._slots = slots = Slots(self._folder, size, streams)
        for stream, each in enumerate(self._sub_buffers):
            each._slots, each._stream = slots, stream
            each.maxsize, each._indices = size, range(size)
        self.maxsize, self._indices = slots.total, range(slots.total)
        try:
            self._rescan()
            if "next_obs" in (slots.schema or ()) and not self._save_obs_next:
                raise ArgumentError(
                    f"the buffer in {path} was made with ignore_obs_next=False; give the same to "
                    "go on with its rows, or start a new buffer with another path"
                )
        except BaseException:
            self.close()
            raise
        self._restart()

    def reset(self, keep_statistics: bool = False) -> None:
        """Drop every step, from the disk too, unless they were resumed or loaded just now.

        Scripts begin with `collector.reset()`, which calls this, and there may be no other copy.
        """
        self._catch_up()
        if self._is_just_resumed and len(self):
            warn(
                f"reset() keeps the {counted(len(self), 'transition')} that this run resumed or "
                "loaded, as collector.reset(reset_buffer=False) does without a warning. To empty "
                "the buffer, call buffer.mmbuf.clear() first"
            )
            return
        statistics = [(each._ep_return, each._ep_len) for each in self._sub_buffers]
        self.mmbuf.clear()
        self._rescan()
        if keep_statistics:
            for each, kept in zip(self._sub_buffers, statistics, strict=True):
                each._ep_return, each._ep_len = kept

    def sample_indices(self, batch_size: int | None) -> Array:
        self._catch_up()
        if batch_size is None or batch_size <= 0:
            return np.asarray(super().sample_indices(batch_size))
        if len(self) == 0:
            raise NotEnoughDataError("the buffer is empty")
        return self._draw(batch_size)

    def __getitem__(self, index: Any) -> Any:
        slots = self._slots
        if slots.schema is None:
            raise KeyError("obs")  # NumPy takes this for "not a sequence", as it does in Tianshou.
        indices = self._resolved(index)
        on_disk = [name for name in slots.schema if KEYS.get(name, name) not in MIRRORED]
        stacked = [name for name in on_disk if name in _STACKED and self.stack_num > 1]
        rows = slots.read(indices, [name for name in on_disk if name not in stacked])
        if stacked:
            rows |= slots.read(self._stack(indices), stacked)
        if not self._save_obs_next:
            rows["next_obs"] = slots.read(self._stack(self.next(indices)), ["obs"])["obs"]
        found = {KEYS.get(name, name): node for name, node in rows.items() if name != "_id"}
        found |= {key: np.asarray(self._meta[key][indices]) for key in slots.arrays}
        return batch_of({key: {} for key in self._reserved_keys} | found)

    def set_array_at_key(
        self, seq: Array, key: str, index: Any = None, default_value: float | None = None
    ) -> None:
        """Set a key of your own, as episode hooks do. It lies beside the buffer, not in it."""
        slots, values = self._slots, np.asarray(seq)
        if slots.schema is None:
            raise NotEnoughDataError("the buffer has had no step yet")
        if key in self._reserved_keys or FIELDS.get(key, key) in slots.schema:
            refuse_rewrite()
        if self._folder.path is not None:
            raise key_needs_no_folder(key, "path")
        if not is_numeric(values):
            raise UnsupportedError(f"{key} must be an array of numbers, not of {values.dtype}")
        if index is None and len(values) != self.maxsize:
            raise ArgumentError(f"without an index, {key} needs {self.maxsize} entries")
        indices = checked_indices(slice(None) if index is None else index, self.maxsize)
        if key in slots.arrays:
            slots.arrays[key][indices] = values
            return
        array = slots.new_array((self.maxsize, *values.shape[indices.ndim :]), values.dtype)
        if index is not None:
            array[...] = default_value
        array[indices] = values
        slots.arrays[key] = array
        self._show_columns()

    def hasnull(self) -> bool:
        """Whether a step that is held has a NaN. Steps are checked as they arrive."""
        self._catch_up()
        return self._slots.has_nan()

    set_batch = dropnull = refuse_rewrite

    def __setattr__(self, key: str, value: Any) -> None:
        if key == "_meta" and "_slots" in self.__dict__ and not isinstance(value, LazyBatch):
            refuse_rewrite()
        super().__setattr__(key, value)

    def __repr__(self) -> str:
        return type(self).__name__ + repr(self._meta).removeprefix(type(self._meta).__name__)

    @classmethod
    def _arguments(cls, total: int, settings: Settings) -> Tree:
        """Those of the constructor that lead to `settings`. It was asked for `total` slots."""
        raise NotImplementedError

    @property
    def _sub_buffers(self) -> Sequence[Any]:
        """A buffer with one stream is its own."""
        found: Sequence[Any] = self.__dict__.get("buffers", [self])
        return found

    def _add(self, batch: Any, streams: Any, is_batched: bool = True) -> tuple[Array, ...]:
        steps = tree_of(batch if isinstance(batch, Batch) else Batch(batch))
        if not is_batched:
            steps = trees.rows_of(steps, np.newaxis)
        if not self._save_obs_next:
            steps.pop("obs_next", None)
        if self._save_only_last_obs:
            for key in steps.keys() & {"obs", "obs_next"}:
                steps[key] = trees.transform(steps[key], _last_frame)
        slots, sub_buffers = self._slots, self._sub_buffers
        streams = stream_list(streams, len(sub_buffers))
        with self._writing():
            rows = self._fitter.rows(steps, len(streams), slots.schema)
            indices = slots.add(rows | self._first_priorities(len(streams)), streams)
            done = slots.arrays["done"][indices]
            results = [
                sub_buffers[stream]._update_state_pre_add(reward, is_done)
                for stream, reward, is_done in zip(streams, steps["rew"], done, strict=True)
            ]
        returns, lengths, starts = (np.array([each[n] for each in results]) for n in (1, 2, 3))
        return indices, returns, lengths, starts + slots.offsets[streams]

    def _extend(self, stream: int, span: range, read: Callable[[slice], Any]) -> None:
        """Append the steps that `read` gives for each piece of `span`."""
        if not span:
            return
        first = trees.walk(tree_of(read(slice(span.start, span.start + 1))))
        chunk_rows = self._slots.chunk_rows(sum(array.nbytes for _, array in first))
        for start in span[::chunk_rows]:
            count = min(chunk_rows, span.stop - start)
            steps = tree_of(read(slice(start, start + count)))
            if not self._save_obs_next:
                steps.pop("obs_next", None)
            with self._writing():
                rows = self._fitter.rows(steps, count, self._slots.schema)
                # Data sets may end an episode by `done` alone, and here that is derived.
                rows["truncated"] |= np.logical_and(steps["done"], ~rows["terminated"])
                self._slots.extend(rows | self._first_priorities(count), stream)
                self._move_cursor(stream)

    def _first_priorities(self, count: int) -> Tree:
        """The `_priority` of new rows, if this buffer has priorities."""
        return {}

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._catch_up()
        ends = self._slots.ring.ends
        try:
            yield
        except BaseException:
            if (self.mmbuf.bounds()[1] != ends).any():  # A write that is cut short keeps some rows.
                self._rescan()
            raise
        self._is_just_resumed = False
        self._update_totals()

    def _restart(self) -> None:
        """The environments of a new run do not go on with the episodes of the last one."""
        self._slots.cut_newest()
        for each in self._sub_buffers:
            each._ep_return, each._ep_len, each._ep_start_idx = 0.0, 0, each._insertion_idx
        self._is_just_resumed = len(self) > 0

    def _catch_up(self) -> None:
        if self._slots.is_behind():
            self._rescan()

    def _rescan(self, cursors: Sequence[int] | None = None) -> None:
        """Derive every counter from what the buffer holds."""
        self._slots.rescan(cursors)
        for stream, each in enumerate(self._sub_buffers):
            self._move_cursor(stream)
            each._ep_return, each._ep_len = self._slots.open_episode(stream)
            each._ep_start_idx = (each._insertion_idx - each._ep_len) % each.maxsize
        self._update_totals()

    def _move_cursor(self, stream: int) -> None:
        sub_buffer, slots = self._sub_buffers[stream], self._slots
        sub_buffer._size = int(slots.lengths[stream])
        sub_buffer._insertion_idx = int(slots.ring.cursors[stream])
        sub_buffer.last_index = slots.newest[[stream]] - slots.offsets[stream]

    def _update_totals(self) -> None:
        """Bring what covers all streams up to date."""
        if self._slots.schema is not None and not self._meta.get_keys():
            self._show_columns()

    def _show_columns(self) -> None:
        self._meta = self._slots.columns(0, self.maxsize)
        for each, offset in zip(self._sub_buffers, self._slots.offsets.tolist(), strict=True):
            each._meta = self._slots.columns(offset, each.maxsize)

    def _draw(self, count: int) -> Array:
        """To find full stacks, Tianshou lists every index. Rejection needs no such memory."""
        if self._sample_avail and self.stack_num > 1:
            lengths, found = self._slots.lengths, np.empty(0, np.int64)
            ends = lengths.cumsum()
            for _ in range(_REJECTION_ROUNDS):
                ranks = self._random_state.randint(ends[-1], size=max(count, 256))
                streams = np.searchsorted(ends, ranks, side="right")
                drawn = self._slots.offsets[streams] + ranks - (ends - lengths)[streams]
                stacks = self._stack(drawn)
                found = np.append(found, drawn[stacks[:, 0] != stacks[:, 1]])
                if len(found) >= count:
                    return found[:count]
        return np.asarray(super().sample_indices(count))

    def _resolved(self, index: Any) -> Array:
        if isinstance(index, slice):
            is_all = index == slice(None)
            return self.sample_indices(0) if is_all else checked_indices(index, len(self))
        return checked_indices(index, self.maxsize)

    def _stack(self, indices: Array) -> Array:
        """Each index after its predecessors on a new axis, if there is a `stack_num`."""
        stack = [indices]
        for _ in range(self.stack_num - 1):
            stack.insert(0, self.prev(stack[0]))
        return np.stack(stack, axis=-1) if self.stack_num > 1 else indices


def stock_options(
    stack_num: int,
    ignore_obs_next: bool,
    save_only_last_obs: bool,
    sample_avail: bool,
    random_seed: int,
) -> Tree:
    return {
        "stack_num": whole_number("stack_num", stack_num, 1),
        "ignore_obs_next": bool(ignore_obs_next),
        "save_only_last_obs": bool(save_only_last_obs),
        "sample_avail": bool(sample_avail),
        "random_seed": random_seed,
    }


def key_needs_no_folder(key: str, argument: str) -> UnsupportedError:
    return UnsupportedError(
        f"a folder cannot keep {key!r}, which set_array_at_key sets, so a resumed run would lack "
        f"it. Leave out {argument}=, and save the buffer with save_hdf5, which keeps it"
    )


def _last_frame(_: trees.Keys, stacks: Array) -> Array:
    if stacks.ndim < 2:
        raise SchemaError("save_only_last_obs needs observations with an axis of frames")
    return stacks[:, -1]
