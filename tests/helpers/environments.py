"""A Gymnasium environment that plays a known rollout, for other libraries' loops to drive."""

import gymnasium
import numpy as np
from gymnasium import spaces

from helpers.rollouts import cut, rollout
from mmbuf.fields import trees

BOX = spaces.Box(-np.inf, np.inf, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (32, 40, 3), np.uint8)


def as_dict(obs):
    return {"arm": obs, "mode": obs[:, 0].astype(np.int64)}


def as_image(obs):
    """Smooth, so that JPEG keeps it nearly, and unlike along each axis."""
    down, across, channel = np.indices(IMAGE.shape)
    return ((obs[:, 0] % 128)[:, None, None, None] + down + 2 * across + channel).astype(np.uint8)


def as_nested(obs):
    words = np.array([f"步{value:.0f}" for value in obs[:, 0]])
    return {"parts": (obs, as_image(obs)), "word": words}


SPACES = {
    np.asarray: BOX,
    as_dict: spaces.Dict(arm=BOX, mode=spaces.Discrete(1000)),
    as_image: IMAGE,
    as_nested: spaces.Dict(parts=spaces.Tuple([BOX, IMAGE]), word=spaces.Text(9)),
}


class Scripted(gymnasium.Env):
    """Episodes end in a termination, a truncation, or both, whatever the actions are.

    Step 30 is within an episode. `start` makes the values differ from another environment's.
    """

    def __init__(self, start, view=np.asarray, is_continuous=False):
        self.observation_space = SPACES[view]
        self.action_space = spaces.Box(-2, 2, (1,)) if is_continuous else spaces.Discrete(5)
        self.action_space.seed(start)
        self.actions = []
        self.script = rollout((5, 1, 3, 8 + start // 100, 2, 4) * 3, start)
        terminations = np.flatnonzero(self.script["terminated"])
        self.script["truncated"][terminations[::2]] = True
        self.script |= {name: view(self.script[name]) for name in ("obs", "next_obs")}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._upcoming()["obs"], {}

    def step(self, action):
        row = self._upcoming()
        self.actions.append(np.array(action))
        ends = bool(row["terminated"]), bool(row["truncated"])
        return row["next_obs"], float(row["reward"]), *ends, {}

    def rollout(self):
        """The steps that have been taken."""
        return cut(self.script, 0, len(self.actions)) | {"action": np.array(self.actions)}

    def play(self, steps):
        for _ in range(steps):
            self.step(self.action_space.sample())
        return self.rollout()

    def _upcoming(self):
        return trees.transform(self.script, lambda _, array: array[len(self.actions)].copy())
