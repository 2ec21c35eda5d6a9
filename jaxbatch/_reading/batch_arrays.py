"""The arrays of a batch of records, which are filled while the records are still being read.

A record is copied as soon as the user's code returns it, since that code may fill the same memory
again for the next one. If the copy goes straight to the record's place in the batch, stacking the
records has nothing left to do.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.buffers import aligned_empty

_SMALLEST_ROW = 4096  # Fewer bytes are quicker to copy twice than to keep track of.


class _Field(NamedTuple):
    batch: np.ndarray
    rows: list[np.ndarray]
    """The views of `batch` that have been filled."""


class BatchArrays:
    def __init__(self, size: int) -> None:
        self._size = size
        self._fields: dict[Hashable, _Field] = {}

    def copy(self, array: np.ndarray, path: Hashable) -> np.ndarray:
        """Return a copy of a record's field. If it fits, it is the next row of the batch."""
        if array.nbytes < _SMALLEST_ROW:
            return array.copy()
        if path not in self._fields:
            if not dtypes.is_numeric(array.dtype) or not array.dtype.isnative:
                return array.copy()
            self._fields[path] = _Field(aligned_empty((self._size, *array.shape), array.dtype), [])
        batch, rows = self._fields[path]
        if len(rows) == len(batch) or array.shape != batch.shape[1:] or array.dtype != batch.dtype:
            return array.copy()
        row = batch[len(rows)]
        row[...] = array
        rows.append(row)
        return row

    def stacked(self, arrays: Sequence[Any]) -> np.ndarray | None:
        """Return the batch whose rows are these very arrays, in this order, if there is one."""
        for batch, rows in self._fields.values():
            if len(batch) == len(rows) == len(arrays) and all(map(operator.is_, rows, arrays)):
                return batch
        return None
