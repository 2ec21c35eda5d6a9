"""The file of a finished piece: blocks of columns as raw bytes, and then a summary in JSON."""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import bytes_of
from jaxbatch._files.file import BadFile
from jaxbatch._precompute.gather import Column
from jaxbatch._precompute.schema import Schema

FILE = "piece"
_END = struct.Struct("<QI")  # the size and the checksum of the summary


class Witness(NamedTuple):
    """An input row or batch that can be computed again, and where its records were stored."""

    start: int
    stop: int
    first: int
    records: int


class Summary(NamedTuple):
    caller: str
    schema: Schema
    records: int
    nbytes: int
    witnesses: list[Witness]


class PieceWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._blocks = file, list[Any]()
        self.schema, self.records = Schema(), 0

    def add(self, schema: Schema, columns: list[Column], records: int) -> None:
        at, checksum = self._file.tell(), 0
        for array in (array for column in columns for array in column):
            self._file.write(content := bytes_of(array))
            checksum = zlib.crc32(content, checksum)
        types = [[(x.dtype.name, x.shape) for x in column] for column in columns]
        self._blocks.append([records, at, checksum, types])
        self.schema, self.records = self.schema.beside(schema), self.records + records

    def end(self, caller: str, witnesses: list[Witness]) -> None:
        summary = [caller, self.schema.to_json(), self.records, self._file.tell(), witnesses]
        content = json.dumps([summary, self._blocks]).encode()
        self._file.write(content + _END.pack(len(content), zlib.crc32(content)))


def read_summary(piece: Path) -> Summary:
    with open(piece / FILE, "rb") as file:
        (caller, schema, records, nbytes, witnesses), _ = _read_end(file, piece)
    return Summary(
        caller, Schema.from_json(schema), records, nbytes, [Witness(*x) for x in witnesses]
    )


def read_blocks(piece: Path, skip: int = 0) -> Iterator[tuple[range, list[Column]]]:
    """Each block's records and columns, from the one with record number `skip` on."""
    with open(piece / FILE, "rb") as file:
        first = 0
        for records, at, checksum, types in _read_end(file, piece)[1]:
            if (first := first + records) <= skip:
                continue
            file.seek(at)
            columns, found = [Column(*(_empty(*x) for x in column)) for column in types], 0
            for array in (array for column in columns for array in column):
                file.readinto(content := bytes_of(array))
                found = zlib.crc32(content, found)
            if found != checksum:
                raise _damaged(piece)
            yield range(first - records, first), columns


def _empty(dtype: str, shape: list[int]) -> np.ndarray:
    dtypes.check_numeric(np.dtype(dtype), "A saved piece")
    return np.empty(shape, dtype)


def _read_end(file: IO[bytes], piece: Path) -> Any:
    if (end := file.seek(0, 2) - _END.size) >= 0:
        file.seek(end)
        size, checksum = _END.unpack(file.read())
        file.seek(max(end - size, 0))
        if 0 < size <= end and zlib.crc32(content := file.read(size)) == checksum:
            return json.loads(content)
    raise _damaged(piece)


def _damaged(piece: Path) -> BadFile:
    return BadFile(
        f"A saved piece is damaged: its checksum is wrong. Delete {piece}, and "
        f"{piece.parents[1] / 'joining'} if that exists. Then call precompute again."
    )
