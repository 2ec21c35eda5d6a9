"""Some rows of a dataset. `select_rows` decides, for `split` and `around` too, what is copied."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import Array, PyTree, is_traced, offsets_of, pick
from jaxbatch._core.extras import is_instance
from jaxbatch._data.dataset import Dataset
from jaxbatch._reading.source import Source, read_all
from jaxbatch._sources.dense import Dense
from jaxbatch._sources.index import Index, Listed, Runs, tables_on_device
from jaxbatch._sources.ragged import Ragged, ragged_like
from jaxbatch._sources.recognise import as_leaf
from jaxbatch._sources.sparse import Sparse
from jaxbatch._sources.uncounted_ragged import UncountedRagged
from jaxbatch._sources.view import View

_ROWS_AT_ONCE = 2**16


def subset(data: PyTree, rows: Any) -> PyTree:
    """Return the dataset of some `rows`: row numbers in any order, with any repeats, or a mask.

    It copies what `split` copies, and reads nothing from disk. A `Ragged` stays a `Ragged`, and a
    pandas frame that is the whole dataset stays a frame. Rows in rising order keep their storage's
    chunks, and so still suit `Chunks`.

    Examples:
        >>> data = {"x": np.arange(5) * 10}
        >>> jb.subset(data, data["x"] > 15), jb.subset(data, [4, 0, 0])
        ({'x': array([20, 30, 40])}, {'x': array([40,  0,  0])})
    """
    if is_instance(data, "pandas", "DataFrame"):
        return data.iloc[subset(np.arange(len(data)), rows)].copy()
    dataset = Dataset(data, numeric=False)
    if is_traced(rows):
        dataset.require_on_device("the rows are traced")
    else:
        rows = dtypes.to_numpy(rows, "rows")
    if rows.dtype == bool:
        rows = _rows_in_mask(rows, dataset.size)
    if rows.ndim != 1:
        raise ValueError(f"rows must be a vector, got shape {rows.shape}. For batches, use take.")
    checked = checks.indices("rows", rows, dataset.size)
    if checked is rows:
        checked = checked.copy()  # The user may go on to change them.
    return select_dataset(dataset, Listed(checked), len(checked))


def select_dataset(dataset: Dataset, index: Index, size: int) -> PyTree:
    """Return the `size` rows that `index` chooses, as a pytree for the user."""
    leaves = [as_leaf(select_rows(source, index, size)) for source in dataset.sources]
    return jax.tree.unflatten(dataset.structure, leaves)


def select_rows(source: Source, index: Index, size: int, *, may_copy: bool = True) -> Source:
    """Return `size` rows of a source. Arrays in memory or on a device are copied, if allowed."""
    if isinstance(source, UncountedRagged):
        count = functools.partial(_select_sequences, source, index, size, may_copy=False)
        return UncountedRagged(View([source.padded_rows], index, size), count)
    if isinstance(source, Ragged):
        return _select_sequences(source, index, size, may_copy)
    if may_copy and isinstance(source, Dense):
        return Dense(_copy_rows(source, index, size))
    if may_copy and isinstance(source, Sparse):
        return Sparse(source.matrix[index(np.arange(size))])
    return View([source], index, size)


def _rows_in_mask(mask: Array, size: int) -> np.ndarray:
    if is_traced(mask):
        raise TypeError(
            "A mask decides the size of a subset, so it cannot be traced. Pass row numbers."
        )
    if mask.shape != (size,):
        raise ValueError(
            f"A mask needs one entry for each of the {size} rows, got shape {mask.shape}. Compute "
            "it from a column of this data, as in np.asarray(column) == 1, or pass row numbers."
        )
    return np.flatnonzero(mask)


def _select_sequences(ragged: Ragged, index: Index, size: int, may_copy: bool) -> Ragged:
    """A `Ragged` stays one. Its values are a run of the old values for each chosen sequence."""
    if is_traced(ragged.offsets, index):
        raise ValueError("The sizes of a Ragged's parts depend on its rows. Cut it outside jit.")
    rows = jax.device_get(index)(np.arange(size))
    starts = np.asarray(ragged.offsets)[rows].astype(np.int64)
    offsets = offsets_of(np.asarray(ragged.lengths)[rows])
    values = select_rows(ragged.store, Runs(starts, offsets), int(offsets[-1]), may_copy=may_copy)
    return ragged_like([ragged], as_leaf(values), offsets)


def _copy_rows(source: Dense, index: Index, size: int) -> Array:
    if source.spec.place == "device":
        return _copy_rows_on_device(source.array, tables_on_device(index), size)
    if isinstance(index, Runs) and len(index.starts) == 1:
        start = int(index.starts[0])
        return source[start : start + size]
    return read_all(source, size, index)


@functools.partial(jax.jit, static_argnums=2)
def _copy_rows_on_device(array: jax.Array, index: Index, size: int) -> Array:
    if not size:
        return jnp.zeros((0, *array.shape[1:]), array.dtype)
    if size < 16 * _ROWS_AT_ONCE:
        return pick(array, index(jnp.arange(size, dtype=np.int32)))

    # Many rows are taken in pieces, since their numbers can take far more memory than their values.
    def copy_piece(start: Array) -> Array:
        positions = start + jnp.arange(_ROWS_AT_ONCE, dtype=np.int32)
        return pick(array, index(jnp.minimum(positions, size - 1)))

    pieces = jax.lax.map(copy_piece, jnp.arange(0, size, _ROWS_AT_ONCE, dtype=np.int32))
    return pieces.reshape(-1, *array.shape[1:])[:size]
