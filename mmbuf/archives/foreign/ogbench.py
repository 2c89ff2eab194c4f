"""OGBench: an `.npz` in which a row with `terminals` set holds only a final observation."""

from ..containers.columns import Column, values
from .common import naming
from .common.reading import Archive, Probe, Request, Run

_NAMES = {"observations", "actions", "terminals"}
_STATES = {"qpos", "qvel", "button_states"}


def read(probe: Probe, request: Request) -> Archive | None:
    found = probe.npz
    if found is None or not _NAMES <= set(found) <= _NAMES | _STATES:
        return None
    terminals = found["terminals"]
    if "terminals" in request.rename or not isinstance(terminals, Column) or not terminals.rows:
        return None
    rows = terminals.rows - 1
    is_closed = terminals.has_rows(rows + 1) and values(terminals.cut(rows, rows + 1), request.plan)
    if not is_closed or not all(isinstance(node, Column) for node in found.values()):
        return None
    if found["observations"].rows != rows + 1:
        return None
    request.note(
        "read as OGBench, where a row with terminals set is only a final observation; if such "
        "rows are transitions, give rename (--rename terminals=terminated)"
    )
    fields = {"obs": found["observations"], "action": found["actions"], "truncated": terminals}
    fields |= {name: node for name, node in found.items() if name in _STATES}
    fields = naming.per_step(fields, rows + 1, request)
    fields["action"] = fields["action"].cut(0, rows)
    fields["truncated"] = terminals.cut(1, rows + 1)
    run = Run(fields, rows, skipped=terminals.cut(0, rows), keeps_finals=True)
    return Archive.of("OGBench", [run])
