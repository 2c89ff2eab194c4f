"""Creating a buffer with the caller's settings, or checking them against the stored ones."""

from pathlib import Path
from typing import Any

from ..arguments import real_number, whole_number
from ..errors import ArgumentError, CopyCall, disk_errors, stated
from ..fields.packing import Packing
from ..fields.roles import Roles
from ..fields.schema import Schema
from .budget import Budget, require_libraries
from .files import drafts
from .files.folder import holds_buffer, require_lasting
from .format.manifest import Manifest, checked_capacity, shown_capacity
from .store import Store

_REMEDIES = {"schema": "", **dict.fromkeys(("capacity", "streams"), "; resize changes it in place")}


def create_or_resume(
    folder: Path,
    budget: Budget,
    capacity: Any,
    streams: int | None,
    alpha: float | None,
    packing: Packing,
    declared: Any,
    roles: Roles | None,
) -> Store:
    """Open a folder for writing. A setting that is None means the stored one."""
    capacity = None if capacity is None else checked_capacity(capacity)
    streams = None if streams is None else whole_number("streams", streams, 1)
    alpha = None if alpha is None else real_number("alpha", alpha)
    new = None
    require_lasting(folder)
    with disk_errors(folder):
        if not folder.exists():
            drafts.recover(folder)
    if not holds_buffer(folder):
        if capacity is None:
            raise ArgumentError(f"there is no buffer in {folder}; give a capacity to create one")
        new = Manifest(capacity, streams or 1, alpha, packing)
        require_libraries(packing)
        if declared is not None:  # Refuse before anything is created.
            layout = new.with_schema(Schema.declare(declared, roles)).layout
            assert layout is not None
            budget.shares(layout)
    store = Store(folder, budget, writable=True, new=new)
    try:
        stored = store.manifest
        _agree(
            folder,
            "capacity",
            shown_capacity(stored.capacity),
            capacity and shown_capacity(capacity),
        )
        _agree(folder, "streams", stored.streams, streams)
        _agree(folder, "alpha", stored.alpha, alpha)
        known = stored.roles if stored.layout is None else _ruled_out(stored.layout.schema.roles)
        asked = known if roles is None else roles
        schema = None if declared is None else Schema.declare(declared, asked)
        store.set_schema(schema, packing, roles)  # Until there is a schema, the options may change.
        if (layout := store.layout) is not None:
            given = packing.over(layout.packing).resolved(layout.schema)
            for name, own, other in zip(Packing._fields, layout.packing, given, strict=True):
                _agree(folder, name, own or False, other or False)
            _agree(folder, "schema", layout.schema.tree, schema and schema.tree)
            _agree_on_roles(store, layout.schema, roles or {})
    except BaseException:
        store.close()
        raise
    return store


def _ruled_out(roles: Roles) -> Roles:
    return {role: None for role, name in roles.items() if name is None}


def _agree_on_roles(store: Store, schema: Schema, roles: Roles) -> None:
    """Rows were marked by the stored roles, so all that can be added is that one has no field."""
    wanted = Schema.declare(schema.tree, roles).roles if roles else {}
    for role in wanted:
        is_asked = role in roles or wanted[role] in roles.values()
        if is_asked and wanted[role] != schema.roles.get(role):
            raise stated(
                ArgumentError,
                "the buffer in {folder} was stored with {stored!r} as {role}, not {given!r}; "
                "use another folder, or the copy that {copy} makes",
                folder=store.folder,
                role=role,
                stored=schema.roles.get(role),
                given=wanted[role],
                copy=CopyCall(store.folder, f", roles={roles}"),
            )
    if absent := [role for role in _ruled_out(wanted) if role not in schema.roles]:
        store.rule_out(absent)


def _agree(folder: Path, name: str, stored: Any, given: Any) -> None:
    if given is not None and given != stored:
        raise stated(
            ArgumentError,
            "the buffer in {folder} has {name}={stored}, not {given}; "
            "leave {name} out to resume it, or use another folder{or_convert}",
            folder=folder,
            name=name,
            stored=str(stored),
            given=str(given),
            or_convert=_REMEDIES.get(name, ", or make a copy with mmbuf.convert"),
        )
