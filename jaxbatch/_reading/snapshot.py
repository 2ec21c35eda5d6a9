"""A record as it is now. User code may fill one buffer, and return that for every record."""

import collections
import copy
import dataclasses
from typing import Any

import numpy as np

from jaxbatch._core.extras import is_instance
from jaxbatch._reading.batch_arrays import BatchArrays

_IMMUTABLE = {int, float, bool, str, bytes, type(None), *np.sctypeDict.values()} - {np.void}


def snapshot(value: Any, batch: BatchArrays | None = None, path: tuple[Any, ...] = ()) -> Any:
    """Return a copy of a record's arrays and containers. Objects of other kinds are not copied.

    With `batch`, large arrays are copied to their places in it.
    """
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray:
        return value.copy() if batch is None else batch.copy(value, path)
    if kind is dict:
        return {key: snapshot(field, batch, (*path, key)) for key, field in value.items()}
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
    except (
        TypeError,
        KeyError,
    ):  # It is frozen, or its `__getattr__` trips `copy` up.
        return value
    return mapping


def _snapshot_of_dataclass(value: Any, batch: BatchArrays | None, path: tuple[Any, ...]) -> Any:
    record = copy.copy(value)
    for field in dataclasses.fields(value):
        if hasattr(value, field.name):
            copied = snapshot(getattr(value, field.name), batch, (*path, field.name))
            object.__setattr__(record, field.name, copied)  # The class may be frozen.
    return record


def _snapshots(fields: Any, batch: BatchArrays | None, path: tuple[Any, ...]) -> list[Any]:
    return [snapshot(field, batch, (*path, i)) for i, field in enumerate(fields)]
