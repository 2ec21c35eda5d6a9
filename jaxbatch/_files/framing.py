"""How a format lays its records end to end in a file, and the compressions around that.

A reader of records, such as that of JSONL or TFRecord, subclasses `Framing`. `record_index` calls
it to find where the records begin, and the sources call it to unwrap the ones that they have read.
"""

import abc
import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from jaxbatch._core.extras import require
from jaxbatch._files.file import BadFile, FileFault

LARGEST_RECORD = 2**30
"""The most bytes in one record. It keeps a damaged length from filling the memory."""

PIECE = 2**20
"""About how many bytes are searched for records, or decompressed, at a time."""

Tables: TypeAlias = dict[str, np.ndarray]
"""The arrays, by name, that a format keeps in a file's index."""

Found: TypeAlias = Callable[[Sequence[int] | np.ndarray], None]
"""The function that `Framing.scan` calls with the offsets at which some records begin."""

# Each is named as its module in Python's standard library is.
_COMPRESSION_BY_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bz2",
    b"\xfd7zXZ": "lzma",
}


class Contents(NamedTuple):
    """Some records as they were read: each one's shard, its row there, and its bytes."""

    shards: list[Any]
    rows: list[int]
    contents: list[bytes]

    def one_by_one(self) -> Iterator["Contents"]:
        """Yield a `Contents` for each record alone."""
        for shard, row, content in zip(self.shards, self.rows, self.contents, strict=True):
            yield Contents([shard], [row], [content])


class Framing(abc.ABC):
    """The layout of one format. A subclass has to define only `scan`.

    In each method, `name` is the name of the file, for messages.
    """

    @abc.abstractmethod
    def scan(self, stream: IO[bytes], name: str, found: Found) -> tuple[int, Tables]:
        """Go forward through a file, and tell `found` where records begin, a piece at a time.

        Return the end of the last record, and any tables that the other methods need.
        """

    def compression(self, head: bytes, name: str) -> str | None:
        """Return the compression of a file that begins with `head`, or `None` if it is plain."""
        return compression_of(head)

    def examine(self, head: bytes, name: str) -> None:
        """Refuse a file whose decompressed beginning shows it to be of another format."""
        return

    def unwrap(self, found: Contents) -> list[Any]:
        """Return each record, given the bytes between its start and that of the next one."""
        return found.contents

    def place(self, shard: Any, row: int) -> str:
        """Return what a message calls this record, so that the user can find it in the file."""
        return f"record {row}"


def compression_of(head: bytes) -> str | None:
    """Return the compression that a file's first bytes announce, if any."""
    for magic, compression in _COMPRESSION_BY_MAGIC.items():
        if head.startswith(magic):
            return compression
    return None


def decompressed(stream: IO[bytes], compression: str | None) -> IO[bytes]:
    """Return a stream of the decompressed bytes of `stream`."""
    if compression is None:
        return stream
    if compression != "zstd":
        return importlib.import_module(compression).open(stream)
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    zstd = require(module, "Reading a .zst file", "zstd")
    # Large dumps are written with `zstd --long=31`, whose window is beyond the default limit.
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})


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


def too_large(name: str, place: str) -> BadFile:
    """Return the error for a record of more than `LARGEST_RECORD` bytes."""
    return BadFile(
        f"{name} has more than {LARGEST_RECORD:,} bytes in {place}, which is the limit for one "
        "record. Write it in smaller records; or, if it should have none so large, copy it again."
    )
