"""Parquet files and folders, local or behind a URL. `_sources/parquet.py` reads their rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch._core.masked import Masked
from jaxbatch._files.file import BadFile, File
from jaxbatch._files.find import find
from jaxbatch._files.names import Format
from jaxbatch._files.paths import Paths, as_list
from jaxbatch._files.places import in_threads
from jaxbatch._reading.spec import OBJECTS
from jaxbatch._sources.arrow import kinds_of, null_error, pyarrow
from jaxbatch._sources.parquet import Column, PaddedColumn, Table, TableFile, ragged_columns
from jaxbatch._sources.uncounted_ragged import UncountedRagged
from jaxbatch.datasets._mistakes import first_bytes, refuse_other_format
from jaxbatch.datasets._parquet_schema import column_types, partitions_of
from jaxbatch.datasets._table_formats import refuse_managed_tables
from jaxbatch.datasets._tables import Nulls, checked_options

_FORMAT = Format("Parquet", r"\.parquet|\.parq|\.pq", check_folders=refuse_managed_tables)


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
    index that pandas wrote to only some files is left out. The folder of a Delta, Iceberg or Hudi
    table is refused, since its files also hold rows that have been removed.

    Files may differ in a column's type if one type holds all their values, as int64 does for int32,
    and a list for a fixed-size list. Integers beside floats are an error.

    Args:
        paths: A file, a folder, a glob, a brace range or a list of those, as paths or URLs.
            Sub-folders such as `year=2024` give a column.
        columns: The names to take; all of them by default.
        longest: By name, the length to pad lists to. It spares the pass over the column that
            finds their lengths, until something asks for those.
        nulls: The columns that may have nulls, which come as `Masked`. Elsewhere one is an error.
        filesystem: A file system of fsspec or pyarrow.
    """
    pyarrow()  # A missing extra is named now.
    given = as_list(paths)
    files = in_threads(_with_metadata, find(given, _FORMAT, filesystem))
    files = [file for file in files if file.metadata.num_rows] or files[:1]
    schemas = [file.metadata.schema.to_arrow_schema() for file in files]
    partitions = partitions_of([file.name for file in files], schemas, given)
    files = [file._replace(partition=own) for file, own in zip(files, partitions, strict=True)]
    types = column_types(files, schemas, columns)
    kinds = kinds_of(types, schemas[0].metadata)
    longest, masked = checked_options(kinds, longest, nulls)

    table = Table(files, types, kinds, masked)
    decoded_sizes = _decoded_sizes(table, masked)
    uncounted = [name for name, kind in kinds.items() if kind.is_list and name not in longest]
    ragged = ragged_columns(table, uncounted) if uncounted else {}
    leaves = {}
    for name, sizes in decoded_sizes.items():
        leaf: Any
        if name in longest:
            padded = PaddedColumn(table, name, sizes, longest[name])
            leaf = UncountedRagged(padded, padded.as_ragged)
        elif name in ragged:
            leaf = ragged[name]
        else:
            leaf = Column(table, name, sizes)
        if name in masked:
            leaf = Masked._make([leaf, Column(table, name, sizes, "valid")])
        leaves[name] = leaf
    return leaves


def _with_metadata(file: File) -> TableFile:
    try:
        with TableFile(file).opened() as opened:
            return TableFile(file, opened.metadata)
    except BadFile:
        # These may have a better name for the fault.
        first_bytes(file)
        refuse_other_format(file.name, "load_parquet")
        raise


def _decoded_sizes(table: Table, masked: list[str]) -> dict[str, np.ndarray]:
    """Return about how many bytes each column has in each row group, once it is decoded.

    It also refuses the nulls that the statistics of a row group show.
    """
    sizes = {name: np.zeros(len(table.groups), np.int64) for name in table.kinds}
    for chunk, (file, number) in enumerate(table.groups):
        group = file.metadata.row_group(number)
        for i in range(group.num_columns):
            stored = group.column(i)
            path = stored.path_in_schema
            name = path if path in sizes else path.partition(".")[0]
            if name not in sizes:
                continue
            # The statistics of a list count the empty ones as nulls.
            is_checked = name == path and name not in masked and stored.is_stats_set
            has_nulls = is_checked and stored.statistics.null_count
            if has_nulls and not file.metadata.schema.column(i).max_repetition_level:
                raise ValueError(f"{file.name} {null_error(name, f'in row group {number}')}")
            value = table.kinds[name].value
            size = stored.num_values * value.dtype.itemsize
            if value == OBJECTS:
                size = max(size, stored.total_uncompressed_size)
            sizes[name][chunk] += size
        for name in sizes.keys() & file.partition:
            sizes[name][chunk] = group.num_rows * table.kinds[name].value.nbytes
    return sizes
