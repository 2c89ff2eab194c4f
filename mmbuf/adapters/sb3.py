"""A `replay_buffer_class` for Stable-Baselines3's off-policy algorithms."""

# ruff: noqa: E402
import stable_baselines3

from ._versions import require_version

require_version("stable-baselines3", stable_baselines3.__version__, "2.9", "3")

import errno
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device

from .. import open
from ..arguments import PathArgument, real_number, whole_number
from ..errors import ExistsError
from ._backing import holds_buffer
from ._callers import model_running
from ._lazy import LazyArray
from ._slot_buffer.base import FIELDS, FLAGS, Array, SlotBuffer, has_ended
from ._slot_buffer.history import newest_stretch

__all__ = ["ReplayBuffer"]


class ReplayBuffer(SlotBuffer, buffers.ReplayBuffer):  # type: ignore[misc]
    """Stands in for the plain, Dict and n-step buffers, and draws the same batches as they do.

    The folder `path` is created at first use; with none, it is temporary. Its rows are taken over
    by a loaded model whose run added the newest, or with `resume`. A pickle is a snapshot of the
    rows. `memory` and the options after it are those of `mmbuf.ReplayBuffer`. `n_steps` and `gamma`
    are by default those of the model that builds it.
    """

    _LOCAL = (*SlotBuffer._LOCAL, "_resets", "_is_loaded")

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
        n_steps: int | None = None,
        gamma: float | None = None,
        path: PathArgument | None = None,
        resume: bool = False,
        memory: int | str | None = "auto",
        frame_stack: int | Mapping[str, Any] | None = None,
        store_as: Any = None,
        compress: str | None = None,
    ) -> None:
        options: dict[str, Any] = {
            "handle_timeout_termination": handle_timeout_termination,
            "n_steps": n_steps,
            "gamma": gamma,
            "path": path,
            "resume": resume,
            "memory": memory,
            "frame_stack": frame_stack,
            "store_as": store_as,
            "compress": compress,
        }
        model = model_running("_setup_model")
        is_its_own = hasattr(model, "replay_buffer_kwargs") and model.replay_buffer is None
        # A model that an earlier release saved has no copy of its options.
        self._is_loaded = is_its_own and (
            hasattr(model, "_mmbuf_kwargs") or model.num_timesteps > 0
        )
        if is_its_own:
            options = _with_saved(model, options)
        n_steps, gamma = options.pop("n_steps"), options.pop("gamma")
        if n_steps is None:  # A model passes these two only to the stock class.
            n_steps = model.n_steps if is_its_own else 1
        if gamma is None:
            gamma = getattr(model, "gamma", 0.99)
        self.n_steps = whole_number("n_steps", n_steps, 1)
        self.gamma = real_number("gamma", gamma, 1)
        self._resets = _Resets(model)
        super().__init__(  # It stops short of the original's, which allocates every slot.
            buffer_size,
            observation_space,
            action_space,
            get_device(device),
            n_envs,
            optimize_memory_usage,
            **options,
        )

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Store one step of each environment."""
        if self._resets.has_happened():
            self._starts = True
        super().add(obs, next_obs, action, reward, done, infos)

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
        fields = ["reward", *FLAGS, "_first"]
        ahead = self.mmbuf.take(window, stream=envs[:, np.newaxis], fields=fields)
        stops = has_ended(ahead) | (window == newest) | (steps == steps[-1])
        stops[:, :-1] |= ahead["_first"][:, 1:]
        last = stops.argmax(axis=1)
        counts = last[:, np.newaxis] + 1
        terms = self._normalize_reward(ahead["reward"], env) * self.gamma ** steps.astype("f4")
        return {
            **self._take(serials, envs, ("obs", "action")),
            **self._take(serials + last, envs, ("next_obs", *FLAGS)),
            "reward": (terms * (steps < counts)).sum(axis=1, keepdims=True),
            "discounts": self.gamma ** counts.astype("f4"),
        }

    def _is_resuming(self) -> bool:
        return self._resume or (self._is_loaded and not self._is_overtaken())

    def _require_own_rows(self) -> None:
        if self._is_loaded and not self._resume and self._is_overtaken():
            why = (
                "another run has added to this folder than the one that saved this model. If that "
                "run resumed it and this one is to go on, load it with replay_buffer_kwargs="
                "{'resume': True}; if runs branch from it, give each a path of its own there, or "
                "drop the rows with replay_buffer.reset()"
            )
            raise ExistsError(errno.EEXIST, why, str(self._path))

    def _is_overtaken(self) -> bool:
        """A branch of a sweep, and a resume that died before it saved, leave the same folder."""
        if self._path is None or not holds_buffer(self._path):
            return False
        with open(self._path, memory=self._options["memory"]) as stored:
            newest = newest_stretch(stored) if len(stored) else None
        return newest not in (None, getattr(self._resets.model, "_mmbuf_stretch", None))

    def _note_stretch(self) -> None:
        if (model := self._resets.model) is not None:
            model._mmbuf_stretch = newest_stretch(self.mmbuf)

    def _succeed(self, model: Any) -> Any:
        replaced, self._resets = super()._succeed(model), _Resets(model)
        self._is_loaded = False
        if isinstance(replaced, ReplayBuffer):
            if replaced.n_steps > 1 or "n_steps" in model.replay_buffer_kwargs:
                self.n_steps, self.gamma = replaced.n_steps, replaced.gamma
            if "handle_timeout_termination" in model.replay_buffer_kwargs:
                self.handle_timeout_termination = replaced.handle_timeout_termination
        return replaced

    @property
    def dones(self) -> LazyArray:
        view = super().dones
        return _Dones(view, (self.pos - 1) % len(view)) if self.optimize_memory_usage else view


def _with_saved(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """`load` replaces `replay_buffer_kwargs` whole, so the model is saved with a second copy.

    Neither has `resume`, which would otherwise hold for every run that branches from the save.
    """
    saved, given = getattr(model, "_mmbuf_kwargs", {}), model.replay_buffer_kwargs
    kept = {name: saved[name] for name in options if name in saved and name not in given}
    lasting = {name: value for name, value in (given | kept).items() if name != "resume"}
    model.replay_buffer_kwargs = model._mmbuf_kwargs = lasting
    return options | kept


class _Resets:
    """`learn` tells the buffer nothing when it resets the environments, and their observations may
    be just those at which they stopped. But it then makes the model a new array of starts."""

    def __init__(self, model: Any) -> None:
        self._model = model and weakref.ref(model)  # A cycle would keep the folder in use.
        self._starts: Any = None

    @property
    def model(self) -> Any:
        return self._model and self._model()

    def has_happened(self) -> bool:
        """Since the last call."""
        before = self._starts
        self._starts = getattr(self.model, "_last_episode_starts", None)
        return self._starts is not before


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
