"""Refusing a draw that could be wrong, because a field's role is not known."""

import math

import numpy as np

from ..errors import SchemaError
from ..fields import dtypes
from ..fields.roles import FLAGS
from ..fields.schema import Schema
from ..storage.format.ids import Ranges
from ..storage.kernels.tables import LAST, OK, STREAM_SHIFT
from ..storage.read.reader import Projection, Reader
from .request import Request

_ROWS_AT_ONCE = 4096
_LEAST_ROWS = 3  # Any counter starts with a 0 and a 1.


class Doubts:
    """Not thread-safe. A number could be an end flag while it has been 0 and 1, and nothing else.

    Beside `done`, which shows where episodes end but not why, it must also keep one value until an
    end. Most show at once that they are no flag. One that does not is read once for each row.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader, self._schema = reader, (schema := reader.layout.schema)
        roles, suspects = schema.roles, _suspects(schema)
        self._knows_ends = bool(roles.get("done") or roles.get("not_done"))
        is_settled = "terminated" in roles or (roles.get("done") and roles.get("not_done"))
        # For each: its zeros and ones within episodes, and those in their last rows.
        self._counts = {number: np.zeros((2, 2), int) for number in suspects if not is_settled}
        self._seen = np.zeros(reader.layout.streams, np.int64)
        self._unknown_ends, self._unknown_steps = _unknown_to_format_1(schema)
        numbers = (schema.leaves[number] for number in suspects if "reward" not in roles)
        self._rewards = [leaf.path for leaf in numbers if leaf.dtype != bool]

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
        flags = self._possible_flags() if sums or not self._knows_ends else {}
        rewards = [path for path in self._rewards if sums and path not in flags]
        if flags or rewards:
            raise SchemaError(_refusal(folder, flags, rewards, self._schema))

    def _possible_flags(self) -> dict[str, str]:
        """By each one's path, the role that its values suggest."""
        if self._counts:
            self._count_new_rows()
        found = {}
        for number, (within, last) in self._counts.items():
            leaf, both = self._schema.leaves[number], within + last
            has_both = both.all() and both.sum() >= _LEAST_ROWS
            if has_both or (leaf.dtype == bool and not self._knows_ends):
                found[leaf.path] = "not_done" if within[1] > within[0] else "terminated"
        return found

    def _count_new_rows(self) -> None:
        oldest, ends = self._reader.files.state.bounds()
        starts = np.clip(self._seen, oldest, ends)
        firsts, counts = np.arange(len(ends)) << STREAM_SHIFT | starts, ends - starts
        for ids in Ranges(firsts, counts).pieces(_ROWS_AT_ONCE):
            if not (numbers := list(self._counts)):
                break
            columns = Projection(self._reader.layout, numbers, flags=True)
            status, _, arrays = self._reader.attempt(ids, columns, 0)
            for number, array in zip(numbers, arrays if status == OK else (), strict=False):
                values, is_last = dtypes.widened(array), arrays[-1] & LAST != 0
                parts = values[~is_last], values[is_last]
                found = [[(part == 0).sum(), (part == 1).sum()] for part in parts]
                self._counts[number] += found
                varies = self._knows_ends and self._counts[number][0].all()
                if varies or np.sum(found) < values.size:
                    del self._counts[number]
        self._seen = ends


def _refusal(folder: str, flags: dict[str, str], rewards: list[str], schema: Schema) -> str:
    causes = [f"{_listed(list(flags))} could be an end flag"] * bool(flags)
    causes += [f"{_listed(rewards)} could be the reward"] * bool(rewards)
    named = [(role, path) for path, role in flags.items()] + [("reward", path) for path in rewards]
    roles = [role for role, _ in named]
    example = {
        role: path if roles.count(role) == 1 and path in schema.tree else "FIELD"
        for role, path in named
    }
    absent = dict.fromkeys(["terminated"] * bool(flags) + ["reward"] * bool(rewards))
    return (
        f"this draw depends on what the fields mean, and {', and '.join(causes)}. If so, create "
        f"the buffer with roles such as {example}, or copy it with mmbuf.convert({folder!r}, "
        "NEW_FOLDER, roles=...). Top-level fields can be terminated, truncated, done, not_done (0 "
        f"at an end), reward, obs and next_obs. If not, give ReplayBuffer roles={absent}"
    )


def _suspects(schema: Schema) -> list[int]:
    """The leaves with no role that are one number, or one for each agent."""
    known = {*schema.roles.values(), *schema.pairs, *schema.late}
    vectors = {schema.observation, schema.roles.get("action"), *schema.pairs, *schema.late}
    agents = [  # Another field has a first axis for them.
        (leaf.name, leaf.shape[0])
        for leaf in schema.leaves
        if len(leaf.shape) > (leaf.name in vectors)
    ]
    return [
        number
        for number, leaf in enumerate(schema.leaves)
        if leaf.name not in known and leaf.is_number and (size := math.prod(leaf.shape))
        if size == 1 or any(size == count and name != leaf.name for name, count in agents)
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
