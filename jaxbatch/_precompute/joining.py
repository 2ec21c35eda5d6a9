"""Joins the pieces into a few large parts of `.npy` files, from which a shuffle is quick to read.

That has to wait for the last piece, since only then is the dtype of each field known.
"""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from jaxbatch._core.arrays import bytes_of, offsets_of, run_edges
from jaxbatch._precompute.folder import Folder, claim, names_in_folder, publish, sync, writing
from jaxbatch._precompute.pieces import Summary, read_block, read_end
from jaxbatch._precompute.results import Column
from jaxbatch.datasets._precomputed import (
    MANIFEST,
    OFFSET,
    Field,
    blaming,
    file_name,
    part_name,
)

PART_BYTES = 2**32
"""A part and its pieces are both on the disk for a while, so joining needs this much room."""
_MOST_PARTS = 64
_FIELDS_AT_ONCE = 32  # Each has up to three files open while it is written.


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
            for piece in pieces:
                for columns in _blocks_of(piece, wanted, is_last_pass=numbers.stop == len(fields)):
                    for writer, column in zip(writers, columns, strict=False):
                        writer.add(column)
    for name, draft in drafts.items():
        publish(draft, part / name)


def _blocks_of(piece: Path, fields: range, *, is_last_pass: bool) -> Iterator[list[Column]]:
    with open(piece, "rb") as file:
        _, blocks = read_end(file, piece)
        for block in blocks:
            yield read_block(file, piece, block, fields)
        if is_last_pass and hasattr(os, "posix_fadvise"):
            # The part can then take over the piece's place in the page cache.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _array_lengths(fields: list[Field], pieces: list[Path]) -> list[dict[str, int]]:
    """Return the length that each array of each field has in the part of these pieces."""
    lengths = [{"offsets": 1, "text_offsets": 1, "values": 0} for _ in fields]
    for piece in pieces:
        with open(piece, "rb") as file:
            _, blocks = read_end(file, piece)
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
