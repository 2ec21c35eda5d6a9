"""The index of a file of records, which says where each record begins.

It is built in one pass over the file, by the `Framing` of the file's format. Since that is slow for
a large dataset, a reader's `cache=` names a folder in which indexes are saved. The sources of
records read through the index.
"""

import array
import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._files.compression import reading_whole
from jaxbatch._files.file import File
from jaxbatch._files.framing import Framing, Tables

_FORMAT_VERSION = 4  # Raise it when saved indexes can no longer be used.
_HEAD_BYTES = 64  # This much of a file shows its compression and its format.


class Index(NamedTuple):
    """Where the records of one file lie.

    A compressed file cannot be read from the middle, so the offset of each record would be of no
    use. Its index has one entry for each piece that `Framing.scan` reported.
    """

    offsets: np.ndarray
    """Where each record or piece begins in the decompressed bytes, and where the last one ends."""
    rows: np.ndarray
    """The first row of each piece, and then the number of rows. It is empty for a plain file."""
    compression: str | None
    tables: Tables
    """The further tables that `Framing.scan` returned."""


def index_of(file: File, framing: Framing, cache: Path | None) -> Index:
    """Return the index of `file`. It is taken from the folder `cache`, or built and saved there."""
    if cache is None:
        return _build(file, framing)
    digest = hashlib.sha256(os.fsencode(file.path)).hexdigest()
    base_name = os.path.basename(file.name)
    path = cache / f"{base_name[:50]}-{digest[:16]}.npz"
    stamp = f"{_FORMAT_VERSION} {type(framing).__name__} {file.identity.stamp()}"

    index = _load(path, stamp)
    if index is None:
        index = _build(file, framing)
        _save(index, path, stamp)
    return index


def _build(file: File, framing: Framing) -> Index:
    # Unlike lists, these take only eight bytes for each entry.
    offsets = array.array("q")
    rows = array.array("q")

    def add_records(starts: Sequence[int] | np.ndarray) -> None:
        offsets.frombytes(np.asarray(starts, np.int64).tobytes())

    def add_piece(starts: Sequence[int] | np.ndarray) -> None:
        if len(starts):
            offsets.append(starts[0])
            rows.append(rows[-1] + len(starts))

    stream = file.stream()
    compression = framing.compression(_head(stream))
    with reading_whole(stream, compression, file.name) as plain:
        framing.examine(_head(plain), file.name)
        if compression is None:
            end, tables = framing.scan(plain, file.name, add_records)
        else:
            rows.append(0)
            end, tables = framing.scan(plain, file.name, add_piece)
    offsets.append(end)
    return Index(np.asarray(offsets), np.asarray(rows), compression, tables)


def _head(stream: Any) -> bytes:
    """Return the first bytes of a buffered stream, and leave its position where it is."""
    return stream.peek(_HEAD_BYTES)[:_HEAD_BYTES]


def _load(path: Path, stamp: str) -> Index | None:
    """Return the index at `path`, or `None` if it is missing, damaged or has another stamp."""
    try:
        with path.open("rb") as stream, np.load(stream, allow_pickle=False) as saved:
            if saved["stamp"] != stamp:
                return None
            arrays = dict(saved)
        del arrays["stamp"]
        offsets = arrays.pop("offsets")
        rows = arrays.pop("rows")
        compression = str(arrays.pop("compression")) or None
    except Exception:  # The checksums of a zip file reveal damage, through errors of many types.
        return None
    return Index(offsets, rows, compression, tables=arrays)


def _save(index: Index, path: Path, stamp: str) -> None:
    arrays: dict[str, Any] = {
        "stamp": stamp,
        "offsets": index.offsets,
        "rows": index.rows,
        "compression": index.compression or "",
        **index.tables,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    # Several hosts may save one index at once. Each writes a file of its own, and then renames it.
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as temporary:
        np.savez(temporary, **arrays)
    os.chmod(temporary.name, 0o644)  # Only its owner could read a temporary file.
    os.replace(temporary.name, path)
