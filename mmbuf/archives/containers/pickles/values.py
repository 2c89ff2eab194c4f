"""Seeing through stand-ins to the dicts, sequences and arrays that people keep their data in."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ....fields.schema import MAX_LEAVES
from . import arrays
from .nodes import LIST, StandIn, StoredArray, class_name, entries
from .shelf import Items, Shelf

SEQUENCES = (tuple, list, Items)


class PickledTable(dict[str, Any]):
    """The columns of a DataFrame."""


def plain(node: Any, shelf: Shelf) -> Any:
    """A dict or one of `SEQUENCES`, for an object that serves as one. Anything else as it is."""
    if type(node) is not StandIn:
        return node
    name = node.maker.name
    if node.batches is not None or node.maker == LIST:
        batches = node.batches or []
        return Items(shelf, batches, sum(count for _, count in batches))
    if name == "_reconstruct" and class_name(node.state[-1]) == "list":
        return _object_array(node, shelf)
    if name == "DataFrame":
        return _table(node, shelf)
    if name == "deque" and not node.entries:  # Before Python 3.5, its items were an argument.
        return plain(node.arguments[0], shelf) if node.arguments else ()
    if (members := entries(node)) is not None:
        wrapped = {"LazyFrames": "_frames", "DictObs": "_d"}.get(name)  # Gym's, and imitation's
        return _unwrapped(members[wrapped], shelf) if wrapped in members else members
    if class_name(node.state) == "list":  # a frozen dataclass with slots
        return tuple(_few(node.state, shelf))
    if len(node.arguments) == 1 and type(node.arguments[0]) is int:  # a member of an enum
        return node.arguments[0]
    return node.arguments if len(node.arguments) > 1 else node  # a named tuple


def _unwrapped(node: Any, shelf: Shelf) -> Any:
    return plain(node, shelf) if class_name(node) == "list" else node


def _few(node: Any, shelf: Shelf) -> list[Any]:
    items = plain(node, shelf)
    if len(items) > 64 * MAX_LEAVES:
        raise ValueError(f"its pickle has {len(items):,} columns")
    return list(items)


def _object_array(node: StandIn, shelf: Shelf) -> Any:
    shape, items = arrays.sizes(node.state[1]), plain(node.state[-1], shelf)
    if math.prod(shape) != len(items):
        raise ValueError(f"its pickle has {len(items):,} objects for the shape {shape}")
    if not shape:  # `np.save` wraps a dict in an array of no axes.
        return plain(next(iter(items)), shelf)
    return replace(items, length=shape[0], row_shape=shape[1:]) if len(items) else ()


def _table(frame: StandIn, shelf: Shelf) -> PickledTable:
    """pandas keeps the columns of each dtype as the rows of one block."""
    manager = frame.state.get("_mgr") or frame.state["_data"]
    if manager.state is None:
        blocks, axes = [block.arguments[:2] for block in manager.arguments[0]], manager.arguments[1]
    else:  # before pandas 1.3
        described = manager.state[3]["0.14.1"]
        blocks = [(each["values"], each["mgr_locs"]) for each in _few(described["blocks"], shelf)]
        axes = described["axes"]
    header, index = (axis.arguments[1] for axis in _few(axes, shelf))
    names = _column_names(header, shelf)
    table = PickledTable(dict.fromkeys(names))
    if len(table) < len(names):
        raise ValueError("two columns of its DataFrame have one name")
    for block, places in blocks:
        if type(places) is StoredArray:
            numbers = arrays.read(places, shelf).tolist()
        else:
            numbers = range(len(names))[slice(*places.arguments)]
        for row, number in enumerate(numbers):
            table[names[number]] = _block_row(plain(block, shelf), row)
    if "codes" in index:  # A level of a MultiIndex may number the episodes.
        levels = zip(_few(index["names"], shelf), _few(index["codes"], shelf), strict=True)
    else:
        levels = zip([index["name"]], [index.get("data")], strict=True)
    table.update({name: level for name, level in levels if type(name) is str and name not in table})
    return table


def _block_row(block: Any, row: int) -> Any:
    """None for pandas' own dtypes, such as categories."""
    if type(block) is StoredArray and len(block.shape) == 2:
        return arrays.row_of(block, row)
    if type(block) is Items and len(block.row_shape) == 1:
        [length] = block.row_shape
        return replace(block, length=length, start=row * length, row_shape=())
    return None


def _column_names(header: dict[str, Any], shelf: Shelf) -> list[str]:
    if "stop" in header:
        numbers = range(header["start"], header["stop"], header["step"])
        return list(map(str, numbers[: 64 * MAX_LEAVES]))
    if "data" not in header:
        raise ValueError("the columns of its DataFrame have several levels of names")
    names = header["data"]
    if type(names) is StoredArray:
        return list(map(str, arrays.read(names, shelf)))
    if class_name(names).startswith("ArrowStringArray"):
        _, count, _, first, buffers = names.state["_pa_array"].arguments[0][:5]
        _, ends, text = (each and each.arguments[0] for each in _few(buffers, shelf))
        edges = np.frombuffer(shelf.read(ends, 8 * first, 8 * count + 8), "<i8").tolist()
        return [shelf.read(text, start, stop - start).decode() for start, stop in pairwise(edges)]
    if class_name(names) != "_reconstruct":  # pandas' own array of Python's strings
        names = names.state[1]
    return [name if type(name) is str else str(arrays.number(name)) for name in _few(names, shelf)]
