"""Opens a folder that `precompute` has finished. `docs/formats.md` describes the format.

In the manifest, `structure` is `null` for the next field, or `[kind, keys, children]` for a
`"dict"`, a `"tuple"`, a `"Masked"` or a named tuple. A field's `kind` is `"array"`, `"ragged"`,
`"str"`, `"bytes"`, `"list of str"` or `"list of bytes"`. `made_with` and `check` hold the
arguments, the types that were seen, and which rows each piece and some single inputs gave.
`fingerprints` digests each part of the function and the input, and holds none of their values.

Opening checks the manifest against the header and the size of every file, and reads the offsets of
each `Ragged`. It does not read the values, so it cannot notice a changed byte among them.
"""

import collections
import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree, offsets_of
from jaxbatch._core.masked import Masked
from jaxbatch._files.file import BadFile
from jaxbatch._files.find import listed
from jaxbatch._files.local import LocalFile
from jaxbatch._files.paths import PathLike, local_folder
from jaxbatch._files.places import DISK
from jaxbatch._reading.source import Source
from jaxbatch._sources.dense import Dense
from jaxbatch._sources.mapped import MappedArray
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.texts import Texts
from jaxbatch._sources.view import end_to_end
from jaxbatch.datasets._npy import read_header

FORMAT = "jaxbatch.precompute"
VERSION = 2
MANIFEST = "manifest.json"
UNFINISHED = "unfinished"
OFFSET = np.dtype(np.int64)

Arrays: TypeAlias = dict[str, Source]
"""The arrays that hold one field of one part, by their names."""

_ARRAYS = {
    "array": ["values"],
    "ragged": ["offsets", "values"],
    "str": ["text_offsets", "values"],
    "bytes": ["text_offsets", "values"],
    "list of str": ["offsets", "text_offsets", "values"],
    "list of bytes": ["offsets", "text_offsets", "values"],
}


def load_precomputed(folder: PathLike) -> PyTree:
    """The dataset in a folder that `precompute` has finished, wherever it lies now.

    It needs neither the function nor its input, and so cannot tell whether the results are stale.
    The values stay on disk; only the lengths of sequences are read.
    """
    folder = local_folder("folder", folder)
    return Parts(folder, read_manifest(folder)).dataset()


class Field(NamedTuple):
    """How one leaf of the result is stored."""

    name: str
    kind: Any
    """`"array"`, `"ragged"`, `"str"`, `"bytes"`, `"list of str"` or `"list of bytes"`."""
    dtype: np.dtype
    shape: tuple[int, ...]
    """That of one entry of its values: a row of an array, or a step of a sequence."""

    @property
    def stored_dtype(self) -> np.dtype:
        """A `.npy` file cannot name types like bfloat16, so it gets their bits."""
        if is_numpys_own(self.dtype):
            return self.dtype
        return np.dtype(f"u{self.dtype.itemsize}")

    @property
    def arrays(self) -> list[str]:
        """The arrays that hold it. Each one before the values has offsets into the next."""
        return _ARRAYS[self.kind]

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"dtype": self.dtype.name}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Field":
        name, kind, dtype, shape = (stored[key] for key in cls._fields)
        if kind not in _ARRAYS or not dtypes.is_numeric(np.dtype(dtype)):
            raise ValueError(f"{MANIFEST} has the unknown field {stored}")
        return cls(name, kind, np.dtype(dtype), tuple(shape))


def is_numpys_own(dtype: np.dtype) -> bool:
    return dtype.type.__module__ == "numpy"


def part_name(number: int) -> str:
    return f"part-{number:05}"


def file_name(field: int, array: str) -> str:
    return f"{field}.{array}.npy"


def read_manifest(folder: Path) -> dict[str, Any]:
    if (folder / MANIFEST).is_file():
        return read_versioned(folder / MANIFEST, folder)
    if (folder / UNFINISHED).is_dir():
        raise BadFile(
            f"{folder} is unfinished: precompute is still running there, or was stopped. Call "
            "precompute on it again, which goes on from the pieces that were saved."
        )
    raise FileNotFoundError(
        f"{folder} has no {MANIFEST}, so it is no finished result of precompute. Pass the folder "
        f"that precompute was given. {DISK.describe(folder)}"
    )


def read_versioned(path: Path, folder: Path) -> dict[str, Any]:
    content = path.read_bytes()
    with blaming(folder, path):
        stored = json.loads(content)
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise BadFile(f"{path} is damaged, or was not written by precompute. Pass another folder.")
    version = stored.get("version")
    if not isinstance(version, int) or version < 1:
        raise damaged(folder, f"{path.name} has the version {version!r}")
    if version > VERSION:
        raise BadFile(
            f"{folder} has format version {version}, which is newer than the {VERSION} that this "
            "jaxbatch reads. Upgrade jaxbatch."
        )
    return stored


def damaged(folder: Path, cause: str) -> BadFile:
    return BadFile(
        f"{folder} is damaged: {cause.rstrip('.')}. Copy it again, or compute a new one."
    )


