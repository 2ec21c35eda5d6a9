"""The `File` that lies on a disk.

A dataset may have more files than a process can keep open. So a file holds no descriptor of its
own, and takes one from a small pool for each read. While the file is in the kernel's cache, its
`FileMap` copies from a memory map instead, which needs no system call for each range.
"""

import errno
import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbatch._files.file import BadFile, File, FileChanged, Identity, Ranges, identify
from jaxbatch._files.file_map import FileMap
from jaxbatch._running.threads import Pending

MOST_DESCRIPTORS = 64

_READ_ONLY = os.O_RDONLY | getattr(os, "O_BINARY", 0)  # Only Windows has the second flag.


class _Descriptor:
    """An open file. It closes with its last reference, so never under a thread that is reading."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, _READ_ONLY)

    def __del__(self, close: Any = os.close) -> None:  # At exit, `os` may be gone already.
        if hasattr(self, "number"):
            close(self.number)


@functools.lru_cache(maxsize=MOST_DESCRIPTORS)
def _open(path: str, identity: Identity) -> _Descriptor:
    """Return a descriptor of the file with this identity. The function's cache is the pool."""
    try:
        descriptor = _Descriptor(path)
    except FileNotFoundError:
        raise _replaced(path) from None
    # Whether the contents have changed is checked after each read, and not here.
    if not identity.matches(identify(descriptor.number), may_change=True):
        raise _replaced(path)
    return descriptor


class LocalFile(File):
    """A file on a disk.

    It is an error if the file changes, unless it `may_change`. That is for the file behind a user's
    own memory map: writes to it are seen, as they are through that map.
    """

    def __init__(self, path: str, *, may_change: bool = False) -> None:
        identity = identify(path)
        if identity is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        super().__init__(path, name=path, identity=identity)
        self._may_change = may_change
        self._set_up_in_this_process()

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        del state["map"]
        state.pop("_is_on_tmpfs", None)
        # Another machine may give the file another inode. So it is this process that vouches for
        # the inode, and the receiver only has to find the same size and time.
        now = identify(self.path)
        is_in_place = self.identity.matches(now, may_change=self._may_change)
        state["vouched"] = now._replace(ctime=None) if now and is_in_place else None
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vouched = state.pop("vouched")
        vars(self).update(state)
        here = identify(self.path)
        if here is not None and here.is_copy_of(vouched):
            self.identity = self.identity._replace(inode=here.inode)
        self._set_up_in_this_process()

    def _set_up_in_this_process(self) -> None:
        # The map must not refer to `self`, or both would wait for the garbage collector.
        open_file = functools.partial(_open, self.path, self.identity)
        self.map = FileMap(self.path, self.identity, open_file, may_change=self._may_change)
        # A descriptor that stayed in the pool would keep the disk space of a deleted file.
        weakref.finalize(self, _open.cache_clear)

    def descriptor(self) -> _Descriptor:
        """Return a descriptor from the pool. Keep the result for as long as its number is used."""
        return _open(self.path, self.identity)

    def check(self) -> None:
        if self._may_change:
            return
        if not self.identity.matches(identify(self.path)):
            raise self.changed()

    def is_in_memory(self) -> bool:
        return self.map.is_in_use

    def fetch(self, start: int, stop: int, thread: threading.Thread | None = None) -> bytes:
        descriptor = self.descriptor()
        content = b""
        if hasattr(os, "pread"):
            content = os.pread(descriptor.number, stop - start, start)
        missing = stop - start - len(content)  # One call gives at most 2 GiB.
        if missing:
            rest = memoryview(bytearray(missing))
            self._read_blocking([(stop - missing, missing, 0)], rest)
            content += rest
        return content

    def pieces(self, starts: list[int], stops: list[int]) -> Callable[[], list[bytes]]:
        total = sum(stops) - sum(starts)
        if self.map.is_worth_trying(len(starts), total):
            first_bytes = np.minimum(starts, self.size - 1)  # An empty piece may begin at the end.
            with self.map.if_cached(first_bytes, self.size) as mapped:
                if mapped is not None:
                    view = mapped.data
                    bounds = zip(starts, stops, strict=True)
                    contents = [view[start:stop].tobytes() for start, stop in bounds]
                    return lambda: contents
        return super().pieces(starts, stops)

    def read(self, ranges: Ranges, out: memoryview) -> Pending:
        """Copy the ranges that are cached now, and ask the kernel for all the others at once.

        The disk then fetches those side by side, while the caller starts its other reads.
        """
        descriptor = self.descriptor()
        num_copied = 0
        if hasattr(os, "RWF_NOWAIT"):  # Only Linux has it, and conda's Python leaves it out.
            num_copied = _copy_while_cached(descriptor, ranges, out)
        remaining = ranges[num_copied:]
        if not remaining:
            self.check()
            return []
        if hasattr(os, "posix_fadvise") and not self._is_on_tmpfs:
            for offset, size, _ in remaining:
                # To the kernel, a size of 0 would mean the rest of the file.
                os.posix_fadvise(descriptor.number, offset, max(size, 1), os.POSIX_FADV_WILLNEED)
        return [functools.partial(self._read_blocking, remaining, out)]

    def _read_blocking(self, ranges: Ranges, out: memoryview) -> None:
        """Copy the ranges, however long the disk takes, and then check the file."""
        descriptor = self.descriptor()
        for offset, size, at in ranges:
            done = 0
            while done < size:
                count = self._read_into(descriptor, out[at + done : at + size], offset + done)
                if count == 0:
                    raise truncated_error(self.name, os.fstat(descriptor.number).st_size)
                done += count
        self.check()

    def _read_into(self, descriptor: _Descriptor, out: memoryview, offset: int) -> int:
        """Read once from `offset`, and return how many bytes came."""
        if hasattr(os, "preadv"):
            return os.preadv(descriptor.number, [out], offset)
        # Threads cannot share the position of one descriptor, so each opens the file for itself.
        with open(self.path, "rb", buffering=0) as file:
            file.seek(offset)
            return file.readinto(out)

    @functools.cached_property
    def _is_on_tmpfs(self) -> bool:
        """Whether the file lies in memory, where there is nothing to fetch ahead."""
        import fcntl  # Windows does not have it.

        descriptor = self.descriptor()
        try:
            fcntl.fcntl(descriptor.number, fcntl.F_GET_SEALS)  # Only such files have seals.
        except (OSError, AttributeError):  # Some builds of Python lack the constant.
            return False
        return True


def _copy_while_cached(descriptor: _Descriptor, ranges: Ranges, out: memoryview) -> int:
    """Copy ranges until one would have to wait for the disk. Return how many were copied."""
    for number, (offset, size, at) in enumerate(ranges):
        try:
            count = os.preadv(descriptor.number, [out[at : at + size]], offset, os.RWF_NOWAIT)
        except OSError:  # It would have to wait, or this file system cannot tell.
            return number
        if count < size:
            return number
    return len(ranges)


def _replaced(path: str) -> FileChanged:
    return FileChanged(f"{path} was moved, replaced or deleted after it was opened. Open it again.")


def truncated_error(name: str, size: int) -> BadFile:
    """Return the error for a file that now has only `size` bytes."""
    return BadFile(
        f"{name} was truncated to {size:,} bytes after it was opened. Restore it and open it again."
    )
