"""A replay buffer for reinforcement learning that lives on disk, in bounded memory."""

from . import errors
from .archives.conversions import convert, export_hdf5, import_archive
from .archives.native.checkpoints.writer import checkpoint
from .buffer import ReplayBuffer, open
from .dataset import Dataset
from .errors import Error

__version__ = "0.1.0"

__all__ = [
    "Dataset",
    "Error",
    "ReplayBuffer",
    "checkpoint",
    "convert",
    "errors",
    "export_hdf5",
    "import_archive",
    "open",
]
