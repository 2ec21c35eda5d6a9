"""The two ways to say which rows of a source make up each row of a `Gathered`.

Both are called with row numbers of the `Gathered`. They return a matrix with the source's rows for
each; and which of those are real, if some may only stand in for rows that do not exist.
"""

import dataclasses
from typing import TypeAlias

import jax
import numpy as np

from jaxbatch._core.arrays import Array, namespace, pick
from jaxbatch._reading.spec import Chunking

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Offsets:
    """For `around`: each row has an *anchor* among `total` time steps, and the steps near it."""

    anchors: Array | None
    """The anchor of each row. If it is `None`, the anchors are consecutive."""
    bounds: Array | None
    """The first and the last step of each step's series. If it is `None`, there is one series."""
    offsets: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    """The distance of each of a row's steps from its anchor."""
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    """The axes that they add to a row. That is none if the user gave a single integer."""
    back: int = dataclasses.field(metadata=_STATIC)
    """How far before its anchor a row reaches, in this leaf or in those beside it."""
    size: int = dataclasses.field(metadata=_STATIC)
    """The number of rows."""
    total: int = dataclasses.field(metadata=_STATIC)
    repeats: bool = dataclasses.field(metadata=_STATIC)
    """Whether an offset may lead out of its series, and then gives the nearest step in it."""
    reach: tuple[int, int] = dataclasses.field(metadata=_STATIC)
    """The least and the greatest offset, of this leaf and of those beside it."""

    @property
    def overlaps(self) -> bool:
        """Whether a row holds several steps, which its neighbours may hold too."""
        return self.reach[0] < self.reach[1]

    def __len__(self) -> int:
        return self.size

    def __call__(self, rows: Array) -> tuple[Array, Array | None]:
        anchors = self._anchors_of(rows)
        offsets = np.array(self.offsets, np.int32)
        if not self.repeats:
            return anchors[:, None] + offsets[None], None

        if self.bounds is None:
            first: Array | int = 0
            last: Array | int = self.total - 1
        else:
            first, last = _take(self.bounds, rows).astype(np.int32).T
        # The rows are the last axis here, since NumPy is slow along a short one.
        xp = namespace(rows)
        wanted = offsets[:, None]
        possible = xp.maximum(wanted, (first - anchors)[None])
        possible = xp.minimum(possible, (last - anchors)[None])
        steps = anchors[None] + possible
        fits = possible == wanted
        return steps.T, fits.T.copy()

    def keys(self, keys: np.ndarray) -> np.ndarray:
        """Return a key for each step. Those of a row are equal, so `map` treats them alike."""
        return np.repeat(keys, len(self.offsets), axis=0)

    def chunks(self, of_steps: Chunking) -> Chunking:
        """Return the steps' chunks in our rows. A row belongs to the chunk of its earliest step."""
        edges = of_steps.edges
        if edges is None:
            return of_steps._replace(is_shared=of_steps.is_shared or self.overlaps)
        before = self._rows_before(edges)
        steps_of_last, _ = self(np.maximum(before - 1, 0))
        crosses_edges = bool(((before > 0) & (steps_of_last.max(axis=1) >= edges)).any())
        is_shared = of_steps.is_shared or crosses_edges or len(self.offsets) > 1
        return of_steps.renumbered(self._rows_before)._replace(is_shared=is_shared)

    def _anchors_of(self, rows: Array) -> Array:
        if self.anchors is not None:
            return _take(self.anchors, rows).astype(np.int32)
        if self.repeats:
            return rows.astype(np.int32)
        return rows.astype(np.int32) + self.back

    def _rows_before(self, steps: np.ndarray) -> np.ndarray:
        """Return how many rows begin before each of the steps."""
        if self.anchors is not None:
            return np.searchsorted(self.anchors, steps + self.back)
        if not self.repeats:
            return np.minimum(steps, self.size)
        # Every step is an anchor, but no row reaches back into an earlier series.
        series_ends = self.total if self.bounds is None else self.bounds[steps - 1, 1] + 1
        return np.where(steps > 0, np.minimum(steps + self.back, series_ends), 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Members:
    """For `pack`: a table with the examples in each packed row, which may be any at all."""

    rows: np.ndarray
    repeats = False
    overlaps = False

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape[1:]

    def __call__(self, rows: Array) -> tuple[Array, None]:
        return pick(self.rows, rows), None

    def keys(self, keys: np.ndarray) -> np.ndarray:
        """Return another key for each example."""
        slots = np.arange(self.rows.shape[1], dtype=keys.dtype)
        return (keys[:, None] ^ slots[:, None]).reshape(-1, 2)

    def chunks(self, of_examples: Chunking) -> Chunking:
        return of_examples.mixed()


Neighbours: TypeAlias = Offsets | Members


def _take(table: Array, rows: Array) -> Array:
    if namespace(table, rows) is np:
        return table.take(rows, axis=0)  # It is several times quicker than indexing.
    return pick(table, rows)
