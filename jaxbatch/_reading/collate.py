"""From records to a batch, for sources whose rows come one at a time.

    fetch  ->  map  ->  replace failed records  ->  collate  ->  pad  ->  mask

`Source.fetch` is the first step, and `collate_fetched` takes the others. A view fetches from each
of its parts, and then calls that once. So the user's `collate` sees the whole batch, however many
parts its rows come from. Each record is still mapped by the `Collator` of its own part.
"""

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree, short_name
from jaxbatch._core.masked import Masked, restrict
from jaxbatch._reading.padding import pad_sequences, value_type
from jaxbatch._reading.snapshot import BatchArrays
from jaxbatch._reading.source import Fetched, LeafError, Request, Source
from jaxbatch._reading.spec import RowType
from jaxbatch._reading.stack import stack, with_python_strings

_MOST_SEARCHED = 100
"""How far to look for a record that is readable, or that has a value in some field."""


class Collator:
    """Says how the records of one source become a batch. This default only stacks them.

    A source that does more, as `Records` does, inherits from this class too.
    """

    collate: Any = None
    """The records of parts for which this is equal are collated together."""
    longest: Mapping[str, int] = {}
    too_long: Literal["error", "truncate"] = "error"

    def map_records(self, items: list[Fetched], request: Request) -> None:
        """Replace the record in each item by the one that goes into the batch."""

    def collate_records(self, items: list[Fetched], request: Request) -> PyTree:
        """Return the batch, with an `Uneven` for each field that is still to be padded."""
        numbers = [item.number for item in items]
        batch = stack(
            records_in(items),
            numbers,
            request.x64,
            uneven=request.lengths,
            keeps_text=request.stays_on_host,
            batch_arrays=request.batch_arrays,
        )
        return mark_uneven(batch, numbers, request)


@dataclasses.dataclass
class Uneven:
    """Stands for a field of `longest=` in a batch, until it is padded. It is a leaf to JAX."""

    field: str
    sequences: list[np.ndarray]

    def has_type(self) -> bool:
        """An empty list or vector tells neither the shape nor the dtype of what it would hold."""
        return any(sequence.shape != (0,) for sequence in self.sequences)


def read_records(source: Source, request: Request) -> PyTree:
    """Fetch records and collate them. A source of records defines its `read` by this."""
    request = request._replace(batch_arrays=BatchArrays(len(request.rows)))
    return collate_fetched(source, source.fetch(request), request)


def collate_fetched(source: Source, items: list[Fetched], request: Request) -> PyTree:
    """Return the batch of the `items` that `source.fetch(request)` gave."""
    return collate_mapped(source, map_or_replace(source, items, request), request)


def collate_each(source: Source, request: Request) -> list[Any]:
    """Return each row as it would be in a batch of its own."""
    examples = []
    for i in range(len(request.rows)):
        batch = read_records(source, request.only([i]))
        examples.append(_first_row(batch))
    return examples


def uncollated(source: Source, request: Request) -> list[Any]:
    """Return each row as `examples` does, but leave the results of a `map` as they are.

    `precompute` passes these to the user's function. Only a `collate` of the user's own, or
    `errors="mask"`, makes arrays of them.
    """
    if source.spec.is_typed or not source.spec.runs_user_code:
        return source.examples(request)
    items = source.fetch(request)
    if any(item.whole_batch is not None for item in items):
        return source.examples(request)
    if source.spec.masks_errors or any(_collator(source, item.part).collate for item in items):
        batches = [
            collate_fetched(source, [item], request.only([i])) for i, item in enumerate(items)
        ]
        return list(map(_first_row, batches))
    _map(source, items, request)
    return list(map(_truncated_record, items))


def map_or_replace(source: Source, items: list[Fetched], request: Request) -> list[Fetched]:
    """Map the records. Under `errors="mask"`, put a stand-in in the place of each that failed."""
    _map(source, items, request)
    if source.spec.masks_errors:
        for i, item in enumerate(items):
            if item.error is not None:
                items[i] = _stand_in(source, request.only([i]), item.error)
    return items


def collate_mapped(source: Source, items: list[Fetched], request: Request) -> PyTree:
    """Collate, pad and mask the items that `map_or_replace` gave."""
    request = request._replace(lengths={**source.spec.padded, **request.lengths})
    if not source.spec.masks_errors:
        return _collate_and_pad(source, items, request)

    is_real = np.array([item.error is None for item in items], bool)
    try:
        batch = _collate_and_pad(source, items, request)
    except Exception:
        if is_real.all():
            raise
        # A stand-in may have another shape, as one from another bucket does. A real record fits.
        items = list(items)
        for i in np.flatnonzero(~is_real):
            items[i] = items[is_real.argmax()]
        batch = _collate_and_pad(source, items, request)
    return Masked(restrict(batch, is_real), is_real)


