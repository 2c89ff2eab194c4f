"""Meta-RL: an episode store for MAML, and PEARL's replay buffer. Each task is a stream."""

from ._maml import Episodes, EpisodeStore, Receipt
from ._pearl import MultiTaskReplayBuffer

__all__ = ["EpisodeStore", "Episodes", "MultiTaskReplayBuffer", "Receipt"]

# Pickles name a class's module, and they name only what is public.
EpisodeStore.__module__ = Episodes.__module__ = Receipt.__module__ = __name__
