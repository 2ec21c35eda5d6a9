"""The ways to say which rows a view has. Each maps the view's row numbers to its source's."""

import dataclasses
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import Array, locate, namespace, pick, uint32
from jaxbatch._core.rng import Rng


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

    def gaps(self) -> np.ndarray:
        """Where it skips rows. Only a `Ragged` makes several runs, and they need not meet."""
        return np.zeros(0, np.int64)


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

    def gaps(self) -> np.ndarray:
        return np.array([1])  # it skips everywhere, and the first place is enough to tell


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Listed:
    rows: Array

    def __call__(self, rows: Array) -> Array:
        return pick(self.rows, rows)

    def count_below(self, edges: np.ndarray) -> np.ndarray | None:
        rises = (self.rows[1:] >= self.rows[:-1]).all()
        return np.searchsorted(self.rows, edges.astype(self.rows.dtype)) if rises else None

    def gaps(self) -> np.ndarray:
        """Taking every sixth row leaves no gap, so it goes by the smallest step."""
        steps = np.diff(self.rows)
        return np.flatnonzero(steps != steps[abs(steps).argmin()]) + 1 if len(steps) else steps


Index: TypeAlias = Runs | Shuffled | Listed
Tables = TypeVar("Tables")


def consecutive(start: int, size: int) -> Runs:
    return Runs(np.array([start]), np.array([0, size]))


def table_on_device(table: Any) -> jax.Array:
    """A table of row numbers as int32, which stays concrete under `jit`."""
    with jax.ensure_compile_time_eval():
        return jnp.asarray(table.astype(np.int32))


def index_on_device(index: Tables) -> Tables:
    return jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) or not x.ndim else table_on_device(x), index
    )
