"""A `replay_buffer_class` for Stable-Baselines3's off-policy algorithms."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device

from ..arguments import PathArgument, real_number, whole_number
from ._callers import model_running
from ._lazy import LazyArray
from ._slot_buffer.base import FIELDS, FLAGS, Array, SlotBuffer, has_ended

__all__ = ["ReplayBuffer"]


class ReplayBuffer(SlotBuffer, buffers.ReplayBuffer):  # type: ignore[misc]
    """Stands in for the plain, Dict and n-step buffers, and draws the same batches as they do.

    The folder `path` is created or resumed at first use; with none, it is temporary. A pickle is a
    snapshot of the rows. `memory` and the options after it are those of `mmbuf.ReplayBuffer`.
    `gamma` is by default that of the model that builds it.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        path: PathArgument | None = None,
        memory: int | str | None = "auto",
        frame_stack: int | Mapping[str, Any] | None = None,
        store_as: Any = None,
        compress: str | None = None,
    ) -> None:
        if gamma is None:  # The model passes its own only to the stock class.
            gamma = getattr(model_running("_setup_model"), "gamma", 0.99)
        self.n_steps = whole_number("n_steps", n_steps, 1)
        self.gamma = real_number("gamma", gamma, 1)
        super().__init__(  # It stops short of the original's, which allocates every slot.
            buffer_size,
            observation_space,
            action_space,
            get_device(device),
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            path,
            memory=memory,
            frame_stack=frame_stack,
            store_as=store_as,
            compress=compress,
        )

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """Draw transitions, as tensors on `device`, normalized if `env` is a `VecNormalize`."""
        return self._get_samples(self._draw(batch_size), env)

    def _get_samples(self, batch_inds: Array, env: Any = None) -> Any:
        envs, serials, newest = self._choose(batch_inds)
        if self.n_steps == 1:
            batch = self._take(serials, envs, FIELDS)
            batch["reward"] = self._normalize_reward(batch["reward"], env)
        else:
            batch = self._take_n_steps(serials, envs, newest, env)
        values = {
            "observations": self._normalize_obs(batch["obs"], env),
            "actions": batch["action"],
            "next_observations": self._normalize_obs(batch["next_obs"], env),
            "dones": batch["dones"],
            "rewards": batch["reward"],
            **({"discounts": batch["discounts"]} if self.n_steps > 1 else {}),
        }
        kind = DictReplayBufferSamples if isinstance(batch["obs"], dict) else ReplayBufferSamples
        return kind(**self._tensors(values))

    def _take_n_steps(self, serials: Array, envs: Array, newest: Array, env: Any) -> dict[str, Any]:
        """Not mmbuf's own n-step: each reward is normalized first, and the sum is in float32."""
        steps, newest = np.arange(self.n_steps), newest[:, np.newaxis]
        window = np.minimum(serials[:, np.newaxis] + steps, newest)
        ahead = self.mmbuf.take(window, stream=envs[:, np.newaxis], fields=["reward", *FLAGS])
        last = (has_ended(ahead) | (window == newest) | (steps == steps[-1])).argmax(axis=1)
        counts = last[:, np.newaxis] + 1
        terms = self._normalize_reward(ahead["reward"], env) * self.gamma ** steps.astype("f4")
        return {
            **self._take(serials, envs, ("obs", "action")),
            **self._take(serials + last, envs, ("next_obs", *FLAGS)),
            "reward": (terms * (steps < counts)).sum(axis=1, keepdims=True),
            "discounts": self.gamma ** counts.astype("f4"),
        }

    @property
    def dones(self) -> LazyArray:
        view = super().dones
        return _Dones(view, (self.pos - 1) % len(view)) if self.optimize_memory_usage else view


class _Dones(LazyArray):
    """Under `optimize_memory_usage`, `learn()` cuts the last episode short by writing to `dones`,
    because the original is about to overwrite that step's next observation. Here it is kept, and
    the reset that follows ends the episode by itself."""

    def __init__(self, view: LazyArray, newest: int) -> None:
        super().__init__(view.__getitem__, view.shape, view.dtype)
        self._newest = newest

    def __setitem__(self, key: Any, value: Any) -> None:
        if not (type(key) is int and key == self._newest and value is True):
            super().__setitem__(key, value)