@contextlib.contextmanager
def blaming(folder: Path, file: Path | str = MANIFEST) -> Iterator[None]:
    """Around the use of what a folder holds, where any surprise means that it is damaged."""
    try:
        yield
    except FileNotFoundError as error:
        raise damaged(folder, f"{error.filename} is missing") from error
    except (LookupError, TypeError, AttributeError, StopIteration, ValueError) as error:
        cause = f"{file} is not valid ({error!r})"
        if type(error) in (ValueError, BadFile):  # It is one of ours, and begins with its cause.
            cause = str(error).split(". ")[0]
        raise damaged(folder, cause) from error


class Parts:
    """The open files of a finished folder, which have been checked against its manifest."""

    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self.folder = folder
        self.manifest = manifest
        with blaming(folder):
            structure = manifest["structure"]
            self.fields = [Field.from_json(field) for field in manifest["fields"]]
            if len(jax.tree.leaves(assemble(structure, itertools.count()))) != len(self.fields):
                raise ValueError(f"the structure in {MANIFEST} does not fit its fields")
            rows = manifest["rows"]
            if sum(manifest["parts"]) != rows:
                raise ValueError(f"the parts in {MANIFEST} do not have its {rows:,} rows")
            self.arrays = _open_parts(folder, self.fields, manifest["parts"])

    def __reduce__(self) -> tuple[Any, ...]:
        return Parts, (self.folder, self.manifest)  # A worker process opens the files for itself.

    def dataset(self) -> PyTree:
        with blaming(self.folder):
            leaves = []
            for number, field in enumerate(self.fields):
                leaves.append(_leaf(field, [part[number] for part in self.arrays]))
            return assemble(self.manifest["structure"], iter(leaves))


def _open_parts(folder: Path, fields: list[Field], sizes: list[int]) -> list[list[Arrays]]:
    """Return the arrays of each field, for each part. `sizes` has the rows of each part."""
    files = {}
    for part in range(len(sizes)):
        for number, field in enumerate(fields):
            for array in field.arrays:
                path = folder / part_name(part) / file_name(number, array)
                files[part, number, array] = LocalFile(str(path))
    listed(list(files.values()))

    parts = []
    for part, rows in enumerate(sizes):
        of_fields = []
        for number, field in enumerate(fields):
            own_files = {array: files[part, number, array] for array in field.arrays}
            of_fields.append(_open_arrays(own_files, field, rows))
        parts.append(of_fields)
    return parts


def _open_arrays(files: dict[str, LocalFile], field: Field, rows: int) -> Arrays:
    """Return a field's arrays in one part. The last offset in each is the length of the next."""
    arrays = {}
    length = rows
    for name in field.arrays[:-1]:
        offsets = _open_npy(files[name], (length + 1,), OFFSET, OFFSET)
        first, length = offsets[np.array([0, length])].tolist()
        if first:
            raise ValueError(f"the offsets in {files[name].path} do not begin at 0")
        arrays[name] = offsets
    shape = (length, *field.shape)
    arrays["values"] = _open_npy(files["values"], shape, field.stored_dtype, field.dtype)
    return arrays


def _open_npy(file: LocalFile, shape: tuple[int, ...], stored: np.dtype, dtype: np.dtype) -> Source:
    """Return a file's values as `dtype`. Its header has to name `shape` and the `stored` dtype."""
    found_shape, found_dtype, offset, is_fortran = read_header(file)
    if is_fortran:
        raise ValueError(f"{file.path} was saved again, in Fortran order")
    if found_shape != shape or found_dtype != stored:
        raise ValueError(
            f"{file.path} holds {found_dtype}{list(found_shape)} in place of {stored}{list(shape)}"
        )
    if 0 in shape:
        return Dense(np.empty(shape, dtype))
    return MappedArray(file, offset, shape, dtype)


def _leaf(field: Field, parts: list[Arrays]) -> Source:
    if field.kind == "array":
        return end_to_end([arrays["values"] for arrays in parts])
    if field.kind == "ragged":
        values = end_to_end([arrays["values"] for arrays in parts])
        return Ragged(values, _joined_offsets(parts))
    texts = []
    for arrays in parts:
        rows = Texts(arrays["values"], arrays["text_offsets"], field.kind.removeprefix("list of "))
        if "offsets" in arrays:
            rows = Texts(rows, arrays["offsets"], "list")
        texts.append(rows)
    return end_to_end(texts)


def _joined_offsets(parts: list[Arrays]) -> np.ndarray:
    lengths = np.concatenate([np.diff(arrays["offsets"][:]) for arrays in parts])
    return offsets_of(lengths)


def assemble(structure: Any, leaves: Iterator[Any]) -> PyTree:
    """Return a record or a dataset. In `structure`, `None` stands for the next of the `leaves`."""
    if structure is None:
        return next(leaves)
    kind, keys, nodes = structure
    children = [assemble(node, leaves) for node in nodes]
    if kind == "dict":
        return dict(zip(keys, children, strict=True))
    if kind == "tuple":
        return tuple(children)
    if kind == "Masked":
        return Masked(*children)
    return _named_tuple(kind, tuple(keys))(*children)


@functools.cache
def _named_tuple(name: str, fields: Sequence[str]) -> Any:
    """Return a stand-in for the user's class, which only a pickle could bring back."""
    return collections.namedtuple(name, fields)
