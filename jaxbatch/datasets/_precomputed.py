"""The folder that `precompute` writes. `docs/limits.md` describes its format."""

import collections
import contextlib
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree, offsets_of
from jaxbatch._core.masked import Masked
from jaxbatch._files.file import BadFile
from jaxbatch._files.local import LocalFile
from jaxbatch._files.paths import PathLike, local_folder
from jaxbatch._reading.source import Source
from jaxbatch._sources.dense import Dense
from jaxbatch._sources.mapped import MappedArray
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.texts import Texts
from jaxbatch._sources.view import end_to_end
from jaxbatch.datasets._files import describe_folder
from jaxbatch.datasets._npy import read_header

FORMAT, VERSION = "jaxbatch.precompute", 1
MANIFEST, UNFINISHED = "manifest.json", "unfinished"
OFFSET = np.dtype(np.int64)


def load_precomputed(folder: PathLike) -> PyTree:
    """The dataset in a folder that `precompute` has finished, wherever it lies now.

    It needs neither the function nor its input, and so cannot tell whether the results are stale.
    The values stay on disk; only the lengths of sequences are read.
    """
    folder = local_folder("folder", folder)
    manifest = read_manifest(folder)
    with blaming(folder):
        return assemble(manifest["structure"], iter(open_fields(folder, manifest)))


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
        return self.dtype if is_numpys_own(self.dtype) else np.dtype(f"u{self.dtype.itemsize}")

    @property
    def arrays(self) -> list[str]:
        """The arrays that hold it. Each one before the values has offsets into the next."""
        has_sequences = self.kind == "ragged" or self.kind.startswith("list")
        is_text = self.kind.endswith(("str", "bytes"))
        return ["offsets"] * has_sequences + ["text_offsets"] * is_text + ["values"]

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"dtype": self.dtype.name}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Field":
        name, kind, dtype, shape = (stored[key] for key in cls._fields)
        kinds = "array", "ragged", "str", "bytes", "list of str", "list of bytes"
        if kind not in kinds or not dtypes.is_numeric(np.dtype(dtype)):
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
        f"that precompute was given. {describe_folder(folder)}"
    )


def read_versioned(path: Path, folder: Path) -> dict[str, Any]:
    content = path.read_bytes()
    with blaming(folder, path):
        stored = json.loads(content)
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise BadFile(f"{path} is damaged, or was not written by precompute. Pass another folder.")
    if (version := stored.get("version")) != VERSION:
        if isinstance(version, int) and version > VERSION:
            raise BadFile(
                f"{folder} has format version {version}, which is newer than the {VERSION} that "
                "this jaxbatch reads. Upgrade jaxbatch."
            )
        raise damaged(folder, f"{path.name} has the version {version!r}")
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
        is_plain = type(error) in (ValueError, BadFile)
        cause = str(error).split(". ")[0] if is_plain else f"{file} is not valid ({error!r})"
        raise damaged(folder, cause) from error


def open_fields(folder: Path, manifest: dict[str, Any]) -> list[Source]:
    parts, leaves = manifest["parts"], list[Source]()
    if len(jax.tree.leaves(assemble(manifest["structure"], itertools.count()))) != len(
        manifest["fields"]
    ):
        raise ValueError(f"the structure in {MANIFEST} does not fit its fields")
    if sum(parts) != manifest["rows"]:
        raise ValueError(f"the parts in {MANIFEST} do not have its {manifest['rows']:,} rows")
    for number, field in enumerate(map(Field.from_json, manifest["fields"])):
        opened = [_open(folder / part_name(i), number, field, n) for i, n in enumerate(parts)]
        if field.kind == "ragged":
            offsets = offsets_of(np.concatenate([np.diff(x["offsets"][:]) for x in opened]))
            leaves.append(Ragged(end_to_end([x["values"] for x in opened]), offsets))
        else:
            leaves.append(end_to_end([_rows(field, arrays) for arrays in opened]))
    return leaves


def _open(part: Path, number: int, field: Field, rows: int) -> dict[str, Source]:
    """A field's arrays in one part. Each is held against the length that the one before implies."""
    arrays = dict[str, Source]()
    for name in field.arrays:
        file, is_values = LocalFile(str(part / file_name(number, name))), name == "values"
        shape, dtype, offset, is_fortran = read_header(file)
        if is_fortran:
            raise ValueError(f"{file.name} was saved again, in Fortran order")
        wanted = ((rows, *field.shape), field.stored_dtype) if is_values else ((rows + 1,), OFFSET)
        if (shape, dtype) != wanted:
            raise ValueError(
                f"{file.name} holds {dtype}{list(shape)} in place of {wanted[1]}{list(wanted[0])}"
            )
        dtype = field.dtype if is_values else OFFSET
        is_empty = 0 in shape
        array = (
            Dense(np.empty(shape, dtype)) if is_empty else MappedArray(file, offset, shape, dtype)
        )
        if not is_values:
            first, rows = array[np.array([0, rows])].tolist()
            if first:
                raise ValueError(f"the offsets in {file.name} do not begin at 0")
        arrays[name] = array
    return arrays


def _rows(field: Field, arrays: dict[str, Source]) -> Source:
    if field.kind == "array":
        return arrays["values"]
    texts = Texts(arrays["values"], arrays["text_offsets"], field.kind.removeprefix("list of "))
    return Texts(texts, arrays["offsets"], "list") if "offsets" in arrays else texts


def assemble(structure: Any, leaves: Iterator[Any]) -> PyTree:
    """A record or a dataset. In `structure`, a leaf is `None` and a node `(kind, keys, nodes)`."""
    if structure is None:
        return next(leaves)
    kind, keys, nodes = structure
    children = [assemble(node, leaves) for node in nodes]
    if kind == "dict":
        return dict(zip(keys, children, strict=True))
    if kind == "tuple":
        return tuple(children)
    return (Masked if kind == "Masked" else _named_tuple(kind, tuple(keys)))(*children)


@functools.cache
def _named_tuple(name: str, fields: Sequence[str]) -> Any:
    """A stand-in for the user's class, which only a pickle could bring back."""
    return collections.namedtuple(name, fields)
