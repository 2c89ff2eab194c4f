"""Several sources as one, and the newest rows of one."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from ...errors import SchemaError
from ...fields import dtypes, trees
from ...fields.packing import Packing
from ...fields.roles import Roles
from ...fields.schema import Field, Schema
from ...fields.values import fit
from ..source import PLAIN, Accepts, MemoryPlan, RowBatch, RowBatches, Source


class Merged:
    """Sources of one stream each are joined into one. Otherwise each stream stays its own."""

    format = "merged"

    def __init__(self, sources: Sequence[Source], names: Sequence[str]) -> None:
        self._sources, self.schema = sources, _common_schema(sources, names)
        self.lengths = [length for source in sources for length in source.lengths]
        # The source that each stream is from, and so its age: earlier sources are older.
        self.origins = [number for number, source in enumerate(sources) for _ in source.lengths]
        self._is_joined = len(self.lengths) == len(sources)
        if self._is_joined:
            self.lengths, self.origins = [sum(self.lengths)], [0]
        self.capacity: int | None = None
        self.attributes = {k: v for source in sources for k, v in source.attributes.items()}
        # One source's `store_as` must not narrow another's values.
        is_alike = all(
            (s.packing, s.schema.tree) == (sources[0].packing, self.schema.tree) for s in sources
        )
        self.packing = sources[0].packing if is_alike else Packing()
        self.alpha = next((source.alpha for source in sources if source.alpha is not None), None)

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        streams_before, has_rows = 0, False
        for source in self._sources:
            numbers = [source.schema.numbers[leaf.path] for leaf in self.schema.leaves]
            is_seam = self._is_joined and has_rows
            with closing(source.batches(plan)) as batches:
                for batch in batches:
                    arrays = [
                        fit(batch.arrays[number], leaf.dtype, leaf.path)
                        for number, leaf in zip(numbers, self.schema.leaves, strict=True)
                    ]
                    batch = batch._replace(stream=streams_before + batch.stream, arrays=arrays)
                    if self.alpha is not None and batch.priorities is None:
                        batch = batch._replace(priorities=np.ones(len(batch.first), np.float32))
                    yield starting_episode(batch) if is_seam else batch
                    is_seam, has_rows = False, True
            streams_before += 0 if self._is_joined else len(source.lengths)

    def close(self) -> None:
        """Whoever opened the sources closes them."""


def _common_schema(sources: Sequence[Source], names: Sequence[str]) -> Schema:
    first = sources[0].schema
    fields = {leaf.path: Field(leaf.shape, leaf.dtype) for leaf in first.leaves}
    for source, name in zip(sources, names, strict=True):
        if apart := sorted(set(fields) ^ set(source.schema.numbers)):
            raise SchemaError(
                f"only one of {names[0]} and {name} has {', '.join(apart)}; choose the fields to "
                "keep with fields (--fields), or match them with rename (--rename)"
            )
        for leaf in source.schema.leaves:
            known = fields[leaf.path]
            dtype = dtypes.common(known.dtype, leaf.dtype)
            if dtype is None or leaf.shape != known.shape:
                raise SchemaError(
                    f"field {leaf.path!r} is {known} in {names[0]}, and "
                    f"{Field(leaf.shape, leaf.dtype)} in {name}"
                )
            fields[leaf.path] = Field(known.shape, dtype)
    roles: Roles = {}
    for source, name in zip(sources, names, strict=True):
        for role, field in source.schema.roles.items():
            if roles.setdefault(role, field) != field:
                raise SchemaError(
                    f"{role} is {roles[role]!r} in an earlier source, and {field!r} in {name}; say "
                    "which is meant with roles (--roles)"
                )
    tree = trees.transform(first.tree, lambda keys, _: fields[trees.path_of(keys)])
    return Schema.declare(tree, roles)


class Newest:
    """The last `rows` rows of each of another source's streams."""

    def __init__(self, source: Source, rows: int) -> None:
        self._source, self.format, self.schema = source, source.format, source.schema
        self.capacity, self.alpha, self.packing = source.capacity, source.alpha, source.packing
        self.attributes = source.attributes
        self.lengths = [min(length, rows) for length in source.lengths]

    def batches(self, plan: MemoryPlan, accepts: Accepts = PLAIN) -> RowBatches:
        excess = [
            all_ - kept for all_, kept in zip(self._source.lengths, self.lengths, strict=True)
        ]
        with closing(self._source.batches(plan)) as batches:
            for batch in batches:
                dropped = min(excess[batch.stream], len(batch.first))
                excess[batch.stream] -= dropped
                if dropped < len(batch.first):
                    yield batch.slice(dropped, len(batch.first))

    def close(self) -> None:
        """Whoever opened the source closes it."""


def starting_episode(batch: RowBatch) -> RowBatch:
    """For rows that are put after others which they did not follow."""
    return batch._replace(first=np.append(True, batch.first[1:]))
