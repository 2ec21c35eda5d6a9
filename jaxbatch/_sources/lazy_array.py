"""Arrays that are read by indexing: HDF5, Zarr, netCDF, xarray, Dask, TensorStore and the like."""

import contextlib
from typing import Any

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import offsets_of
from jaxbatch._core.extras import is_instance
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.source import LeafError, Request, Source
from jaxbatch._reading.spans import Spans
from jaxbatch._reading.spec import Chunking, RowType, Spec
from jaxbatch._running.threads import Pending
from jaxbatch._running.turns import turn
from jaxbatch._sources.chunked import Chunked
from jaxbatch._sources.libraries import chunk_rows, computed, edges_of_slice, first_dimension
from jaxbatch._sources.pickling import by_reference


class LazyArray(Chunked):
    """It is read a chunk at a time where a run caches chunks, and otherwise row by row."""

    def __init__(self, array: Any) -> None:
        # A slice of a TensorStore keeps the numbers that its rows had.
        is_tensorstore = is_instance(array, "tensorstore", "TensorStore")
        self.array = array.translate_to[0] if is_tensorstore else array
        self.is_thread_safe = type(array).__module__.partition(".")[0] in ("zarr", "tensorstore")
        with self._turn():
            self._dtype = getattr(array.dtype, "numpy_dtype", array.dtype)
            try:  # netCDF declares the dtype that it stores, and gives the one that it unpacks
                self._dtype, self._takes_slices = np.asarray(self.array[:0]).dtype, True
            except Exception:
                self._takes_slices = False

    def __len__(self) -> int:
        with self._turn():
            return int(self.array.shape[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyArray, (by_reference(self.array),)

    def describe(self) -> Spec:
        with self._turn():
            size, *shape = map(int, self.array.shape)
            rows, axis = chunk_rows(self.array), first_dimension(self.array)
        row = RowType(tuple(shape), dtypes.native(np.dtype(self._dtype)))
        if not rows or not size:
            return Spec(row, "storage", axis=axis)
        edges = np.r_[0:size:rows, size] if isinstance(rows, int) else offsets_of(rows)
        chunks = Chunking(edges, size * row.nbytes, int(np.diff(edges).max()) * row.nbytes)
        if isinstance(rows, int) and (true := edges_of_slice(self.array, size, rows)) is not None:
            chunks = chunks._replace(edges=true, assumed_edges=edges)
        return Spec(row, "storage", chunks, axis=axis)

    def read(self, request: Request) -> np.ndarray:
        if self._uses(request.cache):
            return super().read(request)
        rows = np.asarray(request.rows)
        return _unmasked(self._scattered(rows), rows)

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        if self._uses(cache):
            return super().copy_spans(spans, out, cache)
        if not self._takes_slices or (spans[:, 1] == 1).all():
            return Source.copy_spans(self, spans, out, cache)
        for start, count, at in sorted(spans.tolist()):
            rows = range(start, start + count)
            out[at : at + count] = _unmasked(self._index(rows), rows)
        return []

    def examples(self, request: Request) -> list[Any]:
        try:
            return list(self.read(request))
        except _Missing:  # give masked arrays, so that `map` can fill the missing cells
            return list(self._scattered(np.asarray(request.rows)))

    def runs_user_code(self) -> bool:
        return not self.is_thread_safe

    def load(self, chunk: int, cache: LeafCache) -> np.ndarray:
        return self._index(range(*self.edges[chunk : chunk + 2].tolist()))

    def values(self, decoded: np.ndarray, chunk: int, rows: Any) -> np.ndarray:
        if type(decoded) is np.ndarray:
            return decoded[rows]
        return _unmasked(decoded[rows], np.arange(*self.edges[chunk : chunk + 2])[rows])

    def _uses(self, cache: LeafCache | None) -> bool:
        return cache is not None and self._takes_slices and self.spec.chunks is not None

    def _turn(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.is_thread_safe else turn(self.array)

    def _scattered(self, rows: np.ndarray) -> np.ndarray:
        if not len(rows):
            return np.empty((0, *self.spec.row.shape), self.dtype)
        distinct, where = np.unique(rows, return_inverse=True)  # HDF5 needs them to rise
        is_run = self._takes_slices and distinct[-1] - distinct[0] == len(distinct) - 1
        return self._index(range(distinct[0], distinct[-1] + 1) if is_run else distinct)[where]

    def _index(self, rows: range | np.ndarray) -> np.ndarray:
        """It is a masked array if cells are missing."""
        with self._turn():
            taken = self.array[slice(rows.start, rows.stop) if isinstance(rows, range) else rows]
            values = computed(taken)
        if len(values) != len(rows):
            raise LeafError(f"has no row {rows[-1]} any more. Open it again.")
        if not np.can_cast(values.dtype, self.dtype):
            raise LeafError(
                f"declares {self.dtype} but gave {values.dtype} for row {rows[0]}. Correct its "
                "dtype, or wrap it in Records."
            )
        return values.astype(self.dtype, copy=False)


class _Missing(LeafError):
    pass


def _unmasked(values: np.ndarray, rows: range | np.ndarray) -> np.ndarray:
    if np.ma.is_masked(values):
        raise _Missing(
            f"has a missing cell in row {rows[np.argwhere(np.ma.getmaskarray(values))[0, 0]]}. "
            "Leave such rows out with subset, or fill them: "
            "Records(array, map=lambda rng, row: np.ma.filled(row, 0))."
        )
    return np.asarray(values)
