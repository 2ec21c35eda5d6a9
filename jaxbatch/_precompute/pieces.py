"""The file that holds the results of one piece. It is a stored format, the same in every version.

It has blocks of columns as raw bytes, then a summary and a list of the blocks in JSON, and then the
size and the checksum of that JSON.
"""

import json
import struct
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import bytes_of
from jaxbatch._files.file import BadFile
from jaxbatch._precompute.results import Block, Column
from jaxbatch._precompute.schema import Schema

_TRAILER = struct.Struct("<QI")


class Span(NamedTuple):
    """The input rows from `start` to `stop`, which gave so many `records` from record `first` on.

    A *witness* is the span of one call of `f`, which is kept for the spot check.
    """

    start: int
    stop: int
    first: int
    records: int

    @property
    def rows(self) -> range:
        return range(self.start, self.stop)


class Summary(NamedTuple):
    caller: str
    schema: Schema
    records: int
    nbytes: int
    witnesses: list[Span]


class PieceWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._blocks: list[Any] = []
        self._schema = Schema()
        self._records = 0

    def add(self, block: Block, schema: Schema) -> None:
        position = self._file.tell()
        checksum = 0
        types = []
        for column in block.columns():
            types.append([(array.dtype.name, array.shape) for array in column])
            for array in column:
                content = bytes_of(array)
                self._file.write(content)
                checksum = zlib.crc32(content, checksum)
        self._blocks.append([block.records, position, checksum, types])
        self._schema = self._schema.merged(schema)
        self._records += block.records

    def end(self, caller: str, witnesses: list[Span]) -> None:
        summary = [caller, self._schema.to_json(), self._records, self._file.tell(), witnesses]
        content = json.dumps([summary, self._blocks]).encode()
        self._file.write(content + _TRAILER.pack(len(content), zlib.crc32(content)))


def read_summary(piece: Path) -> Summary:
    with open(piece, "rb") as file:
        summary, _ = read_end(file, piece)
    caller, schema, records, nbytes, witnesses = summary
    witnesses = [Span(*witness) for witness in witnesses]
    return Summary(caller, Schema.from_json(schema), records, nbytes, witnesses)


def read_end(file: IO[bytes], piece: Path) -> Any:
    """Return a piece's summary, and the list of its blocks."""
    end = file.seek(0, 2) - _TRAILER.size
    if end < 0:
        raise _damaged(piece)
    file.seek(end)
    size, checksum = _TRAILER.unpack(file.read())
    if not 0 < size <= end:
        raise _damaged(piece)
    file.seek(end - size)
    content = file.read(size)
    if zlib.crc32(content) != checksum:
        raise _damaged(piece)
    return json.loads(content)


def read_block(file: IO[bytes], piece: Path, block: Any, fields: range) -> list[Column]:
    """Return the columns of some fields. The checksum is tested if those are all the fields."""
    _, position, checksum, types = block
    for column_types in types[: fields.start]:
        position += sum(_empty(*each).nbytes for each in column_types)
    file.seek(position)
    columns = []
    found = 0
    for column_types in types[fields.start : fields.stop]:
        column = Column(*(_empty(*each) for each in column_types))
        for array in column:
            content = bytes_of(array)
            file.readinto(content)  # type: ignore[attr-defined]
            found = zlib.crc32(content, found)
        columns.append(column)
    if len(columns) == len(types) and found != checksum:
        raise _damaged(piece)
    return columns


def _empty(dtype: str, shape: list[int]) -> np.ndarray:
    dtypes.check_numeric(np.dtype(dtype), "A saved piece")
    return np.empty(shape, dtype)


def _damaged(piece: Path) -> BadFile:
    return BadFile(
        f"A saved piece is damaged: its checksum is wrong. Delete {piece.parent}, and "
        f"{piece.parents[2] / 'joining'} if that exists. Then call precompute again."
    )
