"""Handles of files, pickled as the way to open them and not as their contents.

A worker process gets the data by pickle. A memory map would be copied whole, and a handle of HDF5
or netCDF cannot be pickled at all. So a source passes what it holds through `by_reference`, and the
worker opens the file again. The file's `Identity` goes along, so that the worker can refuse another
file that has taken its name.
"""

import glob
import importlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbatch._core.extras import is_instance
from jaxbatch._core.masked import Masked
from jaxbatch._files.file import Identity, identify
from jaxbatch._running.pickling import CannotSend
from jaxbatch._sources.mapped import MappedArray, as_mapped

_OR_THREADS = "or leave out processes=True."


class _Call:
    """An object that unpickles as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._function = function
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, self._arguments


def by_reference(value: Any) -> Any:
    """Return what to pickle in place of `value`, so that unpickling gives its equal."""
    if isinstance(value, Masked):
        return Masked(by_reference(value.data), by_reference(value.mask))
    if type(value) is dict:
        return {name: by_reference(column) for name, column in value.items()}
    if isinstance(value, np.ndarray):
        mapped = as_mapped(value)
        if mapped is None or mapped.file is None:
            return value
        return _Call(MappedArray.map, mapped)
    if is_instance(value, "h5py", "Dataset"):
        path, identity = _hdf5_file(value.file)
        return _Call(_open_variable, "h5py", "File", path, identity, value.name)
    if is_instance(value, "netCDF4", "Variable"):
        group = value.group()
        path, identity = _file_by_name(group.filepath())
        variable_name = f"{group.path.rstrip('/')}/{value.name}"
        return _Call(_open_netcdf, path, identity, variable_name, value.mask, value.scale)
    if is_instance(value, "xarray", "DataArray") and not value._in_memory:
        # xarray pickles it as a path already, so only the check is added.
        path, identity = _file_by_name(value.encoding.get("source", ""))
        return _Call(_checked_value, path, identity, value)
    return value


def _hdf5_file(file: Any) -> tuple[str, Identity | None]:
    """Return the path and the identity of an open `h5py.File`, if a worker can open it too."""
    exists = os.path.exists(file.filename)
    is_in_memory = file.driver == "core"
    if file.driver == "fileobj" or (is_in_memory and not exists):
        raise CannotSend(
            "A worker process opens an HDF5 file by its path, but this one was opened from a file "
            f"object or in memory. Open it as h5py.File(path), {_OR_THREADS}"
        )
    if not exists:
        raise _replaced(file.filename)
    if file.mode != "r":
        if is_in_memory or _is_locked(file):
            raise CannotSend(
                f"{file.filename} is open for writing, so no worker process can open it. Close it "
                f'and open it with mode "r", {_OR_THREADS}'
            )
        file.flush()
    if file.driver == "sec2":
        # This is the default driver, and its descriptor shows which file is really open.
        descriptor = file.id.get_vfd_handle()
        _require_same_file(file.filename, identify(descriptor))
    return os.path.abspath(file.filename), identify(file.filename)


def _is_locked(file: Any) -> bool:
    """Return whether HDF5 keeps other processes out of a file that is open for writing."""
    if os.environ.get("HDF5_USE_FILE_LOCKING", "").upper() in ("FALSE", "0"):
        return False
    uses_locking, _ = file.id.get_access_plist().get_file_locking()
    return bool(uses_locking)


def _file_by_name(name: str) -> tuple[str, Identity | None]:
    """Return the path and the identity of an open file, of which its library tells only the name.

    The name may also be a URL or a folder, and then there is no identity.
    """
    # Linux lists the files that this process has open, and marks those that have lost their names.
    open_paths = {os.path.realpath(link) for link in glob.glob("/proc/self/fd/*")}
    path = os.path.realpath(name)
    if f"{path} (deleted)" in open_paths and path not in open_paths:
        raise _replaced(name)
    if not os.path.isfile(name):
        return name, None
    return os.path.abspath(name), identify(name)


def _require_same_file(path: str, identity: Identity | None) -> None:
    """Raise if `path` leads to another file now. The user may have written to it meanwhile."""
    now = identify(path)
    # On another machine the file may have another inode, but it has the same size and time.
    if identity and not (identity.matches(now, may_change=True) or identity.is_copy_of(now)):
        raise _replaced(path)


def _replaced(name: str) -> CannotSend:
    return CannotSend(
        f"{name} was moved, replaced or deleted after it was opened, so a worker process would not "
        f"read the same data. Close it and open it again, {_OR_THREADS}"
    )


# The functions below run in the worker, while it unpickles the data.


def _checked_value(path: str, identity: Identity | None, value: Any) -> Any:
    _require_same_file(path, identity)
    return value


def _open_variable(
    library: str, file_class: str, path: str, identity: Identity | None, variable_name: str
) -> Any:
    """Return `library.file_class(path, "r")[variable_name]`."""
    _require_same_file(path, identity)
    open_file = getattr(importlib.import_module(library), file_class)
    try:
        return open_file(path, "r")[variable_name]
    except OSError as error:
        raise CannotSend(
            f"A worker process cannot open {path} ({error}). If it is open for writing, close it "
            f'and open it with mode "r", {_OR_THREADS}'
        ) from error


def _open_netcdf(
    path: str, identity: Identity | None, variable_name: str, auto_mask: bool, auto_scale: bool
) -> Any:
    variable = _open_variable("netCDF4", "Dataset", path, identity, variable_name)
    variable.set_auto_mask(auto_mask)
    variable.set_auto_scale(auto_scale)
    return variable
