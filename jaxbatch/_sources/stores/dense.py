"""An array in host memory or on a device."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import Array, aligned_empty, pick
from jaxbatch._sources.interface.source import Pending, Request, RowType, Span, Spec
from jaxbatch._sources.views.composite import Composite

_SHORT_SPAN = 32  # below this, one gather is quicker than a slice for each span


class Dense(Composite):
    """The first `size` rows of an array. Any others only make it divide among devices."""

    children, static = ("array",), ("size",)

    def __init__(self, array: Array, size: int | None = None) -> None:
        self.array, self.size = array, len(array) if size is None else size

    def __len__(self) -> int:
        return self.size

    def describe(self) -> Spec:
        shape, dtype = self.array.shape[1:], self.array.dtype
        if isinstance(self.array, jax.Array):
            return Spec(RowType(shape, dtype), "device")
        return Spec(RowType(shape, dtypes.native(dtype)), "memory")

    def read(self, request: Request) -> Array:
        array, rows = self.array, request.rows
        if isinstance(array, jax.Array):
            return pick(array, rows)
        # np.take is the quicker, but it first copies the whole of any other array.
        if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
            return np.ascontiguousarray(array[rows], self.dtype)
        out = aligned_empty((len(rows), *array.shape[1:]), array.dtype)
        return array.take(rows, axis=0, out=out, mode="clip")  # the default mode copies twice

    def spans(self, starts: Array, counts: Array, width: int) -> Array:
        return (self.gather_spans if width < _SHORT_SPAN else super().spans)(starts, counts, width)

    def copy_spans(self, spans: Sequence[Span], out: np.ndarray) -> Pending:
        array = self.array
        for start, count, at in spans:
            out[at : at + count] = array[start : start + count]
        return []

    def arrays_in_memory(self) -> list[np.ndarray]:
        return [self.array] if isinstance(self.array, np.ndarray) else []
