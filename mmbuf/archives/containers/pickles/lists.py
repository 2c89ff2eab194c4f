"""Telling what a list holds: steps, episodes, or the values of one field."""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np

from ....fields import trees
from ....fields.roles import END_FLAGS
from ....fields.schema import MAX_DEPTH, MAX_LEAVES
from ...selection import ReadOptions
from ..columns import Column, Tree
from ..spool import Spool
from ..tables import joined
from . import arrays
from .groups import Group, role_of
from .nodes import StoredArray
from .rows import MOST_MEMBERS, RowWriter, is_free_slot, leaves_of
from .shelf import Shelf
from .values import SEQUENCES, PickledTable, plain

_SAMPLE = 16  # The first items of a list show what kind all are.

Members = dict[trees.Keys, Any]


class ListReader:
    def __init__(self, shelf: Shelf, spool: Spool, options: ReadOptions) -> None:
        self._shelf, self._spool, self._options = shelf, spool, options

    def columns(self, items: Any, name: str) -> Column:
        """A `Group`, if the items have members or are episodes."""
        sample = list(islice(self._filled(items), _SAMPLE))
        is_field = role_of(name, self._options) is not None
        if sample and not is_field and self._holds_steps(sample[0]):
            return self._episodes_of_rows(items, name, are_steps=True)
        has_members = bool(sample) and self._has_members(sample[0], is_root=not name)
        if has_members and self._are_episodes(sample, name):
            return self._episodes_of_members(items, name)
        are_steps = has_members and not is_field
        if not are_steps and self._is_ragged(items):
            return self._episodes_of_rows(items, name, are_steps=False)
        writer = self._writer(name)
        writer.extend(items, are_steps)
        found = writer.columns()
        return Group(name, found, writer.rows) if type(found) is dict else found

    def are_fields(self, items: Any, name: str) -> bool:
        """Whether a few items are of different kinds, as `(states, actions)` are."""
        if not 1 < len(items) <= MOST_MEMBERS:
            return False
        members = [plain(item, self._shelf) for item in items]
        lengths = [_length(member) or 0 for member in members]
        if type(items) is tuple and len(set(map(type, members))) > 1:
            return True
        if type(members[0]) is tuple and lengths[0] <= MOST_MEMBERS:
            return False
        if role_of(name, self._options) or not 0 < max(lengths) - 1 <= min(lengths):
            return False
        rows = [plain(_first(member), self._shelf) for member in members]
        if not name and all(type(member) is StoredArray for member in members):
            return True
        return len(set(map(_length, rows))) > 1

    def _writer(self, name: str) -> RowWriter:
        return RowWriter(name, self._spool, self._shelf)

    def _filled(self, items: Any) -> Iterator[Any]:
        """Without a ring's free slots, or an episode that had only just begun."""
        opened = (plain(item, self._shelf) for item in items if not is_free_slot(item))
        return (item for item in opened if _length(item) != 0)

    def _has_members(self, node: Any, is_root: bool = False) -> bool:
        """Whether it is a step or an episode of several fields, and not one array's row."""
        if isinstance(node, dict):
            return True
        if type(node) not in SEQUENCES or not 2 <= len(node) <= MOST_MEMBERS:
            return False
        members = [plain(member, self._shelf) for member in node]
        kinds = {
            (_length(member), type(member) is bool, type(member) is dict) for member in members
        }
        return is_root or len(kinds) > 1 or (type(node) is tuple and len(node) > 2)

    def _holds_steps(self, node: Any) -> bool:
        if type(node) not in SEQUENCES:
            return False
        first = [plain(item, self._shelf) for item in islice(node, _SAMPLE)]
        if type(node) is tuple and len(node) <= MOST_MEMBERS and isinstance(first[0], dict):
            return False  # A step of several agents is a tuple of dicts.
        return all(map(self._has_members, first)) and len(set(map(_length, first))) == 1

    def _is_ragged(self, items: Any) -> bool:
        lengths = (_length(plain(item, self._shelf)) for item in items)
        first = next(lengths, None)
        is_ragged = False
        for length in lengths:
            if first is None or length is None:
                return False
            is_ragged |= length != first
        return is_ragged

    def _members(self, node: Any, keys: trees.Keys = ()) -> Members:
        """Those of an episode, and of the dicts within it."""
        members: Members = {}
        pairs = node.items() if isinstance(node, dict) else enumerate(node)
        for key, child in islice(pairs, MAX_LEAVES):
            self._shelf.spend(1)
            member = plain(child, self._shelf)
            if isinstance(member, dict) and len(keys) < MAX_DEPTH // 4:
                members |= self._members(member, (*keys, str(key)))
            elif member is not None and type(key) in (str, int):
                members[(*keys, str(key))] = member
        return members

    def _with_role(self, members: Members, name: str, *roles: str) -> list[trees.Keys]:
        found = {keys: role_of(_path(name, keys[:1]), self._options) for keys in members}
        return [keys for role in roles for keys in members if found[keys] == role]

    def _clock(self, members: Members, name: str) -> trees.Keys | None:
        """The member that has as many rows as an episode has steps."""
        if named := self._with_role(members, name, "reward", "action"):
            return named[0]
        lengths = {keys: size for keys, member in members.items() if (size := _length(member))}
        longest = max(lengths.values(), default=0)  # It may have a final observation.
        near = [keys for keys, length in lengths.items() if length >= longest - 1]
        return min(near, key=lengths.__getitem__, default=None)

    def _are_episodes(self, sample: list[Any], name: str) -> bool:
        """Whether the first axis of the items' members is time, and not a vector's or agents'."""
        if not all(isinstance(item, (dict, *SEQUENCES)) for item in sample):
            return False
        items = [self._members(item) for item in sample]
        if (clock := self._clock(items[0], name)) is None:
            return False
        lengths = [_length(members.get(clock)) or 0 for members in items]
        if not all(lengths) or max(lengths) == 1:
            return False
        others = [keys for keys in items[0] if keys != clock]
        observed = self._with_role(items[0], name, "obs")
        keeps_time = any(
            all(
                (_length(each.get(keys)) or 0) - n in (0, 1)
                for each, n in zip(items, lengths, strict=True)
            )
            for keys in observed or others
        )
        if not keeps_time:
            return not observed and self._holds_steps(items[0][clock])
        if len(items) == 1:
            return bool(observed) or all(map(_length, items[0].values()))
        if len(set(lengths)) > 1:
            return True
        is_rewarded = bool(self._with_role(items[0], name, "reward"))
        if self._options.axes:  # With rewards of `(steps, K)`, the axes are those of each item.
            is_rollout = is_rewarded and self._first_row(items[0][clock]).size > 1
            return is_rollout and self._options.axes != "episodes,steps"
        is_acted = bool(self._with_role(items[0], name, "action"))
        if not (is_rewarded or (is_acted and self._counts_actions(items[0][clock]))):
            return False
        return not self._go_side_by_side(items, name)

    def _counts_actions(self, node: Any) -> bool:
        """Whether its rows are whole actions. Floats are more likely the parts of one."""
        first = self._first_row(node)
        return first.ndim > 0 or first.dtype.kind in "iu"

    def _go_side_by_side(self, items: list[Members], name: str) -> bool:
        """Whether items of one length are steps of several environments or agents."""
        own, following = (self._with_role(items[0], name, role) for role in ("obs", "next_obs"))
        if own and following:
            return any(
                np.array_equal(self._first_row(a.get(following[0])), self._first_row(b.get(own[0])))
                for a, b in pairwise(items)
            )
        flags = [
            each.get(keys) for each in items for keys in self._with_role(each, name, *END_FLAGS)
        ]
        ended = (array for flag in flags for array in leaves_of(flag, self._shelf).values())
        return any(array.ndim and array[:-1].any() for array in ended)

    def _first_row(self, node: Any) -> Any:
        leaves = leaves_of(_first(node) if _length(node) else node, self._shelf)
        return next(iter(leaves.values()), np.array(None))

    def _episodes_of_rows(self, items: Any, name: str, are_steps: bool) -> Column:
        writer, lengths = self._writer(name), self._writer(f"lengths of {name or 'episodes'}")
        sizes = self._writer(f"sizes of {name or 'episodes'}")
        for episode in (plain(item, self._shelf) for item in items if not is_free_slot(item)):
            if _length(episode) is None:
                return Column(name, (len(items),))
            before = writer.rows
            writer.extend(episode, are_steps)
            sizes.add_row(writer.rows - before)
            if writer.rows > before:
                lengths.add_row(writer.rows - before)
        return Group(name, writer.columns(), writer.rows, lengths.columns(), sizes.columns())

    def _episodes_of_members(self, items: Any, name: str) -> Column:
        found: dict[trees.Keys, _EpisodeMember] = {}
        lengths = self._writer(f"lengths of {name or 'episodes'}")
        clock, steps, is_table = None, 0, False
        for episode in self._filled(items):
            members = self._members(episode) if isinstance(episode, (dict, *SEQUENCES)) else {}
            clock = clock or self._clock(members, name)
            if (length := _length(members.get(clock or ()))) is None:
                raise ValueError(f"episode {lengths.rows:,} has no {_path(name, clock or ())}")
            if not length:
                continue
            for keys, member in members.items():
                if keys not in found:
                    is_named = role_of(_path(name, keys[:1]), self._options)
                    are_steps = keys == clock and not is_named and self._holds_steps(member)
                    found[keys] = _EpisodeMember(
                        self._writer(_path(name, keys)), are_steps, bool(is_named)
                    )
                found[keys].add(member, length)
            lengths.add_row(length)
            steps, is_table = steps + length, is_table or type(episode) is PickledTable
        tree: Tree = trees.nest(
            (
                keys,
                member.writer.columns()
                if member.episodes == lengths.rows
                else Column(_path(name, keys)),
            )
            for keys, member in found.items()
        )
        if clock and found[clock].are_steps and len(clock) == 1:  # An episode has a list of steps.
            tree = tree.pop(str(clock[0])) | tree
        return Group(name, joined(tree) if is_table else tree, steps, lengths.columns())


