"""Spans of consecutive rows, and how rows and spans fall into the pieces of a source.

A piece is a part of a view, a chunk or a file. Pieces lie end to end, and are given by their
`edges`: the first row of each, and then the end of the last.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxbatch._core.arrays import Array, locate, ragged_arange, run_edges

Spans: TypeAlias = np.ndarray
"""A table with a row `(start, count, at)` for each span.

It means that the `count` rows from row `start` of a source go to row `at` of the output.
"""

Groups: TypeAlias = list[tuple[int, slice]]
"""The number of each piece, with the slice that its members take up once they are sorted."""


def spans_of(starts: Array | Sequence[int], counts: ArrayLike, at: ArrayLike) -> Spans:
    """Return a table of spans. `counts` and `at` may be single numbers that hold for all."""
    table = np.empty((len(starts), 3), np.int64)
    table[:, 0] = starts
    table[:, 1] = counts
    table[:, 2] = at
    return table


def cut_at_edges(spans: Spans, edges: np.ndarray) -> tuple[np.ndarray, Spans]:
    """Cut spans where pieces meet.

    Returns:
        The piece of each new span, and the new spans, whose starts count from that piece's start.
    """
    starts, counts, at = spans.T
    stops = starts + counts
    pieces = locate(edges, starts)
    if not (stops > edges[pieces + 1]).any():
        return pieces, spans_of(starts - edges[pieces], counts, at)

    # Repeat each span once for every piece that it touches, and clip each copy to its piece.
    touched = locate(edges, stops - 1) - pieces + 1
    pieces = np.repeat(pieces, touched) + ragged_arange(touched)
    whole_starts = np.repeat(starts, touched)
    starts = np.maximum(whole_starts, edges[pieces])
    stops = np.minimum(np.repeat(stops, touched), edges[pieces + 1])
    at = np.repeat(at, touched) + (starts - whole_starts)
    clipped = spans_of(starts - edges[pieces], stops - starts, at)
    has_rows = stops > starts  # A piece may be empty.
    return pieces[has_rows], clipped[has_rows]


def group_by(pieces: np.ndarray) -> tuple[np.ndarray, Groups]:
    """Return the order that sorts `pieces`, and where each distinct piece lies in that order."""
    if not len(pieces):
        return np.zeros(0, np.intp), []
    if pieces.max() < 2**15:  # NumPy sorts 16 bits by their digits, which is several times quicker.
        pieces = pieces.astype(np.int16)
    order = np.argsort(pieces, kind="stable")
    ordered = pieces[order]
    edges = run_edges(ordered)
    slices = itertools.starmap(slice, itertools.pairwise(edges.tolist()))
    return order, list(zip(ordered[edges[:-1]].tolist(), slices, strict=True))


def group_rows(rows: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, Groups, np.ndarray]:
    """Sort rows by their pieces.

    Returns:
        The order that sorts them; each piece's slice of that order; and the rows in that order,
        each counted from the start of its piece.
    """
    pieces = locate(edges, rows)
    order, groups = group_by(pieces)
    within = rows - edges[pieces]
    return order, groups, within[order]


def group_spans(spans: Spans, edges: np.ndarray) -> Iterator[tuple[int, Spans]]:
    """Yield each piece that the spans touch, with the spans in it, counted from its start."""
    pieces, cut = cut_at_edges(spans, edges)
    order, groups = group_by(pieces)
    ordered = cut[order]
    for piece, where in groups:
        yield piece, ordered[where]


class Extents(NamedTuple):
    """Ranges of the rows of one remote source, each worth fetching whole. They may overlap."""

    source: Hashable
    starts: np.ndarray
    stops: np.ndarray
    nbytes: np.ndarray

    @classmethod
    def merged(cls, several: Sequence["Extents"]) -> "Extents":
        """Return all the ranges of one source, in order."""
        starts = np.concatenate([extents.starts for extents in several])
        stops = np.concatenate([extents.stops for extents in several])
        nbytes = np.concatenate([extents.nbytes for extents in several])
        order = np.lexsort((stops, starts))
        return cls(several[0].source, starts[order], stops[order], nbytes[order])

    def holding(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return the number of the range that holds all of each span, or -1 if none does."""
        found = np.searchsorted(self.starts, starts, side="right") - 1
        return np.where(stops <= self.stops[found], found, -1)
