"""Wrappers that record what a Gymnasium environment does into a buffer."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from .. import ReplayBuffer
from ..arguments import counted
from ..errors import ArgumentError
from .common import require_version

require_version("gymnasium", gymnasium.__version__, "1.1", "2")

from gymnasium.vector import AutoresetMode  # noqa: E402

__all__ = ["Record", "RecordVector"]


class Record(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds each step of `env` to a stream of `buffer`. Closing it leaves the buffer open."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], buffer: ReplayBuffer, *, stream: int = 0
    ) -> None:
        super().__init__(env)
        self._buffer, [self._stream] = buffer, _checked([stream], 1, buffer).tolist()
        self._obs: Any = None
        self._is_first = self._has_ended = self._autoresets = False
        while isinstance(env, gymnasium.Wrapper):
            self._autoresets |= isinstance(env, gymnasium.wrappers.Autoreset)
            env = env.env

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._is_first, self._has_ended = deepcopy(obs), True, False
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        _require_reset(self._obs)
        taken = deepcopy(action)  # Environments may clip it in place, and reuse their arrays.
        obs, reward, terminated, truncated, info = self.env.step(action)
        previous, is_first, only_resets = self._obs, self._is_first, self._has_ended
        self._obs, self._is_first = deepcopy(obs), only_resets
        self._has_ended = self._autoresets and bool(terminated or truncated)
        if not only_resets:  # Under `Autoreset`, the step after the end is no transition.
            self._buffer.add(
                _transition(previous, taken, reward, obs, terminated, truncated, is_first),
                stream=self._stream,
            )
        return obs, reward, terminated, truncated, info


class RecordVector(gymnasium.vector.VectorWrapper):
    """Adds each step of each environment to its own stream, in any autoreset mode.

    Environment `i` goes to `streams[i]`, which by default is `i`.
    """

    def __init__(
        self,
        env: gymnasium.vector.VectorEnv[Any, Any, Any],
        buffer: ReplayBuffer,
        *,
        streams: Sequence[int] | None = None,
    ) -> None:
        super().__init__(env)
        self._buffer, count = buffer, env.num_envs
        self._streams = _checked(range(count) if streams is None else streams, count, buffer)
        # Vector environments share one metadata dict with their class, so the last one made wins.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self._mode = AutoresetMode.NEXT_STEP if mode is None else AutoresetMode(mode)
        self._obs: Any = None
        self._is_first, self._has_ended = np.ones(count, bool), np.zeros(count, bool)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        which = (options or {}).get("reset_mask", slice(None))  # The call removes it.
        obs, info = self.env.reset(seed=seed, options=options)
        self._obs, self._is_first[which], self._has_ended[which] = deepcopy(obs), True, False
        return obs, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        _require_reset(self._obs)
        taken = deepcopy(actions)
        if isinstance(taken, tuple) and not isinstance(
            self.single_action_space, gymnasium.spaces.Tuple
        ):
            taken = list(taken)  # The buffer would take a tuple for nesting.
        info: Any
        obs, rewards, terminated, truncated, info = self.env.step(actions)
        ended, following = np.asarray(_array(terminated) | _array(truncated), bool), obs
        if self._mode == AutoresetMode.SAME_STEP and ended.any():
            following = _each(lambda leaf: _array(leaf).copy(), obs)
            for index in np.flatnonzero(ended).tolist():
                is_listed = isinstance(info, Sequence)  # as under `DictInfoToList`
                _put(
                    following,
                    index,
                    info[index]["final_obs"] if is_listed else info["final_obs"][index],
                )
        steps = _transition(
            self._obs, taken, rewards, following, terminated, truncated, self._is_first
        )
        kept = ~self._has_ended  # The step after the end only resets, and is no transition.
        self._obs, self._is_first = deepcopy(obs), self._has_ended | ended
        self._has_ended = ended & (self._mode != AutoresetMode.SAME_STEP)
        if not kept.all():
            steps = _each(lambda leaf: _array(leaf)[kept], steps)
        self._buffer.add_batch(steps, streams=self._streams[kept])
        return obs, rewards, terminated, truncated, info


def _transition(*values: Any) -> dict[str, Any]:
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "_first")
    return dict(zip(names, values, strict=True))


def _checked(streams: Sequence[int], count: int, buffer: ReplayBuffer) -> Any:
    if len(streams) != count or len(set(streams) & set(range(buffer.streams))) != count:
        raise ArgumentError(
            f"each environment needs its own stream, but for {counted(count, 'environment')} "
            f"{list(streams)} was given, and the buffer was made with streams={buffer.streams}"
        )
    return np.array(streams, np.int64)


def _require_reset(obs: Any) -> None:
    if obs is None:
        raise gymnasium.error.ResetNeeded("call reset() on the recording wrapper before step()")


def _array(value: Any) -> Any:
    return value.detach().cpu().numpy() if hasattr(value, "detach") else np.asarray(value)


def _each(change: Callable[[Any], Any], node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: _each(change, child) for key, child in node.items()}
    return (
        tuple(_each(change, child) for child in node) if isinstance(node, tuple) else change(node)
    )


def _put(batched: Any, index: int, one: Any) -> None:
    if isinstance(batched, dict | tuple):
        for key in batched if isinstance(batched, dict) else range(len(batched)):
            _put(batched[key], index, one[key])
    else:
        batched[index] = _array(one)
