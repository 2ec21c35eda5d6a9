"""A map of a file, which is used for as long as the file is seen to be cached.

Copying from a map takes no system call for each row, so it is many times quicker than `pread`. But
a page that is not cached stops the thread until it has arrived, one page after another, and a page
past the end of the file kills the process. So each use begins with a look at the file's size and at
a few of its pages, and the kernel's count of major page faults says whether any was missing. For as
long as the use lasts, a lease keeps anyone from cutting the file short.
"""

import contextlib
import mmap
import os
import signal
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxbatch._core.memory_map import libc, map_file
from jaxbatch._files.file import Identity, identify

MOST_MAPS = 1024
_FEWEST_PIECES = 32  # fewer do not repay the checks
_SAMPLED_PIECES = 16
_LARGEST_PIECE = 2**18  # bytes; from here on, a system call for each costs next to nothing
_LONGEST_PAUSE = 64  # reads

_sizes: dict[int, int] = {}  # of the maps that exist, by address


class FileMap:
    """Threads share one without a lock. A race can only make a pause longer or shorter."""

    def __init__(
        self, path: str, identity: Identity, open_file: Callable[[], Any], *, may_change: bool
    ) -> None:
        self._path = path
        self._identity = identity
        self._open = open_file
        self._may_change = may_change
        self._bytes: np.ndarray | None = None
        self._pause = 0
        self._reads_to_skip = 0
        self._was_leased = False
        self.is_in_use = False
        """Whether the last read went through the map, and found all its pages there."""

    def is_worth_trying(self, pieces: int, total: int) -> bool:
        """Asked before each read, of `total` bytes in so many pieces. If not, `pread` is used."""
        suits = pieces >= _FEWEST_PIECES and total <= _LARGEST_PIECE * pieces
        if suits and sys.platform == "linux" and self._reads_to_skip <= 0:
            return True
        self.is_in_use = False
        self._reads_to_skip = max(self._reads_to_skip - 1, 0)
        return False

    @contextlib.contextmanager
    def if_cached(self, offsets: np.ndarray, end: int) -> Iterator[np.ndarray | None]:
        """The bytes of the file up to `end` at least, if those at `offsets` seem to be cached."""
        lease = _take_lease(self._path)
        try:
            is_leased = lease is not None
            # If a lease could be had before, someone has since opened the file to write to it.
            is_being_written = self._was_leased and not is_leased
            self._was_leased |= is_leased
            whole = None if is_being_written else self._checked(end)
            faults = _major_faults()
            is_cached = whole is not None and _seems_cached(whole, offsets)
            yield whole if is_cached else None
        finally:
            if lease is not None:
                _end_lease(lease)
        self.is_in_use = is_cached and _major_faults() == faults
        if self.is_in_use:
            self._pause //= 2
        else:  # The longer the file has been cold, the more seldom it is tried.
            self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
            self._reads_to_skip = self._pause

    def _checked(self, end: int) -> np.ndarray | None:
        """If anything is wrong with the file, `pread` finds that out too, and says what it is."""
        try:
            now = identify(self._path)
        except OSError:
            return None
        if now is None or now.size < end:
            return None
        if not self._identity.matches(now, may_change=self._may_change):
            return None
        if self._bytes is None or len(self._bytes) < end:
            self._bytes = _map(self._open(), now.size)
        return self._bytes


def _take_lease(path: str) -> int | None:
    """Make whoever opens the file for writing, or truncates it, wait. Return a descriptor, or None.

    Linux refuses if the file is open for writing already, or belongs to another user, and so do
    most network file systems.
    """
    import fcntl  # which Windows does not have

    try:
        # A lease belongs to one opening of the file, so threads cannot share a descriptor.
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        # The holder is told when someone waits. That signal has to be one which is ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def _end_lease(descriptor: int) -> None:
    import fcntl

    try:
        # Closing alone would not end it if another thread has forked meanwhile.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        pass  # The kernel ends a lease that makes others wait too long.
    finally:
        os.close(descriptor)


def _seems_cached(whole: np.ndarray, offsets: np.ndarray) -> bool:
    """Touch a few of the bytes. One comes first by itself, so a cold file costs a single wait."""
    faults = _major_faults()
    for some in offsets[:1], offsets[1 :: len(offsets) // _SAMPLED_PIECES]:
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
    if len(_sizes) >= MOST_MAPS or sum(_sizes.copy().values()) + size > memory_for_maps():
        return None
    try:
        whole = map_file(descriptor.number, size, writable=False)
    except OSError:
        return None
    address = whole.ctypes.data
    libc().madvise(address, size, mmap.MADV_RANDOM)  # a fault is not to read megabytes around it
    _sizes[address] = size
    weakref.finalize(whole, _sizes.pop, address).atexit = False
    return whole
