"""Map-style datasets, whose examples are read one at a time and then stacked."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import PyTree, as_objects
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._files.file import FileFault
from jaxbatch._reading.cache import Extents
from jaxbatch._reading.fetched import Fetched
from jaxbatch._reading.snapshot import snapshot
from jaxbatch._reading.source import LeafError, Request, Source
from jaxbatch._reading.spans import Spans
from jaxbatch._reading.spec import Spec
from jaxbatch._reading.stack import stack
from jaxbatch._reading.uneven import Uneven, mark_uneven
from jaxbatch._running.turns import in_turns, turn
from jaxbatch._sources.collate import Collated, Owner, Slot
from jaxbatch._sources.map_style import (
    OwnRecords,
    by_position,
    count,
    read_together,
    require_map_style,
    runs_user_code,
)
from jaxbatch._sources.pickling import by_reference


class Records(Collated):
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
        if not isinstance(longest, Mapping):
            longest = {} if longest is None else {"": longest}
        self.dataset, self.collate, self.map, self.errors = dataset, collate, map, errors
        self.longest = {str(name): checks.integer("longest", n, 0) for name, n in longest.items()}
        self.too_long = too_long
        if too_long == "truncate" and not self.longest:
            raise ValueError(
                'too_long="truncate" cuts the fields of longest=, but there are none. Say how long '
                'each may be, as in longest={"ids": 512}.'
            )
        len(self._records)  # columns are checked now

    @functools.cached_property
    def _records(self) -> Any:
        return by_position(self.dataset)

    def __len__(self) -> int:
        return count(self._records)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: x for name, x in vars(self).items() if name not in ("_records", "spec")}
        return state | {"dataset": by_reference(self.dataset)}

    def inner(self) -> Sequence[Source]:
        return self._records.sources() if isinstance(self._records, OwnRecords) else ()

    def extents(self, spans: Spans) -> Iterator[Extents]:
        return (extents for source in self.inner() for extents in source.extents(spans))

    def describe(self) -> Spec:
        specs = [source.spec for source in self.inner()]
        stored = [spec.chunks for spec in specs if spec.chunks]
        largest = max(stored, key=lambda chunks: chunks.total_bytes, default=None)
        return Spec(
            None,
            "storage",
            largest and largest.beside(stored),
            self.longest,
            masks_errors=self.errors == "mask",
            random=self.map is not None or any(spec.random for spec in specs),
        )

    def owner(self, part: tuple[int, ...]) -> Owner:
        return self

    def read(self, request: Request) -> PyTree:
        is_plain = not (self.map or self.collate or self.longest or self.spec.masks_errors)
        if is_plain and isinstance(self.dataset, Source) and self.dataset.spec.is_verbatim:
            return self.dataset.read(request)  # a reader may have a quicker way to a batch
        return super().read(request)

    def fetch(self, request: Request) -> list[Fetched]:
        indices = request.rows.tolist()
        try:
            records = read_together(self._records, request)
        except FileFault:
            raise
        except Exception as error:
            fetched = self._fetch_each(request)  # to find the one at fault
            if any(item.error for item in fetched):
                return fetched
            raise reworded(error, f"Reading records {indices} together failed") from error
        if records is NotImplemented:
            return self._fetch_each(request)
        is_list = isinstance(records, list | tuple) and len(records) == len(indices)
        if self.map is None and not is_list:
            return [Fetched(index, None, whole=records) for index in indices]
        return [Fetched(*pair) for pair in zip(indices, records, strict=True)]

    def runs_user_code(self) -> bool:
        return True

    def fetch_runs_user_code(self) -> bool:
        return runs_user_code(self._records)

    def mapped(self, fetched: list[Fetched], request: Request) -> list[Fetched]:
        if self.map is None:
            return fetched
        return in_turns(
            self.dataset, lambda i: self._map_one(fetched[i], request, i), range(len(fetched))
        )

    def collated(self, slots: list[Slot], request: Request) -> PyTree:
        # Some of the `slots` may come from other `Records` with the same `collate`.
        records, numbers = records_of(slots), [slot.item.number for slot in slots]
        with turn(self.dataset):
            if self.collate is None:
                batch = stack(
                    records,
                    numbers,
                    request.x64,
                    uneven=request.lengths,
                    stays=request.stays,
                    filled=request.batch_arrays,
                )
                return mark_uneven(batch, numbers, request)
            batch = mark_uneven(call_collate(self.collate, records, numbers), numbers, request)
            check = functools.partial(_checked, request, len(slots))
            return jax.tree.map_with_path(check, batch, is_leaf=_is_text)

    def _fetch_each(self, request: Request) -> list[Fetched]:
        records = self._records
        indices = request.rows.tolist()
        is_own = isinstance(records, OwnRecords)
        may_refill = not is_own and runs_user_code(records)

        def fetch(i: int) -> Fetched:
            index = indices[i]
            try:
                record = records.read(request.only([i]))[0] if is_own else records[index]
            except Exception as error:
                return self._failed(index, error, f"Reading record {index} failed")
            if not may_refill:
                return Fetched(index, record)
            if self.map is None:
                return Fetched(index, self._snapshot(record, request))
            # Mapping it at once spares a copy of the record, which may be larger than its result.
            return self._map_one(Fetched(index, record), request, i)

        return in_turns(records, fetch, range(len(indices)))

    def _map_one(self, item: Fetched, request: Request, slot: int) -> Fetched:
        if self.map is None or item.error or item.is_mapped:
            return item
        rng = None if request.keys is None else np.random.default_rng(request.keys[slot])
        try:
            record = self.map(rng, item.record)
        except Exception as error:
            return self._failed(item.number, error, f"map failed on record {item.number}")
        if record is None:
            raise TypeError(f"map must return the record, but gave None for record {item.number}.")
        return Fetched(item.number, self._snapshot(record, request), is_mapped=True)

    def _snapshot(self, record: Any, request: Request) -> Any:
        # Only the default collate, with nothing to pad, is sure to stack the records as they are.
        if self.collate is None and not self.longest:
            return snapshot(record, request.batch_arrays)
        return snapshot(record)

    def _failed(self, index: Any, error: Exception, context: str) -> Fetched:
        named = reworded(error, context)
        named.__cause__ = error
        if self.errors == "raise" or isinstance(error, FileFault):
            raise named
        return Fetched(index, None, named)


def records_of(slots: list[Slot]) -> Any:
    whole = slots[0].item.whole
    return [slot.item.record for slot in slots] if whole is None else whole


def call_collate(collate: Callable[[Any], PyTree], records: Any, numbers: list[Any]) -> PyTree:
    try:
        return collate(records)
    except Exception as error:
        named = reworded(error, context := f"collate failed on records {numbers}")
        if type(named) is not type(error) and not isinstance(error, StopIteration):
            error.add_note(context)
            raise
        raise named from error


def reworded(error: Exception, context: str) -> Exception:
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


def _is_text(node: Any) -> bool:
    """A `collate` gives strings as a list, which is one field and not a pytree of many."""
    is_filled = type(node) in (list, tuple) and len(node) > 0
    return is_filled and all(isinstance(item, str | bytes) for item in node)


def _checked(request: Request, count: int, path: Any, leaf: Any) -> np.ndarray | Uneven:
    if isinstance(leaf, Uneven):  # copied, for the same reason as below
        return Uneven(leaf.field, [sequence.copy() for sequence in leaf.sequences])
    name = f"collate(...){jax.tree_util.keystr(path)}"
    array = as_objects(leaf) if _is_text(leaf) else dtypes.to_numpy(leaf, name, request.x64)
    if array.shape[:1] != (count,):
        raise ValueError(
            f"{name} has shape {array.shape} for {count} records. Every leaf must be an array "
            "with one row per record."
        )
    copied = aligned_empty(array.shape, dtypes.native(array.dtype))
    copied[...] = array  # `collate` may fill its buffer again.
    return copied
