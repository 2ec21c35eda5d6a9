"""The one view, a map from rows to (part, row). `split`, `subset` and `concat` all make it."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import (
    Array,
    PyTree,
    aligned_empty,
    locate,
    namespace,
    offsets_of,
    pick,
    uint32,
    with_trailing_axes,
)
from jaxbatch._core.rng import Rng
from jaxbatch._sources.interface.source import (
    Chunking,
    Pending,
    Request,
    RowType,
    Source,
    Span,
    Spec,
    shrunk,
)
from jaxbatch._sources.interface.spans import by_piece, cut, group_rows
from jaxbatch._sources.leaves import as_source
from jaxbatch._sources.records.batch import Fetched, read_records
from jaxbatch._sources.views.composite import Composite, table_on_device

_FEW_ROWS = 8  # of one part, which are copied more quickly than a vectorised read starts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Runs:
    """Runs of consecutive rows. Run `i` is the view's `offsets[i]:offsets[i + 1]`."""

    starts: Array
    offsets: Array

    def __call__(self, rows: Array) -> Array:
        run = locate(self.offsets, rows)
        start, offset = pick(self.starts, run), pick(self.offsets, run)
        if isinstance(rows, jax.Array):
            start, offset = start.astype(rows.dtype), offset.astype(rows.dtype)
        return rows + (start - offset)

    def count_below(self, edges: np.ndarray) -> np.ndarray | None:
        """How many of the rows come before each edge, or `None` unless they rise."""
        starts, sizes = np.asarray(self.starts), np.diff(self.offsets)
        if (starts[1:] < (starts + sizes)[:-1]).any() or not len(starts):
            return None
        run = np.maximum(np.searchsorted(starts, edges, side="right") - 1, 0)
        return np.asarray(self.offsets)[run] + np.clip(edges - starts[run], 0, sizes[run])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Shuffled:
    """The rows from position `start` on, in a keyed order of `total` rows."""

    rng: Rng
    start: int = dataclasses.field(metadata={"static": True})
    total: int = dataclasses.field(metadata={"static": True})

    def __call__(self, rows: Array) -> Array:
        rng = jax.tree.map(namespace(rows).asarray, self.rng)
        return rng.permute(self.total, uint32(rows) + uint32(self.start))

    def count_below(self, edges: np.ndarray) -> None:
        return None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Listed:
    rows: Array

    def __call__(self, rows: Array) -> Array:
        return pick(self.rows, rows)

    def count_below(self, edges: np.ndarray) -> np.ndarray | None:
        rises = (self.rows[1:] >= self.rows[:-1]).all()
        return np.searchsorted(self.rows, edges.astype(self.rows.dtype)) if rises else None


Index: TypeAlias = Runs | Shuffled | Listed
"""Says which rows of its parts, laid end to end, a view has."""


def consecutive(start: int, size: int) -> Runs:
    return Runs(np.array([start]), np.array([0, size]))


class View(Composite):
    """`size` rows of some `parts`, chosen by `index`; or else all their rows, end to end.

    It keeps the lengths that the parts had, so its rows stay the same if they grow.
    """

    children, tables, static = ("held",), ("index",), ("lengths", "size")

    def __init__(self, parts: Sequence[Source], index: Index | None = None, size: int = 0) -> None:
        self.held, self.index = list(parts), index
        self.lengths = tuple(map(len, parts))
        self.size = sum(self.lengths) if index is None else size
        self.seal()
        if index is not None and parts[0].spec.place == "device":
            self.index = jax.tree.map(_for_device, index)

    def __len__(self) -> int:
        return self.size

    @functools.cached_property
    def parts(self) -> list[Source]:
        return [as_source(part) for part in self.held]  # `jax.tree.map` may have loaded them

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
        return Spec(
            _padded_to(row, padded),
            places.pop() if len(places) == 1 else "storage",
            self._chunks([spec.chunks for spec in specs]),
            padded,
            specs[0].collated,
            any(spec.masks_errors for spec in specs),
            any(spec.random for spec in specs),
            self.lengths if self.index is None else (),
            any(spec.overlaps for spec in specs),
        )

    def _chunks(self, chunkings: list[Chunking | None]) -> Chunking | None:
        if not (stored := [chunks for chunks in chunkings if chunks]):
            return None
        edges: np.ndarray | None = None
        if all(chunks.edges is not None for chunks in stored):
            inner = [  # a part without chunks counts as one
                start + chunks.edges[chunks.edges < length]
                for chunks, start, length in zip(chunkings, self._edges, self.lengths, strict=False)
                if chunks and chunks.edges is not None
            ]
            edges = np.unique(np.concatenate([self._edges, *inner]))
        total, largest = sum(c.total_bytes for c in stored), max(c.chunk_bytes for c in stored)
        if self.index is not None and edges is not None:
            before = self.index.count_below(edges)
            edges = None if before is None else np.unique(before)
            total = total if edges is None else min(total, largest * (len(edges) - 1))
        return Chunking(edges, total, largest)

    def resolve(self, rows: Array) -> tuple[Source, Array]:
        rows = rows if self.index is None else self.index(rows)
        if len(self.parts) == 1:
            return self._part(0).resolve(rows)
        return (self if self.index is None else View(self.parts)), rows

    def read(self, request: Request) -> PyTree:
        if self.spec.collated:
            return read_records(self, request)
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
            spans = np.stack([within, np.ones_like(order), order], axis=1).tolist()
            for wait in self._copy_from(((part, spans[where]) for part, where in groups), out):
                wait()
            return out
        for part, where in groups:
            taken = self._part(part).read(Request(within[where], None, lengths))
            for whole, some in zip(jax.tree.leaves(out), jax.tree.leaves(taken), strict=True):
                whole[order[where]] = some
        return out

    def copy_spans(self, spans: Sequence[Span], out: np.ndarray) -> Pending:
        table = np.array(spans, np.int64).reshape(-1, 3)
        if isinstance(self.index, Runs):
            run, table = cut(table, np.asarray(self.index.offsets))
            table[:, 0] += self.index.starts[run]
        elif self.index is not None:
            if (table[:, 1] > 1).any():
                return super().copy_spans(spans, out)
            table[:, 0] = self.index(table[:, 0])
        return self._copy_from(by_piece(table, self._edges), out)

    def _copy_from(self, pieces: Iterable[tuple[int, Sequence[Span]]], out: np.ndarray) -> Pending:
        return [wait for part, spans in pieces for wait in self._part(part).copy_spans(spans, out)]

    def fetch(self, request: Request) -> list[Fetched]:
        """The records of a view of `Records`, before collation."""
        rows = request.rows if self.index is None else self.index(request.rows)
        order, groups, within = group_rows(np.asarray(rows), self._edges)
        fetched = []
        for part, where in groups:
            keys = None if request.keys is None else request.keys[order[where]]
            fetched += self._part(part).fetch(Request(within[where], keys))
        return [fetched[i] for i in np.argsort(order).tolist()]

    def arrays_in_memory(self) -> list[np.ndarray]:
        return [array for part in self.parts for array in part.arrays_in_memory()]

    def _part(self, number: int) -> Any:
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


def _for_device(table: Any) -> Any:
    return table if isinstance(table, jax.Array) or not table.ndim else table_on_device(table)


def _padded_to(row: PyTree, lengths: Mapping[str, int]) -> PyTree:
    if not lengths or row is None:
        return row
    return jax.tree.map(lambda x: RowType((lengths[""], *x.shape[1:]), x.dtype), row)
