"""The files that hold results: first a file for each piece, and in the end a few large parts.

A piece is blocks of columns as raw bytes, and then a summary in JSON. The dtype of a field is known
only when all the pieces are there. They are then joined into parts of `.npy` files, from which a
shuffled batch is quick to read. `Stored` reads records back from either, for `check.py`.
"""

import contextlib
import functools
import itertools
import json
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import bytes_of, offsets_of, run_edges
from jaxbatch._files.file import BadFile
from jaxbatch._precompute.folder import Folder, claim, names_in_folder, publish, sync, writing
from jaxbatch._precompute.results import Block, Column
from jaxbatch._precompute.schema import Schema
from jaxbatch.datasets._precomputed import (
    MANIFEST,
    OFFSET,
    Field,
    blaming,
    file_name,
    open_arrays,
    part_name,
)

PART_BYTES = 2**32
"""A part and its pieces are both on the disk for a while, so joining needs this much room."""
_MOST_PARTS = 64
_FIELDS_AT_ONCE = 32  # Each has up to three files open while it is written.

_TRAILER = struct.Struct("<QI")  # It ends a piece, with the size and the checksum of the summary.
_NOTHING = np.zeros(0, OFFSET)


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


# Pieces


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
        summary, _ = _read_end(file, piece)
    caller, schema, records, nbytes, witnesses = summary
    witnesses = [Span(*witness) for witness in witnesses]
    return Summary(caller, Schema.from_json(schema), records, nbytes, witnesses)


def _read_end(file: IO[bytes], piece: Path) -> Any:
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


def _read_block(file: IO[bytes], piece: Path, block: Any, fields: range) -> list[Column]:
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


# Joining


