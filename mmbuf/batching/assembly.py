"""Reading chosen rows into a batch: as they are, or as n-step transitions, padded or not."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import SchemaError
from ..fields import trees
from ..fields.values import Array, Batch, Int64s
from ..sampling.request import Names
from ..storage.kernels.tables import GONE, OK
from ..storage.read.reader import Projection, Reader
from .selection import Selection

_MOST_SELECTIONS = 64
_SUM_BYTES = 1 << 19


class Plan(NamedTuple):
    """What to read. Making it needs the handle's lock; reading it does not."""

    ids: Int64s  # (n,) or (n, length). Padding repeats a window's last row.
    fields: Names | None
    marks: Names = ()
    mask: NDArray[np.bool_] | None = None
    steps: Int64s | None = None  # for each row, how many its n-step transition spans
    gamma: float = 1.0
    weights: NDArray[np.float32] | None = None


class _LappedError(Exception):
    """A writer reused a row's space before it was read."""


class Assembler:
    """Not thread-safe. Give each thread one, with a reader of its own."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self._selections: dict[tuple[Names | None, Names], Selection] = {}

    def selection(self, fields: Names | None, marks: Names = ()) -> Selection:
        selection = self._selections.get((fields, marks))
        if selection is None:
            if len(self._selections) >= _MOST_SELECTIONS:
                self._selections.clear()
            selection = Selection(
                self.reader.layout, self.reader.files.state.ids.offset, fields, marks
            )
            self._selections[fields, marks] = selection
        return selection

    def assemble(self, plan: Plan) -> Batch | None:
        """The batch, or None if some of its rows are gone."""
        selection, ids = self.selection(plan.fields, plan.marks), plan.ids.flatten()
        try:
            if plan.steps is None:
                batch = selection.batch(ids, self._read(ids, selection.columns))
            else:
                batch = self._n_step(ids, plan.steps, plan.gamma, selection)
        except _LappedError:
            return None
        if plan.mask is not None:
            blank(batch, np.flatnonzero(~plan.mask))
            batch["_mask"] = plan.mask.ravel()
        if plan.ids.ndim > 1:
            batch = reshaped(batch, plan.ids.shape)
        if plan.weights is not None:
            batch["_weight"] = plan.weights
        return batch

    def _n_step(self, ids: Int64s, steps: Int64s, gamma: float, selection: Selection) -> Batch:
        early = self._read(ids, selection.early)
        late = self._read(ids + (steps - 1), selection.late)
        sums = self._discounted_sums(ids, steps, gamma, selection.rewards)
        batch = selection.batch(ids, selection.interleave(early, late, sums))
        batch["_discount"] = (gamma**steps).astype(np.float32)
        return batch

    def _discounted_sums(
        self, ids: Int64s, steps: Int64s, gamma: float, columns: Projection
    ) -> list[Array]:
        """Summed in float64, a few steps at a time, so that memory does not grow with `n_step`."""
        firsts = self._read(ids, columns)
        if any(array.dtype.names for array in firsts):
            raise SchemaError("summing bfloat16 or 8-bit rewards needs the ml_dtypes package")
        totals = [array.astype(np.float64) for array in firsts]
        size = ids.nbytes + sum(total.nbytes for total in totals)
        most, width = steps.max(initial=1) if totals else 1, max(1, _SUM_BYTES // max(1, size))
        with np.errstate(all="ignore"):
            for start in range(1, most, width):
                offsets = np.arange(start, min(start + width, most))
                rows, within = np.nonzero(offsets < steps[:, np.newaxis])
                factors = (gamma**offsets)[within]
                rewards = self._read(ids[rows] + offsets[within], columns)
                for total, array in zip(totals, rewards, strict=True):
                    np.add.at(total, rows, (array.astype(np.float64).T * factors).T)
            kinds = [np.float32 if each.dtype.kind in "biu" else each.dtype for each in firsts]
            return [total.astype(kind) for total, kind in zip(totals, kinds, strict=True)]

    def _read(self, ids: Int64s, columns: Projection) -> list[Array]:
        status, row, arrays = self.reader.attempt(ids, columns, 0)
        if status == GONE:
            raise _LappedError
        if status != OK:
            raise self.reader.fault(status, int(ids[row]))
        return arrays


def blank(batch: Batch, rows: Int64s) -> None:
    """Turn some rows of a flat batch into padding."""
    for _, array in trees.walk(batch):
        if array.size:
            array.reshape(len(array), -1).view(np.uint8)[rows] = 0
    batch["_id"][rows] = -1


def reshaped(batch: Batch, lead: tuple[int, ...]) -> Batch:
    """The batch with `lead` in the place of each array's first axis."""
    result: Batch = trees.transform(batch, lambda _, array: array.reshape(lead + array.shape[1:]))
    return result
