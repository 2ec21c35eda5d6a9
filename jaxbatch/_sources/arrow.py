"""Arrow's columns as NumPy. Tables in memory and Parquet's row groups are both decoded here.

A column of numbers becomes an array, and a column of lists of numbers becomes their values end to
end, with offsets. Anything else stays in Arrow until a row is read, and then gives Python objects.
"""

import json
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core.arrays import as_objects, offsets_of
from jaxbatch._core.extras import is_instance, require
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.source import LeafError, Request, Source, naming
from jaxbatch._reading.spans import Spans
from jaxbatch._reading.spec import OBJECTS, RowType, Spec
from jaxbatch._running.threads import Pending
from jaxbatch._sources.dense import Dense


class ArrowObjects(Source):
    """An Arrow array of strings, bytes, structs or whatever else no device can hold."""

    def __init__(self, array: Any, has_json: bool) -> None:
        self._array = array
        self._has_json = has_json

    def __len__(self) -> int:
        return len(self._array)

    def describe(self) -> Spec:
        return Spec(OBJECTS, "memory")

    def read(self, request: Request) -> np.ndarray:
        return objects_at(self._array, np.asarray(request.rows), self._has_json)

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        for start, count, at in spans.tolist():
            rows = slice(start, start + count)
            out[at : at + count] = objects_at(self._array, rows, self._has_json)
        return []


def objects_at(array: Any, rows: np.ndarray | slice, has_json: bool) -> np.ndarray:
    """Return some rows of an Arrow array as Python objects."""
    if isinstance(rows, slice):
        objects = array[rows].to_pylist()
    else:
        # Arrow's own `take` has no kernel for the string views of polars.
        objects = [array[row].as_py() for row in rows.tolist()]
    if has_json:
        objects = [_with_json_parsed(each, array.type) for each in objects]
    if array.null_count:
        make_blank = _blank_type(array.type)
        objects = [make_blank() if each is None else each for each in objects]
    return as_objects(objects)


def _blank_type(arrow_type: Any) -> type:
    """Return the type whose empty value stands under a null's false mask, as 0 does for numbers."""
    name = str(arrow_type)
    if name in ("string", "large_string", "string_view"):
        return str
    if name in ("binary", "large_binary", "binary_view"):
        return bytes
    if name.startswith(("list<", "large_list<")):
        return list
    return type(None)


def _with_json_parsed(value: Any, arrow_type: Any) -> Any:
    if value is None:
        return None
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _with_json_parsed(value[key], arrow_type.field(key).type) for key in value}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_with_json_parsed(item, arrow_type.value_type) for item in value]
    return value


def pyarrow() -> Any:
    return require("pyarrow", "Reading Arrow, polars or Parquet", "parquet")


def is_column(leaf: Any) -> bool:
    is_arrow = is_instance(leaf, "pyarrow", "Array", "ChunkedArray")
    return is_arrow or is_instance(leaf, "polars", "Series")


def is_table(leaf: Any) -> bool:
    return (
        is_instance(leaf, "pyarrow", "Table", "RecordBatch")
        or is_instance(leaf, "polars", "DataFrame")
        or is_instance(leaf, "datasets", "Dataset")
    )


# Types


class Kind(NamedTuple):
    """What a column becomes. Each row is one `value`, or with `is_list` a sequence of them."""

    value: RowType
    is_list: bool
    has_json: bool = False
    """Whether it has strings of JSON, at any depth, that stand for their values."""


