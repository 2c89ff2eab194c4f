"""The fields that a call asks for, and how to make a batch of them."""

from ..fields import trees
from ..fields.values import Array, Batch, Int64s
from ..sampling.request import Names
from ..storage.format.layout import Layout
from ..storage.kernels.ids import issue
from ..storage.kernels.tables import FIRST, NO_NEXT
from ..storage.read.reader import Projection

MARKS = frozenset(("_id", "_first", "_has_next", "_priority"))
_KEYS = MARKS | {"_weight", "_discount", "_mask"}


class Selection:
    """Not thread-safe. With no `fields`, all of them. `marks` are added in either case."""

    def __init__(self, layout: Layout, id_offset: int, fields: Names | None, marks: Names) -> None:
        self._id_offset = id_offset
        template, marks = layout.schema.template, (*marks, *(fields or ()))
        if fields is not None:
            template = layout.schema.select(name for name in fields if name not in _KEYS)
        self._first, self._has_next = "_first" in marks, "_has_next" in marks
        self._priority = "_priority" in marks and layout.priority_log is not None
        numbers = [number for _, number in trees.walk(template)]
        order = {number: index for index, number in enumerate(numbers)}
        self._template = trees.transform(template, lambda _, number: order[number])
        self._names = () if any(map(trees.is_branch, template.values())) else tuple(template)
        self._count = len(numbers)
        extras = {"priorities": self._priority, "flags": self._first or self._has_next}
        self.columns = Projection(layout, numbers, **extras)

        # For n-step rows: which arrays are the first step's, the last step's, and sums.
        def role(number: int) -> int:
            name = layout.schema.leaves[number].name
            return (
                2 if name == layout.schema.roles.get("reward") else int(name in layout.schema.late)
            )

        roles = [[number for number in numbers if role(number) == each] for each in range(3)]
        self.early = Projection(layout, roles[0], **extras)
        self.late, self.rewards = Projection(layout, roles[1]), Projection(layout, roles[2])
        self._roles = [role(number) for number in numbers]

    def interleave(self, early: list[Array], late: list[Array], sums: list[Array]) -> list[Array]:
        """The arrays of the three roles, in the order in which `columns` gives them."""
        sources = [iter(early), iter(late), iter(sums)]
        return [next(sources[role]) for role in self._roles] + list(sources[0])

    def batch(self, ids: Int64s, arrays: list[Array]) -> Batch:
        """It takes over the stored `ids`, and turns them into those that callers see."""
        batch: Batch = dict(zip(self._names, arrays)) or trees.fill(self._template, arrays)  # noqa: B905
        issue(self._id_offset, ids)
        batch["_id"] = ids
        if len(arrays) > self._count:
            if self._first:
                batch["_first"] = arrays[-1] & FIRST != 0
            if self._has_next:
                batch["_has_next"] = arrays[-1] & NO_NEXT == 0
            if self._priority:
                batch["_priority"] = abs(arrays[self._count]["priority"])
        return batch
