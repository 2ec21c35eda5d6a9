"""The one view, a map from rows to (part, row). `split`, `subset` and `concat` all make it."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import Array, PyTree, offsets_of, with_trailing_axes
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._reading.cache import Extents, LeafCache
from jaxbatch._reading.index import Index, Runs, index_on_device
from jaxbatch._reading.source import Request, Source, shrunk
from jaxbatch._reading.spans import Spans, by_piece, cut, group_rows, spans_of
from jaxbatch._reading.spec import Chunking, RowType, Spec
from jaxbatch._running.threads import Pending, wait_for
from jaxbatch._sources.composite import Composite
from jaxbatch._sources.recognise import as_store

_FEW_ROWS = 8  # with fewer rows from each part, copying them one by one is quicker
_MOST_SPREAD = 16  # rows that are further apart than this are not fetched with all between them


class View(Composite):
    """`size` rows of some `parts`, chosen by `index`; or else all their rows, end to end.

    It keeps the lengths that the parts had, so its rows stay the same if they grow.
    """

    children, tables = ("held",), ("index",)
    static: ClassVar[tuple[str, ...]] = ("lengths", "size")

    def __init__(self, parts: Sequence[Source], index: Index | None = None, size: int = 0) -> None:
        self.held, self.index = list(parts), index
        self.lengths = tuple(map(len, parts))
        self.size = sum(self.lengths) if index is None else size
        self.seal()
        if index is not None and parts[0].spec.place == "device":
            self.index = index_on_device(index)

    def __len__(self) -> int:
        return self.size

    @functools.cached_property
    def parts(self) -> list[Source]:
        return [as_store(part) for part in self.held]  # `jax.tree.map` may have loaded them

    @functools.cached_property
    def _edges(self) -> np.ndarray:
        return offsets_of(self.lengths)

    def describe(self) -> Spec:
        self.refuse_changed_tables()
        specs = [part.spec for part in self.parts]
        row, places = specs[0].row, {spec.place for spec in specs}
        if specs[0].is_array and row.dtype.kind in "SU":
            row = RowType(row.shape, np.result_type(*{spec.row.dtype for spec in specs}))
        padded = {field: max(spec.padded[field] for spec in specs) for field in specs[0].padded}
        is_concat, series = self.index is None, [spec.series for spec in specs]
        has_series = is_concat and all(counts is not None for counts in series)
        return Spec(
            _padded_to(row, padded),
            places.pop() if len(places) == 1 else "storage",
            self._chunks([spec.chunks for spec in specs]),
            padded,
            masks_errors=any(spec.masks_errors for spec in specs),
            random=any(spec.random for spec in specs),
            parts=self.lengths if is_concat else (),
            overlaps=any(spec.overlaps for spec in specs),
            series=np.hstack(series) if has_series else None,  # type: ignore[arg-type]
            axis=specs[0].axis,
            is_verbatim=all(spec.is_verbatim for spec in specs),
        )

    def _chunks(self, chunkings: list[Chunking | None]) -> Chunking | None:
        if not (stored := [chunks for chunks in chunkings if chunks]):
            return None
        edges = assumed = None
        total, largest = sum(c.total_bytes for c in stored), max(c.chunk_bytes for c in stored)
        whole = Chunking(None, total, largest).beside(stored)
        if all(chunks.edges is not None for chunks in stored):
            edges = assumed = self._own_edges([x and x.edges for x in chunkings])
            if any(chunks.assumed_edges is not None for chunks in stored):
                assumed = self._own_edges([x and x.default_edges for x in chunkings])
        if self.index is not None and assumed is not None:
            total = min(total, largest * (len(assumed) - 1))
        return whole._replace(
            edges=edges, total_bytes=total, assumed_edges=None if assumed is edges else assumed
        )

    def _own_edges(self, of_parts: list[np.ndarray | None]) -> np.ndarray | None:
        """The edges of the parts' chunks, in the view's rows. A part without chunks is one."""
        parts = zip(of_parts, self._edges, self.lengths, strict=False)
        inner = [start + x[x < length] for x, start, length in parts if x is not None]
        edges = np.unique(np.concatenate([self._edges, *inner]))
        before = edges if self.index is None else self.index.count_below(edges)
        return None if before is None else np.unique(before)

    def gaps(self) -> np.ndarray:
        inner = np.concatenate(
            [x.gaps() + start for x, start in zip(self.parts, self._edges, strict=False)]
        )
        if self.index is None:
            return inner
        kept = self.index.count_below(inner) if len(inner) else None
        gaps = np.union1d(self.index.gaps(), [] if kept is None else kept).astype(np.int64)
        return gaps[(gaps > 0) & (gaps < self.size)]

    def resolve(self, rows: Array) -> tuple[Source, Array]:
        rows = rows if self.index is None else self.index(rows)
        if len(self.parts) == 1:
            return self._part(0).resolve(rows)
        return (self if self.index is None else View(self.parts)), rows

    def read(self, request: Request) -> PyTree:
        rows = request.rows if self.index is None else self.index(request.rows)
        if len(self.parts) == 1:
            return self._part(0).read(request._replace(rows=rows))
        if self.spec.place == "device":
            return self._read_every_part(rows)
        order, groups, within = group_rows(np.asarray(rows), self._edges)

        def allocate(row: RowType) -> np.ndarray:
            return aligned_empty((len(rows), *row.shape), row.dtype)

        lengths = {**self.spec.padded, **request.lengths}
        out = jax.tree.map(allocate, _padded_to(self.spec.row, lengths))
        if self.spec.is_array and len(rows) < _FEW_ROWS * len(groups):
            spans = spans_of(within, 1, order)
            pieces = ((part, spans[where]) for part, where in groups)
            wait_for(self._copy_from(pieces, out, request.cache))
            return out
        for part, where in groups:
            taken = self._part(part).read(request._replace(rows=within[where], lengths=lengths))
            for whole, some in zip(jax.tree.leaves(out), jax.tree.leaves(taken), strict=True):
                whole[order[where]] = some
        return out

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        if isinstance(self.index, Runs):
            run, spans = cut(spans, np.asarray(self.index.offsets))
            spans[:, 0] += self.index.starts[run]
        elif self.index is not None:
            starts, counts, at = spans.T
            if (counts > 1).any():
                return super().copy_spans(spans, out, cache)
            spans = spans_of(self.index(starts), counts, at)
        return self._copy_from(by_piece(spans, self._edges), out, cache)

    def _copy_from(
        self, pieces: Iterable[tuple[int, Spans]], out: np.ndarray, cache: LeafCache | None
    ) -> Pending:
        return [wait for i, spans in pieces for wait in self._part(i).copy_spans(spans, out, cache)]

    def extents(self, spans: Spans) -> Iterator[Extents]:
        if self.index is not None:
            if self.index.count_below(self._edges) is None:
                return  # its rows are scattered
            starts, counts, _ = spans.T
            first, last = (
                np.asarray(self.index(x), np.int64) for x in (starts, starts + counts - 1)
            )
            spans = spans_of(first, last + 1 - first, 0)[last - first < _MOST_SPREAD * counts]
        for number, some in by_piece(spans, self._edges):
            yield from self.parts[number].extents(some)

    def inner(self) -> Sequence[Source]:
        return self.parts

    def join(self, parts: Sequence[Source], names: Sequence[str]) -> Source | None:
        return self.parts[0].join(parts, names)  # which may know how to join views of its kind

    def _part(self, number: int) -> Source:
        part = self.parts[number]
        if (length := len(part)) < self.lengths[number]:
            raise shrunk(self.lengths[number], length)
        return part

    def _read_every_part(self, rows: Array) -> PyTree:
        """A traced row may lie in any part. `concat` spares most views this, by joining stores."""

        def merge(here: Array, new: Array, old: Array) -> Array:
            return jnp.where(with_trailing_axes(here, new), new, old)

        out = None
        for part, start in zip(self.parts, self._edges.tolist(), strict=False):
            taken = part.read(Request(jnp.clip(rows - start, 0, len(part) - 1)))
            here = functools.partial(merge, rows >= start)
            out = taken if out is None else jax.tree.map(here, taken, out)
        return out


def select_rows(source: Source, index: Index, size: int) -> Source:
    """Some rows: a copy of what is in memory, and a view of all else."""
    own = source.select(index, size)
    return view_rows(source, index, size) if own is None else own


def view_rows(source: Source, index: Index, size: int) -> Source:
    """Some rows, with no copy."""
    own = source.view(index, size)
    return View([source], index, size) if own is None else own


def join_rows(parts: Sequence[Source], names: Sequence[str]) -> Source:
    """Sources whose rows are alike, end to end."""
    if (own := parts[0].join(parts, names)) is not None:
        return own
    on_device = [part.spec.place == "device" for part in parts]
    if any(on_device) and not all(on_device):
        raise ValueError(
            f"{names[on_device.index(True)]} is on a device, and cannot join data that stays on "
            "the host. Pass jax.device_get(...) of it."
        )
    return View(with_rows(parts))


def with_rows(parts: Sequence[Source]) -> Sequence[Source]:
    return [part for part in parts if len(part)] or parts[:1]


def end_to_end(parts: Sequence[Source]) -> Source:
    return parts[0] if len(parts) == 1 else View(parts)


def _padded_to(row: PyTree, lengths: Mapping[str, int]) -> PyTree:
    if not lengths or row is None:
        return row
    return jax.tree.map(lambda x: RowType((lengths[""], *x.shape[1:]), x.dtype), row)