class _EpisodeMember:
    """In every episode it has a row for each step; or one more; or it is a single value."""

    def __init__(self, writer: RowWriter, are_steps: bool, is_standard: bool) -> None:
        self.writer, self.are_steps, self._is_standard = writer, are_steps, is_standard
        self._width: int | None = None  # of a single value that is a short vector, such as a goal
        self.episodes = 0  # in which it was as in the first
        self._surplus: int | None = None

    def add(self, node: Any, steps: int) -> None:
        length = _length(node)
        if length and not (self.episodes or self._is_standard or abs(length - steps) <= 1):
            self._width = length if length <= MOST_MEMBERS else None
        length = None if length == self._width else length
        surplus = None if length is None else length - steps
        if not self.episodes:
            self._surplus = surplus
        if surplus != self._surplus or surplus not in (None, 0, 1):
            return
        self.episodes += 1
        if length is None:
            self.writer.add_row(node)
        else:
            self.writer.extend(node, self.are_steps)


def _length(node: Any) -> int | None:
    if type(node) is StoredArray:
        return node.shape[0] if node.shape else None
    return len(node) if type(node) in SEQUENCES else None


def _first(node: Any) -> Any:
    return arrays.row_of(node, 0) if type(node) is StoredArray else next(iter(node))


def _path(name: str, keys: trees.Keys) -> str:
    return trees.path_of((name, *keys)).lstrip("/")
