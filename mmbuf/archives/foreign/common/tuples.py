"""Telling which member of `(s, a, r, s2, done)` is which. A container lists them as "0", "1", ...

Their order is trusted only where shapes and data leave no other reading.
"""

import itertools
from typing import Any

import numpy as np

from ....errors import FormatError
from ....fields import dtypes, trees
from ....fields.roles import END_FLAGS
from ....fields.values import Array
from ...containers.columns import (
    Column,
    Derived,
    Tree,
    as_flag,
    but_not,
    comparable,
    cut,
    ended_by,
    inverted,
    scan,
)
from ...containers.pickles.groups import role_of
from ...containers.pickles.rows import MOST_MEMBERS, Gapped, Irregular
from ...source import MemoryPlan
from . import evidence, naming
from .reading import Reading

_ROWS_TRIED, _ENDS_TRIED = 1024, 8
_FIRST_MASK = 3  # An earlier member that looks like a discount is more likely the reward.


def are_members(found: Tree) -> bool:
    """Whether the numbers among these names are places in a tuple, and not those of episodes."""
    members = [node for key, node in found.items() if key.isdecimal()]
    is_tuple = {"0", "1"} <= found.keys() and len(members) <= MOST_MEMBERS
    return is_tuple and any(isinstance(member, Column) for member in members)


def named(found: Tree, reading: Reading) -> Tree:
    """`found`, with standard names for the numbered members that the options do not name."""
    found = _without_wrapper(found)
    numbers = sorted(filter(str.isdecimal, found), key=int)
    others = [key for key in found if key not in numbers]
    if are_members(found) and "obs" not in naming.roles_among(others, reading):
        names = _names({number: found[number] for number in numbers}, reading)
        if names:
            members = ", ".join(
                f"{number}={names[number]}" for number in numbers if number in names
            )
            reading.infer(f"by their order, shapes and values, its tuples have {members}")
        found = naming.translated(found, names)
        if "not_done" in found and "done" in found:  # A mask goes on through a timeout.
            found["terminated"] = ended_by(found.pop("not_done"))
    return _with_none_as_the_end(_renamed_by_paths(found, reading), reading)


def _names(members: Tree, reading: Reading) -> dict[str, str]:
    """An episode of a step or two tells too little, so it is read as the other files are."""
    shapes = str(_shapes(trees.transform(members, lambda _, column: _filled(column))))
    if naming.counting_column({"obs": members}).rows <= 2 and shapes in reading.members:
        return reading.members[shapes]
    reading.members[shapes] = _Members(members, reading).names()
    return reading.members[shapes]


def _without_wrapper(found: Tree) -> Tree:
    """A prioritized buffer may hold `(priority, (s, a, r, s2, done))`."""
    steps = [key for key in ("0", "1") if type(found.get(key)) is dict and "3" in found[key]]
    if len(steps) != 1 or "2" in found:
        return found
    inner: Tree = found[steps[0]]
    others = {key: node for key, node in found.items() if key != steps[0]}
    return inner | naming.translated(others, {"0": "extra", "1": "extra"})


def _path(key: str, node: Any) -> str:
    """A member's name with that of its list, such as "memory/2"."""
    keys, column = next(trees.walk(node), ((), Column(key)))
    path: str = column.name.removesuffix(f"/{trees.path_of(keys)}")
    return path if path.endswith(f"/{key}") else key


def _renamed_by_paths(found: Tree, reading: Reading) -> Tree:
    """Only a column knows its whole path, so `naming` cannot find a dict by that."""
    rename = reading.options.rename
    paths = {key: _path(key, node) for key, node in found.items() if type(node) is dict}
    paths = {key: path for key, path in paths.items() if key != path and path in rename}
    reading.renamed |= set(paths.values())
    return naming.translated(found, {key: rename[path] for key, path in paths.items()})


