"""A file as every reader sees it, wherever it lies: a name, a size and ranges of bytes."""

import abc
import io
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxbatch._running.threads import Pending, wait_for

Ranges: TypeAlias = Sequence[tuple[int, int, int]]
"""Each is `(offset, size, at)`: `size` bytes from `offset` in a file, which go to `at`."""


class FileFault(Exception):
    """The fault of a whole file or of its server. `errors="mask"` never hides one."""


class BadFile(FileFault, ValueError):
    pass


class FileChanged(BadFile):
    """The name no longer leads to the bytes that were there when the file was opened."""


class Status(NamedTuple):
    is_folder: bool
    size: int = 0
    version: str = ""
    """It differs once the contents have changed: an ETag, or a time."""


class File(abc.ABC):
    """It holds no descriptor or connection, and pickles as the way to find it."""

    path: str
    name: str
    """For messages, and for what the names of its folders say."""
    size: int
    version: str
    is_remote = False
    listing = 0
    """A checksum of the names and sizes of all the files that were found with it."""

    @abc.abstractmethod
    def read(self, ranges: Ranges, out: memoryview) -> Pending:
        """Copy ranges of bytes, and check that the file has not changed."""

    @abc.abstractmethod
    def fetch(self, start: int, stop: int, thread: threading.Thread | None = None) -> bytes:
        """One range, with no such check. It gives up when `thread` is told to stop."""

    @abc.abstractmethod
    def check(self) -> None:
        """Raise if the file has changed. Called after a read, it vouches for what was read."""

    def pieces(self, starts: list[int], stops: list[int]) -> Callable[[], list[bytes]]:
        """Ask for some ranges, as `read` does. Calling the result waits for the bytes of each."""
        ranges, total = [], 0
        for start, stop in zip(starts, stops, strict=True):
            ranges.append((start, stop - start, total))
            total += stop - start
        pending = self.read(ranges, out := np.empty(total, np.uint8).data)

        def contents() -> list[bytes]:
            wait_for(pending)
            return [out[at : at + size].tobytes() for _, size, at in ranges]

        return contents

    def is_in_memory(self) -> bool:
        """Whether its last read only copied memory."""
        return False

    def whole(self, start: int = 0, stop: int | None = None) -> bytes:
        content = self.fetch(start, self.size if stop is None else stop)
        self.check()
        return content

    def stream(self, buffer: int | None = None) -> io.BufferedReader:
        """The file as Python's libraries read one. By default it is for reading all of it."""
        buffer = buffer or (2**22 if self.is_remote else 2**13)
        return io.BufferedReader(Unbuffered(self, is_checked=True), buffer)

    def changed(self) -> FileChanged:
        return FileChanged(
            f"{self.name} has changed since it was opened: it was rewritten, replaced or deleted. "
            "Load it again."
        )


class Unbuffered(io.RawIOBase):
    """It fetches only what is asked for.

    Arrow calls `read` from threads of its own, and Python cannot exit in the middle of such a call.
    So a read gives up as soon as the thread that opened the file is told to stop.
    """

    def __init__(self, file: File, *, is_checked: bool) -> None:
        self._file, self._is_checked, self._at = file, is_checked, 0
        self._opener = threading.current_thread()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def tell(self) -> int:
        return self._at

    def read(self, size: int = -1) -> bytes:
        stop = self._file.size if size < 0 else min(self._at + size, self._file.size)
        if stop <= self._at:
            return b""
        if self._is_checked:
            content = self._file.whole(self._at, stop)
        else:
            content = self._file.fetch(self._at, stop, self._opener)
        self._at = stop
        return content

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
