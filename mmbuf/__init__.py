"""A replay buffer for reinforcement learning that lives on disk, in bounded memory."""

from . import errors
from .buffer import ReplayBuffer, open
from .errors import Error

__version__ = "0.1.0"

__all__ = ["Error", "ReplayBuffer", "errors", "open"]
