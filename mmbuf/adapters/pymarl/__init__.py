"""The episode buffers of PyMARL, pymarl2 and EPyMARL, on disk and without their padding."""

from ._buffers import PrioritizedReplayBuffer, ReplayBuffer

__all__ = ["PrioritizedReplayBuffer", "ReplayBuffer"]
