"""An array in a file. Rows of a memory map are read from its file, and not through that map.

While the file is cached, rows are copied from our own map of it, which is checked before each use.
Otherwise they are read with `pread`, which lets the kernel fetch all of a batch's rows at once.
"""

import contextlib
import functools
import math
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import Array, bytes_of
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._files.file import FileChanged
from jaxbatch._files.local import LocalFile, cut_short
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Spans
from jaxbatch._reading.spec import RowType, Spec
from jaxbatch._running.threads import Pending, wait_for
from jaxbatch._sources.dense import Dense

_PAGE = 4096  # skipping less than this costs more than reading it
_PIECES = 2048  # read at a time, which bounds the memory for the gaps between them


class _Mapping(NamedTuple):
    """What is known of the file behind an `mmap`."""

    name: str
    start: int
    """Where in the file the mapping starts."""
    address: int
    file: LocalFile | None
    """`None` if only the mapping has the right bytes."""
    certain: bool
    """Whether the kernel named the file. The name that a memmap remembers may be another's now."""


_mappings: weakref.WeakKeyDictionary[mmap.mmap, _Mapping] = weakref.WeakKeyDictionary()


def as_mapped(array: np.ndarray) -> "MappedArray | None":
    """A source for `array` if it lies in a mapping. Views of a memmap can be plain arrays."""
    base: Any = array
    memmap = None
    while base is not None and not isinstance(base, mmap.mmap):
        memmap = base if isinstance(base, np.memmap) else memmap
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    if base is None or not array.size:
        return None
    if base not in _mappings:
        _mappings[base] = _resolve(base, memmap)
    mapping = _mappings[base]
    offset = mapping.start + array.ctypes.data - mapping.address
    source = MappedArray(mapping.file, offset, array.shape, array.dtype, array.strides)
    source.through, source.direct = (array, base, mapping), mapping.certain
    return source


