"""A file as every reader sees it, wherever it lies: a name, an identity and ranges of bytes.

`local` implements `File` for a disk, and `remote` for a server. Readers get their files from
`find`. A file is opened again whenever it is needed, and perhaps in another process. So it keeps
the `Identity` that it had at first, by which it knows that it still reads the same bytes.
"""

import abc
import io
import os
import stat
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxbatch._running.threads import Pending, wait_for

Ranges: TypeAlias = Sequence[tuple[int, int, int]]
"""Each is `(offset, size, at)`: `size` bytes from `offset` in a file go to `at` in a buffer."""

_LOCAL_BUFFER_BYTES = 2**13
_REMOTE_BUFFER_BYTES = 2**22


class FileFault(Exception):
    """The fault of a whole file or of its server. `errors="mask"` never hides one."""


class BadFile(FileFault, ValueError):
    """The file is damaged, or is not what its reader expects."""


class FileChanged(BadFile):
    """The name no longer leads to the bytes that were there when the file was opened."""


class Identity(NamedTuple):
    """What a path led to at one moment, from which a later look can tell whether it has changed.

    `identify` takes one on a disk, and `Place.identify` takes one anywhere. Compare two with
    `matches`.
    """

    size: int
    version: int | str
    """It changes with the contents. It is the time of the last write, or a server's ETag."""
    inode: int | None = None
    """On a disk, it tells the file from another that has taken its name."""
    ctime: int | None = None
    """On a disk, it is the time of the last change of any kind. Only `stamp` uses it."""
    is_folder: bool = False

    def matches(self, now: "Identity | None", *, may_change: bool = False) -> bool:
        """Return whether `now` is the same file, and has the same contents unless it `may_change`.

        A new hard link or new permissions do not count as a change.
        """
        if now is None or now.inode != self.inode or now.is_folder != self.is_folder:
            return False
        return may_change or self.is_copy_of(now)

    def is_copy_of(self, other: "Identity | None") -> bool:
        """Return whether only the inodes may differ, as between hosts that mount one folder."""
        return other is not None and self.size == other.size and self.version == other.version

    def stamp(self) -> str:
        """Return the identity as text, to be saved with something that was computed from the file.

        It leaves out the inode, which hosts that share a folder may not agree on. It has the
        `ctime` instead, which reveals even a rewrite that restored the file's size and time.
        """
        if self.ctime is None:
            return f"{self.size} {self.version}"
        return f"{self.size} {self.version} {self.ctime}"


FOLDER = Identity(size=0, version="", is_folder=True)
"""The identity of every folder. Nothing needs to tell two folders apart."""


def identify(file: str | int) -> Identity | None:
    """Return the identity of a path on a disk or of a descriptor, or `None` if nothing is there."""
    try:
        status = os.stat(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(status.st_mode):
        return FOLDER
    return Identity(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)


class File(abc.ABC):
    """A file to read from. It holds no descriptor or connection, so it is cheap to pickle."""

    is_remote = False

    def __init__(self, path: str, name: str, identity: Identity) -> None:
        self.path = path
        self.name = name
        """The path or the URL as the user knows it, for messages and for its folders' names."""
        self.identity = identity
        self.size = identity.size
        self.listing = 0
        """A checksum of the names and sizes of all the files that were found with this one.

        Unlike an identity, it is the same for a copy of the dataset. So hosts compare it, and saved
        states hold it. `find.listed` sets it.
        """

    @abc.abstractmethod
    def read(self, ranges: Ranges, out: memoryview) -> Pending:
        """Start to copy the ranges into `out`, and to `check` the file. `wait_for` the result."""

    @abc.abstractmethod
    def fetch(self, start: int, stop: int, thread: threading.Thread | None = None) -> bytes:
        """Return one range, with no `check`. It gives up when `thread` is told to stop."""

    @abc.abstractmethod
    def check(self) -> None:
        """Raise if the file has changed. Called after a read, it vouches for what was read."""

    def pieces(self, starts: list[int], stops: list[int]) -> Callable[[], list[bytes]]:
        """Start to read some ranges. Return a function that waits, and gives the bytes of each."""
        ranges = []
        total = 0
        for start, stop in zip(starts, stops, strict=True):
            size = stop - start
            ranges.append((start, size, total))
            total += size
        out = np.empty(total, np.uint8).data
        pending = self.read(ranges, out)

        def contents() -> list[bytes]:
            wait_for(pending)
            return [out[at : at + size].tobytes() for _, size, at in ranges]

        return contents

    def is_in_memory(self) -> bool:
        """Return whether the last read only copied memory."""
        return False

    def whole(self, start: int = 0, stop: int | None = None) -> bytes:
        """Return one range, by default all of the file, and `check` that it has not changed."""
        if stop is None:
            stop = self.size
        content = self.fetch(start, stop)
        self.check()
        return content

    def stream(self, buffer: int | None = None) -> io.BufferedReader:
        """Return a Python file object. The default size of its `buffer` suits reading all of it."""
        if buffer is None:
            buffer = _REMOTE_BUFFER_BYTES if self.is_remote else _LOCAL_BUFFER_BYTES
        return io.BufferedReader(Unbuffered(self, is_checked=True), buffer)

    def changed(self) -> FileChanged:
        """Return the error for a file that has changed."""
        return FileChanged(
            f"{self.name} has changed since it was opened: it was rewritten, replaced or deleted. "
            "Load it again."
        )


class Unbuffered(io.RawIOBase):
    """A Python file object over a `File`, which fetches only what is asked for.

    If it `is_checked`, each read checks that the file has not changed. Otherwise the caller does.

    Arrow calls `read` from threads of its own, and Python cannot exit in the middle of such a call.
    So an unchecked read gives up as soon as the thread that opened the file is told to stop.
    """

    def __init__(self, file: File, *, is_checked: bool) -> None:
        self._file = file
        self._is_checked = is_checked
        self._position = 0
        self._opener = threading.current_thread()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._file.size
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._file.size
        if size >= 0:
            stop = min(start + size, stop)
        if stop <= start:
            return b""
        if self._is_checked:
            content = self._file.whole(start, stop)
        else:
            content = self._file.fetch(start, stop, self._opener)
        self._position = stop
        return content

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
