"""The columns of packed rows. Each is read from where its values lie, when a batch is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core.arrays import counting_within, offsets_of, with_trailing_axes
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._reading.source import LeafError, Request, Source
from jaxbatch._reading.spans import spans_of
from jaxbatch._reading.spec import RowType, Spec
from jaxbatch._running.threads import wait_for


class Packing(NamedTuple):
    """Row `i` is the pieces `firsts[i]:firsts[i + 1]`, which are spans of the values."""

    length: int
    firsts: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    def place(self, rows: Any) -> "Placed":
        counts = self.firsts[rows + 1] - self.firsts[rows]
        segments = counting_within(counts)
        pieces = np.repeat(self.firsts[rows], counts) + segments
        before = offsets_of(sizes := self.sizes[pieces])[:-1]
        columns = before - before[np.arange(len(pieces)) - segments]
        at = np.repeat(np.arange(len(rows)) * self.length, counts) + columns
        return Placed((len(rows), self.length), pieces, segments, sizes, columns, at)


class Placed(NamedTuple):
    """The pieces of a batch's rows, and where each one goes."""

    shape: tuple[int, int]
    pieces: np.ndarray
    segments: np.ndarray
    """Its place among the pieces of its row, from 0."""
    sizes: np.ndarray
    columns: np.ndarray
    """Where it begins in its row."""
    at: np.ndarray
    """Where it begins in the flat batch."""

    def spread(self, for_each_piece: np.ndarray, for_padding: int) -> np.ndarray:
        """A number for each slot of the batch."""
        gaps = np.diff(self.at, append=self.shape[0] * self.shape[1]) - self.sizes
        values = np.full(2 * len(gaps), for_padding, np.int32)
        values[::2] = for_each_piece
        return np.repeat(values, np.stack([self.sizes, gaps], axis=1).ravel()).reshape(self.shape)


class Values(Source):
    def __init__(self, rows: Packing, store: Source, fill: Any) -> None:
        self._rows, self._store, self._fill = rows, store, fill

    def __len__(self) -> int:
        return len(self._rows.firsts) - 1

    def describe(self) -> Spec:
        store = self._store.spec
        row = store.row.repeated(self._rows.length)
        return Spec(
            row, store.place, store.chunks and store.chunks._replace(edges=None, assumed_edges=None)
        )

    def read(self, request: Request) -> np.ndarray:
        return self._values(self._rows.place(request.rows), request)

    def _values(self, placed: Placed, request: Request) -> np.ndarray:
        out = aligned_empty((len(request.rows), *self.spec.row.shape), self.dtype)
        out[...] = self._fill
        spans = spans_of(self._rows.starts[placed.pieces], placed.sizes, placed.at)
        flat = out.reshape(len(out) * self._rows.length, *out.shape[2:])
        wait_for(self._store.copy_spans(spans[placed.sizes > 0], flat, request.cache))
        return out

    def inner(self) -> Sequence[Source]:
        return [self._store]


class Indices(Values):
    """Values that point into the `target` budget, whose last slot the padding points at."""

    def __init__(self, rows: Packing, store: Source, target: Packing, examples: np.ndarray) -> None:
        super().__init__(rows, store, target.length - 1)
        self._target, self._examples = target, examples

    def read(self, request: Request) -> np.ndarray:
        placed, there = (x.place(request.rows) for x in (self._rows, self._target))
        out = self._values(placed, request)
        limits = with_trailing_axes(placed.spread(there.sizes, self._target.length), out)
        if (wrong := (out < 0) | (out >= limits)).any():
            at = tuple(np.argwhere(wrong)[0])
            piece = placed.spread(np.arange(len(placed.pieces)), 0)[at[:2]]
            raise LeafError(
                f"holds the index {out[at]} in example {self._examples[placed.pieces[piece]]}, "
                f"which has only {there.sizes[piece]} to point at. Count each example's indices "
                "from 0."
            )
        out += with_trailing_axes(placed.spread(there.columns, 0), out).astype(out.dtype)
        return out


class Numbers(Source):
    """The `"segment_ids"` or the `"positions"`; or the `"mask"` of the slots that are filled."""

    def __init__(self, rows: Packing, name: str) -> None:
        self._rows, self._name = rows, name

    def __len__(self) -> int:
        return len(self._rows.firsts) - 1

    def describe(self) -> Spec:
        dtype = np.dtype(bool if self._name == "mask" else np.int32)
        return Spec(RowType((self._rows.length,), dtype), "memory")

    def read(self, request: Request) -> np.ndarray:
        placed, length = self._rows.place(request.rows), self._rows.length
        out = aligned_empty(placed.shape, self.dtype)
        if self._name != "positions":
            out[...] = placed.spread(placed.segments + 1, 0)
            return out
        columns = np.arange(length, dtype=np.int32)
        np.subtract(columns, placed.spread(placed.columns, length), out=out)
        return np.maximum(out, columns * 0, out=out)  # a scalar 0 takes twice as long
