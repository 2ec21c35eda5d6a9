"""Copies of records, taken as soon as the user's code returns them.

That code may fill one buffer again and again, and return it for every record. So each record has
to be copied before the next is read. A large array is copied straight to its place in the batch,
and then `stack` has nothing left to do for it.
"""

import collections
import copy
import dataclasses
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._core.extras import is_instance

_IMMUTABLE = {int, float, bool, str, bytes, type(None), *np.sctypeDict.values()} - {np.void}
_SMALLEST_ROW = 4096  # Fewer bytes are quicker to copy twice than to keep track of.


class BatchArrays:
    """The arrays of a batch of `size` records, which are filled while the records are read."""

    def __init__(self, size: int) -> None:
        self._size = size
        # For each field, this has its array, and the views of the rows that have been filled.
        self._fields: dict[Hashable, tuple[np.ndarray, list[np.ndarray]]] = {}

    def copy(self, array: np.ndarray, path: Hashable) -> np.ndarray:
        """Return a copy of a record's field. If it fits, it is the next row of the batch."""
        if path not in self._fields:
            if not dtypes.is_numeric(array.dtype) or not array.dtype.isnative:
                return array.copy()
            batch = aligned_empty((self._size, *array.shape), array.dtype)
            self._fields[path] = (batch, [])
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


def snapshot(value: Any, batch: BatchArrays | None = None, path: tuple[Any, ...] = ()) -> Any:
    """Return a copy of a record's arrays and containers. Objects of other kinds are not copied.

    With `batch`, large arrays are copied to their places in it.
    """
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray:
        if batch is None or value.nbytes < _SMALLEST_ROW:
            return value.copy()
        return batch.copy(value, path)
    if kind is dict:
        fields = value.copy()
        for key, field in value.items():
            if type(field) not in _IMMUTABLE:
                fields[key] = snapshot(field, batch, (*path, key))
        return fields
    if kind is list and _IMMUTABLE.issuperset(map(type, value)):
        return value.copy()
    if kind is list or kind is tuple:
        return kind(_snapshots(value, batch, path))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_snapshots(value, batch, path))

    if isinstance(value, np.memmap):
        return value  # It is a file's, and `collate` may want only a little of it.
    if isinstance(value, np.ndarray | np.void | bytearray):
        return value.copy()
    if is_instance(value, "torch", "Tensor"):
        return value.clone()
    if isinstance(value, dict | collections.UserDict):
        return _snapshot_of_mapping(value, batch, path)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _snapshot_of_dataclass(value, batch, path)
    return value


def _snapshot_of_mapping(value: Any, batch: BatchArrays | None, path: tuple[Any, ...]) -> Any:
    try:
        mapping = copy.copy(value)
        for key, field in value.items():
            mapping[key] = snapshot(field, batch, (*path, key))
    except (TypeError, KeyError):
        return value  # It is frozen, or its `__getattr__` trips `copy` up.
    return mapping


def _snapshot_of_dataclass(value: Any, batch: BatchArrays | None, path: tuple[Any, ...]) -> Any:
    record = copy.copy(value)
    for field in dataclasses.fields(value):
        if hasattr(value, field.name):
            copied = snapshot(getattr(value, field.name), batch, (*path, field.name))
            object.__setattr__(record, field.name, copied)  # The class may be frozen.
    return record


def _snapshots(
    fields: Iterable[Any], batch: BatchArrays | None, path: tuple[Any, ...]
) -> list[Any]:
    return [snapshot(field, batch, (*path, i)) for i, field in enumerate(fields)]
