"""The schema as a table, by which a kernel finds, checks and stages the caller's values."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...fields import dtypes, trees
from ...fields.encodings import FieldEncoding
from ...fields.values import Array
from ..format.layout import Layout
from ..kernels.jit import bound
from ..kernels.objects import MISSHAPEN, NODE, TYPES, knows_the_objects, take_in

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


class Intake:
    """`take_in(id(fields), rows)` is the kernel, and fills `columns`: one for each leaf.

    If `sums_rewards`, it fills `rewards` too, as there is at most one number to sum.
    """

    def __init__(self, layout: Layout, columns: Sequence[Array], rewards: Array) -> None:
        self._layout, self._columns = layout, columns
        self._shapes = [np.array(encoding.leaf.shape, np.int64) for encoding in layout.encodings]
        self._leaf_rows: list[int] = []
        nodes: list[Any] = []
        self._describe(layout.schema.template, -1, 0, nodes)
        self._nodes = np.concatenate(nodes)
        summed = [
            self._nodes[self._leaf_rows[number]] for number in layout.schema.playing("reward")
        ]
        self.sums_rewards = [node["is_float"] for node in summed] in ([], [True])
        if summed and self.sums_rewards:
            summed[0]["sums"] = rewards.ctypes.data
        fixed = self._nodes, np.array([id(kind) for kind in TYPES], np.int64)
        self.take_in = partial(bound(take_in, *fixed, 0, 0), *fixed)
        if not knows_the_objects():
            self.take_in = partial(lambda *_: MISSHAPEN)

    def leaves_left(self, left: int) -> Iterable[int]:
        """The numbers of the leaves that the last call did not stage, given its result."""
        if left == MISSHAPEN:
            return range(len(self._leaf_rows))
        found = self._nodes["found"].tolist()
        return [number for number, row in enumerate(self._leaf_rows) if found[row]]

    def _describe(self, template: Any, parent: int, key: int, nodes: list[Any]) -> None:
        row, node = len(nodes), np.zeros(1, NODE)
        nodes.append(node)
        node["parent"], node["key"] = parent, key
        if not trees.is_branch(template):
            self._leaf_rows.append(row)
            encoding, column = self._layout.encodings[template], self._columns[template]
            _describe_leaf(node, encoding, column, self._shapes[template])
            return
        is_tuple = type(template) is tuple
        node["members"], node["is_tuple"] = len(template), is_tuple
        for index, (name, child) in enumerate(trees.children(template)):
            self._describe(child, row, index if is_tuple else id(name), nodes)


def _describe_leaf(node: Any, encoding: FieldEncoding, column: Array, shape: Array) -> None:
    dtype = encoding.leaf.dtype
    node["members"], node["least"], node["most"] = -1, 1, 0
    is_plain = dtype.kind in "biuf" and dtype.isnative and dtype.itemsize <= 8
    is_in_order = encoding.quantizer is None and (encoding.depth == 1 or encoding.axis == 0)
    if not (is_plain and is_in_order and encoding.leaf.nbytes) or dtypes.is_small_float(dtype.name):
        return
    node["type"], node["axes"], node["shape"] = id(dtype.type), len(shape), shape.ctypes.data
    node["target"], node["row_stride"] = column.ctypes.data, column.strides[0]
    node["frames"], node["frame_bytes"] = encoding.depth, encoding.frame_bytes
    if encoding.depth > 1:
        node["frame_stride"] = column.strides[1]
    if dtype in _FLOATS:
        node["is_float"] = encoding.leaf.nbytes == dtype.itemsize
        node["most"] = 2 ** np.finfo(dtype).nmant
        node["least"] = -node["most"]
    elif dtype.kind == "b":
        node["least"], node["most"] = 0, 1
    elif dtype.kind != "f":
        node["least"], node["most"] = np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)
