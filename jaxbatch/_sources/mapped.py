"""An array in a file, such as a memory map of the user's or a shard of tokens.

Rows are read from the file, and not through the user's map. Through a map, each page that is not
cached stops the thread in turn, and a file that has been cut short kills the process. So there are
three ways to read, of which the first that applies is taken.

1. While the file is cached, rows are copied from our own map, which is checked before each use.
2. Otherwise they are read with `pread`, which lets the kernel fetch all of a batch's rows at once.
3. If the file cannot be found, or only the user's map has the right bytes, that map is read.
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
from jaxbatch._files.local import LocalFile, truncated_error
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Spans
from jaxbatch._reading.spec import RowType, Spec
from jaxbatch._running.threads import Pending, wait_for
from jaxbatch._sources.dense import Dense

_SMALL_GAP = 4096  # Skipping fewer bytes than this costs more than reading them.
_FEW_PIECES = 8  # Reading so many one by one costs less than finding which are neighbours.
_SCRATCH_BYTES = 2**23  # This bounds the memory for gaps that are read.


class _Origin(NamedTuple):
    """What is known of the file behind an `mmap`."""

    name: str
    offset: int
    """Where in the file the map starts."""
    address: int
    """Where in memory it starts."""
    file: LocalFile | None = None
    """It is `None` if only the map has the right bytes, as when it is copy-on-write."""
    is_certain: bool = False
    """Whether the kernel named the file. The name that a memmap remembers may be another's now."""


class _UsersMap(NamedTuple):
    array: np.ndarray
    buffer: mmap.mmap
    origin: _Origin


