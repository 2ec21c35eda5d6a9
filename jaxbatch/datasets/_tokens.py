"""Tokens on disk: shards of llm.c, NumPy or raw numbers, and Megatron's indexed files."""

import functools
import re
import struct
from typing import Any

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import offsets_of
from jaxbatch._files.file import File
from jaxbatch._files.find import Wanted, file_at, find, listed
from jaxbatch._files.framing import compression_of
from jaxbatch._files.local import LocalFile
from jaxbatch._files.paths import PathLike, Paths, one_path
from jaxbatch._files.places import in_threads
from jaxbatch._reading.source import Source
from jaxbatch._sources.mapped import MappedArray
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.remote_array import RemoteArray
from jaxbatch._sources.view import View
from jaxbatch.datasets._files import COMPRESSED, first_bytes, truncated
from jaxbatch.datasets._npy import read_header

_WANTED = Wanted(".bin or .npy", r"\.(bin|npy)$", rf"\.(bin|npy){COMPRESSED}$")
_NOT_TOKENS = r"\.(jsonl?|txt|md|ya?ml|toml|[ct]sv|log|py|pkl|pickle|idx|parquet|model)$"
_ARCHIVES = r"\.(tar|arrow|tfrecords?(-\d+-of-\d+)?)$"
_PRECOMPUTED = r"(.*)/part-\d{5}/\d+\.(text_)?offsets\.npy"
_LLM_C = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # by magic number: the version and dtype
_LLM_C_HEADER = 1024
_MEGATRON = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = dict(enumerate(["u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"], 1))
_FAIRSEQ_DTYPES = _MEGATRON_DTYPES | {6: "<f4", 7: "<f8", 9: "<u4", 10: "<u8"}


def load_tokens(paths: Paths, dtype: Any = None, *, filesystem: Any = None) -> Source:
    """Shards of tokens as one lazy array, for `Windows`, which run across the shards.

    It reads only their headers, and holds a bounded number of them open.

    Args:
        paths: A file, a folder, a glob, a brace range or a list of those, as paths or URLs. A
            shard is of llm.c or modded-nanogpt, a `.npy` vector, or raw.
        dtype: That of raw shards, such as `np.uint16` for nanoGPT's. The others state their own.
        filesystem: A file system of fsspec or pyarrow.
    """
    try:
        given = None if dtype is None else np.dtype(dtype)
    except TypeError:
        raise TypeError(
            f"dtype must be a type such as np.uint16; got {dtype!r}. Several paths go in one list."
        ) from None
    if given is not None and given.kind not in "iu":
        raise TypeError(f"dtype must be the tokens' integer type, such as np.uint16; got {dtype}.")
    files = find(paths, _WANTED, filesystem)
    names = [file.name for file in files]
    # A text file is fair as tokens of one byte, unless it was found beside real shards.
    takes_text = given is not None and given.itemsize == 1
    takes_text &= not any(re.search(_WANTED.sure, name) for name in names)
    read = functools.partial(_shard, dtype=given, takes_text=takes_text)
    shards = in_threads(read, files) if files[0].is_remote else list(map(read, files))
    wanted = shards[0].dtype if given is None else dtypes.native(given)
    for name, shard in zip(names, shards, strict=True):
        if shard.dtype != wanted:
            raise ValueError(
                f"{name} holds {shard.dtype}, but "
                f"{names[0] + ' holds' if dtype is None else 'dtype is'} {wanted}. Load only the "
                "shards of one tokenizer, and give dtype only for raw ones."
            )
    return View(shards)


