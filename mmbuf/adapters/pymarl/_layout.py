"""From PyMARL's padded tensors to rows, and back.

Each row carries its episode's number, and the last one of an episode is `done`. So the rows are
their own index, and an episode that a crash cut short is never found.
"""

from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ...errors import ArgumentError, SchemaError, UnsupportedError
from ..common import plain_roles, rows_of

Rows = dict[str, Any]

EPISODE, STEP = "pymarl/episode", "pymarl/step"
# mmbuf would end an episode at these, one row before PyMARL's last.
_END_FLAGS = ("terminated", "truncated", "done")


class Layout:
    """How the episodes of one scheme are stored."""

    def __init__(
        self,
        scheme: Mapping[str, Any],
        groups: Mapping[str, int],
        preprocess: Mapping[str, Any],
        max_seq_length: int,
    ) -> None:
        self.scheme = _completed(scheme, preprocess)
        self._preprocess, self._max_seq_length = preprocess, max_seq_length
        self._fields = {key: _field(key, entry, groups) for key, entry in self.scheme.items()}
        self._constants = {key for key, entry in self.scheme.items() if entry.get("episode_const")}
        self.schema = _stored(self._fields, "int64", "int32", "bool")
        # A `next_obs` in the scheme need not be the following row's `obs`, nor have its shape.
        self.roles = {
            role: None if role.startswith("next_") else name
            for role, name in plain_roles(self.schema).items()
        }

    def episodes(self, batch: Any) -> list[Rows]:
        """The scheme's fields of each episode, less the rows of zeros at its end."""
        arrays = self._arrays_of(batch)
        lengths = _lengths([arrays[key] for key in arrays if key not in self._constants])
        if (longest := lengths.max(initial=0)) > self._max_seq_length:
            raise ArgumentError(
                f"an episode has {longest} rows, but max_seq_length is {self._max_seq_length}"
            )
        return [rows_of(arrays, np.s_[index, :length]) for index, length in enumerate(lengths)]

    def data(self, episodes: Iterable[Rows], count: int, device: Any) -> SimpleNamespace:
        """The `data` of an `EpisodeBatch`, from the stored rows of `count` episodes."""
        steps = self._max_seq_length
        arrays = {
            key: np.zeros((count, *(() if key in self._constants else (steps,)), *shape), dtype)
            for key, (shape, dtype) in self._fields.items()
        }
        for index, rows in enumerate(episodes):
            for key, array in arrays.items():
                values = rows["pymarl"][key] if key in _END_FLAGS else rows[key]
                if key in self._constants:
                    array[index] = values[0]
                else:
                    array[index, : len(values)] = values
        data = SimpleNamespace(transition_data={}, episode_data={})
        for key, array in arrays.items():
            part = data.episode_data if key in self._constants else data.transition_data
            part[key] = torch.from_numpy(array).to(device)
        return data

    def _arrays_of(self, batch: Any) -> dict[str, Any]:
        """Each field as [episode, time, ...], in main memory."""
        tensors = batch.data.transition_data | batch.data.episode_data
        for key, (derived, transforms) in self._preprocess.items():
            if derived not in tensors and key in tensors:
                tensors[derived] = _derived(tensors, key, transforms, key in self._constants)
        if tensors.keys() != self._fields.keys():
            raise SchemaError(f"the batch has {list(tensors)}, but the scheme {list(self._fields)}")
        arrays, lead = {}, tuple(tensors["filled"].shape[:2])
        for key, (shape, _) in self._fields.items():
            array = tensors[key].detach().cpu().numpy()
            wanted = (*lead[: 1 if key in self._constants else 2], *shape)
            if array.shape != wanted:
                raise SchemaError(f"field {key!r} must have shape {wanted}, not {array.shape}")
            if key in self._constants:
                array = np.broadcast_to(array[:, np.newaxis], lead + shape)
            arrays[key] = array
        return arrays


def numbered(episode: Rows, number: int) -> Rows:
    """The rows to store for one of `Layout.episodes`."""
    steps = np.arange(len(episode["filled"]))
    rows = _stored(episode, np.full(len(steps), number), steps, steps == steps[-1])
    return rows | {"_first": steps == 0}


def described(schema: Mapping[str, Any]) -> dict[str, Any]:
    """A stored schema in the scheme's terms, for an error to name what differs."""
    own = schema.get("pymarl", {})
    fields = {key: schema[key] for key in schema if key not in ("pymarl", *_END_FLAGS)}
    fields |= {key: own[key] for key in own if key in _END_FLAGS}
    encodings = {f"scheme[{key!r}]": form for key, form in fields.items()}
    return {"scheme": sorted(fields) or None, **encodings}


def _completed(scheme: Mapping[str, Any], preprocess: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the scheme, with the derived fields and `filled`."""
    if reserved := {"filled", "pymarl"} & scheme.keys():
        raise SchemaError(f"the scheme may not have a field named {min(reserved)!r}")
    completed = dict(scheme)
    for key, (derived, transforms) in preprocess.items():
        if key not in scheme:
            raise SchemaError(f"preprocess names {key!r}, which the scheme lacks")
        vshape, dtype = scheme[key].get("vshape"), scheme[key].get("dtype", torch.float32)
        for transform in transforms:
            vshape, dtype = transform.infer_output_info(vshape, dtype)
        kept = {
            name: scheme[key][name] for name in ("group", "episode_const") if name in scheme[key]
        }
        completed[derived] = {"vshape": vshape, "dtype": dtype, **kept}
    return completed | {"filled": {"vshape": (1,), "dtype": torch.long}}


def _field(key: str, entry: Mapping[str, Any], groups: Mapping[str, int]) -> tuple[Any, Any]:
    group, dtype = entry.get("group"), entry.get("dtype", torch.float32)
    if "vshape" not in entry or (group and group not in groups):
        raise SchemaError(f"field {key!r} needs a vshape, and any group must be in groups")
    shape = tuple(np.atleast_1d(entry["vshape"]).tolist())
    try:
        dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        raise UnsupportedError(f"field {key!r} is {dtype}; use a dtype that NumPy has") from None
    return ((groups[group], *shape) if group else shape), dtype


def _stored(fields: Mapping[str, Any], episode: Any, step: Any, done: Any) -> dict[str, Any]:
    """The scheme's fields, or their values, as mmbuf holds them."""
    flags = {key: value for key, value in fields.items() if key in _END_FLAGS}
    others = {key: value for key, value in fields.items() if key not in _END_FLAGS}
    return others | {"done": done, "pymarl": {"episode": episode, "step": step, **flags}}


def _derived(tensors: Mapping[str, Any], key: str, transforms: Any, is_constant: bool) -> Any:
    value = tensors[key]
    for transform in transforms:
        value = transform.transform(value)
    if not is_constant:
        value = value.clone()
        value[tensors["filled"][..., 0] == 0] = 0
    return value


def _lengths(arrays: list[Any]) -> Any:
    """Up to each episode's last row that has any bit set, so that trimming loses nothing."""
    is_used = np.zeros(arrays[0].shape[:2], bool)
    for array in arrays:
        bits = np.ascontiguousarray(array)[..., np.newaxis].view(np.uint8)
        is_used |= bits.max(axis=tuple(range(2, bits.ndim)), initial=0) > 0
    return (is_used * np.arange(1, is_used.shape[1] + 1)).max(axis=1, initial=1)
