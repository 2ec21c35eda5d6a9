"""What stands in for files in a fingerprint, and for the objects that read them.

A file is known by its name, size and time, and is never read. A reader may have thousands, so what
stands in for it is plain lists and strings, of which a fingerprint is quick to take.
"""

import functools
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxbatch._core.extras import is_instance
from jaxbatch._files.file import File, identify
from jaxbatch._files.fsspec_servers import identity_from_info
from jaxbatch._sources.composite import Composite
from jaxbatch._sources.dense import Dense
from jaxbatch._sources.image_files import ImageFiles
from jaxbatch._sources.lazy_array import LazyArray
from jaxbatch._sources.mapped import MappedArray, as_mapped
from jaxbatch._sources.parquet import Table
from jaxbatch._sources.shards import Shards
from jaxbatch._sources.uncounted_ragged import UncountedRagged
from jaxbatch._sources.view import View
from jaxbatch.datasets._tables import _Hosted


def stand_in(value: Any) -> Any:
    """Return what is known of a value without reading a file, or else the value itself."""
    if isinstance(value, np.generic | np.ma.MaskedArray):
        return value
    if isinstance(value, np.ndarray):
        mapped = as_mapped(value)
        if mapped is None:
            return value
        return _mapped_array(mapped)
    if type(value).__module__.startswith("jaxbatch."):
        return _our_object(value)
    return _library_object(value)


def _our_object(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, File):
        return _stamps([value])
    if isinstance(value, Shards):
        return _shards(value)
    if isinstance(value, Table):
        return _parquet_table(value)
    if isinstance(value, MappedArray):
        return _mapped_array(value)
    if isinstance(value, Dense):
        return value.array
    if isinstance(value, LazyArray):
        return {"array": value.array}
    if isinstance(value, ImageFiles):
        return _stamp_of_all(map(value.path, range(len(value))))
    if isinstance(value, Composite) and not isinstance(value, UncountedRagged | _Hosted):
        (data, table), settings = value._flatten()
        if isinstance(value, View):
            data = [_mapped_array(x) if isinstance(x, MappedArray) else x for x in value.parts]
        return {"kind": kind.__name__, "of": data, "rows": table, "settings": settings}
    has_own_pickling = kind.__reduce__ is not object.__reduce__
    if has_own_pickling or callable(value) or not hasattr(value, "__dict__"):
        return value

    attributes = {"kind": kind.__name__}
    for name, attribute in vars(value).items():
        is_cache = isinstance(getattr(kind, name, None), functools.cached_property)
        if not is_cache:
            attributes[name] = attribute
    return attributes


def _shards(source: Shards) -> Any:
    parts = source._parts
    return {
        "files": _stamps(part.shard.file for part in parts),
        "rows": [(part.shard.file.name, part.first, part.stop) for part in parts],
        "framing": [part.shard.framing for part in parts[:1]],
        "decoder": source._decoder,
    }


def _parquet_table(table: Table) -> Any:
    files = [table_file.file for table_file, _ in table.groups]
    return {
        "files": _stamps(dict.fromkeys(files)),
        "row groups": [file.name for file in files],
        "kinds": table.kinds,
        "nullable": table._nullable,
    }


def _mapped_array(source: MappedArray) -> Any:
    file = source.file
    users_map = source._users_map
    if users_map:
        if file is None or not file.identity.matches(identify(file.path), may_change=True):
            return users_map.array  # No file has these bytes, so they count as in memory.
        if users_map.array.flags.writeable:
            # A second write to a page moves the file's time only if the page was saved in between.
            users_map.buffer.flush()
    assert file
    layout = (source._offset, source._shape, source._stored_dtype.str, source._strides)
    return _stamps([file]), layout, source._stored_dtype.name


def _library_object(value: Any) -> Any:
    if is_instance(value, "h5py", "Dataset", "Group"):
        return _hdf5_object(value)
    if is_instance(value, "netCDF4", "Variable"):
        group = value.group()
        return _on_disk(group.filepath()), group.path, value.name, value.mask, value.scale
    if is_instance(value, "xarray.backends", "CachingFileManager"):
        return _on_disk(value._args[0])
    if is_instance(value, "xarray.backends.locks", "SerializableLock", "CombinedLock"):
        return "lock"  # Its name is random.
    if is_instance(value, "zarr", "Array", "Group"):
        return _zarr_object(value.store, value.path), value.path
    if is_instance(value, "tensorstore", "TensorStore"):
        spec = value.spec().to_json()
        if spec.get("kvstore", {}).get("driver") == "file":
            return _on_disk(value.kvstore.path), spec
    if is_instance(value, "datasets", "Dataset"):
        return {"table": value.data, "rows": value._indices, "format": value.format}
    if is_instance(value, "datasets.table", "MemoryMappedTable"):
        return _on_disk(value.path), value.replays
    return value


def _hdf5_object(value: Any) -> Any:
    file = value.file
    if file.driver == "core" and is_instance(value, "h5py", "Dataset"):
        return value[()]
    if file.driver != "sec2":
        return value.name  # It may be read from any file object, so it cannot be seen into.
    if file.mode != "r":
        file.flush()
    # The descriptor shows the file that is really read, even if another has taken its name.
    stamp = _stamp(file.id.get_vfd_handle())
    return {os.path.abspath(file.filename): stamp}, value.name


def _zarr_object(store: Any, path: str) -> Any:
    if is_instance(store, "zarr.storage", "LocalStore"):
        return _on_disk(store.root / path)
    if is_instance(store, "zarr.storage", "ZipStore"):
        return _on_disk(store.path)
    if not is_instance(store, "zarr.storage", "FsspecStore"):
        return store
    folder = f"{store.path}/{path}".rstrip("/")
    try:
        listing = store.fs._find(folder, detail=True)
        found = sys.modules["zarr.core.sync"].sync(listing)
    except Exception:  # Not every server can list a folder.
        return folder
    return {name: identity_from_info(found[name]).stamp() for name in sorted(found)}


def _stamps(files: Iterable[File]) -> dict[str, str]:
    """Return the stamp of each file under its name. On a disk, that is as the file is now."""
    stamps = {}
    for file in files:
        if file.is_remote:
            stamps[file.name] = file.identity.stamp()
        else:
            stamps[file.path] = _stamp(file.path)
    return stamps


def _on_disk(path: Any) -> dict[str, str]:
    """Return the stamp of a file, or one for all the files in a folder, under its whole path."""
    if "://" in os.fspath(path):
        return {os.fspath(path): ""}
    path = os.path.abspath(path)
    if os.path.isdir(path):
        return {path: _stamp_of_all(_files_below(path))}
    return {path: _stamp(path)}


def _files_below(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders.sort()
        for name in sorted(names):
            yield os.path.join(parent, name)


def _stamp_of_all(paths: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(os.fsencode(f"{path} {_stamp(path)}\n"))
    return digest.hexdigest()


def _stamp(file: str | int) -> str:
    identity = identify(file)
    if identity is None:
        return "missing"
    return identity.stamp()
