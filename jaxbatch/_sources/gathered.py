"""A source whose every row is several rows of another. `around` and `pack` make it.

`neighbours.py` says which rows those are. Nothing is copied until a batch is read.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

import jax
import numpy as np

from jaxbatch._core.arrays import Array, PyTree, namespace, with_trailing_axes
from jaxbatch._core.masked import Masked, is_masked, restrict
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.collate import (
    Collator,
    collate_each,
    collate_mapped,
    map_or_replace,
    read_records,
)
from jaxbatch._reading.padding import read_spans
from jaxbatch._reading.source import Fetched, Request, Source, check_not_shrunk, read_shaped
from jaxbatch._reading.spans import Extents, Spans, spans_of
from jaxbatch._reading.spec import RowType, Spec
from jaxbatch._sources.composite import Composite
from jaxbatch._sources.neighbours import Neighbours, Offsets
from jaxbatch._sources.recognise import array_source

Role: TypeAlias = Literal["alone", "data", "mask"]
"""What a leaf is in its dataset: one by itself, or the data or the mask of a `Masked`.

Where some neighbours are not real, a leaf that is alone becomes a `Masked`. In one that is a
`Masked` already, only the mask changes.
"""


def gathered(source: Source, neighbours: Neighbours, role: Role = "alone") -> Source:
    """Return the source whose rows are the `neighbours` in `source`."""
    if source.spec.is_typed:
        return Gathered(source, neighbours, role)
    return _GatheredRecords(source, neighbours, role)


class Gathered(Composite):
    data_field = "given_source"
    table_field = "neighbours"
    static_fields: ClassVar[tuple[str, ...]] = ("role", "length")

    def __init__(self, source: Source, neighbours: Neighbours, role: Role) -> None:
        self.given_source = source
        self.neighbours = neighbours
        self.role = role
        self.length = len(source)
        self._remember_table()

    @functools.cached_property
    def source(self) -> Source:
        # `jax.tree.map` may have put an array in the place of the source.
        return array_source(self.given_source)

    def __len__(self) -> int:
        return len(self.neighbours)

    def inner(self) -> Sequence[Source]:
        return [self.source]

    def describe(self) -> Spec:
        self._check_table()
        inner = self.source.spec
        shape = self.neighbours.shape
        row = jax.tree.map(lambda one: RowType(shape + one.shape, one.dtype), inner.row)
        gets_mask = self.neighbours.repeats and self.role == "alone" and not is_masked(row)
        if inner.is_typed and gets_mask:
            row = Masked._make([row, RowType(shape, np.dtype(bool))])
        chunks = self.neighbours.chunks(inner.chunks) if inner.chunks else None
        # The inner source masks its own errors, for each neighbour by itself.
        return dataclasses.replace(inner, row=row, chunks=chunks, masks_errors=False)

    def read(self, request: Request) -> PyTree:
        source = self.source
        rows, is_real = self._neighbours_of(request.rows)
        if source.spec.place == "device":
            if not self.neighbours.shape:
                rows = rows[:, 0]
            return self._masked(read_shaped(source, Request(rows)), is_real)

        if source.spec.is_array and rows.shape[1] > 1 and not source.is_in_memory():
            flat = _read_as_spans(source, np.asarray(rows), request.cache)
        else:
            flat = source.read(request._replace(rows=rows.ravel()))
        return self._masked(self._grouped(flat, len(rows)), is_real)

    def extents(self, spans: Spans) -> Iterator[Extents]:
        if not isinstance(self.neighbours, Offsets):
            return iter(())
        first_rows, counts, _ = spans.T
        of_first, _ = self.neighbours(first_rows)
        of_last, _ = self.neighbours(first_rows + counts - 1)
        starts = of_first.min(axis=1)
        stops = of_last.max(axis=1) + 1
        return self.source.extents(spans_of(starts, stops - starts, 0))

    def _neighbours_of(self, rows: Array) -> tuple[Array, Array | None]:
        check_not_shrunk(self.source, self.length)
        return self.neighbours(rows)

    def _grouped(self, flat: PyTree, rows: int) -> PyTree:
        """Give the neighbours of each row their own axis."""
        shape = (rows, *self.neighbours.shape)
        return jax.tree.map(lambda array: array.reshape(shape + array.shape[1:]), flat)

    def _masked(self, batch: PyTree, is_real: Array | None) -> PyTree:
        if is_real is None:
            return batch
        if not self.neighbours.shape:
            is_real = is_real[:, 0]
        if self.role == "mask":
            return namespace(batch, is_real).logical_and(batch, with_trailing_axes(is_real, batch))
        batch = restrict(batch, is_real)
        if self.role == "data" or is_masked(batch):
            return batch
        return Masked(batch, is_real)


def _read_as_spans(source: Source, rows: np.ndarray, cache: LeafCache | None) -> np.ndarray:
    """Read a matrix of rows from storage, end to end.

    Consecutive rows are read as one span, and a row that is repeated at once is read only once.
    """
    # Each line of the matrix has to begin a span, so its first row gets a step of more than 1.
    steps = np.diff(rows, axis=1, prepend=-2).ravel()
    is_new = steps != 0
    distinct = rows.ravel()[is_new]
    span_starts = np.flatnonzero(steps[is_new] != 1)
    counts = np.diff(span_starts, append=len(distinct))
    spans = spans_of(distinct[span_starts], counts, span_starts)
    values = read_spans(source, spans, len(distinct), cache)
    if is_new.all():
        return values
    return values[np.cumsum(is_new) - 1]


@dataclasses.dataclass
class _Group:
    """The records that make up one row."""

    items: list[Fetched]
    rows: np.ndarray
    is_real: np.ndarray | None
    keys: np.ndarray | None = None


def _end_to_end(groups: list[_Group]) -> tuple[list[Fetched], np.ndarray]:
    """Return the records of all the groups, and the row of each in the inner source."""
    records = [record for group in groups for record in group.items]
    return records, np.concatenate([group.rows for group in groups])


class _GatheredRecords(Gathered, Collator):
    """The same over records. To the views around it, the records of one row are a single record."""

    @property
    def collate(self) -> Any:
        masks_errors = self.source.spec.masks_errors
        return self.neighbours.shape, self.neighbours.repeats, self.role, masks_errors

    def read(self, request: Request) -> PyTree:
        return read_records(self, request)

    def examples(self, request: Request) -> list[Any]:
        return collate_each(self, request)

    def fetch(self, request: Request) -> list[Fetched]:
        rows, is_real = self._neighbours_of(request.rows)
        keys = None if request.keys is None else self.neighbours.keys(request.keys)
        items = self.source.fetch(request._replace(rows=rows.ravel(), keys=keys))
        width = rows.shape[1]
        fetched = []
        for i, number in enumerate(request.rows.tolist()):
            own_items = items[i * width : (i + 1) * width]
            own_is_real = None if is_real is None else np.asarray(is_real[i])
            fetched.append(Fetched(number, _Group(own_items, np.asarray(rows[i]), own_is_real)))
        return fetched

    def map_records(self, items: list[Fetched], request: Request) -> None:
        groups = [item.record for item in items]
        records, rows = _end_to_end(groups)
        keys = None if request.keys is None else self.neighbours.keys(request.keys)
        records = map_or_replace(self.source, records, Request(rows, keys))
        width = len(groups[0].items)
        for i, group in enumerate(groups):
            own = slice(i * width, (i + 1) * width)
            group.items = records[own]
            group.keys = None if keys is None else keys[own]

    def collate_records(self, items: list[Fetched], request: Request) -> PyTree:
        groups = [item.record for item in items]
        records, rows = _end_to_end(groups)
        keys = None
        if groups[0].keys is not None:
            keys = np.concatenate([group.keys for group in groups])
        is_real = None
        if groups[0].is_real is not None:
            is_real = np.stack([group.is_real for group in groups])
        flat = collate_mapped(self.source, records, request._replace(rows=rows, keys=keys))
        return self._masked(self._grouped(flat, len(groups)), is_real)
