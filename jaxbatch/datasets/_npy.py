"""Pairs of `.npy` files."""

import math
import tokenize
from pathlib import Path

import numpy as np

from jaxbatch._files.file import File, FileFault
from jaxbatch._files.find import listed, opened
from jaxbatch._files.paths import PathLike
from jaxbatch._files.places import DISK
from jaxbatch._sources.mapped import as_mapped
from jaxbatch.datasets._files import first_bytes, require_same_length, truncated

_PICKLED = "which is never loaded, since that can run code. Save a numeric array with np.save."


def load_npy(
    directory: PathLike, split: str, *, mmap: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Read `(x, y)` from `x_{split}.npy` and `y_{split}.npy`.

    Args:
        directory: The folder of the two files.
        split: The name in them, such as `"train"`.
        mmap: Leave both on disk, as read-only memory maps that every driver accepts.
    """
    x, y = (Path(directory).expanduser() / f"{name}_{split}.npy" for name in "xy")
    files = listed([opened(DISK, str(x)), opened(DISK, str(y))])
    x_rows, y_rows = (read_header(file)[0][0] for file in files)
    require_same_length(x, x_rows, y, y_rows)
    if mmap:
        return _mapped(files[0]), _mapped(files[1])
    return np.load(x, allow_pickle=False), np.load(y, allow_pickle=False)


def _mapped(file: File) -> np.ndarray:
    """Return a plain memory map, which saved states still know to be a reader's file."""
    array = np.load(file.path, "r", allow_pickle=False)
    source = as_mapped(array)
    if source is not None and source.file is not None:
        source.file.listing = file.listing  # Every later source over this map shares that `file`.
    return array


def read_header(source: File) -> tuple[tuple[int, ...], np.dtype, int, bool]:
    """The shape, the dtype, where the data begins, and whether it is in Fortran order.

    They are checked against the size of the file.
    """
    head, path = first_bytes(source), source.name
    if head[0] == 0x80 and head[1:2] in b"\2\3\4\5":
        raise ValueError(f"{path} is a pickle, {_PICKLED}")
    if not head.startswith(np.lib.format.MAGIC_PREFIX[: len(head)]):
        raise ValueError(
            f"{path} is not a .npy file: its magic number is {head[:6]!r}. Use np.save."
        )
    with source.stream(512) as file:
        try:
            version = np.lib.format.read_magic(file)
            if version not in ((1, 0), (2, 0), (3, 0)):
                raise ValueError(f"unknown version {version}")
            if version > (1, 0) and int.from_bytes(head[8:12], "little") > 2**20:
                raise ValueError("its stated length is far too great")
            read = getattr(np.lib.format, f"read_array_header_{min(version[0], 2)}_0")
            shape, is_fortran, dtype = read(file)
        except FileFault:
            raise
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
            reason = str(error).splitlines()[0]
            raise ValueError(f"{path} has a truncated or damaged header ({reason}).") from error
        offset = file.tell()
    held = source.size - offset
    if dtype.hasobject:
        raise ValueError(f"{path} holds a pickled array of Python objects, {_PICKLED}")
    claimed = math.prod(shape) * dtype.itemsize
    if not shape or min(shape) < 0:
        raise ValueError(f"{path} has shape {shape}, but needs a first axis of examples.")
    if claimed > held:
        raise truncated(path, shape, claimed, held)
    if claimed < held:
        raise ValueError(
            f"{path} has {held - claimed:,} bytes after its array, which would not be read. If "
            "several arrays were saved to it, join them and save that. If the first is all that "
            "you want, save it again: np.save(path, np.load(path))."
        )
    return shape, dtype, offset, is_fortran