def records_in(items: list[Fetched]) -> Any:
    """Return what a `collate` function is called with."""
    if items[0].whole_batch is not None:
        return items[0].whole_batch
    return [item.record for item in items]


def mark_uneven(batch: PyTree, numbers: Sequence[Any], request: Request) -> PyTree:
    """Return the batch, with an `Uneven` for each field that the request has a length for."""
    missing = set(request.lengths)
    if not missing:
        return batch

    def mark(field: str, values: Any) -> Uneven:
        missing.discard(field)
        sequences = []
        for number, value in zip(numbers, values, strict=True):
            sequences.append(_as_sequence(value, _field_name(number, field), request.x64))
        return Uneven(field, sequences)

    batch = _map_fields(mark, batch, request.lengths)
    if missing:
        fields = [short_name(path) for path, _ in jax.tree.leaves_with_path(batch)]
        raise ValueError(f"longest names {sorted(missing)}, but the records' fields are {fields}.")
    return batch


# Mapping


def _collator(source: Source, part: tuple[int, ...]) -> Collator:
    """Return the collator of the source that `Fetched.part` leads to."""
    for number in part:
        source = source.inner()[number]
    if isinstance(source, Collator):
        return source
    return Collator()


def _map(source: Source, items: list[Fetched], request: Request) -> None:
    slots_by_part = collections.defaultdict(list)
    for slot, item in enumerate(items):
        slots_by_part[item.part].append(slot)
    for part, slots in slots_by_part.items():
        collator = _collator(source, part)
        own_items = [items[slot] for slot in slots]
        for item in own_items:
            item.collator = collator
        own_request = request if len(slots_by_part) == 1 else request.only(slots)
        collator.map_records(own_items, own_request)


def _following(source: Source, one_row: Request) -> Iterator[Request]:
    """Yield a request for each of the rows after one.

    They are rows of the outermost view, so one part of a split never borrows another's.
    """
    row = one_row.rows.astype(np.int64)
    for distance in range(1, min(_MOST_SEARCHED, len(source))):
        yield one_row._replace(rows=(row + distance) % len(source))


def _stand_in(source: Source, failed: Request, error: Exception) -> Fetched:
    """Return the next readable record, marked with the error of the one that it replaces."""
    for request in _following(source, failed):
        (item,) = source.fetch(request)
        _map(source, [item], request)
        if item.error is None:
            warnings.warn(f"{error} (it is masked)", stacklevel=1)
            item.error = error
            return item
    raise RuntimeError(
        f"{min(_MOST_SEARCHED, len(source))} records in a row failed, so the cause is not a few "
        f"bad ones. The first: {error}"
    ) from error


# Collating


def _collate_and_pad(source: Source, items: list[Fetched], request: Request) -> PyTree:
    def pad(leaf: Any) -> PyTree:
        return _pad(source, leaf, items, request) if isinstance(leaf, Uneven) else leaf

    batch = _collate_groups(items, request)
    if request.lengths:
        batch = jax.tree.map(pad, batch)
    if request.stays_on_host:
        batch = jax.tree.map(with_python_strings, batch)
    return batch


def _collate_groups(items: list[Fetched], request: Request) -> PyTree:
    """Call each distinct `collate` function once, and put their rows back in order."""
    if not items:
        raise LeafError("is read record by record, so only a row can tell its shape. Take one.")
    groups = _collated_together(items)
    batches = []
    for group in groups:
        members = [items[slot] for slot in group]
        batches.append(members[0].collator.collate_records(members, request))
    if len(batches) == 1:
        return batches[0]

    numbers = [items[group[0]].number for group in groups]
    _check_batches_alike(batches, numbers)
    names = [f"Record {number}" for number in numbers]
    original_order = np.argsort(np.concatenate(groups))

    def merge(*leaves: Any) -> Any:
        if isinstance(leaves[0], Uneven):
            sequences = [sequence for leaf in leaves for sequence in leaf.sequences]
            return Uneven(leaves[0].field, [sequences[i] for i in original_order])
        merged = np.concatenate(leaves, dtype=dtypes.common_dtype(leaves), casting="unsafe")
        dtypes.check_joined(leaves, merged.dtype, names, request.x64)
        return merged[original_order]

    return jax.tree.map(merge, *batches)


