"""Tianshou's replay buffers, on disk."""

from ._buffers import PrioritizedVectorReplayBuffer, ReplayBuffer, VectorReplayBuffer

__all__ = ["PrioritizedVectorReplayBuffer", "ReplayBuffer", "VectorReplayBuffer"]
