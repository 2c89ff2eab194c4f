"""What the first two axes count: steps and then features, or episodes, or environments."""

from functools import partial

import numpy as np

from ....errors import ArgumentError, FormatError
from ....fields.roles import END_FLAGS
from ....fields.values import Int64s
from ...containers.columns import (
    BOOL,
    Column,
    Derived,
    Filtered,
    InMemory,
    Prefixes,
    Tree,
    as_flag,
    each,
    episode_ends,
    scan,
)
from ...containers.listing import EPISODE_LENGTHS
from . import edges, evidence, naming
from .reading import Reading

MOST_ENVIRONMENTS = 4096  # Each takes a pass through the rows.

_ENVIRONMENTS = ("env", "envid", "envids", "envidx", "envindex", "environment", "environmentid")
_VALID = ("filled", "valid", "valids", "mask", "masks", "attentionmask")


def meaning(fields: Tree, reading: Reading) -> str:
    """One of `AXES`."""
    given, width = reading.options.axes, _second_axis(fields, reading.options.axes is not None)
    if given not in (None, "steps") and width is None:
        shapes = ", ".join(str(each) for each in evidence.leaves(_standard(fields))[:6])
        raise ArgumentError(f"axes is {given!r}, but these do not share two axes: {shapes}")
    if given is not None or width is None:
        return given or "steps"
    count, obs = naming.counting_column(fields).rows, evidence.leaves(fields["obs"])[0]
    if why := _shows_episodes(fields, count, width, reading):
        reading.infer(f"the first axis counts episodes and the second steps, since {why}")
        return "episodes,steps"
    if any(len(c.squeezed().shape) == 1 for c in evidence.leaves(_flags(fields))):
        reading.infer("the second axis counts agents, which share their end flags")
        return "steps"
    raise FormatError(
        f"{reading.path}: {obs} and the other arrays share a second axis of {width:,}. Say what "
        f"the two axes count: --axes episodes,steps for {count:,} episodes; --axes "
        f"steps,environments for {width:,} environments; or --axes steps if each of {count:,} "
        "rows is one step, as of several agents"
    )


def joined_episodes(fields: Tree, reading: Reading) -> Tree:
    """Arrays of `(episodes, steps, ...)`, as a container lists episodes that it has joined."""
    count, width = naming.counting_column(fields).shape[:2]
    if count > edges.MOST_EPISODES:
        raise ArgumentError(f"{reading.path} has more than {edges.MOST_EPISODES:,} episodes")
    stated = naming.find(fields, edges.LENGTHS, reading, lambda column: column.rows == count)
    lengths = None if stated is None else edges.index_in(stated, reading)
    if stated is None or lengths is None:
        lengths = _unpadded_lengths(fields, count, width, reading)
    elif not 0 <= lengths.min() <= lengths.max() <= width:
        raise edges.misfit(stated, f"an episode has room for only {width:,} steps", reading)
    else:
        reading.infer(f"each episode is cut to {stated.name}")
        fields = naming.used_up(fields, stated, reading)

    def joined(column: Column) -> Column:
        if column.shape[:2] not in ((count, width), (count, width + 1)):
            if column.rows == count and len(column.shape) == 1 and not lengths.all():
                return Filtered(column, InMemory("", lengths > 0), int((lengths > 0).sum()))
            return column
        own = np.where(lengths > 0, lengths + column.shape[1] - width, 0)
        if (own == column.shape[1]).all():
            return column.flattened()
        return Filtered(column.flattened(), Prefixes(own, column.shape[1]), int(own.sum()))

    return {**each(fields, joined), EPISODE_LENGTHS: InMemory("the first axis", lengths)}


def environments(fields: Tree, axes: str, reading: Reading) -> list[Tree]:
    """The rows of each: by the second axis, or by an array that numbers them."""
    counting = naming.counting_column(fields)
    if axes == "steps,environments":
        rows, width = counting.shape[:2]

        def own(number: int, column: Column) -> Column:
            has_both = column.shape[1:2] == (width,) and column.has_rows(rows, rows + 1)
            return column.at_index(number) if has_both else column

        _require_few(width, reading)
        return [each(fields, partial(own, number)) for number in range(width)]
    numbers = naming.find(fields, _ENVIRONMENTS, reading, lambda c: c.shape == (counting.rows,))
    if numbers is None or numbers.dtype.kind not in "iu":
        return [fields]
    counts: dict[int, int] = {}
    for [piece] in scan([numbers], reading.plan):
        for number, count in zip(*np.unique(piece, return_counts=True), strict=True):
            counts[int(number)] = counts.get(int(number), 0) + int(count)
        _require_few(len(counts), reading)
    if len(counts) < 2:
        return [fields]
    reading.infer(f"each value of {numbers.name} is an environment, and so a stream")
    return [_rows_of(fields, numbers, number, counts[number]) for number in sorted(counts)]


def _rows_of(fields: Tree, numbers: Column, number: int, count: int) -> Tree:
    is_own = Derived(lambda rows: rows == number, [numbers], (), BOOL)
    own: Tree = each(fields, lambda c: Filtered(c, is_own, count) if c.has_rows(is_own.rows) else c)
    return own


