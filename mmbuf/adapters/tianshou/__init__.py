"""Tianshou's replay buffers, on disk."""

from tianshou import __version__ as _installed

from ..common import require_version as _require_version

_require_version("tianshou", _installed, "2.1", "3")

from ._buffers import PrioritizedVectorReplayBuffer, ReplayBuffer, VectorReplayBuffer  # noqa: E402

__all__ = ["PrioritizedVectorReplayBuffer", "ReplayBuffer", "VectorReplayBuffer"]
