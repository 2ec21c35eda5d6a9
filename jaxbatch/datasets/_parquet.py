"""Parquet files and folders, local or behind a URL."""

import contextlib
import os
import re
import urllib.parse
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch._core.extras import is_instance, require
from jaxbatch._core.masked import Masked
from jaxbatch._running.threads import ThreadPool, result_of
from jaxbatch._sources.interface import READS_IN_FLIGHT
from jaxbatch._sources.sequences.deferred import Deferred
from jaxbatch._sources.stores.arrow import OBJECTS, Kind, has_null, kind_of, pyarrow
from jaxbatch._sources.tables.parquet import Column, PaddedColumn, Table, TableFile, counted
from jaxbatch.datasets._files import first_bytes
from jaxbatch.datasets._paths import Paths, as_list, expand, is_data
from jaxbatch.datasets._tables import Nulls, checked_options, chosen_columns

_SUFFIXES = ".parquet", ".parq", ".pq"
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def load_parquet(
    paths: Paths,
    columns: Sequence[str] | None = None,
    *,
    longest: Mapping[str, int] | None = None,
    nulls: Nulls = "raise",
    filesystem: Any = None,
) -> dict[str, Any]:
    """The columns of Parquet files as a lazy dataset, of the kinds that `from_arrow` gives.

    Only the columns in use are read, a row group at a time, so shuffle it with `Chunks`. It needs
    the `parquet` extra.

    Args:
        paths: A file, a folder, a glob or a list of those, as paths or as URLs that fsspec knows. A
            list keeps its order, and the others are sorted by name. In a folder, names that begin
            with `_` or `.` are skipped, and sub-folders such as `year=2024` give a column.
        columns: The names to take; all of them by default.
        longest: By name, the length to pad lists to. It spares the pass over the column that
            finds their lengths, until something asks for those.
        nulls: The columns that may have nulls, which come as `Masked`. Elsewhere one is an error.
        filesystem: A file system of fsspec or pyarrow, which also decides about retries.
    """
    library, given = pyarrow(), as_list(paths)
    with contextlib.closing(ThreadPool(READS_IN_FLIGHT)) as pool:
        footers = [pool.submit(_with_metadata, file) for file in _find(given, filesystem)]
        files = list(map(result_of, footers))
    files = [file for file in files if file.metadata.num_rows] or files[:1]
    stored = [file.metadata.schema.to_arrow_schema() for file in files]
    files, schemas = _with_partitions(files, stored, given), []
    for file, schema in zip(files, stored, strict=True):
        schemas.append(library.schema([*schema, *((n, x.type) for n, x in file.partition.items())]))
    names = chosen_columns(columns, schemas[0].names)
    for file, schema in zip(files[1:], schemas[1:], strict=True):
        if not schema.equals(schemas[0]):
            compared = columns or [*names, *schema.names]
            _require_alike(file.path, schema, files[0].path, schemas[0], compared)
    kinds = {name: kind_of(schemas[0].field(name).type) for name in names}
    longest, masked = checked_options(kinds, longest, nulls)

    table, leaves = Table(files, kinds, masked), {}
    decoded_sizes = _decoded_sizes(table, masked)
    lists = [name for name, kind in kinds.items() if kind.is_list and name not in longest]
    ragged = counted(table, lists) if lists else {}
    for name, sizes in decoded_sizes.items():
        if name in longest:
            padded = PaddedColumn(table, name, sizes, longest[name])
            leaf: Any = Deferred(padded, padded.count)
        else:
            leaf = ragged[name] if name in ragged else Column(table, name, sizes)
        if name in masked:
            leaf = Masked._make([leaf, Column(table, name, sizes, "valid")])
        leaves[name] = leaf
    return leaves


def _find(paths: list[str], filesystem: Any) -> list[TableFile]:
    files = []
    for path in paths:
        if filesystem is None and "://" not in path:
            found = [TableFile(x, os.path.getsize(x), None) for x in expand(path, _SUFFIXES)]
        else:
            found = _find_remote(path, filesystem)
        shared = len(os.path.commonpath([found[0].path, found[-1].path]))
        words = {word for file in found for word in re.findall(r"[a-z]+", file.path[shared:])}
        if len(found) > 1 and "train" in words and (held := words & {"test", "validation"}):
            warnings.warn(
                f"{path} has files of both train and {min(held)}, which become one dataset. Pass a "
                'glob for one, such as "folder/**/train-*.parquet".',
                stacklevel=3,
            )
        files += found
    return files


