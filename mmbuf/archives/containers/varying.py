"""Columns of text, and of arrays whose first axis varies, from their items laid end to end."""

from contextlib import ExitStack

import numpy as np

from ...fields import dtypes, variable
from ...fields.schema import Field
from ..source import MemoryPlan
from .columns import Column, Objects, opened, scan
from .hdf5_reader import ChunkReader, Pieces

TEXT = Field((), dtypes.TEXT)


class Split(Column):
    """Each row has as many `items` as `lengths` says. Those of a text are its bytes in UTF-8."""

    def __init__(self, items: Column, lengths: Column, longest: int, is_text: bool = False) -> None:
        field = TEXT if is_text else Field((None, *items.shape[1:]), items.dtype)
        objects = Objects(field, longest * (4 if is_text else items.row_bytes))
        super().__init__(items.name, (lengths.rows,), objects.dtype)
        self.inputs, self._is_text = [items, lengths], is_text

    @classmethod
    def of(cls, items: Column, lengths: Column, plan: MemoryPlan) -> "Split":
        return cls(items, lengths, max(int(piece.max()) for [piece] in scan([lengths], plan)))

    def pieces(self, reader: ChunkReader, start: int, stop: int) -> Pieces:
        items, lengths = self.inputs
        first = sum(int(piece.sum()) for piece in lengths.pieces(reader, 0, start))
        with ExitStack() as stack:
            counts = opened(lengths, reader, start, stop, stack)
            joined = opened(items, reader, first, items.rows, stack)
            for rows in self.steps(reader, start, stop):
                stops = np.cumsum(counts.take(rows.stop - rows.start)).tolist()
                block = joined.take(stops[-1])
                parts = [block[low:high] for low, high in zip([0, *stops], stops, strict=False)]
                if self._is_text:
                    yield variable.column([str(p.data, "utf-8", "surrogatepass") for p in parts])
                else:
                    yield variable.column(parts)
