"""How a format lays its records end to end in a file.

A reader of records, such as that of JSONL or TFRecord, subclasses `Framing`. `record_index` calls
it to find where the records begin, and the sources call it to unwrap the ones that they have read.
"""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np

from jaxbatch._files.compression import compression_of
from jaxbatch._files.file import BadFile

LARGEST_RECORD = 2**30
"""The most bytes in one record. It keeps a damaged length from filling the memory."""

PIECE = 2**20
"""About how many bytes are searched for records, or decompressed, at a time."""

Tables: TypeAlias = dict[str, np.ndarray]
"""The arrays, by name, that a format keeps in a file's index."""

Found: TypeAlias = Callable[[Sequence[int] | np.ndarray], None]
"""The function that `Framing.scan` calls with the offsets at which some records begin."""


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

    def scan_again(self, shard: Any, content: IO[bytes], found: Found) -> int:
        """Do as `scan` for some whole records that have been cut out of a shard."""
        end, _ = self.scan(content, shard.file.name, found)
        return end

    def compression(self, head: bytes) -> str | None:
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


def too_large(name: str, place: str) -> BadFile:
    """Return the error for a record of more than `LARGEST_RECORD` bytes."""
    return BadFile(
        f"{name} has more than {LARGEST_RECORD:,} bytes in {place}, which is the limit for one "
        "record. Write it in smaller records; or, if it should have none so large, copy it again."
    )
