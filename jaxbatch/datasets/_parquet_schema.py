"""The columns that some Parquet files have together: those in them, and those of their folders."""

import re
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxbatch._sources.arrow import innermost_type, pyarrow
from jaxbatch._sources.parquet import TableFile
from jaxbatch.datasets._tables import chosen_columns

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def partitions_of(names: list[str], schemas: list[Any], given: list[str]) -> list[dict[str, Any]]:
    """Return for each file what its folders, such as `year=2024`, say, as Arrow scalars by name.

    A folder that is spelled out in one of the `given` paths gives no column.
    """
    spelled_out = set()
    for path in given:
        for folder in Path(path).absolute().parts:
            if "*" not in folder:
                spelled_out |= {folder, urllib.parse.unquote(folder)}

    texts = []
    for name, schema in zip(names, schemas, strict=True):
        own = {}
        for folder in Path(name).parts[:-1]:
            column, equals, text = folder.partition("=")
            if equals and folder not in spelled_out and column not in schema.names:
                own[column] = None if text == _HIVE_NULL else urllib.parse.unquote(text)
        texts.append(own)

    partitions: list[dict[str, Any]] = [{} for _ in names]
    for column in dict.fromkeys(column for own in texts for column in own):
        scalars = _partition_values([own.get(column) for own in texts])
        for partition, scalar in zip(partitions, scalars, strict=True):
            partition[column] = scalar
    return partitions


def column_types(
    files: list[TableFile], schemas: list[Any], columns: Sequence[str] | None
) -> dict[str, Any]:
    """Return the Arrow type of each column to take. Every file has to have it."""
    layouts = []  # These are the first file of each run of equal schemas, with its types.
    for i, file in enumerate(files):
        if i == 0 or schemas[i] != schemas[i - 1]:
            own = dict(zip(schemas[i].names, schemas[i].types, strict=True))
            own |= {name: scalar.type for name, scalar in file.partition.items()}
            layouts.append((file.name, own))

    available = [*schemas[0].names, *files[0].partition]
    names = chosen_columns(columns, available)
    if columns is None:
        names = list(dict.fromkeys(name for _, own in layouts for name in own))

    types = {}
    for name in names:
        first_file_of: dict[Any, str] = {}  # The type `None` means that a file lacks the column.
        for file_name, own in layouts:
            first_file_of.setdefault(own.get(name), file_name)
        # pandas stores an index only where it is not a plain range.
        if columns is None and None in first_file_of and _PANDAS_INDEX.fullmatch(name):
            continue
        types[name] = _common_type(name, first_file_of)
    return types


def _partition_values(texts: list[str | None]) -> Any:
    distinct = set(filter(None, texts))
    if not all(re.fullmatch(r"-?\d{1,9}", text, re.ASCII) for text in distinct):
        return pyarrow().array(texts, "string")
    values = pyarrow().array([text or None for text in texts], "string")
    if len(set(map(int, distinct))) < len(distinct):  # 007 and 7 are two values.
        return values
    return values.cast("int32")


def _common_type(name: str, first_file_of: dict[Any, str]) -> Any:
    common, *others = first_file_of
    seen = common  # This is the type in a file that the message can name.
    for other in others:
        merged = _merged(common, other)
        if merged is None:
            raise ValueError(
                f"Column {name!r} is {other or 'missing'} in {first_file_of[other]}, but "
                f"{seen or 'missing'} in {first_file_of[seen]}. Leave it out with columns=, or "
                "write the files with one schema."
            )
        if merged != common:
            seen = other
        common = merged
    return common


def _merged(one: Any, other: Any) -> Any:
    """Return the type that holds the values of both unchanged, or `None` if there is none."""
    library = pyarrow()
    if one is None or other is None:
        return None
    is_unsigned = library.uint64() in (innermost_type(one), innermost_type(other))
    plain = [_plain(one, is_unsigned), _plain(other, is_unsigned)]
    try:
        schemas = [library.schema({"column": each}) for each in plain]
        merged = library.unify_schemas(schemas, promote_options="permissive").types[0]
    except library.ArrowException:
        return None
    # pyarrow would also make floats of integers, and bytes of strings.
    items = [item for item in map(innermost_type, plain) if not library.types.is_null(item)]
    for is_of_kind in library.types.is_floating, library.types.is_large_string:
        if len(set(map(is_of_kind, items))) > 1:
            return None
    return merged


def _plain(arrow_type: Any, is_unsigned: bool) -> Any:
    """Return a type without dictionaries and views, which pyarrow does not unify.

    If `is_unsigned`, integers become uint64, which pyarrow would give up for int64.
    """
    library = pyarrow()
    types = library.types
    if types.is_dictionary(arrow_type):
        return _plain(arrow_type.value_type, is_unsigned)
    if types.is_string(arrow_type) or types.is_string_view(arrow_type):
        return library.large_string()
    if types.is_binary_view(arrow_type):
        return library.large_binary()
    if types.is_integer(arrow_type) and is_unsigned:
        return library.uint64()
    if types.is_fixed_size_list(arrow_type):
        return library.list_(_plain(arrow_type.value_type, is_unsigned), arrow_type.list_size)
    if types.is_list(arrow_type) or types.is_large_list(arrow_type):
        return library.large_list(_plain(arrow_type.value_type, is_unsigned))
    if types.is_struct(arrow_type):
        return library.struct({field.name: _plain(field.type, False) for field in arrow_type})
    return arrow_type
