"""Tokens on disk: shards of llm.c, NumPy or raw numbers, and Megatron's indexed files."""

import os
import struct
from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import offsets_of
from jaxbatch._files.local import LocalFile
from jaxbatch._sources.interface import Source
from jaxbatch._sources.sequences.ragged import Ragged
from jaxbatch._sources.stores.mapped import MappedArray
from jaxbatch._sources.views.view import View
from jaxbatch.datasets._files import PathLike, first_bytes, truncated
from jaxbatch.datasets._npy import read_header
from jaxbatch.datasets._paths import Paths, expand

_LLM_C = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # by magic number: the version and dtype
_LLM_C_HEADER = 1024
_MEGATRON = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))
_FAIRSEQ_DTYPES = _MEGATRON_DTYPES | {6: "<f4", 7: "<f8", 9: "<u4", 10: "<u8"}


def load_tokens(paths: Paths, dtype: Any = None) -> Source:
    """Shards of tokens as one lazy array, for `Windows`, which run across the shards.

    It reads only their headers, and holds a bounded number of them open.

    Args:
        paths: A file, a folder, a glob or a list of those. A list keeps its order, and the others
            are sorted by name. A shard is of llm.c or modded-nanogpt, a `.npy` vector, or raw.
        dtype: That of raw shards, such as `np.uint16` for nanoGPT's. The others state their own.
    """
    given = None if dtype is None else np.dtype(dtype)
    if given is not None and given.kind not in "iu":
        raise TypeError(f"dtype must be the tokens' integer type, such as np.uint16; got {dtype}.")
    names = expand(paths, (".bin", ".npy"))
    shards = [_shard(Path(name), given) for name in names]
    wanted = shards[0].dtype if given is None else dtypes.native(given)
    for name, shard in zip(names, shards, strict=True):
        if shard.dtype != wanted:
            raise ValueError(
                f"{name} holds {shard.dtype}, but "
                f"{names[0] + ' holds' if dtype is None else 'dtype is'} {wanted}. Load only the "
                "shards of one tokenizer, and give dtype only for raw ones."
            )
    return View(shards)


def load_megatron(prefix: PathLike) -> Ragged:
    """The documents of Megatron's `prefix.bin` and `prefix.idx`, as a lazy `Ragged`."""
    stem = os.path.abspath(os.path.expanduser(prefix))
    if not os.path.exists(f"{stem}.idx"):
        stem = stem.removesuffix(".bin").removesuffix(".idx")
    index, data = Path(f"{stem}.idx"), Path(f"{stem}.bin")
    head = first_bytes(index).ljust(_MEGATRON.size, b"\0")
    magic, version, code, sequences, boundaries = _MEGATRON.unpack_from(head)
    is_known = magic == b"MMIDIDX\0\0" and version == 1
    if is_known and code in _FAIRSEQ_DTYPES and index.stat().st_size == 26 + 12 * sequences:
        values = f"np.memmap({str(data)!r}, {_FAIRSEQ_DTYPES[code]!r}, 'r')"
        sizes = f"np.fromfile({str(index)!r}, '<i4', {sequences}, offset=26).tolist()"
        raise ValueError(
            f"{index} is an index of fairseq, which has Megatron's magic number but no documents. "
            f"Its sequences are jaxbatch.Ragged({values}, np.cumsum([0, *{sizes}]))"
        )
    if not is_known or code not in _MEGATRON_DTYPES:
        raise ValueError(
            f"{index} is not a Megatron index that we know: it has the magic number {magic!r}, "
            f"version {version} and dtype {code}, in place of MMIDIDX, 1, and 1 to 8."
        )
    claimed, held = _MEGATRON.size + 12 * sequences + 8 * boundaries, index.stat().st_size
    if held not in (claimed, claimed + sequences):  # multimodal data has a mode for each sequence
        raise truncated(index, (sequences, boundaries), claimed, held)
    with index.open("rb") as file:
        file.seek(_MEGATRON.size)
        lengths, starts = np.fromfile(file, "<i4", sequences), np.fromfile(file, "<i8", sequences)
        firsts = np.fromfile(file, "<i8", boundaries)
    dtype, offsets = np.dtype(_MEGATRON_DTYPES[code]), offsets_of(lengths)
    covers = boundaries and firsts[0] == 0 and firsts[-1] == sequences
    rises = (np.diff(firsts) >= 0).all() and (lengths >= 0).all()
    if not (covers and rises and (starts == offsets[:-1] * dtype.itemsize).all()):
        raise ValueError(
            f"{index} is damaged: its sequences do not lie end to end. Build it again."
        )
    total = int(offsets[-1])
    if (held := data.stat().st_size) != total * dtype.itemsize:
        raise truncated(data, (total,), total * dtype.itemsize, held)
    return Ragged(MappedArray(LocalFile(str(data)), 0, (total,), dtype), offsets[firsts])


def _shard(path: Path, dtype: np.dtype | None) -> MappedArray:
    head, size = first_bytes(path), path.stat().st_size
    magic, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if path.suffix == ".npy" or head.startswith(np.lib.format.MAGIC_PREFIX):
        shape, dtype, offset = read_header(path)
        if len(shape) != 1 or dtype.kind not in "iu":
            raise ValueError(
                f"{path} holds {dtype}{list(shape)}, not a vector of integers. Use np.load."
            )
        count = shape[0]
    elif magic in _LLM_C:
        if version != _LLM_C[magic][0]:
            raise ValueError(
                f"{path} has version {version}, but llm.c's shards with the magic number {magic} "
                f"have version {_LLM_C[magic][0]}. Write it again."
            )
        dtype, offset = np.dtype(_LLM_C[magic][1]), _LLM_C_HEADER
        if size != offset + count * dtype.itemsize:
            raise truncated(path, (count,), offset + count * dtype.itemsize, size)
    elif dtype is None:
        raise ValueError(
            f"{path} has the magic number {magic}, which is not of llm.c or NumPy. If it is raw "
            "tokens, pass their dtype, such as dtype=np.uint16; if Megatron's, use load_megatron."
        )
    elif size % dtype.itemsize:
        raise ValueError(
            f"{path} has {size:,} bytes, which are no whole number of {dtype}. Check dtype, or "
            "copy it again."
        )
    else:
        offset, count = 0, size // dtype.itemsize
    return MappedArray(LocalFile(str(path)), offset, (count,), dtype)
