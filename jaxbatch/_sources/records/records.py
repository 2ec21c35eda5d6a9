"""Map-style datasets, whose examples are read one at a time and then stacked."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import PyTree
from jaxbatch._core.masked import Masked
from jaxbatch._data.dataset import short_name
from jaxbatch._running.turns import check_stopped, turn
from jaxbatch._sources.interface.source import LeafError, Request, Source, Spec
from jaxbatch._sources.records.batch import Fetched, read_records
from jaxbatch._sources.records.default_collate import pad, stack
from jaxbatch._sources.records.map_style import by_position, chunks_of, require_map_style
from jaxbatch._sources.stores.pickling import by_reference


class Records(Source):
    """A leaf over anything with `__len__` and `__getitem__`, read by position.

    That covers PyTorch datasets, Hugging Face datasets, Grain sources, lists and our own sources.
    A dict of columns, or a pandas frame, gives dict records. A dataset's `__getitems__` is used
    where it has one. An error in a record is raised with the record's index.

    Args:
        dataset: The records.
        collate: Turns a list of records into a pytree of arrays, one row per record. The default
            stacks numbers, arrays, tensors, images and lists of numbers, and keeps the structure
            of dicts, tuples and dataclasses that are pytrees.
        map: `map(rng, record) -> record`, run on the host before collation. `rng` is a NumPy
            `Generator` that depends only on the key, the step, the slot and the leaf's path. It
            is `None` under `key=None`, and in `take`.
        longest: The greatest length of each field whose length varies, as in `{"ids": 512}`, or
            a number for records that are themselves sequences. They come out as a `Ragged` does.
            A `collate` of your own returns such a field as a list of sequences.
        errors: With `"mask"`, the leaf is a `Masked` that is false where reading or `map` raised.
            That slot holds the next readable row, and a warning names the record.

    Examples:
        >>> records = jb.Records([{"x": [i, i], "y": i % 2} for i in range(5)])
        >>> jb.take(records, [3, 4])["y"]
        array([1, 0])
        >>> words = jb.Records(["hi", "a"], map=lambda rng, text: list(text.encode()), longest=3)
        >>> jb.take(words, [0, 1]).data
        array([[104, 105,   0],
               [ 97,   0,   0]])
    """

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], PyTree] | None = None,
        *,
        map: Callable[[np.random.Generator | None, Any], Any] | None = None,
        longest: Mapping[str, int] | int | None = None,
        errors: Literal["raise", "mask"] = "raise",
    ) -> None:
        require_map_style(dataset)
        if collate is not None:
            checks.function("collate", collate, "records")
        if map is not None:
            checks.function("map", map, "rng", "record")
        checks.choice("errors", errors, ("raise", "mask"))
        if not isinstance(longest, Mapping):
            longest = {} if longest is None else {"": longest}
        self.dataset, self.collate, self.map, self.errors = dataset, collate, map, errors
        self.longest = {str(name): checks.integer("longest", n, 0) for name, n in longest.items()}
        len(self._records)  # columns are checked now

    @functools.cached_property
    def _records(self) -> Any:
        return by_position(self.dataset)

    def __len__(self) -> int:
        with turn(self.dataset):
            return len(self._records)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: x for name, x in vars(self).items() if name not in ("_records", "spec")}
        return state | {"dataset": by_reference(self.dataset)}

    def describe(self) -> Spec:
        return Spec(
            None,
            "storage",
            chunks_of(self._records),
            self.longest,
            collated=True,
            masks_errors=self.errors == "mask",
            random=self.map is not None,
        )

    def read(self, request: Request) -> PyTree:
        return read_records(self, request)

    def fetch(self, request: Request) -> list[Fetched]:
        indices = request.rows.tolist()
        keys = [None] * len(indices) if request.keys is None else request.keys
        with turn(self.dataset):
            fetched = self._read_together(indices) or [self._read_one(i) for i in indices]
            return [self._mapped(item, key) for item, key in zip(fetched, keys, strict=True)]

    def combine(self, fetched: list[Fetched], lengths: Mapping[str, int]) -> PyTree:
        # Some may come from other `Records` with the same `collate`.
        records, numbers = records_of(fetched), [item.number for item in fetched]
        with turn(self.dataset):
            if self.collate is None:
                return _pad_fields(stack(records, numbers, uneven=lengths), fetched, lengths)
            batch = _pad_fields(call_collate(self.collate, records, numbers), fetched, lengths)
            return jax.tree.map_with_path(functools.partial(_checked, len(numbers)), batch)

    def _read_together(self, indices: list[Any]) -> list[Fetched] | None:
        if not callable(batched := getattr(self._records, "__getitems__", None)):
            return None
        try:
            records = batched(indices)
        except Exception as error:
            fetched = [self._read_one(index) for index in indices]  # to find the one at fault
            if any(item.error for item in fetched):
                return fetched
            raise _reworded(error, f"Reading records {indices} together failed") from error
        if self.map is None and not (
            isinstance(records, list | tuple) and len(records) == len(indices)
        ):
            return [Fetched(self, index, None, whole=records) for index in indices]
        return [Fetched(self, *pair) for pair in zip(indices, records, strict=True)]

    def _read_one(self, index: Any) -> Fetched:
        check_stopped()
        try:
            return Fetched(self, index, self._records[index])
        except Exception as error:
            return self._failed(index, error, f"Reading record {index} failed")

    def _mapped(self, item: Fetched, key: np.ndarray | None) -> Fetched:
        if self.map is None or item.error:
            return item
        check_stopped()
        try:
            record = self.map(None if key is None else np.random.default_rng(key), item.record)
        except Exception as error:
            return self._failed(item.number, error, f"map failed on record {item.number}")
        if record is None:
            raise TypeError(f"map must return the record, but gave None for record {item.number}.")
        return Fetched(self, item.number, record)

    def _failed(self, index: Any, error: Exception, context: str) -> Fetched:
        named = _reworded(error, context)
        named.__cause__ = error
        if self.errors == "raise":
            raise named
        return Fetched(self, index, None, named)


def records_of(fetched: list[Fetched]) -> Any:
    return [item.record for item in fetched] if fetched[0].whole is None else fetched[0].whole


def call_collate(collate: Callable[[Any], PyTree], records: Any, numbers: list[Any]) -> PyTree:
    try:
        return collate(records)
    except Exception as error:
        named = _reworded(error, context := f"collate failed on records {numbers}")
        if type(named) is not type(error) and not isinstance(error, StopIteration):
            error.add_note(context)
            raise
        raise named from error


def _reworded(error: Exception, context: str) -> Exception:
    """An error of the same type where possible, so that the user's `except` still catches it."""
    # The name of the leaf will be put in front of a LeafError.
    message = f"{error} {context}." if isinstance(error, LeafError) else f"{context}: {error}"
    try:
        same = type(error)(message)
        if context in str(same) and not isinstance(same, StopIteration):
            return same
    except Exception:  # its constructor wants other arguments
        pass
    return RuntimeError(f"{context}: {error!r}")


