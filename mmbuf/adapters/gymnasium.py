"""Wrappers that record what a Gymnasium environment does into a buffer."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any, SupportsFloat, cast

import numpy as np

from .. import ReplayBuffer
from ..arguments import counted, field_names
from ..errors import ArgumentError, SchemaError
from .common import import_framework, to_array, trees

import_framework("gymnasium", "1.1", "2")

import gymnasium  # noqa: E402
from gymnasium.vector import AutoresetMode  # noqa: E402

__all__ = ["Record", "RecordVector"]


class Record(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds each step of `env` to a stream of `buffer`. Closing it leaves the buffer open.

    `info` lists the keys of each step's info to keep, or maps them to values for where they lack.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        buffer: ReplayBuffer,
        *,
        stream: int = 0,
        info: Iterable[str] = (),
    ) -> None:
        super().__init__(env)
        self._buffer, self._defaults = buffer, _defaults(info)
        self._stream = int(_checked_streams([stream], 1, buffer)[0])
        self._obs: Any = None
        self._is_first = self._resets_next = self._autoresets = False
        while isinstance(env, gymnasium.Wrapper):
            self._autoresets |= isinstance(env, gymnasium.wrappers.Autoreset)
            env = env.env

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs = deepcopy(obs)
        self._is_first, self._resets_next = True, False
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        _require_reset(self._obs)
        taken = deepcopy(action)  # Environments may clip it in place, and reuse their arrays.
        obs, reward, terminated, truncated, info = self.env.step(action)
        step = {
            "obs": self._obs,
            "action": taken,
            "reward": reward,
            "next_obs": obs,
            "terminated": terminated,
            "truncated": truncated,
            "_first": self._is_first,
        }
        was_reset = self._resets_next  # Under `Autoreset`, the step after the end is no transition.
        self._obs, self._is_first = deepcopy(obs), was_reset
        self._resets_next = self._autoresets and bool(terminated or truncated)
        if not was_reset:
            if self._defaults:
                step["info"] = _kept(info, self._defaults)
            self._buffer.add(step, stream=self._stream)
        return obs, reward, terminated, truncated, info


class RecordVector(gymnasium.vector.VectorWrapper):
    """Adds each step of each environment to its own stream, in any autoreset mode.

    Environment `i` goes to `streams[i]`, which by default is `i`. `info` is as for `Record`.
    """

    def __init__(
        self,
        env: gymnasium.vector.VectorEnv[Any, Any, Any],
        buffer: ReplayBuffer,
        *,
        streams: Sequence[int] | None = None,
        info: Iterable[str] = (),
    ) -> None:
        super().__init__(env)
        self._buffer, self._defaults, count = buffer, _defaults(info), env.num_envs
        self._streams = _checked_streams(
            range(count) if streams is None else streams, count, buffer
        )
        # Vector environments share one metadata dict with their class, so the last one made wins.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self._mode = AutoresetMode.NEXT_STEP if mode is None else AutoresetMode(mode)
        self._obs: Any = None
        self._is_first, self._resets_next = np.ones(count, bool), np.zeros(count, bool)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        which = (options or {}).get("reset_mask", slice(None))  # The call removes it.
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs = deepcopy(obs)
        self._is_first[which], self._resets_next[which] = True, False
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        _require_reset(self._obs)
        taken = deepcopy(actions)
        is_nested = isinstance(self.single_action_space, gymnasium.spaces.Tuple)
        if isinstance(taken, tuple) and not is_nested:
            taken = list(taken)  # The buffer would take a tuple for nesting.
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        ended = np.logical_or(to_array(terminated, "terminated"), to_array(truncated, "truncated"))
        is_same_step = self._mode == AutoresetMode.SAME_STEP
        steps = {
            "obs": self._obs,
            "action": taken,
            "reward": rewards,
            "next_obs": _with_final(obs, ended, info) if is_same_step and ended.any() else obs,
            "terminated": terminated,
            "truncated": truncated,
            "_first": self._is_first,
        }
        was_reset = self._resets_next  # The step after the end only resets, and is no transition.
        self._obs, self._is_first = deepcopy(obs), was_reset | ended
        self._resets_next = ended & (not is_same_step)
        if was_reset.any():
            steps = trees.rows_of(_as_arrays(steps, "step"), ~was_reset)
        if self._defaults:
            own = (
                _info_of(info, env, is_same_step and ended[env])
                for env in np.flatnonzero(~was_reset)
            )
            kept = [_kept(each, self._defaults) for each in own]
            steps["info"] = _listed(kept)
        if not was_reset.all():
            self._buffer.add_batch(steps, streams=self._streams[~was_reset])
        return obs, rewards, terminated, truncated, info


def _checked_streams(streams: Sequence[int], count: int, buffer: ReplayBuffer) -> Any:
    if len(streams) != count or len(set(streams) & set(range(buffer.streams))) != count:
        raise ArgumentError(
            f"each environment needs its own stream, but for {counted(count, 'environment')} "
            f"{list(streams)} was given, and the buffer was made with streams={buffer.streams}"
        )
    return np.array(streams, np.int64)


def _defaults(keys: Iterable[str]) -> dict[str, Any]:
    return dict(keys) if isinstance(keys, Mapping) else dict.fromkeys(field_names(keys, "info"))


def _kept(info: Mapping[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    kept = {key: _found(info, key, default) for key, default in defaults.items()}
    if lacking := [key for key, value in kept.items() if value is None]:
        raise SchemaError(
            f"this step's info has no {lacking[0]!r}; give a value for such steps, as in "
            f"info={{{lacking[0]!r}: 0.0}}"
        )
    return kept


def _found(info: Any, key: str, default: Any) -> Any:
    """A key may be a path, as a field's name may."""
    for part in [key] if key in info else str(key).split("/"):
        if not isinstance(info, Mapping) or part not in info:
            return default
        info = info[part]
    return info


