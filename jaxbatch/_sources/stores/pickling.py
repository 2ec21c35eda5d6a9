"""Handles of files, pickled as the way to open them and not as their contents."""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbatch._core.extras import is_instance
from jaxbatch._sources.stores.mapped import MappedArray, as_mapped


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def by_reference(value: Any) -> Any:
    """What to pickle in place of `value`, to get its equal back."""
    if type(value) is dict:
        return {name: by_reference(column) for name, column in value.items()}
    if isinstance(value, np.ndarray) and (mapped := as_mapped(value)) is not None:
        return _Call(MappedArray.map, mapped) if mapped.file else value
    if is_instance(value, "h5py", "Dataset"):
        return _Call(_open, "h5py", "File", value.file.filename, value.name)
    if is_instance(value, "netCDF4", "Variable"):
        group = value.group()
        path = f"{group.path.rstrip('/')}/{value.name}"
        return _Call(_open_netcdf, group.filepath(), path, value.mask, value.scale)
    return value


def _open(library: str, opener: str, file: str, path: str) -> Any:
    return getattr(importlib.import_module(library), opener)(file, "r")[path]


def _open_netcdf(file: str, path: str, mask: bool, scale: bool) -> Any:
    variable = _open("netCDF4", "Dataset", file, path)
    variable.set_auto_mask(mask)
    variable.set_auto_scale(scale)
    return variable
