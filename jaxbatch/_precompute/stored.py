"""Reads stored records back as columns, from pieces or from parts, for `check.py` to compare."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxbatch._core.arrays import offsets_of
from jaxbatch._precompute.folder import Folder
from jaxbatch._precompute.pieces import Span, Summary, read_block, read_end
from jaxbatch._precompute.results import Column
from jaxbatch._precompute.schema import Schema
from jaxbatch._reading.spans import cut_at_edges, spans_of
from jaxbatch.datasets._precomputed import OFFSET, Arrays, Field, Parts

_NOTHING = np.zeros(0, OFFSET)


Reader: TypeAlias = Callable[[int, range], list[list[Column]]]
"""Given the number of a piece or a part and some of its records, it returns one or more blocks."""


class Stored(NamedTuple):
    """The records in some pieces, or in the parts of a finished folder, numbered end to end."""

    schema: Schema
    spans: dict[int, Span]
    """What each piece gave, by its number."""
    witnesses: list[Span]
    edges: list[int]
    """The first record of each piece or part, and the end."""
    reader: Reader

    def read(self, records: range) -> list[Column]:
        """Return a column for each field of some records, of which there is at least one."""
        blocks = []
        for number, within in _overlaps(self.edges, records):
            blocks += self.reader(number, within)
        return [_concatenated(columns) for columns in zip(*blocks, strict=True)]


def stored_in_pieces(folder: Folder, summaries: Mapping[int, Summary], edges: list[int]) -> Stored:
    """`edges` has the first input row of every piece, and `summaries` has the finished ones."""
    schema = Schema()
    spans = {}
    witnesses = []
    record_edges = [0]
    paths = []
    for number, summary in sorted(summaries.items()):
        first = record_edges[-1]
        schema = schema.merged(summary.schema)
        spans[number] = Span(edges[number], edges[number + 1], first, summary.records)
        witnesses += [span._replace(first=first + span.first) for span in summary.witnesses]
        record_edges.append(first + summary.records)
        paths.append(folder.piece(number))
    reader = functools.partial(_read_from_piece, paths)
    return Stored(schema, spans, witnesses, record_edges, reader)


def stored_in_parts(parts: Parts) -> Stored:
    check = parts.manifest["check"]
    return Stored(
        Schema.from_json(check["schema"]),
        {number: Span(*span) for number, span in enumerate(check.get("pieces", []))},
        [Span(*span) for span in check["witnesses"]],
        offsets_of(parts.manifest["parts"]).tolist(),
        functools.partial(_read_from_part, parts),
    )


def _read_from_piece(pieces: list[Path], position: int, records: range) -> list[list[Column]]:
    piece = pieces[position]
    found = []
    with open(piece, "rb") as file:
        _, blocks = read_end(file, piece)
        edges = offsets_of([block[0] for block in blocks]).tolist()
        for number, within in _overlaps(edges, records):
            block = blocks[number]
            columns = read_block(file, piece, block, range(len(block[-1])))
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


def _read_from_part(parts: Parts, position: int, records: range) -> list[list[Column]]:
    pairs = zip(parts.fields, parts.arrays[position], strict=True)
    return [[_column_in_part(field, arrays, records) for field, arrays in pairs]]


def _column_in_part(field: Field, arrays: Arrays, records: range) -> Column:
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
    return Column(values, lengths["offsets"], lengths["text_offsets"])


def _overlaps(edges: list[int], wanted: range) -> Iterator[tuple[int, range]]:
    """Yield each interval between `edges` that has some of `wanted`, and which of its own."""
    numbers, spans = cut_at_edges(spans_of([wanted.start], len(wanted), 0), np.array(edges))
    for number, (start, count, _) in zip(numbers.tolist(), spans.tolist(), strict=True):
        yield number, range(start, start + count)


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