def _collated_together(items: list[Fetched]) -> list[list[int]]:
    """Return the slots for each call of a `collate` function."""
    groups: list[list[int]] = []
    group: list[int] = []
    collator = whole_batch = None
    for slot, item in enumerate(items):
        if item.collator is not collator or item.whole_batch is not whole_batch:
            collator = item.collator
            whole_batch = item.whole_batch
            for group in groups:
                first = items[group[0]]
                if first.collator.collate == collator.collate and first.whole_batch is whole_batch:
                    break
            else:
                group = []
                groups.append(group)
        group.append(slot)
    return groups


def _check_batches_alike(batches: list[PyTree], numbers: Sequence[Any]) -> None:
    def row_shape(leaf: Any) -> str:
        return "()" if isinstance(leaf, Uneven) else str(leaf.shape[1:])

    first = jax.tree.map(row_shape, batches[0])
    for number, batch in zip(numbers, batches, strict=True):
        other = jax.tree.map(row_shape, batch)
        if other != first:
            raise LeafError(
                f"has parts with different collate functions, which gave rows of {first} for "
                f"record {numbers[0]} and {other} for record {number}. Give every part the same "
                "function, so that it sees the whole batch."
            )


def _first_row(batch: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array[0], batch)


# Padding


def _pad(source: Source, uneven: Uneven, items: list[Fetched], request: Request) -> Masked:
    width = request.lengths[uneven.field]
    names = [_field_name(item.number, uneven.field) for item in items]
    sequences = uneven.sequences
    for i, item in enumerate(items):
        longest = item.collator.longest.get(uneven.field, width)
        if item.collator.too_long == "truncate":
            sequences[i] = sequences[i][: min(longest, width)]
        elif item.error is not None:  # A stand-in may be too long for the failed record's bucket.
            sequences[i] = sequences[i][:width]
        _check_length(len(sequences[i]), names[i], longest, width)

    value = None
    if not uneven.has_type():
        value = _type_further_on(source, uneven.field, request)
    if value is None:
        value = value_type(sequences, names, request.x64)
    return pad_sequences(sequences, width, value)


def _type_further_on(source: Source, field: str, request: Request) -> RowType | None:
    """Return the type of a field's values in the next record that has any, if one is near."""
    for later in _following(source, request.only([-1])):
        with contextlib.suppress(Exception):  # A record's fault is raised in its own batch.
            items = source.fetch(later)
            _map(source, items, later)
            if items[0].error is not None:
                continue
            for leaf in jax.tree.leaves(_collate_groups(items, later)):
                if isinstance(leaf, Uneven) and leaf.field == field and leaf.has_type():
                    return value_type(leaf.sequences, [field], request.x64)
    return None


def _check_length(length: int, name: str, longest: int, width: int) -> None:
    if length > longest:
        limit = f"longest={longest}. Raise that"
    elif length > width:
        limit = f"its bucket's {width}. Give Buckets the lengths that records have after map"
    else:
        return
    raise ValueError(
        f'{name} has length {length}, more than {limit}, or cut it: pass too_long="truncate" to '
        "Records."
    )


def _as_sequence(value: Any, name: str, x64: bool) -> np.ndarray:
    if isinstance(value, list) and not value:
        return np.zeros(0, np.int64)  # NumPy would choose float64, but token ids are likelier.
    try:
        array = dtypes.to_numpy(value, name, x64)
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise _not_a_sequence(value, name) from None
    if not array.ndim:
        raise _not_a_sequence(value, name)
    return array


def _not_a_sequence(value: Any, name: str) -> ValueError:
    return ValueError(
        f"{name} is {value!r:.40}, but longest= wants a sequence of numbers there. Name the fields "
        'that are sequences, as in longest={"ids": 512}, or longest={0: 512} for the first of a '
        "tuple. Or tokenise text with map=."
    )


def _truncated_record(item: Fetched) -> Any:
    longest = item.collator.longest
    if item.collator.too_long != "truncate":
        return item.record
    return _map_fields(lambda field, value: value[: longest[field]], item.record, longest)


def _map_fields(f: Callable[[str, Any], Any], tree: PyTree, fields: Container[str]) -> PyTree:
    """Return `tree` with `f(field, value)` in place of each of the `fields`, even of a list."""

    def is_field(path: Any, _: Any) -> bool:
        return short_name(path) in fields

    def visit(path: Any, value: Any) -> Any:
        if is_field(path, value):
            return f(short_name(path), value)
        return value

    return jax.tree.map_with_path(visit, tree, is_leaf=is_field, is_leaf_takes_path=True)


def _field_name(number: Any, field: str) -> str:
    if field:
        return f"Record {number}[{field!r}]"
    return f"Record {number}"