def load_megatron(prefix: PathLike, *, filesystem: Any = None) -> Ragged:
    """The documents of Megatron's `prefix.bin` and `prefix.idx`, as a lazy `Ragged`.

    Args:
        prefix: A path or a URL, with or without one of the suffixes.
        filesystem: A file system of fsspec or pyarrow.
    """
    path = one_path("prefix", prefix, "Load each by itself, and join them with concat")
    for stem in path, path.removesuffix(".bin").removesuffix(".idx"):
        try:
            index = file_at(f"{stem}.idx", filesystem)
            break
        except FileNotFoundError as error:
            missing = error
    else:
        raise FileNotFoundError(
            f"{missing} Pass the path of one .idx file, not a folder or a glob. For a .bin file "
            "that has none, use load_tokens."
        )
    head = first_bytes(index).ljust(_MEGATRON.size, b"\0")
    magic, version, code, sequences, boundaries = _MEGATRON.unpack_from(head)
    is_known = magic == b"MMIDIDX\0\0" and version == 1
    if is_known and code in _FAIRSEQ_DTYPES and index.size == 26 + 12 * sequences:
        name = index.name.removesuffix(".idx") + ".bin"
        values = f"np.memmap({name!r}, {_FAIRSEQ_DTYPES[code]!r}, 'r')"
        sizes = f"np.fromfile({index.name!r}, '<i4', {sequences}, offset=26).tolist()"
        raise ValueError(
            f"{index.name} is an index of fairseq, which has Megatron's magic number but no "
            "documents. Its sequences are "
            f"jaxbatch.Ragged({values}, np.cumsum([0, *{sizes}]))"
        )
    if not is_known or code not in _MEGATRON_DTYPES:
        raise ValueError(
            f"{index.name} is not a Megatron index that we know: it has the magic number "
            f"{magic!r}, version {version} and dtype {code}, in place of MMIDIDX, 1, and 1 to 8."
        )
    claimed, held = _MEGATRON.size + 12 * sequences + 8 * boundaries, index.size
    if held not in (claimed, claimed + sequences):  # multimodal data has a mode for each sequence
        raise truncated(index.name, (sequences, boundaries), claimed, held)
    tables = index.whole(_MEGATRON.size, claimed)
    lengths = np.frombuffer(tables, "<i4", sequences)
    starts, firsts = np.split(np.frombuffer(tables, "<i8", offset=lengths.nbytes), [sequences])
    dtype, offsets = np.dtype(_MEGATRON_DTYPES[code]), offsets_of(lengths)
    covers = boundaries and firsts[0] == 0 and firsts[-1] == sequences
    rises = (np.diff(firsts) >= 0).all() and (lengths >= 0).all()
    if not (covers and rises and (starts == offsets[:-1] * dtype.itemsize).all()):
        raise ValueError(
            f"{index.name} is damaged: its sequences do not lie end to end. Build it again."
        )
    total, (data, _) = int(offsets[-1]), listed([file_at(f"{stem}.bin", filesystem), index])
    if data.size != total * dtype.itemsize:
        raise truncated(data.name, (total,), total * dtype.itemsize, data.size)
    return Ragged(_vector(data, 0, total, dtype), offsets[firsts])


def _shard(file: File, dtype: np.dtype | None, takes_text: bool) -> Source:
    head, path, size = first_bytes(file), file.name, file.size
    magic, version, count = struct.unpack_from("<3i", head.ljust(12, b"\0"))
    if found := re.fullmatch(_PRECOMPUTED, path):
        raise ValueError(
            f"{path} holds offsets of precompute, not tokens. Use load_precomputed({found[1]!r})."
        )
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        shape, dtype, offset, _ = read_header(file)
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
    elif compression_of(head) and re.search(COMPRESSED + "$", path):  # tokens may be any bytes
        raise ValueError(f"{path} is compressed, so it cannot be read by offset. Unpack it.")
    elif re.search(f"{_NOT_TOKENS}|{_ARCHIVES}", path.lower()) and not takes_text:
        raise ValueError(
            f"{path} is not a shard of tokens, by its name. Pass the folder, or a glob such as "
            '"folder/*.bin" that leaves it out. To make tokens of records, use precompute.'
        )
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
    return _vector(file, offset, count, dtype)


def _vector(file: File, offset: int, size: int, dtype: np.dtype) -> Source:
    if isinstance(file, LocalFile):
        return MappedArray(file, offset, (size,), dtype)
    return RemoteArray(file, offset, size, dtype)
