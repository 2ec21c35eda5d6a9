"""Files on a disk, read through a bounded pool of descriptors."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbatch._files.file import BadFile, File, FileChanged, Ranges
from jaxbatch._files.file_map import FileMap
from jaxbatch._running.threads import Pending

MOST_DESCRIPTORS = 64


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
    raise FileChanged(f"{path} was moved, replaced or deleted after it was opened. Open it again.")


class LocalFile(File):
    """A path, and the inode, size and time of what it led to.

    The file behind a user's own map `may_change`: writes to it are seen, as through the map.
    """

    def __init__(self, path: str, *, may_change: bool = False) -> None:
        status = os.stat(path)
        self.path = self.name = path
        self.inode, self.size = status.st_ino, status.st_size
        self.version = f"{status.st_mtime_ns} {status.st_ctime_ns}"
        self._identity = None if may_change else _identity(status)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if name not in ("map", "_is_on_tmpfs")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        is_same = functools.partial(_is_same, self.inode, self._identity)
        self.map = FileMap(self.path, is_same, functools.partial(_open, self.path, self.inode))
        weakref.finalize(self, _open.cache_clear)  # or a deleted file would keep its disk space

    def descriptor(self) -> _Descriptor:
        return _open(self.path, self.inode)

    def check(self) -> None:
        try:
            if self._identity and _identity(os.stat(self.path)) != self._identity:
                raise self.changed()
        except FileNotFoundError:
            raise self.changed() from None

    def fetch(self, start: int, stop: int, thread: threading.Thread | None = None) -> bytes:
        descriptor = self.descriptor()
        content = os.pread(descriptor.number, stop - start, start) if hasattr(os, "pread") else b""
        if left := stop - start - len(content):  # one call gives at most 2 GiB
            self._wait([(stop - left, left, 0)], rest := memoryview(bytearray(left)))
            content += rest
        return content

    def is_in_memory(self) -> bool:
        return self.map.is_in_use

    def pieces(self, starts: list[int], stops: list[int]) -> Callable[[], list[bytes]]:
        if self.map.is_worth_trying(len(starts), sum(stops) - sum(starts)):
            with self.map.if_cached(np.minimum(starts, self.size - 1), self.size) as whole:
                if whole is not None:
                    view = whole.data
                    copied = [view[a:b].tobytes() for a, b in zip(starts, stops, strict=True)]
                    return lambda: copied
        return super().pieces(starts, stops)

    def read(self, ranges: Ranges, out: memoryview) -> Pending:
        """From the first range that is not cached, it asks the kernel for them all at once."""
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
                self.check()
                return []
        except OSError:  # it would block, or this file system cannot tell
            pass
        if not self._is_on_tmpfs:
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
                    raise cut_short(self.name, os.fstat(descriptor.number).st_size)
                done += more
        self.check()

    def _read_into(self, descriptor: _Descriptor, out: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(descriptor.number, [out], offset)
        with open(self.path, "rb", buffering=0) as file:  # threads cannot share a position
            file.seek(offset)
            return file.readinto(out)

    @functools.cached_property
    def _is_on_tmpfs(self) -> bool:
        """Whether it is on tmpfs, whose files alone can be sealed."""
        import fcntl

        descriptor = self.descriptor()
        try:
            fcntl.fcntl(descriptor.number, fcntl.F_GET_SEALS)
        except OSError:
            return False
        return True


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_same(inode: int, identity: tuple[int, int, int] | None, status: os.stat_result) -> bool:
    return status.st_ino == inode and identity in (None, _identity(status))


def cut_short(name: str, size: int) -> BadFile:
    return BadFile(
        f"{name} was truncated to {size:,} bytes after it was opened. Restore it and open it again."
    )
