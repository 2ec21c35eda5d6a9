"""Rows of a memory-mapped array, read from its file and not through the mapping.

Touching a mapping faults its pages in one at a time, keeps them resident, and kills the process
if the file has shrunk. `pread` does none of that, and lets the kernel fetch a batch's rows at once.
"""

import contextlib
import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np

from jaxbatch._arrays import Array, aligned_empty
from jaxbatch._sources.base import NumpyArray

_PAGE = 4096  # skipping less than this costs more than reading it
_PIECES = 2048  # small pieces read at a time, which bounds the bytes read between them


class _File:
    """An open file, and where in memory its first byte would be mapped."""

    def __init__(self, path: str, address: int) -> None:
        self.path, self.address = path, address
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)

    def read(self, offsets: np.ndarray, sizes: np.ndarray, out: np.ndarray, at: np.ndarray) -> None:
        """Copy each range of the file to the bytes `out[at[i]:]`."""
        ranges = list(zip(offsets.tolist(), sizes.tolist(), at.tolist(), strict=True))
        if not all(self._is_cached(offset) for offset, _, _ in ranges[:: len(ranges) // 8 + 1]):
            for offset, size, _ in ranges:
                os.posix_fadvise(self.descriptor, offset, max(size, 1), os.POSIX_FADV_WILLNEED)
        view, descriptor, preadv = out.data, self.descriptor, os.preadv
        for offset, size, start in ranges:
            done = preadv(descriptor, [view[start : start + size]], offset)
            while done < size:
                more = preadv(descriptor, [view[start + done : start + size]], offset + done)
                if not more:
                    raise _cut_short(self.path, os.fstat(descriptor).st_size)
                done += more

    def _is_cached(self, offset: int) -> bool:
        try:
            return os.preadv(self.descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) == 1
        except (OSError, AttributeError):  # it would block, or this system cannot tell
            return False


class Mapping(NamedTuple):
    buffer: mmap.mmap
    name: str
    offset: int
    file: _File | None
    """`None` if only the mapping has the right bytes, or if this system does not name its file."""

    def check_size(self) -> None:
        with contextlib.suppress(OSError):  # an anonymous mapping has no file to shrink
            if self.buffer.size() < self.offset + len(self.buffer):
                raise _cut_short(self.name, self.buffer.size())


_files: weakref.WeakKeyDictionary[mmap.mmap, _File | None] = weakref.WeakKeyDictionary()


def find_mapping(array: np.ndarray) -> Mapping | None:
    """The mapping behind `array`. Views of a memmap can be plain arrays, so follow the bases."""
    base: object = array
    name, offset = "A memory-mapped file", 0
    while base is not None and not isinstance(base, mmap.mmap):
        if isinstance(base, np.memmap) and base.filename:
            name = str(base.filename)
            offset = base.offset - base.offset % mmap.ALLOCATIONGRANULARITY
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    if base is None or not array.size:
        return None
    if base not in _files:
        _files[base] = _open_mapped_file(np.frombuffer(base, np.uint8).ctypes.data)
    return Mapping(base, name, offset, _files[base])


def _open_mapped_file(address: int) -> _File | None:
    # Ask the kernel, because the name that a memmap remembers may belong to another file by now.
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            low, high = (int(end, 16) for end in line[: line.index(b" ")].split(b"-"))
            if low <= address < high:
                _, flags, offset, _, _, *path = line.rstrip(b"\n").split(maxsplit=5)
                if flags.endswith(b"s") and path and not path[0].endswith(b" (deleted)"):
                    return _File(os.fsdecode(path[0]), low - int(offset, 16))
                break
    return None


def _cut_short(name: str, size: int) -> ValueError:
    return ValueError(
        f"{name} was truncated to {size:,} bytes after it was opened. Restore it and open it again."
    )


class MappedArray(NumpyArray):
    def __init__(self, array: np.ndarray, mapping: Mapping) -> None:
        super().__init__(array)
        self._mapping = mapping

    def take(self, rows: Array) -> np.ndarray:
        array, file = self.array, self._mapping.file
        if file is None:
            self._mapping.check_size()
            return super().take(rows)
        # A row is made of pieces. Its near axes lie within one piece, and its far axes count them.
        near, far = _split_axes(array)
        offsets = array.ctypes.data - file.address + rows.astype(np.int64) * array.strides[0]
        for axis in far:
            offsets = offsets[..., None] + np.arange(array.shape[axis]) * array.strides[axis]
        piece = array[*(slice(None) if axis in near else 0 for axis in range(array.ndim)), ...]
        out = _read_pieces(file, offsets.ravel(), piece).reshape(offsets.shape + piece.shape)
        return np.ascontiguousarray(out.transpose(np.argsort([0, *far, *near])), self.dtype)

    def spans(self, starts: Array, counts: Array, width: int) -> np.ndarray:
        array, file = self.array, self._mapping.file
        if file is None or not array.flags.c_contiguous:
            return super().spans(starts, counts, width)
        out = np.zeros((len(starts), width, *array.shape[1:]), array.dtype)
        row = array.nbytes // len(array)
        offsets = array.ctypes.data - file.address + starts.astype(np.int64) * row
        at = np.arange(len(starts)) * width * row
        file.read(offsets, counts.astype(np.int64) * row, _bytes_of(out), at)
        return out.astype(self.dtype, copy=False)


def _split_axes(array: np.ndarray) -> tuple[list[int], list[int]]:
    near, far, extent = [], [], array.itemsize
    for axis in sorted(range(1, array.ndim), key=lambda axis: abs(array.strides[axis])):
        if abs(array.strides[axis]) <= extent + _PAGE:
            near.append(axis)
            extent += (array.shape[axis] - 1) * abs(array.strides[axis])
        else:
            far.append(axis)
    return sorted(near), far


def _read_pieces(file: _File, offsets: np.ndarray, piece: np.ndarray) -> np.ndarray:
    """Arrays laid out like `piece`, whose first elements are at `offsets` in the file."""
    out = aligned_empty((len(offsets), *piece.shape), piece.dtype)
    order = np.argsort(offsets)
    low, high = np.lib.array_utils.byte_bounds(piece)
    before, extent = piece.ctypes.data - low, high - low
    if piece.flags.c_contiguous and extent >= _PAGE // 4:
        file.read(offsets[order], np.full(len(order), extent), _bytes_of(out), order * extent)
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
        file.read(run_starts, sizes, scratch, at)
        shape = (len(scratch) - extent + 1, *piece.shape)
        at_every_byte = np.ndarray(shape, piece.dtype, scratch, before, (1, *piece.strides))
        out[chosen] = at_every_byte[starts + (at - run_starts)[np.cumsum(begins_run) - 1]]
    return out


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
