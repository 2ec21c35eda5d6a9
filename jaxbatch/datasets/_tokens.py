"""Shards of tokens: those of llm.c, NumPy's vectors, and raw numbers."""

import os
import re
import struct
from typing import Any

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._files.compression import compression_of
from jaxbatch._files.file import BadFile, File
from jaxbatch._files.find import find
from jaxbatch._files.local import LocalFile
from jaxbatch._files.names import Format, uncompressed
from jaxbatch._files.paths import Paths
from jaxbatch._files.places import in_threads
from jaxbatch._reading.source import Source
from jaxbatch._sources.mapped import MappedArray
from jaxbatch._sources.remote_array import RemoteArray
from jaxbatch._sources.view import View
from jaxbatch.datasets._mistakes import first_bytes, truncated
from jaxbatch.datasets._npy import read_header

_FORMAT = Format(".bin or .npy", r"\.bin|\.npy", is_raw=True)
_NOT_TOKENS = re.compile(
    r"(?i)\.(jsonl?|txt|md|ya?ml|toml|[ct]sv|log|py|pkl|pickle|idx|parquet|model|tar|arrow"
    r"|tfrecords?(-\d+-of-\d+)?)$"
)
_PRECOMPUTED = re.compile(r"(.*)/part-\d{5}/\d+\.(text_)?offsets\.npy")
_LLM_C = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # By magic number: the version and the dtype.
_LLM_C_HEADER = 1024


def load_tokens(paths: Paths, dtype: Any = None, *, filesystem: Any = None) -> Source:
    """Shards of tokens as one lazy array, for `Windows`, which run across the shards.

    It reads only their headers, and holds a bounded number of them open.

    Each read visits every file, so a loader reads up to 64 MiB at a time, and holds about four such
    reads.

    Args:
        paths: A file, a folder, a glob, a brace range or a list of those, as paths or URLs. A
            shard is of llm.c or modded-nanogpt, a `.npy` vector, or raw.
        dtype: That of raw shards, such as `np.uint16` for nanoGPT's. The others state their own.
        filesystem: A file system of fsspec or pyarrow.
    """
    given = _checked_dtype(dtype)
    files = find(paths, _FORMAT, filesystem)
    if files[0].is_remote:
        shards = in_threads(lambda file: _shard(file, given), files)
    else:
        shards = [_shard(file, given) for file in files]

    if given is None:
        wanted = shards[0].dtype
        reason = f"{files[0].name} holds {wanted}"
    else:
        wanted = dtypes.native(given)
        reason = f"dtype is {wanted}"
    for file, shard in zip(files, shards, strict=True):
        if shard.dtype != wanted:
            raise ValueError(
                f"{file.name} holds {shard.dtype}, but {reason}. Load only the shards of one "
                "tokenizer, and give dtype only for raw ones."
            )
    return View(shards)


def vector_in(file: File, offset: int, size: int, dtype: np.dtype) -> Source:
    """Return the source for the `size` numbers that begin at byte `offset`."""
    if isinstance(file, LocalFile):
        return MappedArray(file, offset, (size,), dtype)
    return RemoteArray(file, offset, size, dtype)


def _checked_dtype(dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    try:
        checked = np.dtype(dtype)
    except TypeError:
        raise TypeError(
            f"dtype must be a type such as np.uint16; got {dtype!r}. Several paths go in one list."
        ) from None
    if checked.kind not in "iu":
        raise TypeError(f"dtype must be the tokens' integer type, such as np.uint16; got {dtype}.")
    return checked


def _shard(file: File, dtype: np.dtype | None) -> Source:
    head = first_bytes(file)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy_shard(file)
    magic, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if magic in _LLM_C:
        return _llm_c_shard(file, magic, version, count)

    # Raw tokens may begin with any bytes, so only the name can show that a file is something else.
    if uncompressed(file.name) != file.name and compression_of(head):
        raise BadFile(f"{file.name} is compressed, so it cannot be read by offset. Unpack it.")
    takes_bytes = dtype is not None and dtype.itemsize == 1  # Any text is fair as those.
    if _NOT_TOKENS.search(file.name) and not takes_bytes:
        raise ValueError(
            f"{file.name} is not a shard of tokens, by its name. Pass the folder, or a glob such "
            'as "folder/*.bin" that leaves it out. To make tokens of records, use precompute.'
        )
    if dtype is None:
        raise ValueError(
            f"{file.name} has the magic number {magic}, which is not of llm.c or NumPy. If it is "
            "raw tokens, pass their dtype, such as dtype=np.uint16; if Megatron's, use "
            "load_megatron."
        )
    if file.size % dtype.itemsize:
        raise BadFile(
            f"{file.name} has {file.size:,} bytes, which are no whole number of {dtype}. Check "
            "dtype, or copy it again."
        )
    return vector_in(file, 0, file.size // dtype.itemsize, dtype)


def _npy_shard(file: File) -> Source:
    precomputed = _PRECOMPUTED.fullmatch(file.name.replace(os.sep, "/"))
    if precomputed:
        raise ValueError(
            f"{file.name} holds offsets of precompute, not tokens. Use "
            f"load_precomputed({precomputed[1]!r})."
        )
    shape, dtype, offset, _ = read_header(file)
    if len(shape) != 1 or dtype.kind not in "iu":
        raise ValueError(
            f"{file.name} holds {dtype}{list(shape)}, not a vector of integers. Use np.load."
        )
    return vector_in(file, offset, shape[0], dtype)


def _llm_c_shard(file: File, magic: int, version: int, count: int) -> Source:
    known_version, spelled = _LLM_C[magic]
    if version != known_version:
        raise BadFile(
            f"{file.name} has version {version}, but llm.c's shards with the magic number {magic} "
            f"have version {known_version}. Write it again."
        )
    dtype = np.dtype(spelled)
    claimed = _LLM_C_HEADER + count * dtype.itemsize
    if file.size != claimed:
        raise truncated(file.name, (count,), claimed, file.size)
    return vector_in(file, _LLM_C_HEADER, count, dtype)
