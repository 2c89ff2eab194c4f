"""What the three buffers share: Tianshou's own cursors and index logic, over rows on disk."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import tianshou.data
from tianshou.data import Batch

from ... import ReplayBuffer
from ...arguments import PathArgument, counted, whole_number
from ...errors import ArgumentError, NotEnoughDataError, SchemaError, UnsupportedError, warn
from ...fields import trees
from ...fields.values import stream_list
from .._backing import Settings
from ..common import checked_indices, refuse_rewrite, rows_of
from ._columns import Columns, columns
from ._rows import FIELDS, KEYS, Array, Intake, Tree, batch_of, tree_of
from ._slots import DERIVED, Slots, slabs

_STACKED = ("obs", "next_obs", "info", "policy")
STORAGE = ("memory", "frame_stack", "store_as", "compress")
_REJECTION_ROUNDS = 64


class DiskBuffer(tianshou.data.ReplayBuffer):  # type: ignore[misc]
    """A subclass runs the stock constructor with one slot for each ring, and then `_open`."""

    _intake: Intake

    def _open(self, total: int, path: PathArgument | None, **options: Any) -> None:
        if options["frame_stack"] and self._save_only_last_obs:
            raise ArgumentError(
                "save_only_last_obs leaves no stack for frame_stack to share; use one of them"
            )
        self._storage = {name: options[name] for name in STORAGE}
        self._is_temporary = path is None
        size, arguments = -(-total // len(self._rings)), partial(self._arguments, total)
        self._slots = slots = Slots(path, size, len(self._rings), arguments=arguments, **options)
        for ring in self._rings:
            ring.maxsize, ring._indices = size, range(size)
        self.maxsize, self._indices = slots.total, range(slots.total)
        try:
            self._follow()
            if "next_obs" in (slots.schema or ()) and not self._save_obs_next:
                raise ArgumentError(
                    f"the buffer in {path} was made with ignore_obs_next=False; give the same to "
                    "go on with its rows, or start a new buffer with another path"
                )
        except BaseException:
            self.close()
            raise
        self._restart()

    def _arguments(self, total: int, settings: Settings) -> Tree:
        """Those of the constructor that lead to `settings`. It was asked for `total` slots."""
        raise NotImplementedError

    def _restart(self) -> None:
        """The environments of a new run do not go on with the episodes of the last one."""
        self._slots.cut_newest(np.arange(len(self._rings)))
        for ring in self._rings:
            ring._ep_return, ring._ep_len, ring._ep_start_idx = 0.0, 0, ring._insertion_idx
        self._is_just_resumed = len(self) > 0

    @property
    def mmbuf(self) -> ReplayBuffer:
        """The buffer underneath, for exports and checkpoints."""
        return self._slots.mmbuf

    def close(self) -> None:
        """Flush, and let go of the folder."""
        self.mmbuf.close()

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
        statistics = [(ring._ep_return, ring._ep_len) for ring in self._rings]
        self.mmbuf.clear()
        self._follow()
        for ring, kept in zip(self._rings, statistics if keep_statistics else (), strict=False):
            ring._ep_return, ring._ep_len = kept

    def sample_indices(self, batch_size: int | None) -> Array:
        self._catch_up()
        if batch_size is None or batch_size <= 0:
            return np.asarray(super().sample_indices(batch_size))
        if len(self) == 0:
            raise NotEnoughDataError("the buffer is empty")
        return self._draw(batch_size)

    def __getitem__(self, index: Any) -> Any:
        schema = self._slots.schema
        if schema is None:
            raise KeyError("obs")  # NumPy takes this for "not a sequence", as it does in Tianshou.
        indices = self._resolved(index)
        lazy = [name for name in schema if KEYS.get(name, name) not in DERIVED]
        stacked = [name for name in lazy if name in _STACKED and self.stack_num > 1]
        rows = self._slots.read(indices, [name for name in lazy if name not in stacked])
        if stacked:
            rows |= self._slots.read(self._stack(indices), stacked)
        if not self._save_obs_next:
            following = self._stack(self.next(indices))
            rows["next_obs"] = self._slots.read(following, ["obs"])["obs"]
        found = {KEYS.get(name, name): node for name, node in rows.items() if name != "_id"}
        found |= {key: np.asarray(self._meta[key][indices]) for key in self._slots.arrays}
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
        if not self._is_temporary:
            raise unkept(key, "path")
        if values.dtype.kind not in "biufc":
            raise UnsupportedError(f"{key} must be an array of numbers, not of {values.dtype}")
        if index is None and len(values) != self.maxsize:
            raise ArgumentError(f"without an index, {key} needs {self.maxsize} entries")
        indices = checked_indices(slice(None) if index is None else index, self.maxsize)
        if key in slots.arrays:
            slots.arrays[key][indices] = values
            return
        array = slots.new_array(values.shape[indices.ndim :], values.dtype)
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
        if key == "_meta" and "_slots" in self.__dict__ and not isinstance(value, Columns):
            refuse_rewrite()
        super().__setattr__(key, value)

    def __repr__(self) -> str:
        return type(self).__name__ + repr(self._meta).removeprefix(type(self._meta).__name__)

    @property
    def _rings(self) -> Sequence[Any]:
        """The stock buffers that keep each stream's cursor and episode statistics."""
        rings: Sequence[Any] = self.__dict__.get("buffers", [self])
        return rings

    def _add(self, batch: Any, streams: Any, is_batched: bool = True) -> tuple[Array, ...]:
        steps = tree_of(batch if isinstance(batch, Batch) else Batch(batch))
        if not is_batched:
            steps = rows_of(steps, np.newaxis)
        if not self._save_obs_next:
            steps.pop("obs_next", None)
        for key in steps.keys() & {"obs", "obs_next"} if self._save_only_last_obs else ():
            steps[key] = trees.transform(steps[key], _last_frame)
        rows = self._intake.rows(steps, len(streams), self._slots.schema)
        with self._writing():
            is_first = self._slots.starts_episode(stream_list(streams, len(self._rings)))
            marked = self._slots.marked(rows, is_first) | self._marks(len(streams))
            ids = self.mmbuf.add_batch(marked, streams=streams)
            serials, numbers = self.mmbuf.locate(ids)
            indices = self._slots.note(numbers, serials, rows)
            done, rings = self._slots.arrays["done"][indices], self._rings
            results = [
                rings[stream]._update_state_pre_add(reward, is_done)
                for stream, reward, is_done in zip(numbers, steps["rew"], done, strict=True)
            ]
            returns, lengths, starts = (np.array([each[n] for each in results]) for n in (1, 2, 3))
        return indices, returns, lengths, starts + numbers * self._slots.size

    def _extend(self, stream: int, span: range, read: Callable[[slice], Any]) -> None:
        """Append the steps that `read` gives for each piece of `span`."""
        if not span:
            return
        first = trees.walk(tree_of(read(slice(span.start, span.start + 1))))
        for slab in slabs(span.start, span.stop, sum(array.nbytes for _, array in first)):
            count, steps = slab.stop - slab.start, tree_of(read(slab))
            if not self._save_obs_next:
                steps.pop("obs_next", None)
            rows = self._intake.rows(steps, count, self._slots.schema)
            # Data sets may end an episode by `done` alone, and here that is derived.
            rows["truncated"] |= np.logical_and(steps["done"], ~rows["terminated"])
            with self._writing():
                is_first = self._slots.starts_episode(np.array([stream])) & (np.arange(count) == 0)
                marked = self._slots.marked(rows, is_first) | self._marks(count)
                ids = self.mmbuf.extend(marked, stream=stream)
                serials, streams = self.mmbuf.locate(ids)
                self._slots.note(streams, serials, rows)
                self._move_cursor(stream)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._catch_up()
        ends = self._slots.ends.copy()
        try:
            yield
        except BaseException:
            if (self.mmbuf.bounds()[1] != ends).any():  # A write that is cut short keeps some rows.
                self._follow()
            raise
        self._is_just_resumed = False
        self._sum_up()

    def _marks(self, count: int) -> Tree:
        """The library's keys for new rows."""
        return {}

    def _catch_up(self) -> None:
        if self._slots.is_behind():
            self._follow()

    def _follow(self, cursors: Sequence[int] | None = None) -> None:
        """Derive every counter from what the buffer holds."""
        self._slots.survey(cursors)
        for stream, ring in enumerate(self._rings):
            self._move_cursor(stream)
            ring._ep_return, ring._ep_len = self._slots.open_episode(stream)
            ring._ep_start_idx = (ring._insertion_idx - ring._ep_len) % ring.maxsize
        self._sum_up()

    def _move_cursor(self, stream: int) -> None:
        ring, slots = self._rings[stream], self._slots
        ring._size, ring._insertion_idx = int(slots.lengths[stream]), int(slots.cursors[stream])
        ring.last_index = np.array([(ring._insertion_idx - 1) % max(1, ring._size)])

    def _sum_up(self) -> None:
        """Bring what covers all rings up to date."""
        if self._slots.schema is not None and not self._meta.get_keys():
            self._show_columns()

    def _show_columns(self) -> None:
        size = self._slots.size
        self._meta = columns(self._slots, range(self.maxsize))
        for stream, ring in enumerate(self._rings):
            ring._meta = columns(self._slots, range(stream * size, (stream + 1) * size))
            ring._cuts = self._slots.cuts[stream * size : (stream + 1) * size]

    def _draw(self, count: int) -> Array:
        """To find full stacks, Tianshou lists every index. Rejection needs no such memory."""
        if self._sample_avail and self.stack_num > 1:
            lengths, found = self._slots.lengths, np.empty(0, np.int64)
            ends = lengths.cumsum()
            for _ in range(_REJECTION_ROUNDS):
                ranks = self._random_state.randint(ends[-1], size=max(count, 256))
                streams = np.searchsorted(ends, ranks, side="right")
                drawn = streams * self._slots.size + ranks - (ends - lengths)[streams]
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


def unkept(key: str, argument: str) -> UnsupportedError:
    return UnsupportedError(
        f"a folder cannot keep {key!r}, which set_array_at_key sets, so a resumed run would lack "
        f"it. Leave out {argument}=, and save the buffer with save_hdf5, which keeps it"
    )


def _last_frame(_: trees.Keys, stacks: Array) -> Array:
    if stacks.ndim < 2:
        raise SchemaError("save_only_last_obs needs observations with an axis of frames")
    return stacks[:, -1]
