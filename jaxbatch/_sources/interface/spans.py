"""Spans of consecutive rows, and how they fall into the pieces that a source is made of."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxbatch._core.arrays import counting_within, locate

Spans: TypeAlias = Sequence[tuple[int, int, int]]
"""Each is `(start, count, at)`: `count` consecutive rows from `start`, bound for position `at`."""

Pending: TypeAlias = list[Callable[[], None]]
"""Reads that storage has been asked for. Calling one waits for it."""


def wait_for(pending: Pending) -> None:
    for wait in pending:
        wait()


def cut(spans: Spans | np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut spans where pieces meet. Gives each one's piece, and the spans counted from its start."""
    starts, counts, at = np.asarray(spans, np.int64).reshape(-1, 3).T
    piece = locate(edges, starts)
    if (starts + counts > edges[piece + 1]).any():
        crossed = locate(edges, starts + counts - 1) - piece + 1
        piece = np.repeat(piece, crossed) + counting_within(crossed)
        whole, ends, at = (np.repeat(x, crossed) for x in (starts, starts + counts, at))
        starts = np.maximum(whole, edges[piece])
        counts, at = np.minimum(ends, edges[piece + 1]) - starts, at + starts - whole
        piece, starts, counts, at = (x[counts > 0] for x in (piece, starts, counts, at))
    return piece, np.stack([starts - edges[piece], counts, at], axis=1)


def _group(pieces: np.ndarray) -> tuple[np.ndarray, list[tuple[int, slice]]]:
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
    order, groups = _group(pieces)
    return order, groups, (rows - edges[pieces])[order]


def by_piece(spans: Spans | np.ndarray, edges: np.ndarray) -> Iterator[tuple[int, Any]]:
    """Each piece that the spans touch, with a list of the spans that lie in it."""
    pieces, table = cut(spans, edges)
    order, groups = _group(pieces)
    listed = table[order].tolist()
    return ((piece, listed[where]) for piece, where in groups)