class _Members:
    def __init__(self, members: Tree, reading: Reading) -> None:
        self._members = trees.transform(members, lambda _, column: _filled(column))
        self._reading, self._plan = reading, reading.plan
        for number in list(members)[_FIRST_MASK:]:
            if evidence.is_discount(self._members[number], self._plan):
                self._members[number] = inverted(ended_by(self._members[number]))
        options = reading.options
        paths = {number: _path(number, node) for number, node in members.items()}
        told = {role_of(path, options): number for number, path in paths.items()}
        self._told = {role: number for role, number in told.items() if role}
        self._roles = dict(self._told)  # the member of each
        taken = {*options.rename, *self._told.values()}
        self._free = [number for number, path in paths.items() if not {number, path} & taken]

    def names(self) -> dict[str, str]:
        for number in self._free:
            if isinstance(self._members[number], Irregular):
                why = f"member {number} of its tuples differs in shape or type from step to step"
                remedy = f"; if it is not needed, give rename (--rename {number}=other)"
                raise FormatError(f"{self._reading.path}: {why}{remedy * (number != '0')}")
        self._take_observations()
        if "action" not in self._roles:
            self._take_action()
        if "reward" not in self._roles:
            self._take_reward()
        self._take_flags()
        return {number: role for role, number in self._roles.items() if role not in self._told}

    def _take(self, role: str, number: str) -> None:
        self._roles[role] = number
        self._free.remove(number)

    def _after_the_observation(self) -> list[str]:
        return [number for number in self._free if int(number) > int(self._roles["obs"])]

    def _take_observations(self) -> None:
        members, roles = self._members, self._roles
        if {"obs", "next_obs"} <= roles.keys():
            return
        own, following = ([roles[r]] if r in roles else self._free for r in ("obs", "next_obs"))
        pairs = [
            (first, second)
            for first, second in itertools.product(own, following)
            if int(first) < int(second) and _follows(members[first], members[second], self._plan)
        ]
        if not own:
            raise self._undecided("which is the observation", "0=obs")
        obs = pairs[0][0] if pairs else own[0]
        successors = [second for first, second in pairs if first == obs]
        if "obs" not in roles:
            self._take("obs", obs)
            if _is_number(members[obs]) and not successors:
                raise self._undecided("which is the observation", f"{obs}=obs")
        if "next_obs" in roles:
            return
        alike = [each for each in self._free[1:] if _shapes(members[each]) == _shapes(members[obs])]
        if len(successors) == 1:
            self._take("next_obs", successors[0])
        elif successors or (alike and not _is_number(members[obs])):
            other = (successors or alike)[-1]
            why = f"whether {other} is the next observation, as it is not the following {obs}"
            why = (
                f"which of {' and '.join(successors)} is the next observation"
                if successors
                else why
            )
            raise self._undecided(why, f"{other}=next_obs", f"{other}=other")

    def _take_action(self) -> None:
        later = self._after_the_observation()
        earlier = [number for number in self._free if number not in later]
        values = [
            number for number in later if evidence.leaves(self._members[number])[0].dtype != bool
        ]
        if earlier and len(values) == 1 and _is_number(self._members[values[0]]):  # the reward?
            why = f"whether {earlier[-1]}, before the observation, is the action"
            raise self._undecided(why, f"{earlier[-1]}=action", f"{earlier[-1]}=other")
        if not later:
            return
        first, *others = later
        node = self._members[first]
        rivals = [number for number in others if _is_vector(self._members[number])]
        if others and _is_number(node) and "reward" not in self._roles:
            second = self._members[others[0]]  # The reward may come before a discrete action.
            if _is_number(second) and second.dtype.kind in "iu":
                is_rival = node.dtype.kind == "f" or _are_swapped(node, second, self._plan)
                rivals += others[:1] * is_rival
        if rivals:
            why = f"whether {first} or {rivals[0]} is the action"
            raise self._undecided(why, f"{first}=action", f"{rivals[0]}=action")
        self._take("action", first)

    def _take_reward(self) -> None:
        later = self._after_the_observation()
        numbers = [each for each in later if _is_number(self._members[each])]
        numbers = [each for each in numbers if self._members[each].dtype != bool]
        vectors = [each for each in later if _is_vector(self._members[each])]
        if vectors and (not numbers or int(vectors[0]) < int(numbers[0])):
            why = f"whether {vectors[0]} is a reward for each of several agents or environments"
            raise self._undecided(why, f"{vectors[0]}=reward", f"{vectors[0]}=other")
        if not numbers:
            return
        first, *others = numbers
        if rivals := [each for each in others if self._may_be_reward(each)]:
            why = f"whether {first} or {rivals[0]} is the reward"
            raise self._undecided(why, f"{first}=reward", f"{rivals[0]}=reward")
        is_last = first == self._free[-1] and not self._roles.keys() & set(END_FLAGS)
        if is_last and self._varies_as_flag(first) and self._meaning(first):
            why = f"whether {first} is the reward or an end flag"
            raise self._undecided(why, f"{first}=reward", f"{first}=terminated")
        self._take("reward", first)

    def _take_flags(self) -> None:
        flags = [each for each in self._free if self._is_flag(each)]
        meanings = [self._meaning(each) for each in flags]
        told = self._told.keys() & {*END_FLAGS, "not_done"}
        if not flags or (told and (meanings != ["done"] or told & {"done", "not_done"})):
            return
        if meanings in (["done"], ["not_done"], ["done", "not_done"], ["not_done", "done"]):
            self._roles |= dict(zip(map(str, meanings), flags, strict=True))
            return
        if meanings == ["done", "done"] and int(flags[1]) == int(flags[0]) + 1:
            first, second = (self._members[each] for each in flags)
            for number, inner, outer in (flags[0], first, second), (flags[1], second, first):
                alone = evidence.count_set(but_not(inner, outer), self._plan)
                if not alone and evidence.count_set(inner, self._plan):
                    why = f"which kind of end {number} marks, as the other flag is set there too"
                    raise self._undecided(why, f"{number}=terminated", f"{number}=truncated")
            self._roles |= {"terminated": flags[0], "truncated": flags[1]}  # Gymnasium's order
            return
        flag = flags[meanings.index(None) if None in meanings else 0]
        advice = (f"{flag}={name}" for name in ("terminated", "truncated", "not_done", "other"))
        raise self._undecided(f"what the flag {flag} means", *advice)

    def _is_flag(self, number: str) -> bool:
        node = self._members[number]
        is_bool = isinstance(node, Column) and node.dtype == bool
        return is_bool or evidence.is_flag(node, self._plan)

    def _may_be_reward(self, number: str) -> bool:
        """Beside another flag, zeros and ones may be a sparse reward, and all ones CartPole's."""
        if not self._is_flag(number):
            return True
        later = [each for each in self._free if int(each) > int(number) and self._is_flag(each)]
        node = self._members[number]
        is_early = int(number) < int(self._roles.get("next_obs", self._free[-1]))
        return bool(later) and (is_early or evidence.count_set(node, self._plan) == node.rows)

    def _varies_as_flag(self, number: str) -> bool:
        flag = self._members[number]
        return self._is_flag(number) and 0 < evidence.count_set(flag, self._plan) < flag.rows

    def _meaning(self, number: str) -> str | None:
        """The role "done" or "not_done", by the value that it has where episodes end."""
        flag = as_flag(self._members[number])
        if len(flag.shape) > 1:
            return None
        rarer = "not_done" if 2 * evidence.count_set(flag, self._plan) > flag.rows else "done"
        rows = {
            "done": evidence.first_set(flag, _ENDS_TRIED, self._plan),
            "not_done": evidence.first_set(inverted(flag), _ENDS_TRIED, self._plan),
        }
        if "next_obs" in self._roles:
            fields = {role: self._members[self._roles[role]] for role in ("obs", "next_obs")}
            at_breaks = [
                meaning
                for meaning, ends in rows.items()
                if not any(evidence.continues(fields, row, row + 1, self._plan) for row in ends)
            ]
            if len(at_breaks) == 1:
                return at_breaks[0]
            if at_breaks:  # The steps were shuffled.
                return "done" if rarer == "done" else None
        # An environment that resets itself leaves no break in its observations.
        is_isolated = all(later > row + 1 for row, later in itertools.pairwise(rows[rarer]))
        comes_last = int(number) > max(map(int, self._roles.values()))
        return rarer if is_isolated and comes_last else None

    def _undecided(self, question: str, *options: str) -> FormatError:
        members = ", ".join(
            f"{number} ({dtypes.name(node.field.dtype)} of shape {node.field.shape})"
            if isinstance(node, Column)
            else f"{number} (a dict)"
            for number, node in self._members.items()
        )
        given = "".join(f"{old}={new}," for old, new in self._reading.options.rename.items())
        advice = " or ".join(f"--rename {given}{option}" for option in options)
        return FormatError(
            f"{self._reading.path}: the members of its tuples have no names, and the data does "
            f"not tell {question}. They are {members}. Say it with rename: {advice}"
        )


