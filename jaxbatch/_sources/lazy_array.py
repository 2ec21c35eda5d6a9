"""Arrays that are read by indexing: HDF5, Zarr, netCDF, xarray, Dask, TensorStore and the like.

The source comes first. After it come the ways in which these libraries differ.
"""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import offsets_of, run_edges
from jaxbatch._core.extras import is_instance
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.source import LeafError, Request, Source
from jaxbatch._reading.spans import Spans
from jaxbatch._reading.spec import Chunking, RowType, Spec
from jaxbatch._running.threads import Pending, ThreadPool, check_stopped
from jaxbatch._running.turns import turn
from jaxbatch._sources.chunked import Chunked
from jaxbatch._sources.handles import by_reference


class LazyArray(Chunked):
    """It is read a chunk at a time if there is a cache, and otherwise by its own indexing."""

    def __init__(self, array: Any) -> None:
        if is_instance(array, "tensorstore", "TensorStore"):
            array = array.translate_to[0]  # A slice of one keeps the numbers that its rows had.
        self.array = array
        library = type(array).__module__.partition(".")[0]
        self._is_thread_safe = library in ("zarr", "tensorstore")
        with self._turn():
            self.first_dimension = _first_dimension(array)
            """The name of the first dimension, if the library names them."""
            try:
                # netCDF declares the dtype that it stores, but gives the one that it unpacks.
                self._dtype = np.asarray(array[:0]).dtype
                self._takes_slices = True
            except Exception:
                self._dtype = getattr(array.dtype, "numpy_dtype", array.dtype)
                self._takes_slices = False

    def __len__(self) -> int:
        with self._turn():
            return int(self.array.shape[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyArray, (by_reference(self.array),)

    def describe(self) -> Spec:
        with self._turn():
            size, *shape = map(int, self.array.shape)
            row = RowType(tuple(shape), dtypes.native(np.dtype(self._dtype)))
            chunks = _chunking(self.array, size, row.nbytes)
        return Spec(row, "storage", chunks, runs_user_code=not self._is_thread_safe)

    def read(self, request: Request) -> np.ndarray:
        if self._reads_chunks(request.cache):
            return super().read(request)
        rows = np.asarray(request.rows)
        return _without_missing(self._read_rows(rows), rows)

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        if self._reads_chunks(cache):
            return super().copy_spans(spans, out, cache)
        if not self._takes_slices or (spans[:, 1] == 1).all():
            return Source.copy_spans(self, spans, out, cache)
        for start, count, at in sorted(spans.tolist()):
            rows = range(start, start + count)
            out[at : at + count] = _without_missing(self._index(rows), rows)
        return []

    def examples(self, request: Request) -> list[Any]:
        try:
            return list(self.read(request))
        except _MissingCell:
            # These are masked arrays, so that the user's `map` can fill the missing cells.
            return list(self._read_rows(np.asarray(request.rows)))

    def load(self, chunk: int, cache: LeafCache | None) -> np.ndarray:
        start, stop = self.edges[chunk : chunk + 2].tolist()
        return self._index(range(start, stop))

    def rows_of(self, decoded: np.ndarray, chunk: int, rows: np.ndarray | slice) -> np.ndarray:
        if type(decoded) is np.ndarray:
            return decoded[rows]
        numbers = np.arange(self.edges[chunk], self.edges[chunk + 1])
        return _without_missing(decoded[rows], numbers[rows])

    def _reads_chunks(self, cache: LeafCache | None) -> bool:
        return cache is not None and self._takes_slices and self.spec.chunks is not None

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        if self._is_thread_safe:
            return contextlib.nullcontext()
        return turn(self.array)

    def _read_rows(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty((0, *self.spec.row.shape), self.dtype)
        distinct, where = np.unique(rows, return_inverse=True)  # HDF5 needs the rows to rise.
        are_consecutive = distinct[-1] - distinct[0] == len(distinct) - 1
        if are_consecutive and self._takes_slices:
            return self._index(range(distinct[0], distinct[-1] + 1))[where]
        return self._index(distinct)[where]

    def _index(self, rows: range | np.ndarray) -> np.ndarray:
        """Index the user's array. The result is a masked array if some cells are missing."""
        key = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        with self._turn():
            values = _computed(self.array[key])
        if len(values) != len(rows):
            raise LeafError(f"has no row {rows[-1]} any more. Open it again.")
        if not np.can_cast(values.dtype, self.dtype):
            raise LeafError(
                f"declares {self.dtype} but gave {values.dtype} for row {rows[0]}. Correct its "
                "dtype, or wrap it in Records."
            )
        return values.astype(self.dtype, copy=False)


class _MissingCell(LeafError):
    pass


def _without_missing(values: np.ndarray, rows: range | np.ndarray) -> np.ndarray:
    if np.ma.is_masked(values):
        first_missing = np.argwhere(np.ma.getmaskarray(values))[0]
        raise _MissingCell(
            f"has a missing cell in row {rows[first_missing[0]]}. Leave such rows out with subset, "
            "or fill them: Records(array, map=lambda rng, row: np.ma.filled(row, 0))."
        )
    return np.asarray(values)


# How the libraries differ


def may_have_chunks(array: Any) -> bool:
    """Return whether it has one of the attributes in which libraries describe their chunks."""
    for name in ("chunks", "chunking", "chunk_layout"):
        if hasattr(type(array), name) or name in getattr(array, "__dict__", ()):
            return True
    return False


def _chunking(array: Any, size: int, row_bytes: int) -> Chunking | None:
    rows = _rows_in_chunks(array)
    if not rows or not size:
        return None
    if not isinstance(rows, int):
        return Chunking(offsets_of(rows), size * row_bytes, max(rows) * row_bytes)
    even_edges = np.append(np.arange(0, size, rows), size)
    chunks = Chunking(even_edges, size * row_bytes, min(rows, size) * row_bytes)
    true_edges = _edges_of_slice(array, size, rows)
    if true_edges is None:
        return chunks
    return chunks._replace(edges=true_edges, assumed_edges=even_edges)


def _rows_in_chunks(array: Any) -> int | Sequence[int] | None:
    """Return the number of rows in a chunk, or in each chunk, as the array's library tells it."""
    if is_instance(array, "tensorstore", "TensorStore"):
        shape = array.chunk_layout.read_chunk.shape
    elif is_instance(array, "netCDF4", "Variable"):
        shape = array.chunking()
    elif is_instance(array, "xarray", "DataArray") and array.chunks is None:
        shape = [array.encoding.get("preferred_chunks", {}).get(array.dims[0])]
    else:
        shape = getattr(array, "chunks", None)
    if not isinstance(shape, tuple | list) or not shape:
        return None
    if isinstance(shape[0], np.integer):
        return int(shape[0])
    return shape[0]


def _edges_of_slice(array: Any, size: int, chunk_rows: int) -> np.ndarray | None:
    """Return where the stored chunks begin in an array that may be a slice, if that is known."""
    if is_instance(array, "tensorstore", "TensorStore"):
        origin = array.chunk_layout.grid_origin or [0]
        first_edge = (origin[0] or 0) % chunk_rows
    else:
        rows = _rows_of_xarray(array)
        if rows is None or len(rows) != size:
            return None
        if not isinstance(rows, range) or rows.step != 1:
            return run_edges(np.asarray(rows) // chunk_rows)
        first_edge = -rows.start % chunk_rows
    return np.union1d(np.arange(first_edge, size, chunk_rows), [0, size])


def _rows_of_xarray(array: Any) -> Any:
    """Return the stored rows that a lazy slice of xarray has, as a range or an array, or `None`.

    xarray does not say how it was sliced. But it wraps the stored array once for each lazy step.
    """
    if not is_instance(array, "xarray", "DataArray"):
        return None
    rows = None
    wrapper = array.variable._data
    while wrapper is not None:
        if is_instance(wrapper, "xarray.core.indexing", "LazilyIndexedArray"):
            keys = wrapper.key.tuple
            axis = next(i for i, key in enumerate(keys) if not isinstance(key, int))
            chosen = keys[axis]
            if isinstance(chosen, slice):
                chosen = range(wrapper.array.shape[axis])[chosen]
            rows = chosen if rows is None else _compose(chosen, rows)
        wrapper = getattr(wrapper, "array", None)
    return rows


def _compose(outer: Any, rows: Any) -> Any:
    """Return `outer[rows]`, which stays a `range` if both are."""
    if not isinstance(outer, range):
        return outer[rows]
    if not isinstance(rows, range):
        return outer.start + outer.step * rows
    first = outer.start + outer.step * rows.start
    step = outer.step * rows.step
    return range(first, first + step * len(rows), step)


def _first_dimension(array: Any) -> str | None:
    if is_instance(array, "xarray", "DataArray", "Variable"):
        return str(array.dims[0])
    if is_instance(array, "netCDF4", "Variable"):
        return array.dimensions[0]
    return None


def _computed(indexed: Any) -> np.ndarray:
    """Return the values of what indexing gave. A stalled server must not hold up Python's exit."""
    if is_instance(indexed, "tensorstore", "TensorStore"):
        reading = indexed.read()
        while not reading.done():
            check_stopped()
            with contextlib.suppress(TimeoutError):
                reading.result(0.1)
        return reading.result()

    dask = sys.modules.get("dask")
    if dask and dask.is_dask_collection(indexed):
        scheduler = dask.base.get_scheduler(collections=[indexed])
        if scheduler.__module__ == "dask.threaded" and not dask.config.get("pool", None):
            # Python would wait for Dask's own threads at exit. Dask limits its tasks by itself.
            with contextlib.closing(ThreadPool(2**10)) as pool:
                indexed = indexed.compute(scheduler=pool)
        return np.asarray(indexed)

    if np.ma.is_masked(indexed):
        return indexed
    return np.asarray(indexed)
