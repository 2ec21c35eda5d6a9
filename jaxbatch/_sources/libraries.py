"""How each library of lazy arrays describes its chunks and dimensions, and gives its values."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbatch._core.extras import is_instance
from jaxbatch._running.threads import ThreadPool, check_stopped


def may_have_chunks(array: Any) -> bool:
    """Whether it has one of the attributes in which libraries describe chunks."""
    return any(
        hasattr(type(array), name) or name in getattr(array, "__dict__", ())
        for name in ("chunks", "chunking", "chunk_layout")
    )


def chunk_rows(array: Any) -> int | Sequence[int] | None:
    """The rows in a chunk, or in each chunk, as the array's library tells it."""
    if is_instance(array, "tensorstore", "TensorStore"):
        chunks = array.chunk_layout.read_chunk.shape
    elif is_instance(array, "netCDF4", "Variable"):
        chunks = array.chunking()
    elif is_instance(array, "xarray", "DataArray") and array.chunks is None:
        chunks = [array.encoding.get("preferred_chunks", {}).get(array.dims[0])]
    else:
        chunks = getattr(array, "chunks", None)
    rows = chunks[0] if isinstance(chunks, tuple | list) and chunks else None
    return int(rows) if isinstance(rows, int | np.integer) else rows


def edges_of_slice(array: Any, size: int, chunk: int) -> np.ndarray | None:
    """Where the stored chunks of `chunk` rows begin, in an array that may be a slice of them."""
    if is_instance(array, "tensorstore", "TensorStore"):
        origin = (array.chunk_layout.grid_origin or [0])[0] or 0
        return np.unique(np.r_[0, origin % chunk : size : chunk, size])
    # xarray does not say how it was sliced. It wraps the stored array once for each lazy step.
    wrapper = array.variable._data if is_instance(array, "xarray", "DataArray") else None
    rows = None
    while wrapper is not None:
        if is_instance(wrapper, "xarray.core.indexing", "LazilyIndexedArray"):
            axis, key = next(x for x in enumerate(wrapper.key.tuple) if not isinstance(x[1], int))
            chosen = range(wrapper.array.shape[axis])[key] if isinstance(key, slice) else key
            rows = chosen if rows is None else _index(chosen, rows)
        wrapper = getattr(wrapper, "array", None)
    if rows is None or len(rows) != size:
        return None
    if isinstance(rows, range) and rows.step == 1:
        return np.unique(np.r_[0, -rows.start % chunk : size : chunk, size])
    return np.r_[0, np.flatnonzero(np.diff(np.asarray(rows) // chunk)) + 1, size]


def _index(outer: Any, rows: Any) -> Any:
    """`outer[rows]`, which stays a `range` if both are."""
    if not isinstance(outer, range):
        return outer[rows]
    if not isinstance(rows, range):
        return outer.start + outer.step * rows
    first, step = outer.start + outer.step * rows.start, outer.step * rows.step
    return range(first, first + step * len(rows), step)


def first_dimension(array: Any) -> str | None:
    if is_instance(array, "xarray", "DataArray", "Variable"):
        return str(array.dims[0])
    return array.dimensions[0] if is_instance(array, "netCDF4", "Variable") else None


def computed(taken: Any) -> np.ndarray:
    """The values of what indexing gave, read so that a stalled server cannot hold up exit."""
    if is_instance(taken, "tensorstore", "TensorStore"):
        reading = taken.read()
        while not reading.done():
            check_stopped()
            with contextlib.suppress(TimeoutError):
                reading.result(0.1)
        return reading.result()
    if (dask := sys.modules.get("dask")) and dask.is_dask_collection(taken):
        scheduler = dask.base.get_scheduler(collections=[taken])
        if scheduler.__module__ == "dask.threaded" and not dask.config.get("pool", None):
            # Python would wait for Dask's own threads at exit. Dask bounds the tasks itself.
            with contextlib.closing(ThreadPool(2**10)) as pool:
                taken = taken.compute(scheduler=pool)
        return np.asarray(taken)
    return taken if np.ma.is_masked(taken) else np.asarray(taken)
