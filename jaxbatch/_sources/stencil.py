"""The ways to say which rows of a source make up each row of a `Gathered`."""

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
    """The steps at some distances from each row's anchor, among `total` steps."""

    anchors: Array | None
    """Each row's step. Without it, they are consecutive."""
    bounds: Array | None
    """The first and the last step of each step's series. Without it, there is one series."""
    offsets: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    """`()` for one integer, and otherwise the number of offsets."""
    back: int = dataclasses.field(metadata=_STATIC)
    """How far before its anchor a row reaches, in this leaf or in those beside it."""
    size: int = dataclasses.field(metadata=_STATIC)
    total: int = dataclasses.field(metadata=_STATIC)
    repeats: bool = dataclasses.field(metadata=_STATIC)
    """Whether offsets may fail to fit, and then give the nearest step."""
    overlaps: bool = dataclasses.field(metadata=_STATIC)
    """Whether rows share steps, in this leaf or with the leaves beside it."""

    def __len__(self) -> int:
        return self.size

    def __call__(self, rows: Array) -> tuple[Array, Array | None]:
        """The steps of each row, as a matrix; and which of them fit, if some may not."""
        anchors, offsets = self._anchors(rows), np.array(self.offsets, np.int32)
        if not self.repeats:
            return anchors[:, None] + offsets[None], None
        before, after = -anchors, self.total - 1 - anchors
        if self.bounds is not None:
            first, last = _rows_of(self.bounds, rows).astype(np.int32).T
            before, after = first - anchors, last - anchors
        # The rows are the last axis here, since NumPy is slow along a short one.
        xp, offsets = namespace(rows), offsets[:, None]
        possible = xp.minimum(xp.maximum(offsets, before[None]), after[None])
        return (anchors[None] + possible).T, (possible == offsets).T.copy()

    def _anchors(self, rows: Array) -> Array:
        if self.anchors is None:
            return rows.astype(np.int32) + (0 if self.repeats else self.back)
        return _rows_of(self.anchors, rows).astype(np.int32)

    def keys(self, keys: np.ndarray) -> np.ndarray:
        """The steps of a row share its key, so that `map` treats all its frames alike."""
        return np.repeat(keys, len(self.offsets), axis=0)

    def chunks(self, chunks: Chunking) -> Chunking:
        """A row belongs to the chunk of its earliest step, as a window does."""
        if (edges := chunks.edges) is None:
            return chunks._replace(is_shared=chunks.is_shared or self.overlaps)
        before = self._count_before(edges)
        last = self(np.maximum(before - 1, 0))[0].max(1)
        crosses = bool(((before > 0) & (last >= edges)).any())
        is_shared = chunks.is_shared or crosses or len(self.offsets) > 1
        return chunks.renumbered(self._count_before)._replace(is_shared=is_shared)

    def _count_before(self, steps: np.ndarray) -> np.ndarray:
        """How many rows begin before each of the steps."""
        if self.anchors is not None:
            return np.searchsorted(self.anchors, steps + self.back)
        if not self.repeats:
            return np.minimum(steps, self.size)
        ends = self.total if self.bounds is None else self.bounds[steps - 1, 1] + 1
        return np.where(steps > 0, np.minimum(steps + self.back, ends), 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Rows that have nothing to do with each other, such as the examples in a packed row."""

    rows: np.ndarray
    repeats = overlaps = False

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape[1:]

    def __call__(self, rows: Array) -> tuple[Array, None]:
        return pick(self.rows, rows), None

    def keys(self, keys: np.ndarray) -> np.ndarray:
        slots = np.arange(self.rows.shape[1], dtype=keys.dtype)
        return (keys[:, None] ^ slots[:, None]).reshape(-1, 2)

    def chunks(self, chunks: Chunking) -> Chunking:
        return chunks._replace(edges=None, assumed_edges=None)


Stencil: TypeAlias = Offsets | Table


def _rows_of(table: Array, rows: Array) -> Array:
    """In NumPy, `take` is several times quicker than indexing."""
    return table.take(rows, axis=0) if namespace(table, rows) is np else pick(table, rows)
