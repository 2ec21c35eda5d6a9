"""The default `collate` function, which stacks each field of the records into one array."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree, as_objects
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._reading.snapshot import BatchArrays

_Path: TypeAlias = tuple[Any, ...]
"""The keys that lead from a record to one of its fields."""


def stack(
    records: Sequence[Any],
    numbers: Sequence[Any],
    x64: bool,
    *,
    like_torch: bool = False,
    uneven: Collection[str] = (),
    keeps_text: bool = False,
    batch_arrays: BatchArrays | None = None,
) -> PyTree:
    """Return a pytree like each of the records, whose arrays have a row for each record.

    Args:
        records: The records. A list of numbers in one is a single field, and a tuple has several.
        numbers: The index of each record, for messages.
        x64: Whether a device will hold 64-bit types. That decides which integers would be rounded.
        like_torch: Take both lists and tuples as several fields and give lists, as PyTorch does.
        uneven: The fields to leave as lists, because they will be padded.
        keeps_text: Give strings and bytes as Python's own objects.
        batch_arrays: The arrays that the records' large fields may be the rows of already.
    """
    stacker = _Stacker(numbers, x64, like_torch, uneven, keeps_text, batch_arrays)
    return stacker.stack(records, path=())


def as_array(value: Any, name: str, x64: bool) -> np.ndarray:
    """Return one field of one record as an array."""
    if isinstance(value, bytes | str) and value[-1:] in (b"\0", "\0"):
        return np.array([value], object).reshape(())  # NumPy's own strings drop NULs at their end.
    return dtypes.to_numpy(value, name, x64)


def with_python_strings(array: np.ndarray) -> np.ndarray:
    """Return strings as objects. The dtype of NumPy's own would change with a batch's longest."""
    if array.dtype.kind in "SU":
        return array.astype(object)
    return array


@dataclasses.dataclass
class _Stacker:
    """Goes down through the fields of the records. It holds the arguments of `stack`."""

    numbers: Sequence[Any]
    x64: bool
    like_torch: bool
    uneven: Collection[str]
    keeps_text: bool
    batch_arrays: BatchArrays | None

    def stack(self, values: Sequence[Any], path: _Path) -> PyTree:
        """Stack what each record has at `path`."""
        if self.uneven and "/".join(map(str, path)) in self.uneven:
            return list(values)
        stacked = self._stack_quickly(values)
        if stacked is not None:
            return stacked

        first = values[0]
        if not self.like_torch and _is_pytree_dataclass(first):
            return self._stack_dataclasses(values, path)
        keys = self._shared("the fields", [self._keys(value) for value in values], path)
        if keys is None:
            return self._stack_arrays(values, path)

        fields = {}
        for key in keys:
            fields[key] = self.stack([value[key] for value in values], (*path, key))
        if isinstance(first, Mapping):
            return fields
        if hasattr(first, "_fields"):  # It is a named tuple.
            return type(first)(*fields.values())
        if isinstance(first, tuple) and not self.like_torch:
            return tuple(fields.values())
        return list(fields.values())

    def _stack_quickly(self, values: Sequence[Any]) -> np.ndarray | None:
        """Stack the usual fields, which need no checks. Return `None` for any other."""
        if self.batch_arrays is not None:
            filled = self.batch_arrays.stacked(values)
            if filled is not None:
                return filled
        if _are_alike_numbers(values):
            return _stack_alike(values)
        types = set(map(type, values))
        if types == {float}:
            return np.array(values)
        if types == {int} and max(map(abs, values)) < 2**63:
            return np.array(values)
        if self.keeps_text and types in ({str}, {bytes}):
            return as_objects(values)
        return None

    def _stack_arrays(self, values: Sequence[Any], path: _Path) -> np.ndarray:
        """Stack values that each become one array, and check that stacking changes none."""
        field = _shown(path)
        names = [f"Record {number}{field}" for number in self.numbers]
        arrays = [as_array(x, name, self.x64) for x, name in zip(values, names, strict=True)]
        if any(value is None for value in values):
            return as_objects(values)
        self._shared("shape", [array.shape for array in arrays], path)
        if _are_alike_numbers(arrays):
            return _stack_alike(arrays)
        if dtypes.integers_join_as_floats({array.dtype for array in arrays}):
            stacked = np.array(arrays, dtypes.common_dtype(arrays))
        else:
            stacked = np.array(arrays)
        dtypes.check_joined(arrays, stacked.dtype, names, self.x64)
        if stacked.dtype == object and stacked.ndim == 1:
            return as_objects(values)
        if self.keeps_text:
            stacked = with_python_strings(stacked)
        return stacked.astype(dtypes.native(stacked.dtype), copy=False)

    def _stack_dataclasses(self, values: Sequence[Any], path: _Path) -> PyTree:
        self._shared("the structure", [jax.tree.structure(value) for value in values], path)
        fields = self.stack([_children(value) for value in values], path)
        first = values[0]
        top_level = jax.tree.structure(first, lambda node: node is not first and node is not None)
        return jax.tree.unflatten(top_level, list(fields.values()))

    def _keys(self, value: Any) -> Collection[Any] | None:
        """Return the keys of a container, or `None` for a value that becomes one array."""
        if type(value) is dict or isinstance(value, Mapping):  # The first test is much quicker.
            return value.keys()
        if isinstance(value, tuple | list) and (self.like_torch or not _is_list_of_numbers(value)):
            return range(len(value))
        return None

    def _shared(self, what: str, of_each_record: list[Any], path: _Path) -> Any:
        """Return something that all the records have to agree on, or raise if they do not."""
        first = of_each_record[0]
        for number, own in zip(self.numbers, of_each_record, strict=True):
            if own == first:
                continue
            field = _shown(path)
            message = (
                f"Record {number}{field} has {what} {own}, but record {self.numbers[0]}{field} has "
                f"{first}. Make them alike with Records(..., map=), or name a field whose length "
                "varies in Records(..., longest=)."
            )
            if self.uneven:
                message += f" It names only {list(self.uneven)}."
            raise ValueError(message)
        return first


def _shown(path: _Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def _are_alike_numbers(values: Sequence[Any]) -> bool:
    """Return whether all are NumPy's arrays or scalars, of one shape and one plain dtype."""
    first = values[0]
    if type(first) is not np.ndarray and not isinstance(first, np.generic):
        return False
    if len(set(map(type, values))) > 1:
        return False
    if [value.dtype for value in values].count(first.dtype) < len(values):
        return False
    if [value.shape for value in values].count(first.shape) < len(values):
        return False
    return first.dtype.kind in "biuf" and first.dtype.isnative


def _stack_alike(arrays: Sequence[Any]) -> np.ndarray:
    stacked = aligned_empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
    stacked[...] = arrays
    return stacked


def _is_pytree_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not jax.tree_util.all_leaves([value])


def _children(tree: Any) -> dict[str, Any]:
    """Return the direct children of a pytree by their names."""
    children = jax.tree.leaves_with_path(tree, lambda node: node is not tree and node is not None)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in children}


def _is_list_of_numbers(value: Any) -> bool:
    """Return whether it is a list of numbers, or a list of such lists."""
    if not isinstance(value, list):
        return False
    types = set(map(type, value))
    if types == {list}:
        return all(map(_is_list_of_numbers, value))
    return all(issubclass(each, int | float | np.generic) for each in types)
