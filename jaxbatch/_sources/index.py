"""The three ways to say which rows a `View` has.

An index is called with row numbers of the view, in NumPy or in JAX, and returns those of the data
behind it. Its `count_below(edges)` says how many of the view's rows lie before each of some rows
of that data, which is how a view finds its chunks. That is `None` unless the view's rows rise.
"""

import dataclasses
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import Array, locate, namespace, pick, ragged_arange, run_edges, uint32
from jaxbatch._core.rng import Rng
from jaxbatch._reading.spans import Spans, cut_at_edges, spans_of

Tables = TypeVar("Tables")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Runs:
    """Runs of consecutive rows. The view's `offsets[i]:offsets[i + 1]` begin at `starts[i]`."""

    starts: Array
    offsets: Array

    def __call__(self, rows: Array) -> Array:
        run = locate(self.offsets, rows)
        start = pick(self.starts, run)
        offset = pick(self.offsets, run)
        if isinstance(rows, jax.Array):
            start = start.astype(rows.dtype)
            offset = offset.astype(rows.dtype)
        return rows + (start - offset)

    def count_below(self, edges: np.ndarray) -> np.ndarray | None:
        starts = np.asarray(self.starts)
        sizes = np.diff(self.offsets)
        stops = starts + sizes
        if not len(starts) or (starts[1:] < stops[:-1]).any():
            return None
        run = np.maximum(np.searchsorted(starts, edges, side="right") - 1, 0)
        return np.asarray(self.offsets)[run] + np.clip(edges - starts[run], 0, sizes[run])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Shuffled:
    """The rows from position `start` on, in a keyed order of `total` rows. It needs no table."""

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
    """Any rows, in a table."""

    rows: Array
    is_random: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether the key of a `split` chose them one by one, or chose their order."""

    def __call__(self, rows: Array) -> Array:
        return pick(self.rows, rows)

    def count_below(self, edges: np.ndarray) -> np.ndarray | None:
        if (self.rows[1:] < self.rows[:-1]).any():
            return None
        return np.searchsorted(self.rows, edges.astype(self.rows.dtype))


Index: TypeAlias = Runs | Shuffled | Listed


def consecutive(start: int, size: int) -> Runs:
    """Return the index of `size` rows from `start` on."""
    return Runs(np.array([start]), np.array([0, size]))


def spans_behind(index: Index | None, spans: Spans) -> Spans:
    """Return spans that hold the same rows of the data as `spans` do of the view, in any order."""
    if index is None or not len(spans):
        return spans
    index = jax.device_get(index)
    if isinstance(index, Runs):
        runs, behind = cut_at_edges(spans, np.asarray(index.offsets))
        behind[:, 0] += index.starts[runs]
        return behind
    starts, counts, _ = spans.T
    rows = np.sort(index(np.repeat(starts, counts) + ragged_arange(counts)))
    edges = run_edges(rows - np.arange(len(rows)))
    return spans_of(rows[edges[:-1]], np.diff(edges), 0)


def tables_on_device(tables: Tables) -> Tables:
    """Return a pytree with its row numbers as JAX's int32. They stay concrete under jit."""

    def move(table: Any) -> Any:
        if isinstance(table, jax.Array) or not table.ndim:
            return table
        with jax.ensure_compile_time_eval():
            return jnp.asarray(table.astype(np.int32))

    return jax.tree.map(move, tables)