def _listed(values: list[Any]) -> Any:
    """Dicts that are alike, as one with a list for each leaf."""
    if values and isinstance(values[0], Mapping):
        return {key: _listed([each[key] for each in values]) for key in values[0]}
    return values


def _info_of(info: Any, env: Any, is_final: bool) -> Mapping[str, Any]:
    """A vector's info has an array for each key, and under `_key`, which environments gave it."""
    if isinstance(info, Sequence):
        return cast(Mapping[str, Any], info[env]["final_info"] if is_final else info[env])
    info = info.get("final_info", {}) if is_final else info
    given = [key for key in info if f"_{key}" not in info or info[f"_{key}"][env]]
    return {
        key: _info_of(info[key], env, False) if isinstance(info[key], Mapping) else info[key][env]
        for key in given
        if not (key.startswith("_") and key[1:] in info)
    }


def _require_reset(obs: Any) -> None:
    if obs is None:
        raise gymnasium.error.ResetNeeded("call reset() on the recording wrapper before step()")


def _with_final(obs: Any, ended: Any, info: Any) -> Any:
    """Where an episode has ended, `obs` is already of the next, and `info` has its last."""
    following = deepcopy(_as_arrays(obs, "obs"))
    is_listed = isinstance(info, Sequence)  # as under `DictInfoToList`
    for env in np.flatnonzero(ended).tolist():
        final = info[env]["final_obs"] if is_listed else info["final_obs"][env]
        for keys, array in trees.walk(following):
            array[env] = to_array(reduce(getitem, keys, final), "final_obs")
    return following


def _as_arrays(node: Any, name: str) -> Any:
    """In plain dicts and tuples, though an environment may give other mappings."""
    if isinstance(node, Mapping):
        return {key: _as_arrays(child, key) for key, child in node.items()}
    if isinstance(node, tuple):
        return tuple(_as_arrays(child, name) for child in node)
    return to_array(node, name)
