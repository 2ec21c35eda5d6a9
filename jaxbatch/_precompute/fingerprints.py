"""What the results depend on, so that a later call can tell whether it has to check them all.

`_running/fingerprint.py` takes the fingerprints. This module says what they are taken of, and what
stands in for a file, which is known by its name, size and time and is never read.

The manifest has the fingerprints of the call that finished the folder. Any others that were found
to give the same results are in *notes*: small files that are written once, each with a new name.
"""

import contextlib
import functools
import hashlib
import json
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch._core.extras import is_instance
from jaxbatch._files.file import File, identify
from jaxbatch._files.filesystems import identity_from_info
from jaxbatch._precompute.folder import claim, names_in_folder, write_json
from jaxbatch._precompute.inputs import Inputs
from jaxbatch._running.fingerprint import (
    Accepted,
    Fingerprint,
    accepted_parts,
    changed_parts,
    fingerprint,
)
from jaxbatch._sources.composite import Composite
from jaxbatch._sources.dense import Dense
from jaxbatch._sources.lazy_array import LazyArray
from jaxbatch._sources.mapped import MappedArray, as_mapped
from jaxbatch._sources.records import Records
from jaxbatch._sources.uncounted_ragged import UncountedRagged
from jaxbatch.datasets._image_folder import ImageFiles
from jaxbatch.datasets._tables import _Hosted

_LIBRARIES_OF_DATA = {"builtins", "numpy", "pandas", "polars", "pyarrow", "datasets", "jaxbatch"}
_LIBRARIES_OF_DATA |= {"h5py", "netCDF4", "tensorstore", "xarray", "zarr"}


class Fingerprints:
    """The fingerprints of `f` and of the input, as they are when a call begins.

    What the user's code changes while it runs, such as a counter or a cache, does not count. That
    holds for `f`, and for a dataset or a `map` of the user's in the input. It must not hold for the
    values of the input, or an `f` that edits its records would hide every later change to them. So
    the code is taken apart from the values, and only the code is looked at again after it has run.
    """

    def __init__(self, f: Callable[[Any], Any] | None, inputs: Inputs) -> None:
        self._f = f
        self._code_in_data: list[Any] = []
        data = inputs.structure.unflatten(inputs.sources)
        self._data = fingerprint("data", data, lasting=True, stand_in=self._without_code)
        self._before = self._with_code()

    def changes_since(self, stored: list[Accepted]) -> list[str]:
        """Return the parts that differ from the closest stored fingerprints. It may be none."""
        changes = [changed_parts(accepted, self._before) for accepted in stored]
        return min(changes, key=len, default=["f or data, whose fingerprints are missing"])

    def before_calls(self) -> Accepted:
        return accepted_parts(self._before, self._before)

    def after_calls(self) -> Accepted:
        return accepted_parts(self._before, self._with_code())

    def _with_code(self) -> Fingerprint:
        parts = fingerprint("f", self._f, lasting=True, stand_in=_stand_in).parts
        for number, code in enumerate(self._code_in_data):
            name = f"data's {type(code).__name__} {number + 1}"
            parts |= fingerprint(name, code, lasting=True, stand_in=_stand_in).parts
        return Fingerprint(parts | self._data.parts, [])

    def _without_code(self, value: Any) -> Any:
        """Stand in for a value of the input, and set aside any code of the user's in it."""
        plain = _stand_in(value)
        if not isinstance(value, Records | LazyArray):
            return plain
        return self._set_aside(plain)

    def _set_aside(self, value: Any) -> Any:
        if type(value) is dict:
            return {name: self._set_aside(part) for name, part in value.items()}
        library = type(value).__module__.partition(".")[0]
        if library in _LIBRARIES_OF_DATA and not callable(value):
            return value
        self._code_in_data.append(value)
        return f"code {len(self._code_in_data)}"


def read_notes(folder: Path) -> list[dict[str, Any]]:
    """Return the notes in a folder. One that was cut off is left out, and only costs a check."""
    notes = []
    for name in sorted(names_in_folder(folder)):
        with contextlib.suppress(OSError, ValueError):
            note = json.loads((folder / name).read_bytes())
            if isinstance(note, dict) and "fingerprints" in note:
                notes.append(note)
    return notes


def write_note(folder: Path, fingerprints: Accepted, **about: Any) -> None:
    claim(folder)
    write_json(folder / f"{uuid.uuid4().hex}.json", about | {"fingerprints": fingerprints})


# What stands in for files, and for the objects that read them


def _stand_in(value: Any) -> Any:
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
        if value.is_remote:
            return {value.name: value.identity.stamp()}
        return _on_disk(value.path)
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


def _mapped_array(source: MappedArray) -> Any:
    file = source.file
    users_map = source._users_map
    if users_map:
        if file is None or not file.identity.matches(identify(file.path), may_change=True):
            return users_map.array  # No file has these bytes, so they count as in memory.
        if users_map.array.flags.writeable:
            # A second write to a page moves the file's time only if the page was saved in between.
            users_map.buffer.flush()
    _, file_and_layout = source.__reduce__()
    return file_and_layout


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
