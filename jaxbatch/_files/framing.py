"""What a format has to say so that its records can be found, and the compressions around them."""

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
PIECE = 2**20
"""About how many bytes are searched for records, or decompressed, at a time."""

Tables: TypeAlias = dict[str, np.ndarray]
Found: TypeAlias = Callable[[Sequence[int] | np.ndarray], None]

_MAGIC = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}


class Contents(NamedTuple):
    """Some records as they were read: each one's shard, its row there, and its bytes."""

    shards: list[Any]
    rows: list[int]
    contents: list[bytes]

    def one_by_one(self) -> Iterator["Contents"]:
        return (Contents([shard], [row], [x]) for shard, row, x in zip(*self, strict=True))


class Framing(abc.ABC):
    """How a format lays its records end to end."""

    @abc.abstractmethod
    def scan(self, stream: IO[bytes], name: str, found: Found) -> tuple[int, Tables]:
        """Go forward through a file, and tell `found` where records begin, a piece at a time.

        It gives the end of the last record, and any tables that the other methods need. A table
        named `"warning"` is text for the user.
        """

    def compression(self, head: bytes, name: str) -> str | None:
        """That of a file which begins with `head`."""
        return compression_of(head)

    def examine(self, head: bytes, name: str) -> None:
        """Refuse a file whose decompressed beginning shows it to be of another format."""
        return

    def unwrap(self, found: Contents) -> list[Any]:
        """Each record, from the bytes between its start and the next one's."""
        return found.contents

    def place(self, shard: Any, row: int) -> str:
        return f"record {row}"


def compression_of(head: bytes) -> str | None:
    return next((name for magic, name in _MAGIC.items() if head.startswith(magic)), None)


def decompressed(stream: IO[bytes], compression: str | None) -> IO[bytes]:
    if compression != "zstd":
        return importlib.import_module(compression).open(stream) if compression else stream
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    zstd = require(module, "Reading a .zst file", "zstd")
    # Large dumps are written with `zstd --long=31`.
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})


@contextlib.contextmanager
def naming_damage(name: str, compression: str | None) -> Iterator[None]:
    """Around reads of a decompressed stream. Each library has errors of its own."""
    try:
        yield
    except Exception as error:
        is_other = isinstance(error, FileFault | ImportError | MemoryError)
        if not compression or is_other or getattr(error, "errno", None):
            raise
        raise BadFile(f"{name} is truncated or damaged ({error}). Copy it again.") from error


def too_large(name: str, place: str) -> BadFile:
    return BadFile(
        f"{name} has more than {LARGEST_RECORD:,} bytes in {place}, which is the limit for one "
        "record. Write it in smaller records; or, if it should have none so large, copy it again."
    )
