"""Some rows of every leaf: a copy of what is in memory, and a view of all else."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import Array, PyTree, is_traced, offsets_of
from jaxbatch._data.dataset import Dataset
from jaxbatch._sources.interface.source import Request, Source
from jaxbatch._sources.sequences.deferred import Deferred
from jaxbatch._sources.sequences.ragged import Ragged
from jaxbatch._sources.stores.dense import Dense
from jaxbatch._sources.stores.sparse import Sparse
from jaxbatch._sources.views.view import Index, Runs, View

_AT_ONCE = 2**13  # rows, whose numbers would otherwise outweigh small values many times


def select_rows(dataset: Dataset, index: Index, size: int) -> PyTree:
    return jax.tree.unflatten(dataset.structure, [_select(x, index, size) for x in dataset.sources])


def _select(source: Source, index: Index, size: int) -> Any:
    if isinstance(source, Deferred):
        return Deferred(
            View([source.rows], index, size), functools.partial(_later, source, index, size)
        )
    if isinstance(source, Ragged):
        if is_traced(source.offsets, index):
            raise ValueError(
                "The sizes of a Ragged's parts depend on its rows. Cut it outside jit."
            )
        rows = jax.device_get(index)(np.arange(size))
        offsets = offsets_of(np.asarray(source.lengths)[rows])
        runs = Runs(np.asarray(source.offsets)[rows].astype(np.int64), offsets)
        return Ragged(_select(source.store, runs, int(offsets[-1])), offsets)
    if isinstance(source, Sparse):
        return source.matrix[index(np.arange(size))]
    view = View([source], index, size)
    return copy_rows(view) if isinstance(source, Dense) else view


def _later(source: Deferred, index: Index, size: int) -> Ragged:
    return _select(source.counted, index, size)


def copy_rows(view: Source) -> Array:
    """All the rows of a source as one array, read a piece at a time."""
    if view.spec.place == "device":
        return _copy_on_device(view, len(view) if len(view) < 128 * _AT_ONCE else 8 * _AT_ONCE)
    out = np.empty(view.shape, view.dtype)
    at_once = max(1, min(_AT_ONCE, 2**20 // max(view.spec.row_bytes, 1)))
    for start in range(0, len(out), at_once):
        rows = np.arange(start, min(start + at_once, len(out)))
        out[start : start + at_once] = view.read(Request(rows))
    return out


@functools.partial(jax.jit, static_argnums=1)
def _copy_on_device(view: Source, at_once: int) -> jax.Array:
    def read(start: Any) -> jax.Array:
        rows = jnp.minimum(start + jnp.arange(at_once, dtype=np.int32), len(view) - 1)
        return view.read(Request(rows))

    if not len(view):
        return jnp.zeros(view.shape, view.dtype)
    if at_once == len(view):
        return read(0)
    pieces = jax.lax.map(read, jnp.arange(0, len(view), at_once, dtype=np.int32))
    return pieces.reshape(-1, *view.shape[1:])[: len(view)]
