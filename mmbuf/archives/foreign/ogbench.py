"""OGBench: an `.npz` in which a row with `terminals` set holds only a final observation."""

from ..containers.columns import Column, cut, values
from .common import naming
from .common.reading import Archive, Reading, Trajectory

_NAMES = {"observations", "actions", "terminals"}
_STATES = {"qpos", "qvel", "button_states"}


def read(reading: Reading) -> Archive | None:
    found = reading.npz
    if found is None or not _NAMES <= set(found) <= _NAMES | _STATES:
        return None
    if naming.is_named_by_user(["terminals"], reading):
        return None
    if not all(isinstance(node, Column) for node in found.values()):
        return None
    terminals = found["terminals"]
    rows = terminals.rows - 1
    if rows < 0 or not terminals.has_rows(found["observations"].rows):
        return None
    if not values(cut(terminals, rows, rows + 1), reading.plan):  # The last episode is open.
        return None
    reading.note(
        "read as OGBench, where a row with terminals set is only a final observation; if such "
        "rows are transitions, give rename (--rename terminals=terminated)"
    )
    fields = {"obs": found["observations"], "action": found["actions"], "truncated": terminals}
    fields |= {name: node for name, node in found.items() if name in _STATES}
    fields = naming.per_step(fields, rows + 1, reading)
    fields["action"] = cut(fields["action"], 0, rows)
    fields["truncated"] = cut(terminals, 1, rows + 1)
    trajectory = Trajectory(fields, rows, skipped=cut(terminals, 0, rows), keeps_finals=True)
    return Archive.of("OGBench", [trajectory])
