"""Handles of files, pickled as the way to open them and not as their contents."""

import glob
import importlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbatch._core.extras import is_instance
from jaxbatch._core.masked import Masked
from jaxbatch._running.pickling import CannotSend
from jaxbatch._sources.mapped import MappedArray, as_mapped

_OR_THREADS = "or leave out processes=True."


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def by_reference(value: Any) -> Any:
    """What to pickle in place of `value`, to get its equal back."""
    if isinstance(value, Masked):
        return Masked._make(map(by_reference, value))
    if type(value) is dict:
        return {name: by_reference(column) for name, column in value.items()}
    if isinstance(value, np.ndarray) and (mapped := as_mapped(value)) is not None:
        return _Call(MappedArray.map, mapped) if mapped.file else value
    if is_instance(value, "h5py", "Dataset"):
        return _Call(_open, "h5py", "File", *_hdf5_file(value.file), value.name)
    if is_instance(value, "netCDF4", "Variable"):
        group = value.group()
        path = f"{group.path.rstrip('/')}/{value.name}"
        return _Call(_open_netcdf, *_named_file(group.filepath()), path, value.mask, value.scale)
    if is_instance(value, "xarray", "DataArray") and not value._in_memory:
        # It pickles as its path by itself.
        return _Call(_if_same_file, *_named_file(value.encoding.get("source", "")), value)
    return value


def _hdf5_file(file: Any) -> tuple[str, int | None]:
    """The path and the inode of an open `h5py.File`."""
    exists = os.path.exists(file.filename)
    if file.driver == "fileobj" or (file.driver == "core" and not exists):
        raise CannotSend(
            "A worker process opens an HDF5 file by its path, but this one was opened from a file "
            f"object or in memory. Open it as h5py.File(path), {_OR_THREADS}"
        )
    if not exists:
        raise _replaced(file.filename)
    if file.mode != "r":
        is_locked = os.environ.get("HDF5_USE_FILE_LOCKING", "").upper() not in ("FALSE", "0")
        if (
            is_locked and file.id.get_access_plist().get_file_locking()[0]
        ) or file.driver == "core":
            raise CannotSend(
                f"{file.filename} is open for writing, so no worker process can open it. Close it "
                f'and open it with mode "r", {_OR_THREADS}'
            )
        file.flush()
    inode = os.stat(file.filename).st_ino
    if file.driver == "sec2" and os.fstat(file.id.get_vfd_handle()).st_ino != inode:
        raise _replaced(file.filename)
    return os.path.abspath(file.filename), inode


def _named_file(name: str) -> tuple[str, int | None]:
    """Likewise for a library that tells only the name. Linux marks an open file that has gone."""
    path, held = os.path.realpath(name), set(map(os.path.realpath, glob.glob("/proc/self/fd/*")))
    if f"{path} (deleted)" in held and path not in held:
        raise _replaced(name)
    return (os.path.abspath(name), os.stat(name).st_ino) if os.path.isfile(name) else (name, None)


def _if_same_file(file: str, inode: int | None, value: Any) -> Any:
    if inode is not None and not (os.path.exists(file) and os.stat(file).st_ino == inode):
        raise _replaced(file)
    return value


def _open(library: str, opener: str, file: str, inode: int | None, path: str) -> Any:
    file = _if_same_file(file, inode, file)
    try:
        return getattr(importlib.import_module(library), opener)(file, "r")[path]
    except OSError as error:
        raise CannotSend(
            f"A worker process cannot open {file} ({error}). If it is open for writing, close it "
            f'and open it with mode "r", {_OR_THREADS}'
        ) from error


def _open_netcdf(file: str, inode: int | None, path: str, mask: bool, scale: bool) -> Any:
    variable = _open("netCDF4", "Dataset", file, inode, path)
    variable.set_auto_mask(mask)
    variable.set_auto_scale(scale)
    return variable


def _replaced(name: str) -> CannotSend:
    return CannotSend(
        f"{name} was moved, replaced or deleted after it was opened, so a worker process would not "
        f"read the same data. Close it and open it again, {_OR_THREADS}"
    )