class MappedArray(Source):
    """The array of this shape and these strides whose first element is at `offset` in a file."""

    def __init__(
        self,
        file: LocalFile | None,
        offset: int,
        shape: tuple[int, ...],
        dtype: np.dtype,
        strides: tuple[int, ...] | None = None,
        users_map: _UsersMap | None = None,
    ) -> None:
        self.file = file
        self._offset = offset
        self._shape = shape
        self._stored_dtype = dtype
        contiguous = tuple(dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))
        self._strides = strides or contiguous
        self._is_contiguous = self._strides == contiguous and dtype.isnative
        _, after = _reach(shape, self._strides, dtype)
        self._end = offset + after
        self._users_map = users_map
        self._reads_file = file is not None and (users_map is None or users_map.origin.is_certain)

    def __len__(self) -> int:
        return self._shape[0]

    def __reduce__(self) -> tuple[Any, ...]:
        if self.file is None and self._users_map:
            return Dense, (np.array(self._users_map.array),)
        layout = (self._offset, self._shape, self._stored_dtype, self._strides)
        return MappedArray, (self.file, *layout)

    def describe(self) -> Spec:
        row = RowType(self._shape[1:], dtypes.native(self._stored_dtype))
        return Spec(row, "storage", files_checksum=self.file.listing if self.file else 0)

    def read(self, request: Request) -> Array:
        if self.file and self._reads_file:
            try:
                return self._read_file(self.file, request)
            except FileChanged:
                if not self._users_map:
                    raise
                self._reads_file = False  # The user's map still has the file that it was made of.
        return self._read_users_map(request.rows)

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        can_copy_bytes = self._is_contiguous and out.dtype == self._stored_dtype
        if self.file and self._reads_file and can_copy_bytes:
            try:
                return self._copy_from_file(self.file, spans, out)
            except FileChanged:
                pass  # `read` knows what to do then.
        return super().copy_spans(spans, out, cache)

    def is_in_memory(self) -> bool:
        return self.file is not None and self._reads_file and self.file.map.is_in_use

    def map(self) -> np.ndarray:
        """Return the array as a read-only memory map. A user's map is unpickled as this."""
        assert self.file
        descriptor = self.file.descriptor()
        return self._array_in(mmap.mmap(descriptor.number, 0, access=mmap.ACCESS_READ))

    def _read_file(self, file: LocalFile, request: Request) -> Array:
        rows = np.asarray(request.rows, np.int64)
        if file.map.is_worth_trying(len(rows), len(rows) * self.spec.row_bytes):
            with self._if_cached(file, rows) as cached:
                if cached is not None:
                    return cached.read(request)

        # Read each row as one piece, or as several if its values lie far apart in the file.
        near_axes, far_axes = self._near_and_far_axes
        offsets = self._offset + rows * self._strides[0]
        for axis in far_axes:
            offsets = offsets[..., None] + np.arange(self._shape[axis]) * self._strides[axis]
        shape = tuple(self._shape[axis] for axis in near_axes)
        strides = tuple(self._strides[axis] for axis in near_axes)
        pieces = _read_pieces(file, offsets.ravel(), shape, strides, self._stored_dtype)
        pieces = pieces.reshape(*offsets.shape, *shape)
        if far_axes:
            pieces = pieces.transpose(np.argsort([0, *far_axes, *near_axes]))
        return np.ascontiguousarray(pieces, self.dtype)

    def _copy_from_file(self, file: LocalFile, spans: Spans, out: np.ndarray) -> Pending:
        # One of many shards gets only a span or two, for which Python is quicker than NumPy.
        row_bytes = self._strides[0]
        counts = spans[:, 1].tolist()
        if file.map.is_worth_trying(len(counts), sum(counts) * row_bytes):
            with self._if_cached(file, spans[:, 0]) as cached:
                if cached is not None:
                    return cached.copy_spans(spans, out, None)
        ranges = [
            (self._offset + start * row_bytes, count * row_bytes, at * row_bytes)
            for start, count, at in spans.tolist()
        ]
        return file.read(ranges, bytes_of(out))

    def _read_users_map(self, rows: Array) -> np.ndarray:
        assert self._users_map
        array, buffer, origin = self._users_map
        with contextlib.suppress(OSError):  # An anonymous map has no size.
            if buffer.size() < origin.offset + len(buffer):
                raise truncated_error(origin.name, buffer.size())
        return np.ascontiguousarray(array[rows], self.dtype)

    @contextlib.contextmanager
    def _if_cached(self, file: LocalFile, rows: np.ndarray) -> Iterator[Dense | None]:
        """Give the array as if it were in memory, if these rows seem to be cached."""
        with file.map.if_cached(self._offset + rows * self._strides[0], self._end) as whole_file:
            if whole_file is None:
                yield None
            else:
                yield Dense(self._array_in(whole_file))

    def _array_in(self, whole_file: Any) -> np.ndarray:
        return np.ndarray(self._shape, self._stored_dtype, whole_file, self._offset, self._strides)

    @functools.cached_property
    def _near_and_far_axes(self) -> tuple[list[int], list[int]]:
        """The axes of a row that lie within one piece, and those that lead from piece to piece.

        All are near in an ordinary array. In one that is transposed, or in Fortran's order, the
        values of a row may be megabytes apart.
        """
        near = []
        far = []
        piece_bytes = self._stored_dtype.itemsize
        for axis in sorted(range(1, len(self._shape)), key=lambda axis: abs(self._strides[axis])):
            stride = abs(self._strides[axis])
            if stride <= piece_bytes + _SMALL_GAP:
                near.append(axis)
                piece_bytes += (self._shape[axis] - 1) * stride
            else:
                far.append(axis)
        return sorted(near), far


def _reach(shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype) -> tuple[int, int]:
    """Return how many bytes an array takes up before its first element, and from there on."""
    before = 0
    after = dtype.itemsize
    for size, stride in zip(shape, strides, strict=True):
        distance = (size - 1) * stride
        if distance < 0:
            before -= distance
        else:
            after += distance
    return before, after


