"""Parquet files and folders, local or behind a URL."""

import re
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxbatch._core.masked import Masked
from jaxbatch._files.file import BadFile, File
from jaxbatch._files.find import Wanted, find
from jaxbatch._files.paths import Paths, as_list
from jaxbatch._files.places import in_threads
from jaxbatch._reading.spec import OBJECTS
from jaxbatch._sources.arrow import Kind, is_void, kind_of, null_error, pyarrow
from jaxbatch._sources.parquet import Column, PaddedColumn, Table, TableFile, ragged_columns
from jaxbatch._sources.uncounted_ragged import UncountedRagged
from jaxbatch.datasets._files import first_bytes, refuse_other_format
from jaxbatch.datasets._tables import Nulls, checked_options, chosen_columns

# Hive names its files like `000000_0`, and pandas' manual like `df.parquet.gzip`.
_DOUBTFUL = r"\.parquet\.(?!crc)\w+$|^(?!\w*sums?$)[^.]*\d[^.]*$"  # but not `SHA256SUMS`
_WANTED = Wanted("Parquet", r"\.(parquet|parq|pq)$", _DOUBTFUL)
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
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

    A folder such as `year=2024` gives a column. It holds integers, unless some value is not one or
    two spell the same number, as `007` and `7` do. Among integers, an empty value is a null. An
    index that pandas wrote to only some files is left out, and a Delta table is refused.

    Args:
        paths: A file, a folder, a glob, a brace range or a list of those, as paths or URLs.
            Sub-folders such as `year=2024` give a column.
        columns: The names to take; all of them by default.
        longest: By name, the length to pad lists to. It spares the pass over the column that
            finds their lengths, until something asks for those.
        nulls: The columns that may have nulls, which come as `Masked`. Elsewhere one is an error.
        filesystem: A file system of fsspec or pyarrow.
    """
    library, given = pyarrow(), as_list(paths)
    files = in_threads(_with_metadata, find(given, _WANTED, filesystem))
    files = [file for file in files if file.metadata.num_rows] or files[:1]
    stored = [file.metadata.schema.to_arrow_schema() for file in files]
    files, schemas = _with_partitions(files, stored, given), []
    for file, schema in zip(files, stored, strict=True):
        schemas.append(library.schema([*schema, *((n, x.type) for n, x in file.partition.items())]))
    types = _shared_columns(files, schemas, columns)
    kinds = {name: kind_of(arrow_type) for name, arrow_type in types.items()}
    longest, masked = checked_options(kinds, longest, nulls)

    table, leaves = Table(files, types, kinds, masked), {}
    decoded_sizes = _decoded_sizes(table, masked)
    lists = [name for name, kind in kinds.items() if kind.is_list and name not in longest]
    ragged = ragged_columns(table, lists) if lists else {}
    for name, sizes in decoded_sizes.items():
        if name in longest:
            padded = PaddedColumn(table, name, sizes, longest[name])
            leaf: Any = UncountedRagged(padded, padded.as_ragged)
        else:
            leaf = ragged[name] if name in ragged else Column(table, name, sizes)
        if name in masked:
            leaf = Masked._make([leaf, Column(table, name, sizes, "valid")])
        leaves[name] = leaf
    return leaves


def _with_metadata(file: File) -> TableFile:
    try:
        with TableFile(file).opened() as opened:
            return TableFile(file, opened.metadata)
    except BadFile:
        first_bytes(file)  # which may have a better name for it
        refuse_other_format(file.name, "load_parquet")
        raise


def _with_partitions(files: list[TableFile], schemas: Any, given: list[str]) -> list[TableFile]:
    """Folders such as `year=2024`, below those that were given, are columns."""
    parts = (name for path in given for name in Path(path).absolute().parts if "*" not in name)
    above = {spelled for name in parts for spelled in (name, urllib.parse.unquote(name))}
    texts = []
    for file, schema in zip(files, schemas, strict=True):
        pairs = (x.split("=", 1) for x in Path(file.name).parts[:-1] if "=" in x and x not in above)
        texts.append({x: urllib.parse.unquote(text) for x, text in pairs if x not in schema.names})
    partitions: list[dict[str, Any]] = [{} for _ in files]
    for name in dict.fromkeys(name for each in texts for name in each):
        values = [None if each.get(name) == _HIVE_NULL else each.get(name) for each in texts]
        distinct, column = set(filter(None, values)), pyarrow().array(values, "string")
        if all(re.fullmatch(r"-?\d{1,9}", text, re.ASCII) for text in distinct):
            column = pyarrow().array([text or None for text in values], "string")
            if len(set(map(int, distinct))) == len(distinct):  # 007 and 7 are two values
                column = column.cast("int32")
        for partition, scalar in zip(partitions, column, strict=True):
            partition[name] = scalar
    return [file._replace(partition=each) for file, each in zip(files, partitions, strict=True)]


def _shared_columns(
    files: list[TableFile], schemas: list[Any], columns: Sequence[str] | None
) -> dict[str, Any]:
    """The type of each column to take, which all the files have to agree on."""
    distinct = [(files[0], schemas[0])]
    distinct += [pair for pair in zip(files, schemas, strict=True) if pair[1] != schemas[0]]
    names = chosen_columns(columns, schemas[0].names)
    types = {}
    for name in names if columns else dict.fromkeys(x for _, s in distinct for x in s.names):
        found = [(x.name, s.field(name).type if name in s.names else None) for x, s in distinct]
        if not columns and _PANDAS_INDEX.fullmatch(name) and any(x is None for _, x in found):
            continue  # pandas stores an index only where it is not a plain range
        # A file in which a column has no value cannot tell its type.
        (first_path, first), *others = [x for x in found if not is_void(x[1])] or found[:1]
        others += [x for x in found if first is None and is_void(x[1])]
        for path, other in others:
            if _comparable(other) != _comparable(first):
                raise ValueError(
                    f"Column {name!r} is {other or 'missing'} in {path}, but {first or 'missing'} "
                    f"in {first_path}. Leave it out with columns=, or write the files with one "
                    "schema."
                )
        types[name] = first
    return types


def _comparable(arrow_type: Any) -> Kind | str | None:
    if arrow_type is None:
        return None
    plain = arrow_type.value_type if pyarrow().types.is_dictionary(arrow_type) else arrow_type
    spelled = re.sub(r"large_|_view|(item|element): | not null", "", str(plain))
    return spelled if (kind := kind_of(plain)).value == OBJECTS else kind


def _decoded_sizes(table: Table, masked: list[str]) -> dict[str, np.ndarray]:
    """About how many bytes each row group has in each column. It refuses the nulls on record."""
    sizes = {name: np.zeros(len(table.groups), np.int64) for name in table.kinds}
    value_bytes = {name: kind.value.dtype.itemsize for name, kind in table.kinds.items()}
    for chunk, (file, number) in enumerate(table.groups):
        group = file.metadata.row_group(number)
        for i, stored in enumerate(map(group.column, range(group.num_columns))):
            path = stored.path_in_schema
            if (name := path if path in sizes else path.partition(".")[0]) not in sizes:
                continue
            # The statistics of a list count the empty ones as nulls.
            is_plain = name == path and name not in masked
            has_nulls = is_plain and stored.is_stats_set and stored.statistics.null_count
            if has_nulls and not file.metadata.schema.column(i).max_repetition_level:
                raise ValueError(f"{file.name} {null_error(name, f'in row group {number}')}")
            sizes[name][chunk] += max(
                stored.total_uncompressed_size * (table.kinds[name].value == OBJECTS),
                stored.num_values * value_bytes[name],
            )
        for name in set(file.partition) & set(sizes):
            sizes[name][chunk] = group.num_rows * table.kinds[name].value.nbytes
    return sizes