def _require_few(count: int, reading: Reading) -> None:
    if count > MOST_ENVIRONMENTS:
        raise FormatError(
            f"{reading.path} has more than {MOST_ENVIRONMENTS:,} environments; save them with "
            "episodes as the first axis, or in several files"
        )


def _standard(fields: Tree) -> Tree:
    return {name: fields[name] for name in naming.STANDARD if name in fields}


def _flags(fields: Tree) -> Tree:
    return {name: fields[name] for name in END_FLAGS if name in fields}


def _second_axis(fields: Tree, is_told: bool) -> int | None:
    """Its length, if the fields share it, and that is hardly by chance."""
    counting = naming.counting_column(fields)
    if len(counting.shape) < 2 or (counting.shape[1] < 2 and not is_told):
        return None
    width, shared = counting.shape[1], _standard(fields)
    for name, node in shared.items():
        for column in evidence.leaves(node):
            is_single = name in END_FLAGS and len(column.squeezed().shape) == 1
            fits = column.shape[1:2] == (width,) or (
                name == "obs" and column.shape[1:2] == (width + 1,)
            )
            if not (column.has_rows(column.rows) and (fits or is_single)):
                return None
    # As many joints may be observed as are driven, and a frame may have as many channels.
    is_vector = [
        all(len(c.shape) == 2 and c.dtype.kind == "f" for c in evidence.leaves(shared[name]))
        for name in ("obs", "action")
        if name in shared
    ]
    has_outcome = "reward" in shared or any(
        len(c.shape) > 1 for c in evidence.leaves(_flags(fields))
    )
    is_chance = (all if has_outcome else any)(is_vector)
    return None if is_chance and not is_told else width


def _shows_episodes(fields: Tree, count: int, width: int, reading: Reading) -> str | None:
    """What confirms that each row is an episode, if anything does."""
    obs = evidence.leaves(fields["obs"])[0]
    if obs.shape[:2] == (count, width + 1):
        return "there is one more observation along it"
    lengths = naming.find(fields, edges.LENGTHS, reading, lambda column: column.shape == (count,))
    if lengths is not None:
        return f"{lengths.name} has a number for each"
    if "next_obs" in fields:
        own, following = (each(fields[n], lambda c: c.flattened()) for n in ("obs", "next_obs"))
        if evidence.follows(own, following, reading.plan):
            return "each next observation is the following one along it"
    flags = [flag for flag in evidence.leaves(_flags(fields)) if flag.shape[:2] == (count, width)]
    if (
        flags
        and count > 1
        and all(len(flag.shape) == 2 or flag.shape[2:] == (1,) for flag in flags)
    ):
        ends = _flat_ends(fields, count * width)
        at_last = Filtered(ends, Prefixes(np.full(count, width - 1), width), count * (width - 1))
        if (evidence.count_set(ends, reading.plan), evidence.count_set(at_last, reading.plan)) == (
            count,
            0,
        ):
            return "only its last step ends each"
    return None


def _flat_ends(fields: Tree, rows: int) -> Column:
    flags = {
        n: flag for n, flag in _flags(fields).items() if len(evidence.leaves(flag)[0].shape) > 1
    }
    return episode_ends(each(flags, lambda column: column.flattened()), rows)


def _unpadded_lengths(fields: Tree, count: int, width: int, reading: Reading) -> Int64s:
    """Padding is what a mask leaves out at the end of an episode, or else blank steps there."""

    def up_to_last(is_used: Column, steps: int = width) -> Int64s:
        lengths, start = np.zeros(count, np.int64), 0
        for [piece] in scan([is_used], reading.plan):
            episodes, places = np.divmod(start + np.flatnonzero(piece), steps)
            lengths[episodes] = places + 1  # Of several for one episode, the last stays.
            start += len(piece)
        return lengths

    def used(tree: Tree) -> Int64s:
        flat = each(tree, lambda column: column.flattened())
        is_used = Derived(evidence.are_used, evidence.leaves(flat), (), BOOL)
        return up_to_last(is_used, evidence.leaves(tree)[0].shape[1])

    lengths = np.full(count, width)
    mask = naming.find(fields, _VALID, reading, lambda column: column.shape[:2] == (count, width))
    if evidence.can_be_blank(fields["obs"]):
        steps: Tree = {name: fields[name] for name in ("action", "reward") if name in fields}
        finals = evidence.leaves(fields["obs"])[0].shape[1] - width
        lengths = np.maximum(used({"obs": fields["obs"]}) - finals, 0)
        if steps and all(column.dtype.kind in "biuf" for column in evidence.leaves(steps)):
            lengths = np.maximum(lengths, used(steps))
    # A mask may as well be 1 - done, which leaves out only a step that is not blank.
    if mask is not None and evidence.is_flag(mask.flattened(), reading.plan):
        valid = up_to_last(as_flag(mask.flattened()))
        if "mask" not in mask.name.lower() or (
            (lengths == width).all() and (valid < width - 1).any()
        ):
            lengths = valid
    if (lengths < width).any():
        reading.infer(f"{int((width - lengths).sum()):,} steps are padding, and are left out")
    return lengths
