"""Where the records of a file begin. It is found in one pass, and may be kept in a folder."""

import array
import hashlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from jaxbatch._files.file import File
from jaxbatch._files.framing import Framing, Tables, decompressed, naming_damage

_VERSION = 2
_HEAD = 64


class Index(NamedTuple):
    offsets: np.ndarray
    """Where each record begins, and the end. A compressed file has only each piece's."""
    rows: np.ndarray
    """For a compressed file, the first row of each piece, and the end. Otherwise it is empty."""
    compression: str | None
    tables: Tables


def index_of(file: File, framing: Framing, cache: Path | None) -> Index:
    """An index in `cache` is built again if its file has changed, or if it is damaged."""
    if cache is None:
        return _build(file, framing)
    stamp = f"{_VERSION} {type(framing).__name__} {file.size} {file.version}"
    digest = hashlib.sha256(os.fsencode(file.path)).hexdigest()[:16]
    saved = cache / f"{os.path.basename(file.name)[:50]}-{digest}.npz"
    try:
        with saved.open("rb") as stream, np.load(stream, allow_pickle=False) as arrays:
            if arrays["stamp"] == stamp:
                tables = {name: arrays[name] for name in arrays if name != "stamp"}
                compression = str(tables.pop("compression")) or None
                return Index(tables.pop("offsets"), tables.pop("rows"), compression, tables)
    except Exception:  # missing, or damaged in any of the ways that a zip's checksums reveal
        pass
    offsets, rows, compression, tables = index = _build(file, framing)
    own = {"stamp": stamp, "offsets": offsets, "rows": rows, "compression": compression or ""}
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=cache, delete=False) as new:  # hosts may race
        np.savez(new, **(own | tables))  # type: ignore[arg-type]
    os.chmod(new.name, 0o644)
    os.replace(new.name, saved)
    return index


def scanned(
    stream: IO[bytes], name: str, framing: Framing, compression: str | None = None
) -> Index:
    """The index of a stream, which is decompressed already."""
    offsets, rows = array.array("q"), array.array("q", [0] if compression else [])

    def found(starts: Sequence[int] | np.ndarray) -> None:
        if not compression:
            offsets.frombytes(np.asarray(starts, np.int64).tobytes())
        elif len(starts):
            offsets.append(starts[0])
            rows.append(rows[-1] + len(starts))

    end, tables = framing.scan(stream, name, found)
    offsets.append(end)
    return Index(np.asarray(offsets), np.asarray(rows), compression, tables)


def _build(file: File, framing: Framing) -> Index:
    stream = file.stream()
    compression = framing.compression(stream.peek(_HEAD)[:_HEAD], file.name)
    with naming_damage(file.name, compression), decompressed(stream, compression) as plain:
        framing.examine(plain.peek(_HEAD)[:_HEAD], file.name)  # type: ignore[attr-defined]
        return scanned(plain, file.name, framing, compression)
