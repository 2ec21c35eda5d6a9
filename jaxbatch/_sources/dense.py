"""An array in host memory or on a device."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import Array, bytes_of, pick
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.index import Index, Runs, index_on_device
from jaxbatch._reading.source import Request, Source, read_all
from jaxbatch._reading.spans import Spans
from jaxbatch._reading.spec import RowType, Spec
from jaxbatch._running.threads import Pending

_SHORT_SPAN = 32  # below this, one gather is quicker than a slice for each span
_MANY = 16  # spans
_LONG_SPAN = 2**12  # bytes; from here on, a slice for each costs little beside the copy
_COPIED_TOGETHER = 2**19  # bytes, which pass through a buffer that should stay in the CPU's cache


@functools.partial(jax.tree_util.register_dataclass, data_fields=["array"], meta_fields=["size"])
class Dense(Source):
    """The first `size` rows of an array. Any others only make it divide among devices."""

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
        if not _suits_take(array):
            return np.ascontiguousarray(array[rows], self.dtype)
        out = aligned_empty((len(rows), *array.shape[1:]), array.dtype)
        return array.take(rows, axis=0, out=out, mode="clip")  # the default mode copies twice

    def spans(self, starts: Array, counts: Array, width: int, cache: LeafCache | None) -> Array:
        if width < _SHORT_SPAN:
            return self.gather_spans(starts, counts, width)
        return super().spans(starts, counts, width, cache)

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        array: Any = self.array
        starts, counts, at = spans.T
        if len(spans) >= _MANY and (counts == 1).all() and (np.diff(at) == 1).all():
            together = out[at[0] : at[-1] + 1]
            if _suits_take(array) and array.dtype == out.dtype:
                array.take(starts, axis=0, out=together, mode="clip")
            else:
                together[...] = array[starts]
            return []
        is_plain = array.dtype == out.dtype and not out.dtype.hasobject and out.size > 0
        if len(spans) >= _MANY and is_plain and array.flags.c_contiguous and out.flags.c_contiguous:
            row = out[:1].nbytes
            spans = _copy_together(bytes_of(array), bytes_of(out), spans * row) // row
        for start, count, at in spans.tolist():
            out[at : at + count] = array[start : start + count]
        return []

    def arrays_in_memory(self) -> list[np.ndarray]:
        return [self.array] if isinstance(self.array, np.ndarray) else []

    def as_leaf(self) -> Any:
        return self.array if len(self.array) == self.size else self

    def select(self, index: Index, size: int) -> Source:
        if self.spec.place == "device":
            return Dense(_select_on_device(self.array, index_on_device(index), size))
        if isinstance(index, Runs) and len(index.starts) == 1:
            return Dense(self[(start := int(index.starts[0])) : start + size])
        return Dense(read_all(self, size, index))

    def join(self, parts: Sequence[Source], names: Sequence[str]) -> Source | None:
        if not all(isinstance(part, Dense) for part in parts):
            return None
        arrays = [part[:] if part.as_leaf() is part else part.as_leaf() for part in parts]
        if not any(isinstance(array, jax.Array) for array in arrays):
            return Dense(np.concatenate(arrays))
        arrays = [
            x if isinstance(x, jax.Array) else dtypes.narrow(x, name, dtypes.x64_enabled())
            for x, name in zip(arrays, names, strict=True)
        ]
        return Dense(jax.lax.concatenate(arrays, 0))


def _suits_take(array: np.ndarray) -> bool:
    """`np.take` is quicker than indexing, but it first copies the whole of any other array."""
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def _copy_together(source: memoryview, out: memoryview, spans: Spans) -> Spans:
    """Copy spans of bytes without a loop over them. Gives those that are better copied one by one.

    NumPy can gather many pieces at once if they have one size. So the spans are grouped by the
    power of two below their size. The shortest of a group then covers at least half of any other,
    and each span is copied as two pieces of that size: its beginning and its end.
    """
    groups, left = np.frexp(spans[:, 1])[1], [spans[:0]]
    for group in np.flatnonzero(np.bincount(groups)).tolist():
        some = spans[groups == group]
        size = int(some[:, 1].min())
        if len(some) < _MANY or not 0 < size <= _LONG_SPAN:
            left.append(some)
            continue
        from_any_byte, to_any_byte = (
            np.ndarray(len(x) - size + 1, f"V{size}", x, strides=(1,)) for x in (source, out)
        )
        for first in range(0, len(some), step := _COPIED_TOGETHER // size):
            starts, sizes, at = some[first : first + step].T
            to_any_byte[at] = from_any_byte[starts]
            if (more := sizes - size).any():
                to_any_byte[at + more] = from_any_byte[starts + more]
    return np.concatenate(left)


@functools.partial(jax.jit, static_argnums=2)
def _select_on_device(array: jax.Array, index: Index, size: int) -> Array:
    """Many rows are taken in pieces, since their numbers can outweigh their values many times."""
    if not size:
        return jnp.zeros((0, *array.shape[1:]), array.dtype)
    if size < 2**20:
        return pick(array, index(jnp.arange(size, dtype=np.int32)))
    starts, within = jnp.arange(0, size, 2**16, dtype=np.int32), jnp.arange(2**16, dtype=np.int32)
    pieces = jax.lax.map(lambda at: pick(array, index(jnp.minimum(at + within, size - 1))), starts)
    return pieces.reshape(-1, *array.shape[1:])[:size]