def _with_none_as_the_end(found: Tree, reading: Reading) -> Tree:
    """PyTorch's DQN tutorial has None for the next observation of a step that terminates."""
    keys = {role_of(_path(key, node), reading.options): key for key, node in found.items()}
    if not {"obs", "next_obs"} <= keys.keys():
        return found
    own, following = (dict(trees.walk(found[keys[role]])) for role in ("obs", "next_obs"))
    if own.keys() != following.keys() or not all(type(c) is Gapped for c in following.values()):
        return found

    def repeating(place: trees.Keys, gapped: Gapped) -> Column:
        def mended(after: Array, before: Array, is_missing: Array) -> Array:
            after[is_missing] = before[is_missing]
            return after

        filled = gapped.filled
        inputs = [filled, own[place], gapped.missing]
        return Derived(mended, inputs, filled.shape[1:], filled.dtype)

    found = found | {keys["next_obs"]: trees.transform(found[keys["next_obs"]], repeating)}
    reading.infer("where the next observation is None, the observation is repeated")
    if keys.keys() & {"terminated", "done", "not_done"}:
        return found
    reading.infer("a step terminates where its next observation is None")
    return found | {"terminated": as_flag(next(iter(following.values())).missing)}


def _filled(column: Column) -> Column:
    return column.filled if isinstance(column, Gapped) else column


