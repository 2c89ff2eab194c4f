"""DI-engine's `DequeBuffer`, on disk."""

from ._buffer import Buffer, SampleError
from ._priority import PriorityExperienceReplay

__all__ = ["Buffer", "PriorityExperienceReplay", "SampleError"]