def _read_pieces(
    file: LocalFile,
    offsets: np.ndarray,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype,
) -> np.ndarray:
    """Read arrays of one shape and strides, whose first elements are at `offsets` in the file."""
    out = aligned_empty((len(offsets), *shape), dtype)
    order = np.argsort(offsets)
    before, after = _reach(shape, strides, dtype)
    piece_bytes = before + after

    # Contiguous pieces that are large or few are read straight into their places.
    is_worth_a_call_each = piece_bytes >= _SMALL_GAP // 4 or len(offsets) <= _FEW_PIECES
    if strides == out.strides[1:] and is_worth_a_call_each:
        places = zip(offsets[order].tolist(), (order * piece_bytes).tolist(), strict=True)
        wait_for(file.read([(offset, piece_bytes, at) for offset, at in places], bytes_of(out)))
        return out

    # Others are read together with their neighbours, gaps and all, and then picked out.
    at_once = max(1, _SCRATCH_BYTES // (piece_bytes + _SMALL_GAP))
    for first in range(0, len(order), at_once):
        chosen = order[first : first + at_once]
        scratch, positions = _read_runs(file, offsets[chosen] - before, piece_bytes)
        count = len(scratch) - piece_bytes + 1
        piece_at_every_byte = np.ndarray((count, *shape), dtype, scratch, before, (1, *strides))
        out[chosen] = piece_at_every_byte[positions]
    return out


def _read_runs(file: LocalFile, starts: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Read `size` bytes from each of the rising `starts`, with one call for each run of near ones.

    Returns:
        The runs end to end, and where each of the `starts` is in that.
    """
    begins_run = np.append(True, np.diff(starts) > size + _SMALL_GAP)
    ends_run = np.append(begins_run[1:], True)
    run_starts = starts[begins_run]
    run_sizes = starts[ends_run] + size - run_starts
    run_positions = np.cumsum(run_sizes) - run_sizes
    scratch = np.empty(run_sizes.sum(), np.uint8)
    ranges = zip(run_starts.tolist(), run_sizes.tolist(), run_positions.tolist(), strict=True)
    wait_for(file.read(list(ranges), scratch.data))
    runs = np.cumsum(begins_run) - 1
    return scratch, starts + (run_positions - run_starts)[runs]


# Finding the file behind a user's array

_origins: weakref.WeakKeyDictionary[mmap.mmap, _Origin] = weakref.WeakKeyDictionary()


def as_mapped(array: np.ndarray) -> MappedArray | None:
    """Return a source for an array that lies in a map. A view of a memmap may be a plain array."""
    memmap = None
    base: Any = array
    while base is not None and not isinstance(base, mmap.mmap):
        if isinstance(base, np.memmap):
            memmap = base
        if isinstance(base, memoryview):
            base = base.obj
        else:
            base = getattr(base, "base", None)
    if base is None or not array.size:
        return None
    if base not in _origins:
        _origins[base] = _find_origin(base, memmap)
    origin = _origins[base]
    offset = origin.offset + array.ctypes.data - origin.address
    users_map = _UsersMap(array, base, origin)
    return MappedArray(origin.file, offset, array.shape, array.dtype, array.strides, users_map)


def _find_origin(buffer: mmap.mmap, memmap: np.memmap | None) -> _Origin:
    whole = np.frombuffer(buffer, np.uint8)
    origin = _Origin("A memory-mapped file", 0, whole.ctypes.data)
    if memmap is not None:
        origin = origin._replace(offset=memmap.offset - memmap.offset % mmap.ALLOCATIONGRANULARITY)
        if memmap.filename:
            origin = origin._replace(name=str(memmap.filename))

    with contextlib.suppress(OSError):  # An anonymous map has no file, and a deleted file no path.
        if memmap is None:
            mirrors_file = not whole.flags.writeable and buffer.size() == len(buffer)
        else:
            mirrors_file = memmap.mode != "c"
        if not mirrors_file:
            return origin
        if os.path.isdir("/proc/self/map_files"):
            end = origin.address + math.ceil(len(buffer) / mmap.PAGESIZE) * mmap.PAGESIZE
            path = os.readlink(f"/proc/self/map_files/{origin.address:x}-{end:x}")
            return origin._replace(file=LocalFile(path, may_change=True), is_certain=True)
        if memmap is not None and memmap.filename and os.stat(origin.name).st_size == buffer.size():
            return origin._replace(file=LocalFile(origin.name, may_change=True))
    return origin
