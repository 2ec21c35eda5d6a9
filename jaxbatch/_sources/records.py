"""The source for any map-style dataset, whose records are read one at a time.

`map_style.py` gets the records from the dataset, and `_reading/collate.py` takes them to a batch.
This file has the calls of the user's `map` and `collate`, and names the record in their errors.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import PyTree, as_objects
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._core.generators import Generators
from jaxbatch._files.file import FileFault
from jaxbatch._reading.collate import (
    Collator,
    Uneven,
    collate_each,
    mark_uneven,
    read_records,
    records_in,
)
from jaxbatch._reading.snapshot import BatchArrays, snapshot
from jaxbatch._reading.source import Fetched, LeafError, Request, Source
from jaxbatch._reading.spans import Extents, Spans
from jaxbatch._reading.spec import Spec, common_place
from jaxbatch._running.turns import in_turns, turn
from jaxbatch._sources.handles import by_reference
from jaxbatch._sources.map_style import MapStyle, by_position, require_map_style


class Records(Source, Collator):
    """A leaf over anything with `__len__` and `__getitem__`, read by position.

    That covers PyTorch datasets, Hugging Face datasets, Grain sources, lists and our own sources.
    A dict of columns, or a pandas frame, gives dict records. A dataset's `__getitems__` is used
    where it has one. An error in a record is raised with the record's index.

    The arrays that the dataset or `map` returns are copied at once, so either may fill one buffer
    again and again.

    Args:
        dataset: The records.
        collate: Turns a list of records into a pytree of arrays, one row per record. The default
            stacks numbers, arrays, tensors, images and lists of numbers, and keeps the structure
            of dicts, tuples and dataclasses that are pytrees.
        map: `map(rng, record) -> record`, run on the host before collation. `rng` is a NumPy
            `Generator` that depends only on the key, the step, the slot and the leaf's path. It
            is `None` under `key=None`, and in `take`. A `Records` inside another gets its own.
        longest: The greatest length of each field whose length varies, as in `{"ids": 512}`, or
            a number for records that are themselves sequences. They come out as a `Ragged` does.
            A `collate` of your own returns such a field as a list of sequences. A field that is
            `[]` all through a batch takes its type from the next 99 records. Where those may be
            empty too, give it a type of its own, as `np.zeros((0, 4), np.float32)` does.
        errors: With `"mask"`, the leaf is a `Masked` that is false where reading or `map` raised.
            That slot holds the next readable row, or another of the batch if that one does not
            fit. A warning names the record. The fault of a whole file or a server is still raised.
        too_long: With `"truncate"`, a field of `longest` keeps only its beginning, up to `longest`
            or to the length of its bucket if that is less. Each field is cut by itself.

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
        too_long: Literal["error", "truncate"] = "error",
    ) -> None:
        require_map_style(dataset)
        if collate is not None:
            checks.function("collate", collate, "records")
        if map is not None:
            checks.function("map", map, "rng", "record")
        checks.choice("errors", errors, ("raise", "mask"))
        checks.choice("too_long", too_long, ("error", "truncate"))
        self.dataset = dataset
        self.collate = collate
        self.map = map
        self.longest = _checked_longest(longest)
        self.errors = errors
        self.too_long = too_long
        if too_long == "truncate" and not self.longest:
            raise ValueError(
                'too_long="truncate" cuts the fields of longest=, but there are none. Say how long '
                'each may be, as in longest={"ids": 512}.'
            )
        len(self._records)  # A dict of columns is checked now, and not at the first batch.

    @functools.cached_property
    def _records(self) -> MapStyle:
        return by_position(self.dataset)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        state.pop("_records", None)
        state.pop("spec", None)
        state["dataset"] = by_reference(self.dataset)
        return state

    def __len__(self) -> int:
        return len(self._records)

    def inner(self) -> Sequence[Source]:
        return self._records.sources

    def describe(self) -> Spec:
        specs = [source.spec for source in self.inner()]
        stored = [spec.chunks for spec in specs if spec.chunks]
        chunks = None
        if stored:
            largest = max(stored, key=lambda chunks: chunks.total_bytes)
            chunks = largest.reading_all(stored)._replace(
                has_user_dataset=self._records.has_user_dataset
            )
        return Spec(
            row=None,
            place=common_place(["storage", *(spec.place for spec in specs)]),
            chunks=chunks,
            padded=self.longest,
            masks_errors=self.errors == "mask",
            needs_keys=self.map is not None or any(spec.needs_keys for spec in specs),
            runs_user_code=True,
        )

    def read(self, request: Request) -> PyTree:
        if self._only_wraps_reader():
            return self.dataset.read(request)  # A reader may have a quicker way to a batch.
        return read_records(self, request)

    def examples(self, request: Request) -> list[Any]:
        return collate_each(self, request)

    def is_in_memory(self) -> bool:
        return False

    def extents(self, spans: Spans) -> Iterator[Extents]:
        for source in self.inner():
            yield from source.extents(spans)

    def fetch(self, request: Request) -> list[Fetched]:
        indices = request.rows.tolist()
        try:
            records = self._records.read_together(request)
        except FileFault:
            raise
        except Exception as error:
            items = self._fetch_each(request)  # This finds the record that is at fault.
            if any(item.error for item in items):
                return items
            raise reworded(error, f"Reading records {indices} together failed") from error
        if records is None:
            return self._fetch_each(request)

        is_list = isinstance(records, list | tuple) and len(records) == len(indices)
        if self.map is None and not is_list:
            # As in PyTorch, `__getitems__` may give a batch of any kind, for `collate` to take.
            return [Fetched(index, None, whole_batch=records) for index in indices]
        return [Fetched(index, record) for index, record in zip(indices, records, strict=True)]

    def map_records(self, items: list[Fetched], request: Request) -> None:
        if self.map is None:
            return
        slots = [i for i, item in enumerate(items) if not item.is_mapped and not item.error]
        if slots:
            in_turns(self.dataset, self._mapper(items, request), slots)

    def collate_records(self, items: list[Fetched], request: Request) -> PyTree:
        # Some of the items may come from other `Records` that have the same `collate`.
        with turn(self.dataset):
            if self.collate is None:
                return super().collate_records(items, request)
            numbers = [item.number for item in items]
            batch = call_collate(self.collate, records_in(items), numbers)
            batch = mark_uneven(batch, numbers, request)
            copy = functools.partial(_checked_copy, size=len(items), x64=request.x64)
            return jax.tree.map_with_path(copy, batch, is_leaf=_is_list_of_text)

    def _only_wraps_reader(self) -> bool:
        """Return whether it adds nothing to a reader's records, such as those of `load_tar`."""
        if self.map or self.collate or self.longest or self.errors == "mask":
            return False
        if not isinstance(self.dataset, Source):
            return False
        return not self.dataset.spec.is_typed and not self.dataset.spec.runs_user_code

    def _fetch_each(self, request: Request) -> list[Fetched]:
        records = self._records
        items = [Fetched(index, None) for index in request.rows.tolist()]
        batch_arrays = self._batch_arrays(request)
        # Mapping a record at once spares a copy of it, and it may be much larger than the result.
        maps_at_once = records.may_reuse_memory and self.map is not None
        map_slot = self._mapper(items, request) if maps_at_once else None

        def fetch_slot(slot: int) -> None:
            item = items[slot]
            try:
                item.record = records.read_one(item.number, request, slot)
            except Exception as error:
                self._fail(item, error, f"Reading record {item.number} failed")
                return
            if map_slot:
                map_slot(slot)
            elif records.may_reuse_memory:
                item.record = snapshot(item.record, batch_arrays)

        in_turns(self.dataset, fetch_slot, range(len(items)))
        return items

    def _mapper(self, items: list[Fetched], request: Request) -> Callable[[int], None]:
        """Return a function that applies `map` to the item in one slot."""
        map_ = self.map
        assert map_ is not None
        generators = [None] * len(items) if request.keys is None else Generators(request.keys)
        batch_arrays = self._batch_arrays(request)

        def map_slot(slot: int) -> None:
            item = items[slot]
            try:
                record = map_(generators[slot], item.record)
            except Exception as error:
                self._fail(item, error, f"map failed on record {item.number}")
                return
            if record is None:
                raise TypeError(
                    f"map must return the record, but gave None for record {item.number}."
                )
            item.record = snapshot(record, batch_arrays)
            item.is_mapped = True

        return map_slot

    def _batch_arrays(self, request: Request) -> BatchArrays | None:
        # Only the default collate, with nothing to pad, is sure to stack the records as they are.
        if self.collate is None and not self.longest:
            return request.batch_arrays
        return None

    def _fail(self, item: Fetched, error: Exception, context: str) -> None:
        """Raise a record's error, or note it in the item if it is to be masked."""
        named = reworded(error, context)
        named.__cause__ = error
        if self.errors == "raise" or isinstance(error, FileFault):
            raise named
        item.record = None
        item.error = named


