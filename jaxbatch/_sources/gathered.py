"""A source whose row is several rows of another. Nothing is copied until a batch is read."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Literal

import jax
import numpy as np

from jaxbatch._core.arrays import Array, PyTree, namespace, with_trailing_axes
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._core.masked import Masked, is_masked, restrict
from jaxbatch._reading.cache import Extents, LeafCache
from jaxbatch._reading.source import Request, Source, shrunk
from jaxbatch._reading.spans import Spans, spans_of
from jaxbatch._reading.spec import RowType, Spec
from jaxbatch._running.threads import wait_for
from jaxbatch._sources.composite import Composite
from jaxbatch._sources.recognise import as_store
from jaxbatch._sources.stencil import Offsets, Stencil

Role = Literal["alone", "data", "mask"]
"""What the leaf is in the dataset: one by itself, or the data or the mask of a `Masked`."""


class Gathered(Composite):
    """If the stencil says which rows fit, that goes into the leaf's mask, or into a new one."""

    children, tables = ("held",), ("stencil",)
    static: ClassVar[tuple[str, ...]] = ("role", "length")

    def __init__(self, source: Source, stencil: Stencil, role: Role = "alone") -> None:
        self.held, self.stencil, self.role, self.length = source, stencil, role, len(source)
        self.seal()

    @functools.cached_property
    def source(self) -> Source:
        return as_store(self.held)  # `jax.tree.map` may have loaded it

    def __len__(self) -> int:
        return len(self.stencil)

    def describe(self) -> Spec:
        self.refuse_changed_tables()
        inner, stencil = self.source.spec, self.stencil
        row = jax.tree.map(lambda x: RowType(stencil.shape + x.shape, x.dtype), inner.row)
        if row is not None and stencil.repeats and self.role == "alone" and not is_masked(row):
            row = Masked._make([row, RowType(stencil.shape, np.dtype(bool))])
        return Spec(
            row,
            inner.place,
            inner.chunks and stencil.chunks(inner.chunks),
            inner.padded,
            random=inner.random,
            overlaps=inner.overlaps or stencil.overlaps,
            axis=inner.axis,
        )

    def read(self, request: Request) -> PyTree:
        steps, fit = self.steps(request.rows)
        source = self.source
        if source.spec.place == "device":
            steps = steps if self.stencil.shape else steps[:, 0]
            return self.marked(source.read_shaped(Request(steps)), fit)
        if source.spec.is_array and steps.shape[1] > 1 and not source.is_in_memory():
            flat = _read_runs(source, np.asarray(steps), request.cache)
        else:
            flat = source.read(request._replace(rows=steps.ravel()))
        return self.marked(self.by_row(flat, len(steps)), fit)

    def steps(self, rows: Array) -> tuple[Array, Array | None]:
        if (length := len(self.source)) < self.length:
            raise shrunk(self.length, length)
        return self.stencil(rows)

    def by_row(self, flat: PyTree, rows: int) -> PyTree:
        return jax.tree.map(lambda x: x.reshape(rows, *self.stencil.shape, *x.shape[1:]), flat)

    def marked(self, batch: PyTree, fit: Array | None) -> PyTree:
        if fit is None:
            return batch
        fit = fit if self.stencil.shape else fit[:, 0]
        if self.role == "mask":
            return namespace(batch, fit).logical_and(batch, with_trailing_axes(fit, batch))
        batch = restrict(batch, fit)
        return batch if self.role == "data" or is_masked(batch) else Masked(batch, fit)

    def inner(self) -> Sequence[Source]:
        return [self.source]

    def extents(self, spans: Spans) -> Iterator[Extents]:
        if isinstance(self.stencil, Offsets):
            first = self.stencil(spans[:, 0])[0].min(1)
            last = self.stencil(spans[:, 0] + spans[:, 1] - 1)[0].max(1)
            yield from self.source.extents(spans_of(first, last + 1 - first, 0))

    def stored(self) -> Source:
        return self.source.stored()

    def over(self, values: Any, place_table: Callable[[Any], Array]) -> Any:
        return self.rebuilt(self.source.over(values, place_table), place_table)


def _read_runs(source: Source, steps: np.ndarray, cache: LeafCache | None) -> np.ndarray:
    """The steps end to end. Consecutive ones are one span, and one that repeats is read once."""
    moves = np.diff(steps, axis=1, prepend=-2).ravel()  # so that each row begins a span
    is_new = moves != 0
    distinct, begins = steps.ravel()[is_new], np.flatnonzero(moves[is_new] != 1)
    out = aligned_empty((len(distinct), *source.spec.row.shape), source.dtype)
    spans = spans_of(distinct[begins], np.diff(begins, append=len(distinct)), begins)
    wait_for(source.copy_spans(spans, out, cache))
    return out if is_new.all() else out[np.cumsum(is_new) - 1]
