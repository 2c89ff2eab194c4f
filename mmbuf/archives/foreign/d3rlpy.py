"""d3rlpy's `dump`: datasets for each episode in version 2, and flat ones in version 1."""

import itertools
from typing import Any

import numpy as np

from ..containers import datasets
from ..containers.columns import Marks, Tree, but_not, flags, scan
from .common import naming
from .common.reading import Archive, Probe, Request, Run, Runs

_FIELDS = {"observations": "obs", "actions": "action", "rewards": "reward"}


def read(probe: Probe, request: Request) -> Archive | None:
    if probe.has("columns", "num_episodes"):
        return Archive("d3rlpy 2", lambda: _episodes(request))
    if probe.has(*_FIELDS, "terminals", "episode_terminals", "discrete_action"):
        return Archive("d3rlpy 1", lambda: _flat(request))
    return None


def _episodes(request: Request) -> Runs:
    with datasets.opened(request.path, request.allow_external) as file:

        def checked(name: str) -> Any:
            return datasets.datasets_in(file[name], request.allow_external, name)

        names = [name.decode() for name in checked("columns").h5[:]]
        for number in range(int(checked("num_episodes").h5[()])):
            fields: Tree = {}
            for name in names:
                whole = f"{name}_{number}"
                members = (f"{whole}_{index}" for index in itertools.count())
                parts = () if whole in file else itertools.takewhile(file.__contains__, members)
                fields[_FIELDS.get(name, name)] = tuple(map(checked, parts)) or checked(whole)
            is_terminated = bool(fields.pop("terminated").h5[()])
            rows = naming.step_count(fields)
            fields = naming.plain_actions(naming.per_step(fields, rows, request))
            fields["terminated"] = Marks("terminated", rows, [rows - 1] * is_terminated)
            fields["truncated"] = Marks("truncated", rows, [rows - 1] * (not is_terminated))
            yield Run(fields, rows)


def _flat(request: Request) -> Runs:
    with datasets.opened(request.path, request.allow_external) as file:
        found = datasets.datasets_in(file, request.allow_external)
        del found["discrete_action"]
        if found.pop("version", None) is None:
            request.note("before version 1.0, d3rlpy kept each reward one row after its action")
        ends, terminals = found.pop("episode_terminals"), found.pop("terminals")
        fields = {_FIELDS.get(name, name): node for name, node in found.items()}
        # A terminal that ends no episode, such as a lost life, would end one in a buffer.
        fields["terminated"] = flags(np.logical_and, terminals, ends)
        fields["truncated"] = but_not(ends, terminals)
        if any(piece.any() for [piece] in scan([but_not(terminals, ends)], request.plan)):
            request.note("terminals that end no episode are kept apart, as the field terminals")
            fields["terminals"] = flags(np.asarray, terminals)
        rows = naming.step_count(fields)
        yield Run(naming.plain_actions(naming.per_step(fields, rows, request)), rows)
