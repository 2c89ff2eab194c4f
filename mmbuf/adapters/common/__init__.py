"""What every adapter is made of. `docs/adapters/writing.md` builds one from it.

It is the only part of the adapters that imports mmbuf's internals, and it imports no framework.
"""

from ...fields.trees import rows_of
from ...fields.values import to_array, to_tensor
from ...storage.files.temporary import scratch_folder
from ...storage.system import write_durably
from .arrays import LazyArray, checked_indices, refuse_rewrite
from .columns import at, chunks, column, greatest_priority, search
from .folder import Folder, FolderOwner
from .frameworks import import_framework, require_version
from .ring import Ring
from .roles import give_roles, plain_roles, roles_of
from .saves import EmbeddedFile, Save
from .settings import Settings, require_same

__all__ = [
    "EmbeddedFile",
    "Folder",
    "FolderOwner",
    "LazyArray",
    "Ring",
    "Save",
    "Settings",
    "at",
    "checked_indices",
    "chunks",
    "column",
    "give_roles",
    "greatest_priority",
    "import_framework",
    "plain_roles",
    "refuse_rewrite",
    "require_same",
    "require_version",
    "roles_of",
    "rows_of",
    "scratch_folder",
    "search",
    "to_array",
    "to_tensor",
    "write_durably",
]