def _checked(count: int, path: Any, leaf: Any) -> np.ndarray:
    name = f"collate(...){jax.tree_util.keystr(path)}"
    array = dtypes.to_numpy(leaf, name)
    if array.shape[:1] != (count,):
        raise ValueError(
            f"{name} has shape {array.shape} for {count} records. Every leaf must be an array "
            "with one row per record."
        )
    return array.astype(dtypes.native(array.dtype))  # a copy, as `collate` may refill its buffer


def _pad_fields(batch: PyTree, fetched: list[Fetched], lengths: Mapping[str, int]) -> PyTree:
    if not lengths:
        return batch
    missing = set(lengths)

    def visit(path: Any, node: Any) -> PyTree:
        if (field := short_name(path)) not in lengths:
            return node
        missing.discard(field)
        pairs = zip(fetched, node, strict=True)
        sequences = [_sequence(item, value, field, lengths[field]) for item, value in pairs]
        return _padded(sequences, fetched, field, lengths[field])

    batch = jax.tree.map_with_path(
        visit, batch, is_leaf=lambda path, _: short_name(path) in lengths, is_leaf_takes_path=True
    )
    if missing:
        fields = [short_name(path) for path, _ in jax.tree.leaves_with_path(batch)]
        raise ValueError(f"longest names {sorted(missing)}, but the records' fields are {fields}.")
    return batch


def _sequence(item: Fetched, value: Any, field: str, width: int) -> np.ndarray:
    name = f"Record {item.number}" + (f"[{field!r}]" if field else "")
    array = dtypes.to_numpy(value, name)
    if not array.ndim:
        raise ValueError(
            f"{name} is {value!r:.40}, but longest= wants a sequence of numbers there."
        )
    if item.error:  # it only stands in for another, whose length chose the bucket
        array = array[:width]
    if len(array) > min(width, longest := item.owner.longest[field]):
        limit = (
            f"longest={longest}. Raise that"
            if len(array) > longest
            else (f"its bucket's {width}. Give Buckets the lengths that records have after map")
        )
        raise ValueError(f"{name} has length {len(array)}, more than {limit}, or cut it in map.")
    # An empty list is float64 to NumPy, and must not decide the dtype.
    return array.astype(np.int64) if isinstance(value, list) and not value else array


def _padded(sequences: list[np.ndarray], fetched: list[Fetched], field: str, width: int) -> Masked:
    filled = [(item.number, x) for item, x in zip(fetched, sequences, strict=True) if len(x)]
    for number, sequence in filled:
        if sequence.shape[1:] != filled[0][1].shape[1:]:
            raise ValueError(
                f"Record {number} has {field or 'a sequence'} of shape {sequence.shape}, and "
                f"record {filled[0][0]} of {filled[0][1].shape}. Only the first axis may differ."
            )
    padded = pad(sequences, width)
    dtypes.check_joined(sequences, padded.data.dtype, [x.number for x in fetched], "Record {}")
    return padded
