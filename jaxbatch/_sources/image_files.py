"""The files of `load_image_folder`, as a column of their bytes."""

import os
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from jaxbatch._core.arrays import offsets_of
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spec import OBJECTS, Spec

_USUAL_BYTES = 2**23  # A larger file takes more than one read.
_BLOCK_BYTES = 512


class Encoded(bytes):
    """The bytes of a file, which remember its path for the message if they do not decode."""

    path: str


class ImageFiles(Source):
    def __init__(
        self, root: str, names: Sequence[bytes], sizes: np.ndarray, labels: np.ndarray
    ) -> None:
        self._root = root
        # One buffer costs a few bytes a name, where a list costs 50, and it pickles quickly.
        self._names = bytearray()
        self._offsets = offsets_of(np.fromiter(map(len, names), np.int64, len(names)))
        for name in names:  # `bytes.join` would take 80 bytes for each
            self._names += name
        # Saved states hold this checksum, so it must never change.
        self._listing = zlib.crc32(self._names)
        for numbers in sizes, labels:
            self._listing = zlib.crc32(np.asarray(numbers, "<i8").data, self._listing)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def describe(self) -> Spec:
        return Spec(OBJECTS, "storage", files_checksum=self._listing)

    def path(self, row: int) -> str:
        name = bytes(self._names[self._offsets[row] : self._offsets[row + 1]])
        return os.path.join(self._root, os.fsdecode(name))

    def read(self, request: Request) -> np.ndarray:
        return np.fromiter(self._contents(request.rows.tolist()), object, len(request.rows))

    def _contents(self, rows: list[int]) -> Iterable[bytes]:
        buffer = np.empty(_USUAL_BYTES, np.uint8).data
        for path in map(self.path, rows):
            encoded = Encoded(_read_whole(path, buffer))
            encoded.path = path
            yield encoded


def _read_whole(path: str, buffer: memoryview) -> memoryview | bytes:
    """Read a file with three system calls, since each makes the thread queue for the GIL again."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:
        size = os.readv(descriptor, [buffer]) if hasattr(os, "readv") else 0
        # A read stops early only at the end of the file, or on some network mounts after a block.
        if size % _BLOCK_BYTES:
            return buffer[:size]
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            return b"".join([buffer[:size], file.readall()])
    finally:
        os.close(descriptor)
