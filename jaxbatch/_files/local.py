"""Ranges of files, read through a bounded pool of descriptors."""

import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any, TypeAlias

from jaxbatch._files.file_map import FileMap
from jaxbatch._running.threads import Pending

MOST_DESCRIPTORS = 64

Ranges: TypeAlias = Sequence[tuple[int, int, int]]
"""Each is `(offset, size, at)`: `size` bytes from `offset` in a file, which go to `at`."""


class FileReplaced(ValueError):
    """The path no longer leads to the file that was opened."""


class _Descriptor:
    """It closes with its last reference, so never under a thread that is still reading."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))

    def __del__(self, close: Any = os.close) -> None:
        if hasattr(self, "number"):
            close(self.number)


@functools.lru_cache(maxsize=MOST_DESCRIPTORS)
def _open(path: str, inode: int) -> _Descriptor:
    try:
        descriptor = _Descriptor(path)
        if os.fstat(descriptor.number).st_ino == inode:
            return descriptor
    except FileNotFoundError:
        pass
    raise FileReplaced(f"{path} was moved, replaced or deleted after it was opened. Open it again.")


class LocalFile:
    """A path and the inode that it led to. It holds no descriptor, and pickles as it is."""

    def __init__(self, path: str, inode: int | None = None) -> None:
        self.path = path
        self.inode = os.stat(path).st_ino if inode is None else inode
        self.map = FileMap(path, self.inode, _open)
        weakref.finalize(self, _open.cache_clear)  # or a deleted file would keep its disk space

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalFile, (self.path, self.inode)

    def descriptor(self) -> _Descriptor:
        return _open(self.path, self.inode)

    def read(self, ranges: Ranges, out: memoryview) -> Pending:
        """Copy ranges of bytes. From the first that is not cached, ask for them all at once."""
        if not hasattr(os, "RWF_NOWAIT"):
            return [functools.partial(self._wait, ranges, out)]
        descriptor, done = self.descriptor(), 0
        number, preadv, nowait = descriptor.number, os.preadv, os.RWF_NOWAIT
        try:
            for offset, size, at in ranges:
                if preadv(number, [out[at : at + size]], offset, nowait) < size:
                    break
                done += 1
            else:
                return []
        except OSError:  # it would block, or this file system cannot tell
            pass
        if not self._is_in_memory:
            for offset, size, _ in ranges[done:]:
                os.posix_fadvise(number, offset, max(size, 1), os.POSIX_FADV_WILLNEED)
        return [functools.partial(self._wait, ranges[done:], out)]

    def _wait(self, ranges: Ranges, out: memoryview) -> None:
        descriptor = self.descriptor()
        for offset, size, at in ranges:
            done = 0
            while done < size:
                more = self._read_into(descriptor, out[at + done : at + size], offset + done)
                if not more:
                    raise cut_short(self.path, os.fstat(descriptor.number).st_size)
                done += more

    def _read_into(self, descriptor: _Descriptor, out: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(descriptor.number, [out], offset)
        with open(self.path, "rb", buffering=0) as file:  # threads cannot share a position
            file.seek(offset)
            return file.readinto(out)

    @functools.cached_property
    def _is_in_memory(self) -> bool:
        """Whether it is on tmpfs, whose files alone can be sealed."""
        import fcntl

        descriptor = self.descriptor()
        try:
            fcntl.fcntl(descriptor.number, fcntl.F_GET_SEALS)
        except OSError:
            return False
        return True


def cut_short(name: str, size: int) -> ValueError:
    return ValueError(
        f"{name} was truncated to {size:,} bytes after it was opened. Restore it and open it again."
    )
