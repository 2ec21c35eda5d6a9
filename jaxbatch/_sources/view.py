"""A source of sources: some rows of its parts. `split`, `subset` and `concat` all make this one.

row of the view  --index-->  row of all the parts, end to end  --edges-->  part, and row in it
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import Array, PyTree, offsets_of, with_trailing_axes
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.collate import collate_each, read_records
from jaxbatch._reading.source import Fetched, Request, Source, check_not_shrunk
from jaxbatch._reading.spans import Extents, Spans, cut_at_edges, group_rows, group_spans, spans_of
from jaxbatch._reading.spec import Chunking, RowType, Spec, common_place
from jaxbatch._running.threads import Pending, wait_for
from jaxbatch._sources.composite import Composite
from jaxbatch._sources.index import Index, Runs, tables_on_device
from jaxbatch._sources.recognise import array_source

_FEW_ROWS = 8  # With fewer rows from each part, a `read` of each costs more than `copy_spans`.
_MOST_SPREAD = 16  # Rows that are further apart are not worth fetching with all between them.


class View(Composite):
    """The `size` rows that `index` chooses from the `parts`. Without an index, it has all of them.

    It keeps the lengths that the parts had, so its rows stay the same if they grow.
    """

    data_field = "given_parts"
    table_field = "index"
    static_fields: ClassVar[tuple[str, ...]] = ("lengths", "size")

    def __init__(self, parts: Sequence[Source], index: Index | None = None, size: int = 0) -> None:
        self.given_parts = list(parts)
        self.index = index
        self.lengths = tuple(map(len, parts))
        self.size = sum(self.lengths) if index is None else size
        self._remember_table()
        if parts[0].spec.place == "device":
            self.index = tables_on_device(index)

    @functools.cached_property
    def parts(self) -> list[Source]:
        # `jax.tree.map` may have put an array in the place of a source.
        return [array_source(part) for part in self.given_parts]

    @functools.cached_property
    def edges(self) -> np.ndarray:
        return offsets_of(self.lengths)

    def __len__(self) -> int:
        return self.size

    def inner(self) -> Sequence[Source]:
        return self.parts

    def describe(self) -> Spec:
        self._check_table()
        specs = [part.spec for part in self.parts]
        row = specs[0].row
        if specs[0].is_array and row.dtype.kind in "SU":  # Take the longest of the strings' types.
            row = RowType(row.shape, np.result_type(*{spec.row.dtype for spec in specs}))
        padded = {field: max(spec.padded[field] for spec in specs) for field in specs[0].padded}
        return Spec(
            _padded_to(row, padded),
            common_place(spec.place for spec in specs),
            self._chunks(specs),
            padded,
            masks_errors=any(spec.masks_errors for spec in specs),
            needs_keys=any(spec.needs_keys for spec in specs),
            runs_user_code=any(spec.runs_user_code for spec in specs),
        )

    def read(self, request: Request) -> PyTree:
        if len(self.parts) == 1 and not self._collates_itself():
            return self._part(0).read(request._replace(rows=self._rows_in_parts(request.rows)))
        if not self.spec.is_typed:
            return read_records(self, request)
        if self.spec.place == "device":
            return self._read_on_device(request)
        return self._read_from_parts(request)

    def examples(self, request: Request) -> list[Any]:
        if self.spec.is_typed:
            return super().examples(request)
        if self._collates_itself():
            return collate_each(self, request)
        return self._ask_parts(request, lambda number, own: self._part(number).examples(own))

    def fetch(self, request: Request) -> list[Fetched]:
        def fetch_part(number: int, own: Request) -> list[Fetched]:
            items = self._part(number).fetch(own)
            for item in items:
                item.part = (number, *item.part)
            return items

        return self._ask_parts(request, fetch_part)

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        if isinstance(self.index, Runs):
            runs, spans = cut_at_edges(spans, np.asarray(self.index.offsets))
            spans[:, 0] += self.index.starts[runs]
        elif self.index is not None:
            starts, counts, at = spans.T
            if (counts > 1).any():  # Rows that are consecutive here are scattered in the parts.
                return super().copy_spans(spans, out, cache)
            spans = spans_of(self.index(starts), counts, at)
        if len(self.parts) == 1:
            return self._part(0).copy_spans(spans, out, cache)
        return self._copy_from_parts(group_spans(spans, self.edges), out, cache)

    def resolve(self, rows: Array) -> tuple[Source, Array]:
        rows = self._rows_in_parts(rows)
        if len(self.parts) == 1:
            return self._part(0).resolve(rows)
        if self.index is None:
            return self, rows
        return View(self.parts), rows

    def extents(self, spans: Spans) -> Iterator[Extents]:
        if self.index is not None:
            if self.index.count_below(self.edges) is None:
                return  # Its rows are scattered.
            starts, counts, _ = spans.T
            first = np.asarray(self.index(starts), np.int64)
            last = np.asarray(self.index(starts + counts - 1), np.int64)
            is_dense = last - first < _MOST_SPREAD * counts
            spans = spans_of(first, last + 1 - first, 0)[is_dense]
        for number, own in group_spans(spans, self.edges):
            yield from self.parts[number].extents(own)

    def _rows_in_parts(self, rows: Array) -> Array:
        if self.index is None:
            return rows
        return self.index(rows)

    def _part(self, number: int) -> Source:
        part = self.parts[number]
        check_not_shrunk(part, self.lengths[number])
        return part

    def _collates_itself(self) -> bool:
        """Return whether even one part's records have to be collated here.

        Masking and padding may look at the rows that follow a record, and those must be ours.
        """
        spec = self.spec
        return not spec.is_typed and (spec.masks_errors or bool(spec.padded))

    def _ask_parts(self, request: Request, ask: Callable[[int, Request], list[Any]]) -> list[Any]:
        """Return an item for each row, from a call of `ask(part number, request)` for each part."""
        rows = np.asarray(self._rows_in_parts(request.rows))
        order, groups, within = group_rows(rows, self.edges)
        items = []
        for number, where in groups:
            items += ask(number, request.only(order[where])._replace(rows=within[where]))
        return [items[i] for i in np.argsort(order).tolist()]

    def _read_from_parts(self, request: Request) -> PyTree:
        rows = np.asarray(self._rows_in_parts(request.rows))
        order, groups, within = group_rows(rows, self.edges)
        lengths = {**self.spec.padded, **request.lengths}
        row_types = _padded_to(self.spec.row, lengths)
        out = jax.tree.map(lambda row: aligned_empty((len(rows), *row.shape), row.dtype), row_types)

        if self.spec.is_array and len(rows) < _FEW_ROWS * len(groups):
            spans = spans_of(within, 1, order)
            by_part = [(number, spans[where]) for number, where in groups]
            wait_for(self._copy_from_parts(by_part, out, request.cache))
            return out

        for number, where in groups:
            values = self._part(number).read(request._replace(rows=within[where], lengths=lengths))
            for whole, own in zip(jax.tree.leaves(out), jax.tree.leaves(values), strict=True):
                whole[order[where]] = own
        return out

    def _copy_from_parts(
        self, by_part: Iterable[tuple[int, Spans]], out: np.ndarray, cache: LeafCache | None
    ) -> Pending:
        pending = []
        for number, spans in by_part:
            pending += self._part(number).copy_spans(spans, out, cache)
        return pending

    def _read_on_device(self, request: Request) -> PyTree:
        """A traced row may lie in any part, so all are read. `concat` avoids this where it can."""

        def choose(has_begun: Array, new: Array, old: Array) -> Array:
            return jnp.where(with_trailing_axes(has_begun, new), new, old)

        rows = self._rows_in_parts(request.rows)
        out = None
        for part, start in zip(self.parts, self.edges[:-1].tolist(), strict=True):
            values = part.read(Request(jnp.clip(rows - start, 0, len(part) - 1)))
            if out is None:
                out = values
            else:
                out = jax.tree.map(functools.partial(choose, rows >= start), values, out)
        return out

    def _chunks(self, specs: list[Spec]) -> Chunking | None:
        of_parts = [spec.chunks for spec in specs]
        stored = [chunks for chunks in of_parts if chunks]
        if not stored:
            return None
        total_bytes = sum(chunks.total_bytes for chunks in stored)
        chunk_bytes = max(chunks.chunk_bytes for chunks in stored)
        chunks = Chunking(None, total_bytes, chunk_bytes).reading_all(stored)
        if any(spec.runs_user_code and not spec.is_typed and not spec.chunks for spec in specs):
            chunks = chunks._replace(has_user_dataset=True)
        if any(each.edges is None for each in stored):
            return chunks

        edges = self._own_edges([each.edges if each else None for each in of_parts])
        chunks = chunks._replace(edges=edges)
        if any(each.assumed_edges is not None for each in stored):
            assumed = self._own_edges([each.default_edges if each else None for each in of_parts])
            chunks = chunks._replace(assumed_edges=assumed)
        if self.index is not None and chunks.default_edges is not None:
            touched = len(chunks.default_edges) - 1  # The view may leave out whole chunks.
            chunks = chunks._replace(total_bytes=min(total_bytes, chunk_bytes * touched))
        return chunks

    def _own_edges(self, of_parts: list[np.ndarray | None]) -> np.ndarray | None:
        """Return the parts' edges of chunks in the view's rows. A part with none is one chunk."""
        every = [self.edges]
        for edges, start, length in zip(of_parts, self.edges[:-1], self.lengths, strict=True):
            if edges is not None:
                every.append(start + edges[edges < length])
        joined = np.unique(np.concatenate(every))
        if self.index is None:
            return joined
        own = self.index.count_below(joined)
        return None if own is None else np.unique(own)


class Concat(View):
    """What `concat` makes. Its parts are the user's datasets, and not a reader's files."""


def end_to_end(parts: Sequence[Source]) -> Source:
    """Return one source with the rows of all the parts."""
    if len(parts) == 1:
        return parts[0]
    return View(parts)


def wrapped_by(source: Source) -> list[Source]:
    """Return the sources that one reads row for row, as `Records` does. A view may reorder them."""
    inner = source.inner()
    if not inner:
        return []
    size = len(source)
    return [each for each in inner if len(each) == size]


def _padded_to(row: PyTree, lengths: Mapping[str, int]) -> PyTree:
    if not lengths or row is None:
        return row
    return jax.tree.map(lambda old: RowType((lengths[""], *old.shape[1:]), old.dtype), row)
