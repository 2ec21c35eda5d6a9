"""A map of a file, which is used for as long as the file is seen to be cached.

Copying from a map takes no system call for each row, so it is many times quicker than `pread`. But
a page that is not cached stops the thread until it has arrived, one page after another, and a page
past the end of the file kills the process. So each use begins with a look at the file's size and at
a few of its pages, and the kernel's count of major page faults says whether any was missing.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

MOST_MAPS = 1024
_FEWEST_PIECES = 16  # fewer do not repay the checks
_LARGEST_PIECE = 2**18  # bytes; from here on, a system call for each costs next to nothing
_LONGEST_PAUSE = 64  # reads

_sizes: dict[int, int] = {}  # of the maps that exist, by address


class FileMap:
    """Threads share one without a lock. A race can only make a pause longer or shorter."""

    def __init__(
        self, path: str, is_same: Callable[[os.stat_result], bool], open_file: Callable[[], Any]
    ) -> None:
        self._path, self._is_same, self._open = path, is_same, open_file
        self._bytes: np.ndarray | None = None
        self._pause, self._reads_to_skip = 0, 0
        self.is_in_use = False
        """Whether the last read went through the map, and found all its pages there."""

    def is_worth_trying(self, pieces: int, total: int) -> bool:
        """Asked before each read, of `total` bytes in so many pieces. If not, `pread` is used."""
        suits = pieces >= _FEWEST_PIECES and total <= _LARGEST_PIECE * pieces
        if suits and sys.platform == "linux" and self._reads_to_skip <= 0:
            return True
        self.is_in_use, self._reads_to_skip = False, max(self._reads_to_skip - 1, 0)
        return False

    @contextlib.contextmanager
    def if_cached(self, offsets: np.ndarray, end: int) -> Iterator[np.ndarray | None]:
        """The bytes of the file up to `end` at least, if those at `offsets` seem to be cached."""
        whole, faults = self._checked(end), _major_faults()
        is_cached = whole is not None and _seems_cached(whole, offsets)
        yield whole if is_cached else None
        self.is_in_use = is_cached and _major_faults() == faults
        if self.is_in_use:
            self._pause //= 2
        else:  # the longer the file has been cold, the more seldom it is tried
            self._reads_to_skip = self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)

    def _checked(self, end: int) -> np.ndarray | None:
        """If anything is wrong with the file, `pread` finds that out too, and says what it is."""
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        if not self._is_same(status) or status.st_size < end:
            return None
        if self._bytes is None or len(self._bytes) < end:
            self._bytes = _map(self._open(), status.st_size)
        return self._bytes


def _seems_cached(whole: np.ndarray, offsets: np.ndarray) -> bool:
    """Touch a few of the bytes. One comes first by itself, so a cold file costs a single wait."""
    faults = _major_faults()
    for some in offsets[:1], offsets[1 :: len(offsets) // _FEWEST_PIECES]:
        whole.take(some)
        if _major_faults() > faults:
            return False
    return True


def _major_faults() -> int:
    import resource  # which Windows does not have

    return resource.getrusage(resource.RUSAGE_THREAD).ru_majflt


def memory_for_maps() -> int:
    """More than this cannot stay cached."""
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE * 3 // 4


def _map(descriptor: Any, size: int) -> np.ndarray | None:
    """Python's own `mmap` is not used, since each one keeps a descriptor open."""
    if len(_sizes) >= MOST_MAPS or sum(_sizes.copy().values()) + size > memory_for_maps():
        return None
    address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor.number, 0)
    if address == ctypes.c_void_p(-1).value:
        return None
    _libc().madvise(address, size, mmap.MADV_RANDOM)  # a fault is not to read megabytes around it
    buffer = (ctypes.c_char * size).from_address(address)
    _sizes[address] = size
    weakref.finalize(buffer, _unmap, address).atexit = False  # a thread may still be reading then
    return np.frombuffer(memoryview(buffer).toreadonly(), np.uint8)


def _unmap(address: int) -> None:
    _libc().munmap(address, _sizes.pop(address))


@functools.cache
def _libc() -> Any:
    libc: Any = ctypes.CDLL(None)
    extent = ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.argtypes = [*extent, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.madvise.argtypes, libc.munmap.argtypes = [*extent, ctypes.c_int], extent
    return libc
