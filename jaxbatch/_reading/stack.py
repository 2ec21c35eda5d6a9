"""The default collate function, which stacks each field of the records."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree, as_objects
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._reading.batch_arrays import BatchArrays


def stack(
    records: Sequence[Any],
    numbers: Sequence[Any],
    x64: bool,
    *,
    like_torch: bool = False,
    uneven: Collection[str] = (),
    stays: bool = False,
    filled: BatchArrays | None = None,
    path: tuple[Any, ...] = (),
) -> PyTree:
    """Stack each field of `records`. The `uneven` fields are left as lists.

    A list of numbers is one field, and tuples stay tuples. `like_torch` makes lists of fields of
    both. In a batch that `stays` on the host, strings and bytes are left as they are. A field whose
    rows lie in `filled` is stacked already.
    """
    if "/".join(map(str, path)) in uneven:
        return list(records)
    stacked = filled.stacked(records) if filled else None
    if stacked is not None:
        return stacked
    if _are_alike_numbers(records):  # the usual case, which needs none of the checks below
        return _stack_alike(records)
    kinds = set(map(type, records))
    if kinds == {float} or (kinds == {int} and max(map(abs, records)) < 2**63):
        return np.array(records)
    if stays and kinds in ({str}, {bytes}):
        return as_objects(records)
    where = "".join(f"[{key!r}]" for key in path)

    def shared(what: str, values: list[Any]) -> Any:
        for number, value in zip(numbers, values, strict=True):
            if value != values[0]:
                raise ValueError(
                    f"Record {number}{where} has {what} {value}, but record {numbers[0]}{where} "
                    f"has {values[0]}. Make them alike with Records(..., map=), or name a field "
                    "whose length varies in Records(..., longest=)."
                    + f" It names only {list(uneven)}."
                    * bool(uneven)
                )
        return values[0]

    first = records[0]
    if not like_torch and _is_pytree_dataclass(first):
        shared("the structure", [jax.tree.structure(record) for record in records])
        fields = [dict(_children(record)) for record in records]
        columns = stack(fields, numbers, x64, uneven=uneven, filled=filled, path=path)
        outline = jax.tree.structure(first, lambda x: x is not first and x is not None)
        return jax.tree.unflatten(outline, list(columns.values()))
    are_dicts = kinds == {dict}
    keys = shared(
        "the fields", [x.keys() if are_dicts else _fields(x, like_torch) for x in records]
    )
    if keys is None:
        names = [f"Record {number}{where}" for number in numbers]
        arrays = [as_array(record, name, x64) for record, name in zip(records, names, strict=True)]
        if any(record is None for record in records):
            return as_objects(records)
        shared("shape", [array.shape for array in arrays])
        stacked = _stack_alike(arrays) if _are_alike_numbers(arrays) else np.array(arrays)
        dtypes.check_joined(arrays, stacked.dtype, names, x64)
        if stacked.dtype.kind == "O" and stacked.ndim == 1:
            return as_objects(records)
        return stacked.astype(dtypes.native(stacked.dtype), copy=False)
    options: Any = {"x64": x64, "like_torch": like_torch, "uneven": uneven, "stays": stays}
    options["filled"] = filled
    columns = {k: stack([r[k] for r in records], numbers, path=(*path, k), **options) for k in keys}
    if isinstance(first, Mapping):
        return columns
    if hasattr(first, "_fields"):
        return type(first)(*columns.values())
    return (tuple if isinstance(first, tuple) and not like_torch else list)(columns.values())


def as_array(value: Any, name: str, x64: bool) -> np.ndarray:
    if isinstance(value, bytes | str) and value[-1:] in (b"\0", "\0"):
        return np.array([value], object).reshape(())  # NumPy's own strings drop NULs at their end
    return dtypes.to_numpy(value, name, x64)


def _are_alike_numbers(records: Sequence[Any]) -> bool:
    """Whether all are NumPy's arrays or scalars, of one shape and one plain dtype."""
    first = records[0]
    if type(first) is not np.ndarray and not isinstance(first, np.generic):
        return False
    if len(set(map(type, records))) > 1 or len({(x.dtype, x.shape) for x in records}) > 1:
        return False
    return first.dtype.kind in "biuf" and first.dtype.isnative


def _stack_alike(arrays: Sequence[Any]) -> np.ndarray:
    stacked = aligned_empty((len(arrays), *arrays[0].shape), arrays[0].dtype)
    stacked[...] = arrays
    return stacked


def _is_pytree_dataclass(record: Any) -> bool:
    return dataclasses.is_dataclass(record) and not jax.tree_util.all_leaves([record])


def _children(record: Any) -> list[tuple[str, Any]]:
    children = jax.tree.leaves_with_path(record, lambda x: x is not record and x is not None)
    return [(jax.tree_util.keystr(path, simple=True), child) for path, child in children]


def _fields(record: Any, like_torch: bool) -> Any:
    """The keys of a container, or `None` for what becomes one array."""
    if isinstance(record, Mapping):
        return record.keys()
    if isinstance(record, tuple | list) and (like_torch or not _is_plain_list(record)):
        return range(len(record))
    return None


def _is_plain_list(record: Any) -> bool:
    if not isinstance(record, list):
        return False
    kinds = set(map(type, record))
    if kinds == {list}:
        return all(map(_is_plain_list, record))
    return all(issubclass(kind, int | float | np.generic) for kind in kinds)
