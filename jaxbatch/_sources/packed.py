"""The columns that `pack` gives. Each reads its values from where they lie, when a batch is read.

A *piece* is an example, or a part of one that was too long. `_data/pack_plan.py` decides which
pieces share a row, and writes that down as a `Packing`. Here is a row of length 6 with two:

    values        a a a b b .
    segment_ids   1 1 1 2 2 0
    positions     0 1 2 0 1 0
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxbatch._core.arrays import Array, offsets_of, ragged_arange, with_trailing_axes
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._reading.padding import read_spans
from jaxbatch._reading.source import LeafError, Request, Source
from jaxbatch._reading.spans import spans_of
from jaxbatch._reading.spec import RowType, Spec


class Packing(NamedTuple):
    """Which pieces are in each row."""

    length: int
    """The length of a row."""
    firsts: np.ndarray
    """Row `i` has the pieces `firsts[i]:firsts[i + 1]`."""
    starts: np.ndarray
    """Where each piece begins in the values."""
    sizes: np.ndarray
    """How many values each piece has."""


class _BatchLayout:
    """Where the pieces of some rows go in a batch. Each array has an entry for each piece."""

    def __init__(self, packing: Packing, rows: Array) -> None:
        first_pieces = packing.firsts[rows]
        counts = packing.firsts[rows + 1] - first_pieces
        self.shape = (len(rows), packing.length)
        self.segments = ragged_arange(counts)
        """The piece's place among those of its row, from 0."""
        self.pieces = np.repeat(first_pieces, counts) + self.segments
        """Its number in the packing."""
        self.sizes = packing.sizes[self.pieces]
        values_before = offsets_of(self.sizes)[:-1]
        first_of_row = np.arange(len(self.pieces)) - self.segments
        self.columns = values_before - values_before[first_of_row]
        """Where it begins in its row."""
        self.at = np.repeat(np.arange(len(rows)) * packing.length, counts) + self.columns
        """Where it begins in the flattened batch."""

    def spread(self, for_each_piece: np.ndarray, for_padding: int) -> np.ndarray:
        """Return a batch in which every slot of a piece holds that piece's number."""
        # The flattened batch is a piece, then some padding or none, then a piece, and so on.
        paddings = np.diff(self.at, append=self.shape[0] * self.shape[1]) - self.sizes
        numbers = np.full(2 * len(self.pieces), for_padding, np.int32)
        numbers[::2] = for_each_piece
        repeats = np.stack([self.sizes, paddings], axis=1).ravel()
        return np.repeat(numbers, repeats).reshape(self.shape)


class PackedValues(Source):
    """The values of the pieces, with `fill` after the last of each row."""

    def __init__(self, packing: Packing, values: Source, fill: Any) -> None:
        self._packing = packing
        self._values = values
        self._fill = fill

    def __len__(self) -> int:
        return len(self._packing.firsts) - 1

    def inner(self) -> Sequence[Source]:
        return [self._values]

    def describe(self) -> Spec:
        values = self._values.spec
        chunks = values.chunks.mixed() if values.chunks else None
        row = values.row.repeated(self._packing.length)
        return dataclasses.replace(values, row=row, chunks=chunks)

    def read(self, request: Request) -> np.ndarray:
        return self._read_pieces(_BatchLayout(self._packing, request.rows), request)

    def _read_pieces(self, layout: _BatchLayout, request: Request) -> np.ndarray:
        rows, length = layout.shape
        spans = spans_of(self._packing.starts[layout.pieces], layout.sizes, layout.at)
        flat = read_spans(self._values, spans, rows * length, request.cache, self._fill)
        return flat.reshape(rows, length, *flat.shape[1:])


class PackedIndices(PackedValues):
    """Values that point into another column, as a graph's edges point at its nodes.

    They are moved by where their example begins in the `target`. Padding points at its last slot.
    `examples` has the example of each piece, for messages.
    """

    def __init__(
        self, packing: Packing, values: Source, target: Packing, examples: np.ndarray
    ) -> None:
        super().__init__(packing, values, fill=target.length - 1)
        self._target = target
        self._examples = examples

    def read(self, request: Request) -> np.ndarray:
        layout = _BatchLayout(self._packing, request.rows)
        target = _BatchLayout(self._target, request.rows)
        indices = self._read_pieces(layout, request)

        limits = layout.spread(target.sizes, for_padding=self._target.length)
        is_wrong = (indices < 0) | (indices >= with_trailing_axes(limits, indices))
        if is_wrong.any():
            at = tuple(np.argwhere(is_wrong)[0])
            piece = layout.spread(np.arange(len(layout.pieces)), for_padding=0)[at[:2]]
            raise LeafError(
                f"holds the index {indices[at]} in example {self._examples[layout.pieces[piece]]}, "
                f"which has only {target.sizes[piece]} to point at. Count each example's indices "
                "from 0."
            )

        shifts = layout.spread(target.columns, for_padding=0)
        indices += with_trailing_axes(shifts, indices).astype(indices.dtype)
        return indices


class PackedNumbers(Source):
    """The `"segment_ids"`, the `"positions"`, or the `"mask"` of the slots that are filled."""

    def __init__(self, packing: Packing, name: Literal["segment_ids", "positions", "mask"]) -> None:
        self._packing = packing
        self._name = name

    def __len__(self) -> int:
        return len(self._packing.firsts) - 1

    def describe(self) -> Spec:
        dtype = np.dtype(bool if self._name == "mask" else np.int32)
        return Spec(RowType((self._packing.length,), dtype), "memory")

    def read(self, request: Request) -> np.ndarray:
        layout = _BatchLayout(self._packing, request.rows)
        out = aligned_empty(layout.shape, self.dtype)
        if self._name != "positions":
            out[...] = layout.spread(layout.segments + 1, for_padding=0)
            return out

        # A position is its column less its piece's first. In padding that is made negative, and
        # then raised to 0. A row of zeros does that twice as quickly as a scalar.
        length = self._packing.length
        columns = np.arange(length, dtype=np.int32)
        np.subtract(columns, layout.spread(layout.columns, for_padding=length), out=out)
        return np.maximum(out, np.zeros_like(columns), out=out)