def kinds_of(types: dict[str, Any], metadata: dict[bytes, bytes] | None) -> dict[str, Kind]:
    """Return the kind of each column of a table. Hugging Face's features are in its `metadata`."""
    described = json.loads((metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    kinds = {}
    for name, arrow_type in types.items():
        # The feature `Json(decode=False)` has one more entry, and stays a string.
        has_json = json.dumps({"_type": "Json"}) in json.dumps(features.get(name))
        kinds[name] = kind_of(arrow_type)._replace(has_json=has_json)
    return kinds


def kind_of(arrow_type: Any) -> Kind:
    types = pyarrow().types
    value = _numbers_type(arrow_type)
    if value is not None:
        return Kind(value, is_list=False)
    if types.is_list(arrow_type) or types.is_large_list(arrow_type):
        value = _numbers_type(arrow_type.value_type)
        if value is not None:
            return Kind(value, is_list=True)
    return Kind(OBJECTS, is_list=False)


def is_void(arrow_type: Any) -> bool:
    """Return whether it is the type that Arrow gives to nothing but nulls and empty lists."""
    return pyarrow().types.is_null(innermost_type(arrow_type))


def _numbers_type(arrow_type: Any) -> RowType | None:
    """Return the type of a number, or of a block of numbers of a fixed shape; or else `None`."""
    types = pyarrow().types
    if types.is_dictionary(arrow_type):
        return _numbers_type(arrow_type.value_type)
    if any(test(arrow_type) for test in (types.is_integer, types.is_floating, types.is_boolean)):
        empty = pyarrow().array([], arrow_type)
        return RowType((), empty.to_numpy(zero_copy_only=False).dtype)
    if types.is_fixed_size_list(arrow_type):
        item = _numbers_type(arrow_type.value_type)
        return None if item is None else item.repeated(arrow_type.list_size)

    # Arrow's tensors have a shape, and so do the Array2D to Array5D of Hugging Face.
    shape = getattr(arrow_type, "shape", None)
    axes = getattr(arrow_type, "permutation", None) or []
    if not shape or None in shape or axes != sorted(axes):
        return None
    item = _numbers_type(innermost_type(arrow_type.storage_type))
    return None if item is None else RowType(tuple(shape), item.dtype)


def innermost_type(arrow_type: Any) -> Any:
    """Return the type of the values inside any lists and dictionaries."""
    while hasattr(arrow_type, "value_type"):
        arrow_type = arrow_type.value_type
    return arrow_type


# Decoding


class Decoded(NamedTuple):
    """One chunk of a column."""

    values: Any
    """A NumPy array, in which lists lie end to end. For Python objects it is still Arrow's."""
    offsets: np.ndarray | None
    """Where each row begins in `values`, if the rows are lists."""
    valid: np.ndarray | None
    """Which rows are not null, if any is."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)


def decode(array: Any, kind: Kind, name: str, first_row: int, allows_nulls: bool) -> Decoded:
    """Decode one chunk of the column `name`. Only booleans, dictionaries and nulls need a copy."""
    if pyarrow().types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    valid = None
    if array.null_count:
        valid = array.is_valid().to_numpy(zero_copy_only=False)
        if not allows_nulls:
            raise null_error(name, f"in row {first_row + valid.argmin()}")
    if kind.value == OBJECTS:
        return Decoded(array, None, valid)

    numbers = _flat_numbers(array, name, first_row)
    if kind.is_list:
        offsets = offsets_of(array.value_lengths().fill_null(0).to_numpy())
        return Decoded(numbers.reshape(offsets[-1], *kind.value.shape), offsets, valid)
    present = numbers.reshape(len(array) - array.null_count, *kind.value.shape)
    if valid is None:
        return Decoded(present, None, None)
    values = np.zeros((len(array), *kind.value.shape), present.dtype)
    values[valid] = present
    return Decoded(values, None, valid)


def decode_column(
    column: Any, name: str, allows_nulls: bool, kind: Kind | None = None
) -> tuple[list[Source], np.ndarray | None, np.ndarray | None]:
    """Decode a whole column of Arrow or polars. By default its `kind` follows from its type.

    Returns:
        A source for the values of each of its chunks; the length of each row, if they are lists;
        and which rows are not null, if it `allows_nulls`.
    """
    if is_instance(column, "polars", "Series"):
        column = column.to_arrow()
    arrays = column.chunks if isinstance(column, pyarrow().ChunkedArray) else [column]
    arrays = [array for array in arrays if len(array)] or [pyarrow().array([], column.type)]
    kind = kind or kind_of(column.type)

    sources: list[Source] = []
    lengths = []
    valid = np.ones(len(column), bool) if allows_nulls else None
    first_row = 0
    for array in arrays:
        with naming("The table"):
            chunk = decode(array, kind, name, first_row, allows_nulls)
        if kind.value == OBJECTS:
            sources.append(ArrowObjects(chunk.values, kind.has_json))
        else:
            sources.append(Dense(chunk.values))
        if chunk.offsets is not None:
            lengths.append(np.diff(chunk.offsets))
        if valid is not None and chunk.valid is not None:
            valid[first_row : first_row + len(array)] = chunk.valid
        first_row += len(array)
    return sources, np.concatenate(lengths) if kind.is_list else None, valid


def null_error(name: str, where: str) -> LeafError:
    return LeafError(
        f"has a null {where} of column {name!r}. Pass nulls=[{name!r}] to from_arrow or "
        "load_parquet, to get it as a Masked; or leave it out with columns=."
    )


def too_long_error(name: str, row: Any, length: Any, limit: int) -> LeafError:
    return LeafError(
        f"has a list of {length} in row {row} of column {name!r}, more than the {limit} that it is "
        "padded to. Raise longest=, or leave that out and call the column's truncate."
    )


def _flat_numbers(array: Any, name: str, first_row: int) -> np.ndarray:
    """Return all the numbers in the rows that are not null, as one vector."""
    library = pyarrow()
    flat = array.drop_null() if array.null_count else array
    inner_nulls = 0
    while not library.types.is_primitive(flat.type):
        if isinstance(flat, library.ExtensionArray):
            flat = flat.storage
        elif library.types.is_dictionary(flat.type):
            flat = flat.dictionary_decode()
        else:
            flat = flat.flatten()
        inner_nulls += flat.null_count
    if inner_nulls:
        is_at_fault = [row is not None and _holds_none(row) for row in array.to_pylist()]
        raise LeafError(
            f"has a null inside the list in row {first_row + is_at_fault.index(True)} of column "
            f"{name!r}. Fill such values in the table, or leave the column out with columns=."
        )
    return flat.to_numpy(zero_copy_only=False)


def _holds_none(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_holds_none, value))
    return value is None
