"""Samplers that leave the choice of rows to mmbuf, and so keep nothing for each row.

They derive from TorchRL's, because its replay buffers and trainers ask for those types. New pickles
name them by the package. Those of format 1 name this module, so it must keep its name.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import unravel_key
from torchrl.data.replay_buffers import samplers

from ... import ReplayBuffer
from ...arguments import PathArgument, absolute, real_number, whole_number
from ...errors import ArgumentError, NotEnoughDataError, UnsupportedError, disk_errors
from ..common import column, write_durably
from ._fields import Key
from ._owners import OwnSampler, refuse_options
from ._storage import TRAJECTORY_KEYS, Storage

_Drawn = dict[str, Any]  # arrays with an entry for each row or slice

_PACKAGE = "mmbuf.adapters.torchrl"
_FILE_NAME = "mmbuf_sampler.json"
_MOST_DOUBLINGS = 10
_INSPECTED_ROWS, _FEW_JUMPS = 64, 4
_END_KEYS = [("next", flag) for flag in ("done", "terminated", "truncated")]
_SLICE_OPTIONS = {
    "strict_length",
    "truncated_key",
    "init_key",
    "output_layout",
    "slice_end_key",
    "time_dim_name",
    "cache_values",
}
# Episodes are marked as rows are written, by all of these keys.
_BOUNDARY_KEYS = {
    "traj_key": (None, ("collector", "traj_ids"), "episode"),
    "end_key": (None, ("next", "done")),
}


class PrioritizedSampler(OwnSampler, samplers.PrioritizedSampler):  # type: ignore[misc]
    """Draws in proportion to `(priority + eps) ** alpha`. The storage keeps the priorities."""

    __module__ = _PACKAGE
    _alpha: float

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        *,
        reduction: str = "max",
        max_priority_within_buffer: bool = False,
        **others: Any,
    ) -> None:
        refuse_options(
            self, others, [samplers.PrioritizedSampler], "priorities are float32, and on disk"
        )
        self._max_capacity, self._alpha = max_capacity, real_number("alpha", alpha)
        self._beta, self._eps = real_number("beta", beta), real_number("eps", eps)
        self.reduction, self._max_priority_within_buffer = reduction, max_priority_within_buffer
        self._greatest: float | None = None

    @property
    def alpha(self) -> float:
        return self._alpha

    @alpha.setter
    def alpha(self, value: float) -> None:
        if value != self._alpha:
            raise UnsupportedError("alpha is fixed when the buffer is created; only beta changes")

    @property
    def device(self) -> Any:
        return torch.device("cpu")

    @property
    def default_priority(self) -> float:
        return 1.0 if self._greatest is None else self._greatest

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        buffer = _buffer(storage, self)
        drawn = _draw_in_ring(
            storage, batch_size, lambda n: buffer.sample(n, beta=self.beta, fields=["_id"])
        )
        index = torch.from_numpy(drawn["slots"]), torch.from_numpy(drawn["streams"])
        weights = torch.from_numpy(drawn["_weight"]).float()
        return index if storage.ndim > 1 else index[0], {"priority_weight": weights}

    def update_priority(self, index: Any, priority: Any, *, storage: Storage | None = None) -> None:
        """With `ndim=2`, `index` has a last axis of two. Slots of -1 are ignored."""
        ids, is_named = _field_at(storage, self, index, "_id")
        values = torch.as_tensor(priority).detach().cpu().double().numpy().ravel()
        if values.size not in (1, is_named.size):
            raise ArgumentError(f"there are {values.size} priorities for {is_named.size} rows")
        values = np.broadcast_to(values, is_named.shape)[is_named]
        if values.size:
            _buffer(storage, self).update_priorities(ids, values + self._eps)
            self._greatest = max(self._greatest or 0, float(values.max()))

    def mark_update(self, index: Any, *, storage: Storage | None = None) -> None:
        """mmbuf gives new rows the greatest priority held, and TorchRL the greatest seen."""
        is_within = self._max_priority_within_buffer
        if self._greatest is None or is_within:
            given, _ = _field_at(storage, self, index, "_priority")
            self._greatest = max(float(given.max(initial=0)) - self._eps, 0 if is_within else 1)
        if not is_within:
            self.update_priority(index, self._greatest, storage=storage)

    def add(self, index: Any) -> None:
        pass

    def extend(self, index: Any) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {"beta": float(self._beta), "eps": self._eps, "greatest": self._greatest}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "greatest" not in state_dict:
            raise UnsupportedError("this state is another sampler's; use the one that saved it")
        self._beta, self._eps = state_dict["beta"], state_dict["eps"]
        self._greatest = state_dict["greatest"]

    def dumps(self, path: PathArgument) -> None:
        folder = absolute(path)
        with disk_errors(folder):
            folder.mkdir(exist_ok=True)
            text = json.dumps(self.state_dict())
            write_durably(folder / _FILE_NAME, folder / f"{_FILE_NAME}.draft", text.encode())

    def loads(self, path: PathArgument) -> None:
        file = absolute(path) / _FILE_NAME
        with disk_errors(file):
            self.load_state_dict(json.loads(file.read_text()))

    def __getstate__(self) -> Any:
        return samplers.Sampler.__getstate__(self)

    def _empty(self) -> None:
        self._greatest = None


class SliceSampler(OwnSampler, samplers.SliceSampler):  # type: ignore[misc]
    """Draws uniformly from all the runs of consecutive steps that lie within one trajectory."""

    __module__ = _PACKAGE

    def __init__(
        self, *, num_slices: int | None = None, slice_len: int | None = None, **options: Any
    ) -> None:
        name = type(self).__name__
        for option, usual in _BOUNDARY_KEYS.items():
            key = options.pop(option, None)
            if (key and unravel_key(key)) not in usual:
                raise UnsupportedError(f"{name} takes {option} only as one of {usual}; rename it")
        others = {option: options.pop(option) for option in options.keys() - _SLICE_OPTIONS}
        originals = samplers.SliceSampler, samplers.PrioritizedSliceSampler
        refuse_options(self, others, originals, "leave that out, or use mmbuf's sample_sequences")
        if (num_slices is None) == (slice_len is None):
            raise ArgumentError("give either num_slices or slice_len")
        count = "num_slices" if slice_len is None else "slice_len"
        options[count] = whole_number(count, num_slices or slice_len, 1)
        samplers.SliceSampler.__init__(self, **options)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        length, count = self._adjusted_batch_size(batch_size * (self._batch_size_multiplier or 1))
        drawn = self._draw_slices(storage, count, length)
        lengths, mask = drawn["_mask"].sum(1), torch.from_numpy(drawn["_mask"])
        # Padding repeats the last step, as in TorchRL.
        steps = np.minimum(np.arange(length), lengths[:, np.newaxis] - 1)
        slots = (drawn["slots"][:, np.newaxis] + steps) % storage._ring().size
        places = np.broadcast_arrays(slots, drawn["streams"][:, np.newaxis])[: storage.ndim]
        index = torch.from_numpy(np.stack(places, -1))
        is_padded = self.output_layout != "flat"
        is_masked = is_padded and not self.strict_length
        index, info = self._finalize_index(
            index=index.flatten(0, 1) if is_padded else index[mask],
            num_slices=count,
            seq_length=length if self.strict_length else torch.from_numpy(lengths),
            target_seq_length=length if is_masked else None,
            mask_flat=mask.flatten() if is_masked else None,
            storage=_FlagReader(storage, self.truncated_key, self.init_key),
        )
        if "_weight" in drawn:
            weights = torch.from_numpy(drawn["_weight"]).float()[:, None].expand(mask.shape)
            info["priority_weight"] = weights.contiguous() if is_padded else weights[mask]
        return index, info

    def _sampleable_count(self, storage: Storage, batch_size: int) -> int:
        """Callers ask only whether it is positive."""
        try:
            return len(
                self._draw_slices(storage, 1, self._adjusted_batch_size(batch_size)[0])["slots"]
            )
        except NotEnoughDataError:
            return 0

    def _draw_slices(self, storage: Storage, count: int, length: int) -> _Drawn:
        buffer, pad = _buffer(storage, self), not self.strict_length
        if self._alpha is None and buffer.alpha is not None:
            raise UnsupportedError("this buffer draws by priority; use PrioritizedSliceSampler")
        if length > 1:
            _require_consecutive_steps(storage)

        def windows(n: int) -> _Drawn:
            beta = 0 if self._alpha is None else self.beta
            batch = buffer.sample_sequences(n, length, pad=pad, beta=beta, fields=["_first"])
            ids = batch.pop("_id")[:, 0]
            mask = batch.setdefault("_mask", np.ones((n, length), bool))
            # A slice is short only where it is all that is held of its trajectory.
            serials, streams = buffer.locate(ids)
            is_start = batch.pop("_first")[:, 0] | (serials == buffer.bounds()[0][streams])
            # The others get no id, and so are drawn again.
            return {**batch, "_id": np.where(mask[:, -1] | is_start, ids, -1)}

        return _draw_in_ring(storage, count, windows)


class PrioritizedSliceSampler(PrioritizedSampler, SliceSampler):
    """Draws slices by the priority of their first step."""

    __module__ = _PACKAGE

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        *,
        reduction: str = "max",
        max_priority_within_buffer: bool = False,
        **options: Any,
    ) -> None:
        within = max_priority_within_buffer
        super().__init__(
            max_capacity, alpha, beta, eps, reduction=reduction, max_priority_within_buffer=within
        )
        SliceSampler.__init__(self, **options)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Any, dict[str, Any]]:
        return SliceSampler.sample(self, storage, batch_size)


class _FlagReader:
    """Stands in for the storage while TorchRL marks the slices, so that no frame is read twice."""

    def __init__(self, storage: Storage, truncated_key: Any, init_key: Any) -> None:
        branch = _as_key(truncated_key)[:-1]
        self._source = storage
        self._keys = [(*branch, "done"), (*branch, "terminated"), _as_key(init_key)]

    def __getitem__(self, index: Any) -> Any:
        return self._source._read(index, self._keys)


def _as_key(key: str | Key | None) -> Key:
    return (key,) if isinstance(key, str) else key or ()


def _buffer(storage: Any, sampler: OwnSampler) -> ReplayBuffer:
    if not isinstance(storage, Storage):
        raise UnsupportedError(
            f"mmbuf's {type(sampler).__name__} needs mmbuf's Storage, "
            f"not {type(storage).__name__}; use TorchRL's sampler with that"
        )
    storage._require_alpha(sampler._alpha)
    return storage.mmbuf


def _require_consecutive_steps(storage: Storage) -> None:
    """A jump in observations ends a trajectory. Where most steps jump, TorchRL would see none."""
    ring = storage._ring()
    slots = np.arange(ring.cursor - min(ring.held, _INSPECTED_ROWS), ring.cursor) % ring.size
    if len(slots) <= _FEW_JUMPS:
        return
    is_start = column(storage.mmbuf, "_first", ring.serials(slots[1:]))
    if is_start.sum() <= _FEW_JUMPS:
        return
    keys = [*TRAJECTORY_KEYS, *_END_KEYS]
    newest = storage._read((slots, 0)[: storage.ndim], keys)
    goes_on = np.ones_like(is_start)  # as TorchRL would see it
    for key in keys:
        if key in newest:
            rows = newest[key].reshape(len(slots), -1)
            ends = rows[:-1].bool() if key in _END_KEYS else rows[1:] != rows[:-1]
            goes_on &= ~ends.any(-1).numpy()
    if (is_start & goes_on).sum() > max(_FEW_JUMPS, goes_on.sum() / 2):
        raise UnsupportedError(
            'slices need steps whose observation is the one under "next" in the step before, and '
            "most of the newest differ. Store the steps before MultiStep shifts them; if the "
            'policy rewrites a state, name what the environment gives "observation" or "pixels"'
        )


def _draw_in_ring(storage: Storage, count: int, draw: Callable[[int], _Drawn]) -> _Drawn:
    """`count` draws with their "slots" and "streams". Those that have no slot are made again."""
    rounds, found = [], 0
    for doublings in range(_MOST_DOUBLINGS):
        drawn = draw(count << doublings)
        serials, streams = storage.mmbuf.locate(drawn["_id"])
        slots = np.where(serials < 0, -1, storage._ring().slots(serials, streams))
        drawn.update(slots=slots, streams=streams)
        is_kept = slots >= 0
        rounds.append({name: array[is_kept] for name, array in drawn.items()})
        found += int(is_kept.sum())
        if found >= count:
            return {name: np.concatenate([each[name] for each in rounds])[:count] for name in drawn}
    raise NotEnoughDataError("too few of the rows held can be drawn")


def _field_at(storage: Any, sampler: OwnSampler, index: Any, field: str) -> tuple[Any, Any]:
    """A field of the rows at `index`, and which of its entries name a row."""
    buffer, ring = _buffer(storage, sampler), storage._ring()
    index = torch.stack(index, -1) if isinstance(index, tuple) else torch.as_tensor(index)
    if storage.ndim > 1 and (index.ndim < 2 or index.shape[-1] != 2):
        raise ArgumentError("with ndim=2, an index is a list of [slot, environment] pairs")
    places = index.cpu().numpy().reshape(-1, storage.ndim)
    is_named = places[:, 0] >= 0
    slots, streams = storage._locate(tuple(places[is_named].T), ring)
    batch = buffer.take(ring.serials(slots, streams), stream=streams, fields=[field])
    return batch[field], is_named