def _follows(own: Any, following: Any, plan: MemoryPlan) -> bool:
    """Whether, where `own` changes, `following` has told what to, and that is hardly by chance."""
    before, told = evidence.leaves(own), evidence.leaves(following)
    rows = min(_ROWS_TRIED, *(column.rows for column in before + told)) - 1
    if rows < 1 or _shapes(own) != _shapes(following) or None in _shapes(own).values():
        return False
    changes, hits, values = 0, 0, set()
    for pieces in scan([*cut((*before, *told), 0, rows), *cut(tuple(before), 1, rows + 1)], plan):
        old, said, new = (
            pieces[at : at + len(before)] for at in range(0, len(pieces), len(before))
        )
        has_changed = ~_are_equal(old, new)
        is_hit = has_changed & _are_equal(said, new)
        changes, hits = changes + int(has_changed.sum()), hits + int(is_hit.sum())
        values |= set(new[0][is_hit].ravel().tolist()) if _is_number(own) else set()
    if _is_number(own):  # A reward of 0 often comes before the state 0.
        return 2 * hits > changes and len(values) > 2
    return 5 * hits > changes  # Most changes may be resets, if episodes are short.


def _are_swapped(action: Column, reward: Column, plan: MemoryPlan) -> bool:
    """Whether, of two whole numbers, the second looks more like an action. Actions count from
    zero with no gaps, and are seldom nearly all the same."""

    def oddity(column: Column) -> int:
        found, counts = np.unique(evidence.sketch(column, _ROWS_TRIED, plan), return_counts=True)
        has_gaps = found[0] != 0 or found[-1] >= len(found)
        return int(has_gaps) + int(counts.max() > 0.8 * counts.sum())

    return action.rows > _ENDS_TRIED and oddity(action) > oddity(reward) == 0


def _are_equal(first: list[Array], second: list[Array]) -> Array:
    """Row by row. A float32 observation is often a float64 when it is the next one."""
    pairs = (
        [each.astype(np.float32) if each.dtype == np.float64 else each for each in pair]
        for pair in zip(map(comparable, first), map(comparable, second), strict=True)
    )
    return np.asarray(np.all([(a == b).reshape(len(a), -1).all(1) for a, b in pairs], 0))


def _shapes(node: Any) -> dict[trees.Keys, tuple[int, ...] | None]:
    """That of a row of each leaf. None for one that cannot be read."""
    return {keys: c.field.shape if c.has_rows(c.rows) else None for keys, c in trees.walk(node)}


def _is_number(node: Any) -> bool:
    is_numeric = isinstance(node, Column) and node.dtype.kind in "biuf"
    return is_numeric and node.row_bytes == node.dtype.itemsize


def _is_vector(node: Any) -> bool:
    return isinstance(node, Column) and node.dtype.kind in "iuf" and not _is_number(node)