def part_edges(summaries: list[Summary]) -> list[int]:
    """Return the first piece of each part, and the end."""
    sizes = [summary.nbytes for summary in summaries]
    part_bytes = max(PART_BYTES, sum(sizes) // _MOST_PARTS + 1)
    return run_edges(offsets_of(sizes)[:-1] // part_bytes).tolist()


def join(folder: Folder) -> None:
    """Write the parts that are missing, and then the manifest."""
    manifest = folder.manifest_to_be()
    with blaming(folder.path):
        fields = [Field.from_json(field) for field in manifest["fields"]]
        edges = manifest.pop("pieces")
    file_names = set()
    for number, field in enumerate(fields):
        file_names |= {file_name(number, array) for array in field.arrays}

    def complete(part: Path, numbers: range) -> None:
        while not file_names <= names_in_folder(part):
            _write_part(folder, part, fields, [folder.piece(number) for number in numbers])
        sync(part)  # The part has to outlast a power cut before its pieces go.
        sync(folder.path)
        folder.drop_pieces(numbers)

    claimed_by_others = []
    for number, (start, stop) in enumerate(itertools.pairwise(edges)):
        part = folder.path / part_name(number)
        if claim(part):
            complete(part, range(start, stop))
        elif file_names <= names_in_folder(part):
            complete(part, range(start, stop))  # Its pieces may still take up room.
        else:
            claimed_by_others.append((part, range(start, stop)))
    for part, numbers in claimed_by_others:
        complete(part, numbers)
    folder.publish_json(manifest, folder.path / MANIFEST)
    sync(folder.path)


def _write_part(folder: Folder, part: Path, fields: list[Field], pieces: list[Path]) -> None:
    """Write each file from its beginning to its end, since a bucket uploads it at every change."""
    lengths = _array_lengths(fields, pieces)
    drafts = {}
    for first in range(0, len(fields), _FIELDS_AT_ONCE):
        numbers = range(first, min(first + _FIELDS_AT_ONCE, len(fields)))
        with contextlib.ExitStack() as stack:
            writers = []
            for number in numbers:
                files = {}
                for array in fields[number].arrays:
                    draft = folder.new_draft()
                    drafts[file_name(number, array)] = draft
                    files[array] = stack.enter_context(writing(draft))
                writers.append(_FieldWriter(fields[number], files, lengths[number]))
            # The first pass reads every field, so that it tests the checksums.
            wanted = range(len(fields)) if first == 0 else numbers
            for columns in _all_blocks(pieces, wanted):
                for writer, column in zip(writers, columns, strict=False):
                    writer.add(column)
    for name, draft in drafts.items():
        publish(draft, part / name)


def _all_blocks(pieces: list[Path], fields: range) -> Iterator[list[Column]]:
    for piece in pieces:
        with open(piece, "rb") as file:
            _, blocks = _read_end(file, piece)
            for block in blocks:
                yield _read_block(file, piece, block, fields)


def _array_lengths(fields: list[Field], pieces: list[Path]) -> list[dict[str, int]]:
    """Return the length that each array of each field has in the part of these pieces."""
    lengths = [{"offsets": 1, "text_offsets": 1, "values": 0} for _ in fields]
    for piece in pieces:
        with open(piece, "rb") as file:
            _, blocks = _read_end(file, piece)
        for records, _, _, types in blocks:
            for field, own, column_types in zip(fields, lengths, types, strict=True):
                values, sequences, texts = (shape[0] for _, shape in column_types)
                own["values"] += records if field.kind == "array" else values
                own["offsets"] += sequences
                own["text_offsets"] += texts
    return lengths


class _FieldWriter:
    """Writes the `.npy` files of one field of a part."""

    def __init__(self, field: Field, files: dict[str, IO[bytes]], lengths: dict[str, int]) -> None:
        self._field = field
        self._files = files
        self._last_offsets = dict.fromkeys(files, 0)
        for array, file in files.items():
            if array == "values":
                _write_header(file, field.stored_dtype, (lengths[array], *field.shape))
            else:
                _write_header(file, OFFSET, (lengths[array],))
                file.write(bytes_of(np.zeros(1, OFFSET)))

    def add(self, column: Column) -> None:
        for array, lengths in ("offsets", column.lengths), ("text_offsets", column.sizes):
            if array in self._files and len(lengths):
                offsets = self._last_offsets[array] + np.cumsum(lengths)
                self._files[array].write(bytes_of(offsets))
                self._last_offsets[array] = offsets[-1]
        values = column.values.astype(self._field.dtype, copy=False)
        self._files["values"].write(bytes_of(values))


def _write_header(file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)


# Reading back


class Stored(NamedTuple):
    """The records in some pieces, or in the parts of a finished folder, numbered end to end."""

    schema: Schema
    spans: dict[int, Span]
    """What each piece gave, by its number."""
    witnesses: list[Span]
    edges: list[int]
    """The first record of each piece or part, and the end."""
    readers: list[Callable[[range], list[list[Column]]]]
    """For each piece or part, a function that gives some of its records in one or more blocks."""

    def read(self, records: range) -> list[Column]:
        """Return a column for each field of some records, of which there is at least one."""
        blocks = []
        for number, within in _overlaps(self.edges, records):
            blocks += self.readers[number](within)
        return [_concatenated(columns) for columns in zip(*blocks, strict=True)]


def stored_in_pieces(folder: Folder, summaries: Mapping[int, Summary], edges: list[int]) -> Stored:
    """`edges` has the first input row of every piece, and `summaries` has the finished ones."""
    schema = Schema()
    spans = {}
    witnesses = []
    record_edges = [0]
    readers: list[Any] = []
    for number, summary in sorted(summaries.items()):
        first = record_edges[-1]
        schema = schema.merged(summary.schema)
        spans[number] = Span(edges[number], edges[number + 1], first, summary.records)
        witnesses += [span._replace(first=first + span.first) for span in summary.witnesses]
        record_edges.append(first + summary.records)
        readers.append(functools.partial(_read_from_piece, folder.piece(number)))
    return Stored(schema, spans, witnesses, record_edges, readers)


def stored_in_parts(folder: Path, manifest: dict[str, Any]) -> Stored:
    check = manifest["check"]
    fields = [Field.from_json(field) for field in manifest["fields"]]
    readers: list[Any] = []
    for number, records in enumerate(manifest["parts"]):
        readers.append(_PartReader(folder / part_name(number), fields, records))
    return Stored(
        Schema.from_json(check["schema"]),
        {number: Span(*span) for number, span in enumerate(check.get("pieces", []))},
        [Span(*span) for span in check["witnesses"]],
        offsets_of(manifest["parts"]).tolist(),
        readers,
    )


def _read_from_piece(piece: Path, records: range) -> list[list[Column]]:
    found = []
    with open(piece, "rb") as file:
        _, blocks = _read_end(file, piece)
        edges = offsets_of([block[0] for block in blocks]).tolist()
        for number, within in _overlaps(edges, records):
            block = blocks[number]
            columns = _read_block(file, piece, block, range(len(block[-1])))
            found.append([_records_of(column, within) for column in columns])
    return found


def _records_of(column: Column, records: range) -> Column:
    values, lengths, sizes = column
    start = records.start
    stop = records.stop
    if len(lengths):
        start, stop = offsets_of(lengths)[[start, stop]]
        lengths = lengths[records.start : records.stop]
    if len(sizes):
        own_sizes = sizes[start:stop]
        start, stop = offsets_of(sizes)[[start, stop]]
        sizes = own_sizes
    return Column(values[start:stop], lengths, sizes)


class _PartReader:
    """Reads records from a part. Each process opens the files for itself."""

    def __init__(self, part: Path, fields: list[Field], records: int) -> None:
        self._part = part
        self._fields = fields
        self._records = records

    def __reduce__(self) -> tuple[Any, ...]:
        return _PartReader, (self._part, self._fields, self._records)

    @functools.cached_property
    def _arrays(self) -> list[dict[str, Any]]:
        arrays = []
        with blaming(self._part.parent):
            for number, field in enumerate(self._fields):
                arrays.append(open_arrays(self._part, number, field, self._records))
        return arrays

    def __call__(self, records: range) -> list[list[Column]]:
        columns = []
        for field, arrays in zip(self._fields, self._arrays, strict=True):
            start = records.start
            stop = records.stop
            lengths = {"offsets": _NOTHING, "text_offsets": _NOTHING}
            for name in field.arrays[:-1]:
                offsets = arrays[name][start : stop + 1]
                lengths[name] = np.diff(offsets)
                start, stop = offsets[[0, -1]].tolist()
            values = arrays["values"][start:stop]
            if field.kind == "array" and field.shape:  # A piece has such rows as sequences.
                length, *shape = field.shape
                lengths["offsets"] = np.full(len(records), length)
                values = values.reshape(len(records) * length, *shape)
            columns.append(Column(values, lengths["offsets"], lengths["text_offsets"]))
        return [columns]


def _overlaps(edges: list[int], wanted: range) -> Iterator[tuple[int, range]]:
    """Yield each interval between `edges` that has some of `wanted`, and which of its own."""
    first = int(np.searchsorted(edges, wanted.start, side="right")) - 1
    for number in range(first, len(edges) - 1):
        start, stop = edges[number : number + 2]
        if start >= wanted.stop:
            return
        if stop > start:
            yield number, range(max(wanted.start, start) - start, min(wanted.stop, stop) - start)


def _concatenated(columns: tuple[Column, ...]) -> Column:
    if len(columns) == 1:
        return columns[0]
    # A block of empty sequences need not have the field's dtype or shape.
    values = [column.values for column in columns if len(column.values)] or [columns[0].values]
    return Column(
        np.concatenate(values),
        np.concatenate([column.lengths for column in columns]),
        np.concatenate([column.sizes for column in columns]),
    )
