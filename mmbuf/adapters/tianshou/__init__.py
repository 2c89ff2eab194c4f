"""Tianshou's replay buffers, on disk."""

from ..common import import_framework

import_framework("tianshou", "2.1", "3")

from ._buffers import PrioritizedVectorReplayBuffer, ReplayBuffer, VectorReplayBuffer  # noqa: E402

__all__ = ["PrioritizedVectorReplayBuffer", "ReplayBuffer", "VectorReplayBuffer"]
