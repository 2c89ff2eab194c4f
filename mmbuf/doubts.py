"""Refusing a draw that could be wrong, because a field's role is not known."""

import math

import numpy as np

from . import dtypes
from .errors import SchemaError
from .roles import FLAGS
from .sampling.choice import CANDIDATES, ranked
from .sampling.sampler import Request
from .schema import Schema
from .storage.kernels.tables import OK, STREAM_SHIFT
from .storage.reader import Columns, Reader

_LEAST_ROWS = 3  # Any counter starts with a 0 and a 1.


class Doubts:
    """Not thread-safe. A number could be an end flag while it has been 0 and 1, and nothing else.

    Most show at once that they are none. One that stays constant is read once for each row.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, self._schema = reader, (schema := reader.layout.schema)
        knows_ends = "terminated" in schema.roles or any(map(schema.roles.get, FLAGS))
        self._counts = {number: np.zeros(2, int) for number in _suspects(schema) if not knows_ends}
        self._seen = np.zeros(reader.layout.streams, np.int64)
        self._unknown_ends, self._unknown_steps = _unknown_to_format_1(schema)
        self._rewards = [
            leaf.path
            for leaf in (schema.leaves[number] for number in _suspects(schema))
            if "reward" not in schema.roles and (dtypes.is_float(leaf.dtype) or leaf.name == "r")
        ]

    def check(self, request: Request) -> None:
        window, sums = request.window, (request.n_step or 1) > 1
        is_cut = window and not window.cross_episodes and (window.length > 1 or window.pad)
        if not (sums or is_cut):
            return
        folder = str(self._reader.files.folder)
        if unknown := self._unknown_ends + self._unknown_steps * sums:
            raise SchemaError(
                f"this buffer was stored by an mmbuf that did not know {_listed(unknown)} by name, "
                f"so this draw would be wrong; draw from the copy that "
                f"mmbuf.convert({folder!r}, NEW_FOLDER) makes"
            )
        advice = {}
        if flags := self._possible_flags():
            advice["terminated"] = "an end flag", flags
        if sums and self._rewards:
            advice["reward"] = "the reward", self._rewards
        if advice:
            causes = (f"{_listed(paths)} could be {what}" for what, paths in advice.values())
            likely = {role: paths[-1].split("/")[-1] for role, (_, paths) in advice.items()}
            raise SchemaError(
                f"this draw depends on what the fields mean, and {', and '.join(causes)}. If so, "
                f"create the buffer with roles={likely}, naming top-level fields (and next_obs, if "
                f"you have it), or copy it with mmbuf.convert({folder!r}, NEW_FOLDER, roles=...). "
                f"If not, give ReplayBuffer roles={dict.fromkeys(advice)}"
            )

    def _possible_flags(self) -> list[str]:
        leaves = self._schema.leaves
        if self._counts:
            self._count_new_rows()
        found = [
            leaves[number]
            for number, counts in self._counts.items()
            if leaves[number].dtype == bool or (counts.all() and counts.sum() >= _LEAST_ROWS)
        ]
        return [leaf.path for leaf in sorted(found, key=lambda leaf: leaf.dtype == bool)]

    def _count_new_rows(self) -> None:
        oldest, ends = self._reader.files.state.bounds()
        starts = np.clip(self._seen, oldest, ends)
        firsts, counts = np.arange(len(ends)) << STREAM_SHIFT | starts, ends - starts
        for done in range(0, total := int(counts.sum()), CANDIDATES):
            if not (numbers := list(self._counts)):
                break
            ids = ranked(firsts, counts, np.arange(done, min(done + CANDIDATES, total)))[1]
            status, _, arrays = self._reader.attempt(ids, Columns(self._reader.layout, numbers), 0)
            for number, array in zip(numbers, arrays if status == OK else (), strict=False):
                values = dtypes.widened(array)
                self._counts[number] += (found := [(values == 0).sum(), (values == 1).sum()])
                if sum(found) < values.size:
                    del self._counts[number]
        self._seen = ends


def _suspects(schema: Schema) -> list[int]:
    """The leaves with no role that are one number, or one for each agent."""
    sizes = {1, *(math.prod(schema.leaves[number].shape) for number in schema.playing("reward"))}
    known = {*schema.roles.values(), *schema.pairs, *schema.late}
    return [
        number
        for number, leaf in enumerate(schema.leaves)
        if leaf.name not in known and leaf.is_number and math.prod(leaf.shape) in sizes - {0}
    ]


def _unknown_to_format_1(schema: Schema) -> tuple[list[str], list[str]]:
    """The fields that episodes were marked without, and those that n-step rows would misplace."""
    if not schema.predates_roles:
        return [], []
    missed = {role: name for role, name in schema.guessed().items() if role not in schema.roles}
    ending: tuple[str, ...] = FLAGS
    if not schema.roles.get("truncated"):  # Then only a break shows a time limit.
        ending = (*FLAGS, f"next_{schema.observation or missed.get('obs')}")
    stepping = [role for role in missed if role == "reward" or role.startswith("next_")]
    return (
        [str(missed[role]) for role in ending if role in missed],
        [str(missed[role]) for role in stepping if missed[role] not in schema.late],
    )


def _listed(names: list[str]) -> str:
    return " or ".join(map(repr, dict.fromkeys(names)))