def _resolve(buffer: mmap.mmap, memmap: np.memmap | None) -> _Mapping:
    whole = np.frombuffer(buffer, np.uint8)
    address, name, start, file, certain = whole.ctypes.data, None, 0, None, False
    # An anonymous mapping has no file, and a deleted one no path.
    with contextlib.suppress(OSError):
        if memmap is None:
            is_the_file = not whole.flags.writeable and buffer.size() == len(buffer)
        else:
            is_the_file, name = memmap.mode != "c", memmap.filename and str(memmap.filename)
            start = memmap.offset - memmap.offset % mmap.ALLOCATIONGRANULARITY
        if is_the_file and os.path.isdir("/proc/self/map_files"):
            end = address - (-len(buffer) // mmap.PAGESIZE) * mmap.PAGESIZE
            path = os.readlink(f"/proc/self/map_files/{address:x}-{end:x}")
            file, certain = LocalFile(path, may_change=True), True
        elif is_the_file and name and os.stat(name).st_size == buffer.size():
            file = LocalFile(name, may_change=True)
    return _Mapping(name or "A memory-mapped file", start, address, file, certain)


class MappedArray(Source):
    """The array with these strides whose first element is at `offset` in a file."""

    through: tuple[np.ndarray, mmap.mmap, _Mapping] | None = None
    """The user's map, if there is one. It is read where the file cannot be."""
    direct = True

    def __init__(
        self,
        file: LocalFile | None,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.file, self._offset, self._shape, self._stored = file, offset, shape, dtype
        packed = tuple(dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))
        self._strides = strides or packed
        reaches = [(size - 1) * stride for size, stride in zip(shape, self._strides, strict=True)]
        self._end = offset + sum(reach for reach in reaches if reach > 0) + dtype.itemsize
        self._is_packed = self._strides == packed and dtype.isnative

    def __len__(self) -> int:
        return self._shape[0]

    def describe(self) -> Spec:
        row = RowType(self._shape[1:], dtypes.native(self._stored))
        return Spec(row, "storage", listing=self.file.listing if self.file else 0)

    def read(self, request: Request) -> Array:
        if self.file and self.direct:
            try:
                rows = np.asarray(request.rows, np.int64)
                if self.file.map.is_worth_trying(len(rows), len(rows) * self.spec.row_bytes):
                    with self._if_cached(self.file, rows) as cached:
                        if cached:
                            return cached.read(request)
                return self._read_file(self.file, rows)
            except FileChanged:
                if not self.through:
                    raise
                self.direct = False
        assert self.through
        array, buffer, mapping = self.through
        with contextlib.suppress(OSError):
            if buffer.size() < mapping.start + len(buffer):
                raise cut_short(mapping.name, buffer.size())
        return np.ascontiguousarray(array[request.rows], self.dtype)

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        if self.file and self.direct and self._is_packed and out.dtype == self._stored:
            # One of many shards gets a span or two, for which NumPy's arithmetic would be slow.
            row, first = self._strides[0], self._offset
            counts = spans[:, 1].tolist()
            try:
                if self.file.map.is_worth_trying(len(counts), sum(counts) * row):
                    with self._if_cached(self.file, spans[:, 0]) as cached:
                        if cached:
                            return cached.copy_spans(spans, out, cache)
                ranges = [(first + i * row, n * row, at * row) for i, n, at in spans.tolist()]
                return self.file.read(ranges, bytes_of(out))
            except FileChanged:
                pass
        return super().copy_spans(spans, out, cache)

    def is_in_memory(self) -> bool:
        return self.file is not None and self.direct and self.file.map.is_in_use

    def map(self) -> np.ndarray:
        """The array as a read-only memory map."""
        assert self.file
        descriptor = self.file.descriptor()
        return self._over(mmap.mmap(descriptor.number, 0, access=mmap.ACCESS_READ))

    def _over(self, whole_file: Any) -> np.ndarray:
        return np.ndarray(self._shape, self._stored, whole_file, self._offset, self._strides)

    @contextlib.contextmanager
    def _if_cached(self, file: LocalFile, rows: np.ndarray) -> Iterator[Dense | None]:
        """The array as if it were in memory, for a read that begins at each of these rows."""
        with file.map.if_cached(self._offset + rows * self._strides[0], self._end) as whole:
            yield None if whole is None else Dense(self._over(whole))

    def __reduce__(self) -> tuple[Any, ...]:
        if self.file is None and self.through:
            return Dense, (np.array(self.through[0]),)
        return MappedArray, (self.file, self._offset, self._shape, self._stored, self._strides)

    @functools.cached_property
    def _axes(self) -> tuple[list[int], list[int]]:
        """A row is made of pieces. Its near axes lie within one piece; its far axes count them."""
        near, far, extent = [], [], self._stored.itemsize
        for axis in sorted(range(1, len(self._shape)), key=lambda axis: abs(self._strides[axis])):
            if abs(self._strides[axis]) <= extent + _PAGE:
                near.append(axis)
                extent += (self._shape[axis] - 1) * abs(self._strides[axis])
            else:
                far.append(axis)
        return sorted(near), far

    def _read_file(self, file: LocalFile, rows: np.ndarray) -> np.ndarray:
        near, far = self._axes
        offsets = self._offset + rows * self._strides[0]
        for axis in far:
            offsets = offsets[..., None] + np.arange(self._shape[axis]) * self._strides[axis]
        shape, strides = ([of[axis] for axis in near] for of in (self._shape, self._strides))
        out = _read_pieces(file, offsets.ravel(), self._stored, shape, strides)
        out = out.reshape(*offsets.shape, *shape).transpose(np.argsort([0, *far, *near]))
        return np.ascontiguousarray(out, self.dtype)


def _read_pieces(
    file: LocalFile, offsets: np.ndarray, dtype: np.dtype, shape: list[int], strides: list[int]
) -> np.ndarray:
    """Arrays of one shape and strides, whose first elements are at `offsets` in the file."""
    out = aligned_empty((len(offsets), *shape), dtype)
    order = np.argsort(offsets)
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    before, extent = -sum(r for r in reaches if r < 0), sum(map(abs, reaches)) + dtype.itemsize
    if tuple(strides) == out.strides[1:] and extent >= _PAGE // 4:
        ranges = zip(offsets[order].tolist(), (order * extent).tolist(), strict=True)
        wait_for(file.read([(offset, extent, at) for offset, at in ranges], bytes_of(out)))
        return out
    # Read neighbours together with the gaps between them, and pick the pieces out.
    at_once = max(1, _PIECES * _PAGE // (extent + _PAGE))
    for first in range(0, len(order), at_once):
        chosen = order[first : first + at_once]
        starts = offsets[chosen] - before
        begins_run = np.diff(starts, prepend=-2 * (extent + _PAGE)) > extent + _PAGE
        run_starts = starts[begins_run]
        sizes = starts[np.roll(begins_run, -1)] + extent - run_starts
        at = np.cumsum(sizes) - sizes
        scratch = np.empty(sizes.sum(), np.uint8)
        runs = zip(run_starts.tolist(), sizes.tolist(), at.tolist(), strict=True)
        wait_for(file.read(list(runs), scratch.data))
        at_every_byte = np.ndarray(
            (len(scratch) - extent + 1, *shape), dtype, scratch, before, (1, *strides)
        )
        out[chosen] = at_every_byte[starts + (at - run_starts)[np.cumsum(begins_run) - 1]]
    return out
