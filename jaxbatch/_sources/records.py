"""Map-style datasets, whose examples are read one at a time and then stacked."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxbatch import _checks, _dtypes
from jaxbatch._arrays import Array, PyTree
from jaxbatch._sources.base import Source


class Records(Source):
    """A leaf over anything with `__len__` and `__getitem__`.

    That covers PyTorch datasets, Hugging Face datasets, Grain sources and lists. A dataset's
    `__getitems__` is used where it has one. An error in a record is raised with the record's index.

    Args:
        dataset: The records.
        collate: Turns a list of records into a pytree of arrays, one row per record. The default
            stacks numbers, arrays, tensors, images and lists of numbers, and keeps the structure
            of dicts and tuples.

    Examples:
        >>> records = jb.Records([{"x": [i, i], "y": i % 2} for i in range(5)])
        >>> jb.take(records, [3, 4])["y"]
        array([1, 0])
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], PyTree] | None = None) -> None:
        require_map_style(dataset)
        if collate is not None:
            _checks.function("collate", collate, "records")
        self.dataset, self.collate = dataset, collate

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, rows: Array) -> PyTree:
        indices = rows.tolist()
        records = read_records(self.dataset, indices)
        if self.collate is None:
            return stack(records, indices)

        def checked(path: Any, leaf: Any) -> np.ndarray:
            name = f"collate(...){jax.tree_util.keystr(path)}"
            array = _dtypes.to_numpy(leaf, name)
            if array.shape[:1] != (len(indices),):
                raise ValueError(
                    f"{name} has shape {array.shape} for {len(indices)} records. Every leaf must "
                    "be an array with one row per record."
                )
            # A copy, in case `collate` fills the same buffer again.
            return array.astype(_dtypes.native(array.dtype))

        return jax.tree.map_with_path(checked, self.collate(records))


def require_map_style(dataset: Any) -> None:
    iterable_only = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    if iterable_only or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            "dataset must be map-style, with __len__ and __getitem__; got "
            f"{type(dataset).__name__}. An iterable dataset cannot be shuffled or resumed: read it "
            "into a list or an array."
        )


def read_records(dataset: Any, indices: list[Any]) -> list[Any]:
    batched = getattr(dataset, "__getitems__", None)
    if not callable(batched):
        return [_read_record(dataset, index) for index in indices]
    try:
        return batched(indices)
    except Exception as error:
        failure = error
    for index in indices:  # to find the one at fault
        _read_record(dataset, index)
    raise _reworded(failure, f"Reading records {indices} together failed") from failure


def _read_record(dataset: Any, index: Any) -> Any:
    try:
        return dataset[index]
    except Exception as error:
        raise _reworded(error, f"Reading record {index} failed") from error


def _reworded(error: Exception, context: str) -> Exception:
    """An error of the same type where possible, so that the user's `except` still catches it."""
    message = f"{context}: {error}"
    try:
        same = type(error)(message)
        if context in str(same) and not isinstance(same, StopIteration):
            return same
    except Exception:  # its constructor wants other arguments
        pass
    return RuntimeError(f"{context}: {error!r}")


def stack(
    records: Sequence[Any], indices: Sequence[Any], *, plain_lists: bool = True, path: str = ""
) -> PyTree:
    """Stack each field of `records`. With `plain_lists`, a list of numbers is one field."""

    def shared(what: str, values: list[Any]) -> Any:
        for index, value in zip(indices, values, strict=True):
            if value != values[0]:
                raise ValueError(
                    f"Record {index}{path} has {what} {value}, but record {indices[0]}{path} has "
                    f"{values[0]}. Make them alike in a collate function, or use Ragged."
                )
        return values[0]

    first = records[0]
    fields = shared("the fields", [_fields(record, plain_lists) for record in records])
    if fields is None:
        arrays = [_dtypes.to_numpy(record, f"A record{path}") for record in records]
        shared("shape", [array.shape for array in arrays])
        stacked = np.array(arrays)
        return stacked.astype(_dtypes.native(stacked.dtype), copy=False)
    columns = {
        key: stack(
            [r[key] for r in records], indices, plain_lists=plain_lists, path=f"{path}[{key!r}]"
        )
        for key in fields
    }
    if isinstance(first, Mapping):
        return columns
    if hasattr(first, "_fields"):
        return type(first)(*columns.values())
    return (tuple if plain_lists and isinstance(first, tuple) else list)(columns.values())


def _fields(record: Any, plain_lists: bool) -> Any:
    """The keys of a container, or `None` for what becomes one array."""
    if isinstance(record, Mapping):
        return record.keys()
    if isinstance(record, tuple | list) and not (plain_lists and _is_plain_list(record)):
        return range(len(record))
    return None


def _is_plain_list(record: Any) -> bool:
    if not isinstance(record, list):
        return False
    kinds = set(map(type, record))
    if kinds == {list}:
        return all(map(_is_plain_list, record))
    return all(issubclass(kind, int | float | np.generic) for kind in kinds)
