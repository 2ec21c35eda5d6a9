"""Spans of consecutive rows, and how they fall into the pieces that a source is made of."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from jaxbatch._core.arrays import counting_within, locate

Spans: TypeAlias = np.ndarray
"""A table whose rows are `(start, count, at)`: `count` rows from `start`, which go to `at`."""


def spans_of(starts: Any, counts: Any, at: Any) -> Spans:
    table = np.empty((len(starts), 3), np.int64)
    table[:, 0], table[:, 1], table[:, 2] = starts, counts, at
    return table


def cut(spans: Spans, edges: np.ndarray) -> tuple[np.ndarray, Spans]:
    """Cut spans where pieces meet. Gives each one's piece, and the spans counted from its start."""
    starts, counts, at = spans.T
    piece = locate(edges, starts)
    if (starts + counts > edges[piece + 1]).any():
        crossed = locate(edges, starts + counts - 1) - piece + 1
        piece = np.repeat(piece, crossed) + counting_within(crossed)
        whole, ends, at = (np.repeat(x, crossed) for x in (starts, starts + counts, at))
        starts = np.maximum(whole, edges[piece])
        counts, at = np.minimum(ends, edges[piece + 1]) - starts, at + starts - whole
        piece, starts, counts, at = (x[counts > 0] for x in (piece, starts, counts, at))
    return piece, spans_of(starts - edges[piece], counts, at)


def group_by(pieces: np.ndarray) -> tuple[np.ndarray, list[tuple[int, slice]]]:
    """The order that sorts `pieces`, and where each distinct one lies in that order."""
    order = np.argsort(pieces, kind="stable")
    ordered = pieces[order]
    firsts = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist()][: len(order)]
    ranges = itertools.starmap(slice, itertools.pairwise([*firsts, len(order)]))
    return order, list(zip(ordered[firsts].tolist(), ranges, strict=True))


def group_rows(
    rows: np.ndarray, edges: np.ndarray
) -> tuple[np.ndarray, list[tuple[int, slice]], np.ndarray]:
    """The order that sorts rows by piece, each piece's slice of it, and the rows within pieces."""
    pieces = locate(edges, rows)
    order, groups = group_by(pieces)
    return order, groups, (rows - edges[pieces])[order]


def by_piece(spans: Spans, edges: np.ndarray) -> Iterator[tuple[int, Spans]]:
    """Each piece that the spans touch, with the spans that lie in it."""
    pieces, table = cut(spans, edges)
    order, groups = group_by(pieces)
    ordered = table[order]
    return ((piece, ordered[where]) for piece, where in groups)
