"""An array in host memory or on a device."""

import functools

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import Array, bytes_of, pick
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Spans
from jaxbatch._reading.spec import RowType, Spec
from jaxbatch._running.threads import Pending

_MANY_SPANS = 64  # Fewer are quickest to copy one by one.
_SHORT_SPAN_BYTES = 2**9  # Up to here, NumPy is quickest if it takes each span as a single item.
_LONG_SPAN_BYTES = 2**12  # From here on, a loop over the spans costs little beside the copying.
_GATHERED_BYTES = 2**19  # This many pass through a buffer at once, which stays in the CPU's cache.


@functools.partial(jax.tree_util.register_dataclass, data_fields=["array"], meta_fields=["size"])
class Dense(Source):
    """The first `size` rows of an array. `shard_data` adds spare ones, to divide it evenly."""

    def __init__(self, array: Array, size: int | None = None) -> None:
        self.array = array
        self.size = len(array) if size is None else size

    def __len__(self) -> int:
        return self.size

    def describe(self) -> Spec:
        shape = self.array.shape[1:]
        if isinstance(self.array, jax.Array):
            return Spec(RowType(shape, self.array.dtype), "device")
        return Spec(RowType(shape, dtypes.native(self.array.dtype)), "memory")

    def read(self, request: Request) -> Array:
        array = self.array
        if isinstance(array, jax.Array):
            return pick(array, request.rows)
        if not suits_take(array):
            return np.ascontiguousarray(array[request.rows], self.dtype)
        out = aligned_empty((len(request.rows), *array.shape[1:]), array.dtype)
        return array.take(request.rows, axis=0, out=out, mode="clip")  # Other modes copy twice.

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        array = np.asarray(self.array)
        if len(spans) >= _MANY_SPANS:
            starts, counts, at = spans.T
            count = int(counts[0])
            are_windows = (counts == count).all() and (np.diff(at) == count).all()
            if are_windows and count == 1:
                _copy_rows(array, starts, out[at[0] : at[-1] + 1])
                return []
            if _can_copy_bytes(array, out):
                row_bytes = out[0:1].nbytes
                if are_windows and _SHORT_SPAN_BYTES < count * row_bytes <= _LONG_SPAN_BYTES:
                    _copy_windows(array, starts, count, out[at[0] : at[-1] + count])
                    return []
                left_over = _copy_short_spans(bytes_of(array), bytes_of(out), spans * row_bytes)
                spans = left_over // row_bytes
        for start, count, at in spans.tolist():
            out[at : at + count] = array[start : start + count]
        return []


def suits_take(array: np.ndarray) -> bool:
    """`np.take` is quicker than indexing, but it first copies the whole of any other array."""
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def _copy_rows(array: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    if suits_take(array) and array.dtype == out.dtype:
        array.take(rows, axis=0, out=out, mode="clip")
    else:
        out[...] = array[rows]


def _can_copy_bytes(array: np.ndarray, out: np.ndarray) -> bool:
    if array.dtype != out.dtype or out.dtype.hasobject or not out.size:
        return False
    return array.flags.c_contiguous and out.flags.c_contiguous


def _copy_windows(array: np.ndarray, starts: np.ndarray, count: int, out: np.ndarray) -> None:
    """Fill `out` with the `count` rows from each of the `starts`.

    `np.take` would copy all the windows of the array first, and indexing has no `out`. So the
    windows are gathered a few at a time, and copied on while they are in the CPU's cache.
    """
    row_bytes = out[:1].nbytes
    shape = (len(array) - count + 1, count * row_bytes)
    windows = np.ndarray(shape, np.uint8, bytes_of(array), strides=(row_bytes, 1))
    out_windows = np.ndarray((len(starts), count * row_bytes), np.uint8, bytes_of(out))
    at_once = _GATHERED_BYTES // (count * row_bytes)
    for first in range(0, len(starts), at_once):
        some = slice(first, first + at_once)
        out_windows[some] = windows[starts[some]]


def _copy_short_spans(source: memoryview, out: memoryview, spans: Spans) -> Spans:
    """Copy spans of bytes without a loop over them. Return those that are better copied one by one.

    NumPy can gather many pieces in one call if they all have one size. So the spans are grouped by
    the power of two below their size. The shortest of a group is then at least half as long as any
    other, and two pieces of its size cover each span: the span's beginning, and its end.

        span     abcdefg
        pieces   abcd
                    defg
    """
    _, powers = np.frexp(spans[:, 1])
    left_over = [spans[:0]]
    for power in np.flatnonzero(np.bincount(powers)).tolist():
        group = spans[powers == power]
        size = int(group[:, 1].min())
        if len(group) < _MANY_SPANS or not 0 < size <= _LONG_SPAN_BYTES:
            left_over.append(group)
            continue
        source_pieces = _pieces_at_every_byte(source, size)
        out_pieces = _pieces_at_every_byte(out, size)
        at_once = _GATHERED_BYTES // size
        for first in range(0, len(group), at_once):
            starts, sizes, at = group[first : first + at_once].T
            out_pieces[at] = source_pieces[starts]
            excess = sizes - size
            if excess.any():
                out_pieces[at + excess] = source_pieces[starts + excess]
    return np.concatenate(left_over)


def _pieces_at_every_byte(memory: memoryview, size: int) -> np.ndarray:
    """Return a vector whose item `i` is the `size` bytes from byte `i` on. The items overlap."""
    return np.ndarray(len(memory) - size + 1, f"V{size}", memory, strides=(1,))
