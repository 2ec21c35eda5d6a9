"""Megatron's indexed files: a `.bin` of tokens, and an `.idx` that says where documents begin."""

import re
import struct
from typing import Any

import numpy as np

from jaxbatch._core.arrays import offsets_of
from jaxbatch._files.file import BadFile, File
from jaxbatch._files.find import listed
from jaxbatch._files.locate import locate
from jaxbatch._files.paths import PathLike, one_path
from jaxbatch._sources.ragged import Ragged
from jaxbatch.datasets._mistakes import first_bytes, truncated
from jaxbatch.datasets._tokens import vector_in

_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))
_FAIRSEQ_HEADER_BYTES = 26
_FAIRSEQ_DTYPES = _DTYPES | {6: "<f4", 7: "<f8", 9: "<u4", 10: "<u8"}


def load_megatron(prefix: PathLike, *, filesystem: Any = None) -> Ragged:
    """The documents of Megatron's `prefix.bin` and `prefix.idx`, as a lazy `Ragged`.

    Args:
        prefix: A path or a URL, with or without one of the suffixes.
        filesystem: A file system of fsspec or pyarrow.
    """
    given = one_path("prefix", prefix, "Load each by itself, and join them with concat")
    [(place, stem)] = locate([given], filesystem)
    if stem.endswith((".bin", ".idx")) and not place.probe(f"{stem}.idx"):
        stem = re.sub(r"\.(bin|idx)$", "", stem)
    try:
        index = place.file(f"{stem}.idx")
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{error} Pass the path of one .idx file, not a folder or a glob. For a .bin file "
            "that has none, use load_tokens."
        ) from None
    dtype, offsets = _read_index(index)

    data = place.file(f"{stem}.bin")
    listed([data, index])
    total = int(offsets[-1])
    if data.size != total * dtype.itemsize:
        raise truncated(data.name, (total,), total * dtype.itemsize, data.size)
    return Ragged(vector_in(data, 0, total, dtype), offsets)


def _read_index(index: File) -> tuple[np.dtype, np.ndarray]:
    """Return the dtype of the tokens, and where each document begins and the last one ends."""
    head = first_bytes(index).ljust(_HEADER.size, b"\0")
    magic, version, code, num_sequences, num_boundaries = _HEADER.unpack_from(head)
    is_known = magic == b"MMIDIDX\0\0" and version == 1
    has_no_boundaries = index.size == _FAIRSEQ_HEADER_BYTES + 12 * num_sequences
    if is_known and has_no_boundaries and code in _FAIRSEQ_DTYPES:
        raise _fairseq_error(index.name, _FAIRSEQ_DTYPES[code], num_sequences)
    if not is_known or code not in _DTYPES:
        raise BadFile(
            f"{index.name} is not a Megatron index that we know: it has the magic number "
            f"{magic!r}, version {version} and dtype {code}, in place of MMIDIDX, 1, and 1 to 8."
        )
    claimed = _HEADER.size + 12 * num_sequences + 8 * num_boundaries
    # Multimodal data has one more byte for each sequence.
    if index.size not in (claimed, claimed + num_sequences):
        raise truncated(index.name, (num_sequences, num_boundaries), claimed, index.size)

    tables = index.whole(_HEADER.size, claimed)
    lengths = np.frombuffer(tables, "<i4", num_sequences)
    byte_offsets = np.frombuffer(tables, "<i8", num_sequences, offset=4 * num_sequences)
    boundaries = np.frombuffer(tables, "<i8", offset=12 * num_sequences)
    dtype = np.dtype(_DTYPES[code])
    offsets = offsets_of(lengths)
    covers = num_boundaries and boundaries[0] == 0 and boundaries[-1] == num_sequences
    rises = (np.diff(boundaries) >= 0).all() and (lengths >= 0).all()
    if not (covers and rises and (byte_offsets == offsets[:-1] * dtype.itemsize).all()):
        raise BadFile(
            f"{index.name} is damaged: its sequences do not lie end to end. Build it again."
        )
    return dtype, offsets[boundaries]


def _fairseq_error(name: str, dtype: str, num_sequences: int) -> ValueError:
    values = f"np.memmap({name.removesuffix('.idx') + '.bin'!r}, {dtype!r}, 'r')"
    sizes = f"np.fromfile({name!r}, '<i4', {num_sequences}, offset={_FAIRSEQ_HEADER_BYTES})"
    return ValueError(
        f"{name} is an index of fairseq, which has Megatron's magic number but no documents. Its "
        f"sequences are jaxbatch.Ragged({values}, np.cumsum([0, *{sizes}.tolist()]))"
    )