def _find_remote(url: str, filesystem: Any) -> list[TableFile]:
    fsspec = require("fsspec", "Reading from a URL or a file system", "parquet")
    path = url
    if filesystem is None:
        filesystem, path = fsspec.url_to_fs(url)
    elif is_instance(filesystem, "pyarrow.fs", "FileSystem"):
        wrappers = require("fsspec.implementations.arrow", "filesystem=", "parquet")
        filesystem = wrappers.ArrowFSWrapper(filesystem)
    has_suffix = path.partition("?")[0].lower().endswith(_SUFFIXES)
    if "*" in path:
        found = filesystem.glob(path, detail=True)
        names = [name for name in found if not name.rpartition("/")[2].startswith(("_", "."))]
    elif has_suffix and (info := filesystem.info(path))["type"] == "file":
        found, names = {path: info}, [path]
    else:
        root = filesystem._strip_protocol(path).rstrip("/")
        found = filesystem.find(path, detail=True)
        names = [x for x in found if x == root or is_data(x[len(root) + 1 :], _SUFFIXES)]
    names = sorted(name for name in names if found[name]["type"] == "file")
    files = [TableFile(name, found[name].get("size"), filesystem) for name in names]
    if not files:
        raise FileNotFoundError(f"{url} matches no Parquet file. Check the URL, or list the files.")
    return files


def _with_metadata(file: TableFile) -> TableFile:
    if file.filesystem is None:
        first_bytes(Path(file.path))
    elif file.size is None:  # as in the listing of a web server
        file = file._replace(size=file.filesystem.size(file.path))
    with file.opened() as opened:
        return file._replace(metadata=opened.metadata)


def _with_partitions(files: list[TableFile], schemas: Any, given: list[str]) -> list[TableFile]:
    """Folders such as `year=2024`, below those that were given, are columns."""
    above = {name for path in given for name in Path(path).absolute().parts if "*" not in name}
    texts = []
    for file, schema in zip(files, schemas, strict=True):
        pairs = (x.split("=", 1) for x in Path(file.path).parts[:-1] if "=" in x and x not in above)
        texts.append({x: urllib.parse.unquote(text) for x, text in pairs if x not in schema.names})
    partitions: list[dict[str, Any]] = [{} for _ in files]
    for name in dict.fromkeys(name for each in texts for name in each):
        values = [None if each.get(name) == _HIVE_NULL else each.get(name) for each in texts]
        column = pyarrow().array(values, "string")
        if all(re.fullmatch(r"-?\d{1,9}", text, re.ASCII) for text in filter(None, values)):
            column = column.cast("int32")
        for partition, scalar in zip(partitions, column, strict=True):
            partition[name] = scalar
    return [file._replace(partition=each) for file, each in zip(files, partitions, strict=True)]


def _require_alike(
    path: str, schema: Any, first_path: str, first: Any, names: Sequence[str]
) -> None:
    def describe(schema: Any, name: str) -> tuple[Kind | str | None, str]:
        if name not in schema.names:
            return None, "missing"
        arrow_type = schema.field(name).type
        plain = arrow_type.value_type if pyarrow().types.is_dictionary(arrow_type) else arrow_type
        spelled = re.sub(r"large_|_view|(item|element): | not null", "", str(plain))
        return spelled if (kind := kind_of(plain)).value == OBJECTS else kind, str(arrow_type)

    for name in names:
        (ours, here), (theirs, there) = describe(schema, name), describe(first, name)
        if ours != theirs:
            raise ValueError(
                f"Column {name!r} is {here} in {path}, but {there} in {first_path}. Leave it out "
                "with columns=, or write the files with one schema."
            )


def _decoded_sizes(table: Table, masked: list[str]) -> dict[str, np.ndarray]:
    """About how many bytes each row group has in each column. It refuses the nulls on record."""
    sizes = {name: np.zeros(len(table.groups), np.int64) for name in table.kinds}
    value_bytes = {name: kind.value.dtype.itemsize for name, kind in table.kinds.items()}
    for chunk, (file, number) in enumerate(table.groups):
        group = file.metadata.row_group(number)
        for stored in map(group.column, range(group.num_columns)):
            path = stored.path_in_schema
            if (name := path if path in sizes else path.partition(".")[0]) not in sizes:
                continue
            is_plain = name == path and name not in masked
            if is_plain and stored.is_stats_set and stored.statistics.null_count:
                raise ValueError(f"{file.path} {has_null(name, f'in row group {number}')}")
            sizes[name][chunk] += max(
                stored.total_uncompressed_size * (table.kinds[name].value == OBJECTS),
                stored.num_values * value_bytes[name],
            )
        for name in set(file.partition) & set(sizes):
            sizes[name][chunk] = group.num_rows * table.kinds[name].value.nbytes
    return sizes