def call_collate(collate: Callable[[Any], PyTree], records: Any, numbers: list[Any]) -> PyTree:
    """Call the user's `collate`, and name the records in its errors."""
    try:
        return collate(records)
    except Exception as error:
        context = f"collate failed on records {numbers}"
        named = reworded(error, context)
        if type(named) is not type(error) and not isinstance(error, StopIteration):
            error.add_note(context)
            raise
        raise named from error


def reworded(error: Exception, context: str) -> Exception:
    """Return the error with `context` in its message.

    It keeps its type where that is possible, so that the user's `except` still catches it.
    """
    message = f"{context}: {error}"
    if isinstance(error, LeafError):  # The name of the leaf will be put in front of it.
        message = f"{error} {context}."
    try:
        same = type(error)(message)
        if context in str(same) and not isinstance(same, StopIteration):
            return same
    except Exception:
        pass  # Its constructor wants other arguments.
    return RuntimeError(f"{context}: {error!r}")


def _checked_longest(longest: Mapping[str, int] | int | None) -> dict[str, int]:
    if longest is None:
        return {}
    if not isinstance(longest, Mapping):
        longest = {"": longest}
    return {str(name): checks.integer("longest", n, low=0) for name, n in longest.items()}


def _is_list_of_text(node: Any) -> bool:
    """A `collate` gives strings as a list, which is one field and not a pytree of many."""
    if type(node) not in (list, tuple) or not node:
        return False
    return all(isinstance(item, str | bytes) for item in node)


def _checked_copy(path: Any, leaf: Any, size: int, x64: bool) -> np.ndarray | Uneven:
    """Return a leaf of what `collate` gave as a new array, since it may fill its buffer again."""
    if isinstance(leaf, Uneven):
        return Uneven(leaf.field, [sequence.copy() for sequence in leaf.sequences])
    name = f"collate(...){jax.tree_util.keystr(path)}"
    array = as_objects(leaf) if _is_list_of_text(leaf) else dtypes.to_numpy(leaf, name, x64)
    if array.shape[:1] != (size,):
        raise ValueError(
            f"{name} has shape {array.shape} for {size} records. Every leaf must be an array with "
            "one row per record."
        )
    copied = aligned_empty(array.shape, dtypes.native(array.dtype))
    copied[...] = array
    return copied
