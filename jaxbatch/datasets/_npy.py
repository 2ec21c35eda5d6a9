"""Pairs of `.npy` files, and the header of one."""

import io
import math
import threading
import tokenize
from typing import NamedTuple

import numpy as np

from jaxbatch._files.file import BadFile, File
from jaxbatch._files.find import listed
from jaxbatch._files.paths import PathLike, local_path
from jaxbatch._files.places import DISK
from jaxbatch._sources.mapped import as_mapped
from jaxbatch.datasets._mistakes import first_bytes, require_same_length, truncated

_PICKLED = "which is never loaded, since that can run code. Save a numeric array with np.save."
_LONGEST_HEADER = 2**20
# NumPy parses a header with `ast`, which in Python 3.11 can fail if two threads are in it at once.
_parsing = threading.Lock()


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    """Where the data begins."""
    is_fortran: bool


def load_npy(
    directory: PathLike, split: str, *, mmap: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Read `(x, y)` from `x_{split}.npy` and `y_{split}.npy`.

    Args:
        directory: The folder of the two files.
        split: The name in them, such as `"train"`.
        mmap: Leave both on disk, as read-only memory maps that every driver accepts.
    """
    folder = local_path("directory", directory, "folder")
    x_path = folder / f"x_{split}.npy"
    y_path = folder / f"y_{split}.npy"
    x_file, y_file = listed([DISK.file(str(x_path)), DISK.file(str(y_path))])
    require_same_length(x_path, read_header(x_file).shape[0], y_path, read_header(y_file).shape[0])
    if mmap:
        return _mapped(x_file), _mapped(y_file)
    return np.load(x_path, allow_pickle=False), np.load(y_path, allow_pickle=False)


def _mapped(file: File) -> np.ndarray:
    """Return a plain memory map, which saved states still know to be a reader's file."""
    array = np.load(file.path, "r", allow_pickle=False)
    source = as_mapped(array)
    if source is not None and source.file is not None:
        source.file.listing = file.listing  # Every later source over this map shares that `file`.
    return array


def read_header(file: File) -> Header:
    """Return the header of a file, checked against the file's size."""
    head = first_bytes(file)
    if head[0] == 0x80 and head[1:2] in b"\2\3\4\5":
        raise BadFile(f"{file.name} is a pickle, {_PICKLED}")
    if not head.startswith(np.lib.format.MAGIC_PREFIX[: len(head)]):
        raise BadFile(
            f"{file.name} is not a .npy file: its magic number is {head[:6]!r}. Use np.save."
        )
    # The version says whether the header's length has two bytes or four.
    length_bytes = 2 if head[6:7] == b"\1" else 4
    length = int.from_bytes(head[8 : 8 + length_bytes], "little")
    content = file.whole(0, min(8 + length_bytes + length, file.size, _LONGEST_HEADER))
    try:
        header = _parse(io.BytesIO(content))
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        reason = str(error).splitlines()[0]
        raise BadFile(f"{file.name} has a truncated or damaged header ({reason}).") from error

    if header.dtype.hasobject:
        raise BadFile(f"{file.name} holds a pickled array of Python objects, {_PICKLED}")
    if not header.shape or min(header.shape) < 0:
        raise BadFile(f"{file.name} has shape {header.shape}, but needs a first axis of examples.")
    claimed = math.prod(header.shape) * header.dtype.itemsize
    held = file.size - header.offset
    if claimed > held:
        raise truncated(file.name, header.shape, claimed, held)
    if claimed < held:
        raise BadFile(
            f"{file.name} has {held - claimed:,} bytes after its array, which would not be read. "
            "If several arrays were saved to it, join them and save that. If the first is all that "
            "you want, save it again: np.save(path, np.load(path))."
        )
    return header


def _parse(stream: io.BytesIO) -> Header:
    version = np.lib.format.read_magic(stream)
    if version == (1, 0):
        parse = np.lib.format.read_array_header_1_0
    elif version in ((2, 0), (3, 0)):
        parse = np.lib.format.read_array_header_2_0
    else:
        raise ValueError(f"unknown version {version}")
    with _parsing:
        shape, is_fortran, dtype = parse(stream)
    return Header(shape, dtype, stream.tell(), is_fortran)
