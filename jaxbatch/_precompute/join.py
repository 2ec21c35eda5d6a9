"""From many pieces to a few large parts, from which a shuffled batch is quick to read."""

import itertools
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxbatch._core.arrays import bytes_of, offsets_of, run_edges
from jaxbatch._precompute import check, piece
from jaxbatch._precompute.folder import Folder, writing
from jaxbatch._precompute.gather import Column
from jaxbatch._precompute.job import Job
from jaxbatch._precompute.schema import Schema
from jaxbatch.datasets._precomputed import (
    FORMAT,
    OFFSET,
    VERSION,
    Field,
    blaming,
    file_name,
    part_name,
)

PART_BYTES = 2**32
"""A part and its pieces are both on the disk for a while, so joining needs this much room."""
_MOST_PARTS = 64


def manifest_of(job: Job, summaries: list[piece.Summary]) -> dict[str, Any] | None:
    """The manifest, from the summaries of all the pieces; `None` if they hold no record."""
    schema, records, sizes, witnesses = Schema(), [0], list[int](), list[piece.Witness]()
    for summary in summaries:
        schema = schema.beside(summary.schema)
        witnesses += (x._replace(first=x.first + records[-1]) for x in summary.witnesses)
        records.append(records[-1] + summary.records)
        sizes.append(summary.nbytes)
    if not records[-1]:
        return None
    try:
        fields = schema.fields(job.ragged)
    except ValueError as error:
        raise ValueError(
            f"{error} Both are saved in {job.folder.path}: then pass a new folder."
        ) from None
    part_of = offsets_of(sizes)[:-1] // max(PART_BYTES, sum(sizes) // _MOST_PARTS + 1)
    cuts = run_edges(part_of).tolist()
    return {
        "format": FORMAT,
        "version": VERSION,
        "rows": records[-1],
        "parts": np.diff(np.take(records, cuts)).tolist(),
        "structure": schema.structure,
        "fields": [field.to_json() for field in fields],
        "made_with": job.settings,
        "check": {"schema": schema.to_json(), "witnesses": check.few_of(witnesses, check.MOST)},
        "pieces": cuts,
    }


def join(folder: Folder) -> None:
    """Write the parts that are missing, and then the manifest."""
    manifest = folder.manifest_to_be()
    with blaming(folder.path):
        fields, cuts = list(map(Field.from_json, manifest["fields"])), manifest.pop("pieces")
    parts = {part_name(i): range(*x) for i, x in enumerate(itertools.pairwise(cuts))}
    for is_polite in True, False:
        for name, pieces in list(parts.items()):
            part = folder.path / name
            if not part.exists() and (folder.claim(name) or not is_polite):
                with folder.unless(part.exists):
                    _write_part(draft := folder.draft(), fields, list(map(folder.piece, pieces)))
                    folder.publish(draft, part)
            if part.exists():
                folder.drop_joined(parts.pop(name))
    folder.finish(manifest)


def _write_part(part: Path, fields: list[Field], pieces: list[Path]) -> None:
    files = [_Files(part, number, field) for number, field in enumerate(fields)]
    for path in pieces:
        for records, columns in piece.read_blocks(path):
            for own, column in zip(files, columns, strict=True):
                own.add(column, len(records))
    for own in files:
        own.end()


class _Files:
    """The `.npy` files of one field. There may be many, so none is kept open."""

    def __init__(self, part: Path, number: int, field: Field) -> None:
        self._field = field
        self._paths = {name: part / file_name(number, name) for name in field.arrays}
        self._lengths, self._last = dict.fromkeys(field.arrays, 0), dict.fromkeys(field.arrays, 0)
        for name, path in self._paths.items():
            with open(path, "wb") as file:
                self._write_header(file, name)
            if name != "values":
                self._append(name, np.zeros(1, OFFSET), 1)

    def add(self, column: Column, records: int) -> None:
        for name, lengths in (("offsets", column.lengths), ("text_offsets", column.sizes)):
            if name in self._paths and len(lengths):
                self._append(name, offsets := self._last[name] + np.cumsum(lengths), len(lengths))
                self._last[name] = offsets[-1]
        values = column.values.astype(self._field.dtype, copy=False)
        self._append("values", values, records if self._field.kind == "array" else len(values))

    def end(self) -> None:
        for name, path in self._paths.items():
            with writing(path, "r+b") as file:
                self._write_header(file, name)

    def _append(self, name: str, values: np.ndarray, length: int) -> None:
        with open(self._paths[name], "ab") as file:
            file.write(bytes_of(values))
        self._lengths[name] += length

    def _write_header(self, file: IO[bytes], name: str) -> None:
        """NumPy leaves room in it for any length of the first axis."""
        field = self._field
        dtype, shape = (field.stored_dtype, field.shape) if name == "values" else (OFFSET, ())
        header = {
            "descr": dtype.str,
            "fortran_order": False,
            "shape": (self._lengths[name], *shape),
        }
        np.lib.format.write_array_header_1_0(file, header)
