"""Compressed files. Their first bytes name the compressor, whose own reader does the rest."""

import contextlib
import importlib
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

from jaxbatch._core.extras import require
from jaxbatch._files.file import BadFile, FileFault

# Each is named as its module in Python's standard library is.
_MAGIC_NUMBERS = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # The second begins a skippable frame.
    "bz2": rb"BZh",
    "lzma": rb"\xfd7zXZ",
}
_READ_BYTES = 2**16


def compression_of(head: bytes) -> str | None:
    """Return the compression that a file's first bytes announce, if any."""
    for compression, magic in _MAGIC_NUMBERS.items():
        if re.match(magic, head):
            return compression
    return None


def may_be_zlib(head: bytes) -> bool:
    """zlib has no magic number, but only a method and a checksum, which plain bytes can pass."""
    return len(head) > 1 and head[0] % 16 == zlib.DEFLATED and int.from_bytes(head[:2]) % 31 == 0


def decompressed(stream: IO[bytes], compression: str | None) -> IO[bytes]:
    """Return a stream of the decompressed bytes of `stream`."""
    if compression is None:
        return stream
    if compression == "zlib":
        return io.BufferedReader(_ZlibReader(stream))
    if compression != "zstd":
        return importlib.import_module(compression).open(stream)
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    zstd = require(module, "Reading a .zst file", "zstd")
    # Large dumps are written with `zstd --long=31`, whose window is beyond the default limit.
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})


@contextlib.contextmanager
def reading_whole(stream: IO[bytes], compression: str | None, name: str) -> Iterator[IO[bytes]]:
    """Give the decompressed stream, which the caller reads to its end. Damage is a `BadFile`."""
    with naming_damage(name, compression), decompressed(stream, compression) as plain:
        yield plain
        # The readers of bzip2 and xz take a later frame that is damaged for the end of the file.
        if compression and stream.read(_READ_BYTES).strip(b"\0"):
            raise EOFError("a frame is followed by bytes that begin no other")


@contextlib.contextmanager
def naming_damage(name: str, compression: str | None) -> Iterator[None]:
    """Turn the errors of a decompressor into a `BadFile` that names the file.

    Each library has errors of its own. So this takes every error that has no other known cause.
    """
    try:
        yield
    except (FileFault, ImportError, MemoryError):
        raise
    except Exception as error:
        is_from_system = bool(getattr(error, "errno", None))
        if compression is None or is_from_system:
            raise
        raise BadFile(f"{name} is truncated or damaged ({error}). Copy it again.") from error


class _ZlibReader(io.RawIOBase):
    """Python has no file class for zlib's own format. This one can seek only forward."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._decompressor = zlib.decompressobj()
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = b""
        while not content:
            if self._decompressor.eof:  # Another stream may follow, as after `cat`.
                compressed = self._decompressor.unused_data or self._stream.read(_READ_BYTES)
                if not compressed:
                    return 0
                self._decompressor = zlib.decompressobj()
            else:
                compressed = self._decompressor.unconsumed_tail or self._stream.read(_READ_BYTES)
            content = self._decompressor.decompress(compressed, len(buffer))
            if not (content or compressed or self._decompressor.eof):
                raise EOFError("it ends before its end-of-stream marker")
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + self._position if whence == os.SEEK_CUR else offset
        if whence == os.SEEK_END or target < self._position:
            raise io.UnsupportedOperation("A zlib stream cannot seek backward.")
        while self._position < target:
            if not self.read(min(target - self._position, _READ_BYTES)):
                break
        return self._position
