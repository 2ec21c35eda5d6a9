"""Arrow's columns as NumPy, and as sources. Parquet's are decoded here too."""

from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core.arrays import as_objects, offsets_of
from jaxbatch._core.extras import is_instance, require
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.source import LeafError, Request, Source, naming
from jaxbatch._reading.spans import Spans
from jaxbatch._reading.spec import RowType, Spec
from jaxbatch._running.threads import Pending
from jaxbatch._sources.dense import Dense

OBJECTS = RowType((), np.dtype(object))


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


class Kind(NamedTuple):
    """What a column becomes: an array of `value`, or with `is_list` sequences of them."""

    value: RowType
    is_list: bool


def kind_of(arrow_type: Any) -> Kind:
    types = pyarrow().types
    if (value := _value_type(arrow_type)) is not None:
        return Kind(value, False)
    is_list = types.is_list(arrow_type) or types.is_large_list(arrow_type)
    value = _value_type(arrow_type.value_type) if is_list else None
    return Kind(value or OBJECTS, value is not None)


def is_void(arrow_type: Any) -> bool:
    """Whether it is the type that Arrow gives to nothing but nulls and empty lists."""
    while hasattr(arrow_type, "value_type"):
        arrow_type = arrow_type.value_type
    return arrow_type is not None and pyarrow().types.is_null(arrow_type)


def _value_type(arrow_type: Any) -> RowType | None:
    """For numbers, and for blocks of numbers of one shape."""
    library = pyarrow()
    types = library.types
    if types.is_dictionary(arrow_type):
        return _value_type(arrow_type.value_type)
    if any(test(arrow_type) for test in (types.is_integer, types.is_floating, types.is_boolean)):
        return RowType((), library.array([], arrow_type).to_numpy(zero_copy_only=False).dtype)
    if types.is_fixed_size_list(arrow_type) and (inner := _value_type(arrow_type.value_type)):
        return RowType((arrow_type.list_size, *inner.shape), inner.dtype)
    # Arrow's tensors, and the Array2D to Array5D of Hugging Face.
    shape = getattr(arrow_type, "shape", None)
    axes = getattr(arrow_type, "permutation", None) or []
    if shape and None not in shape and axes == sorted(axes):
        stored = arrow_type.storage_type
        while hasattr(stored, "value_type"):
            stored = stored.value_type
        return (inner := _value_type(stored)) and RowType(tuple(shape), inner.dtype)
    return None


class Decoded(NamedTuple):
    """One chunk of a column."""

    values: Any
    """NumPy, end to end if they are lists. Python objects stay in Arrow until they are read."""
    offsets: np.ndarray | None
    valid: np.ndarray | None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)


def decode(array: Any, kind: Kind, name: str, first_row: int, masked: bool) -> Decoded:
    """It copies only booleans, dictionaries and what has nulls."""
    library, valid, offsets = pyarrow(), None, None
    if library.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if array.null_count:
        valid = array.is_valid().to_numpy(zero_copy_only=False)
        if not masked:
            raise has_null(name, f"in row {first_row + valid.argmin()}")
    if kind.value == OBJECTS:
        return Decoded(array, None, valid)
    flat = array if valid is None else array.drop_null()
    if kind.is_list:
        offsets = offsets_of(array.value_lengths().fill_null(0).to_numpy())
    inner_nulls = 0
    while not library.types.is_primitive(flat.type):
        if isinstance(flat, library.ExtensionArray):
            flat = flat.storage
        else:
            is_dictionary = library.types.is_dictionary(flat.type)
            flat = flat.dictionary_decode() if is_dictionary else flat.flatten()
        inner_nulls += flat.null_count
    if inner_nulls:
        row = next(i for i, x in enumerate(array.to_pylist()) if x is not None and _holds_none(x))
        raise LeafError(
            f"has a null inside the list in row {first_row + row} of column {name!r}. Fill such "
            "values in the table, or leave the column out with columns=."
        )
    count = int(offsets[-1]) if offsets is not None else len(array) - array.null_count
    values = flat.to_numpy(zero_copy_only=False).reshape(count, *kind.value.shape)
    if valid is not None and offsets is None:
        values, present = np.zeros((len(array), *kind.value.shape), values.dtype), values
        values[valid] = present
    return Decoded(values, offsets, valid)


def has_null(name: str, where: str) -> LeafError:
    return LeafError(
        f"has a null {where} of column {name!r}. Pass nulls=[{name!r}] to from_arrow or "
        "load_parquet, to get it as a Masked; or leave it out with columns=."
    )


def objects_at(array: Any, rows: np.ndarray | slice) -> np.ndarray:
    if isinstance(rows, slice):
        values = array[rows].to_pylist()
    else:  # `take` has no kernel for the string views of polars
        values = [array[row].as_py() for row in rows.tolist()]
    return as_objects(values)


def _holds_none(value: Any) -> bool:
    return value is None or (isinstance(value, list) and any(map(_holds_none, value)))


class Objects(Source):
    """Strings, bytes, structs and whatever else in an Arrow array only `Records` can use."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def describe(self) -> Spec:
        return Spec(OBJECTS, "memory")

    def read(self, request: Request) -> np.ndarray:
        return objects_at(self._array, np.asarray(request.rows))

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        for start, count, at in spans.tolist():
            out[at : at + count] = objects_at(self._array, slice(start, start + count))
        return []


def decode_column(column: Any, name: str, masked: bool) -> tuple[list[Source], Any, Any]:
    """The values of each chunk; and of the whole, the lengths of lists and which rows are valid."""
    library = pyarrow()
    column = column.to_arrow() if is_instance(column, "polars", "Series") else column
    arrays = column.chunks if isinstance(column, library.ChunkedArray) else [column]
    arrays = [array for array in arrays if len(array)] or [library.array([], column.type)]
    kind, firsts = kind_of(column.type), offsets_of(list(map(len, arrays))).tolist()
    with naming("The table"):
        chunks = [decode(x, kind, name, firsts[i], masked) for i, x in enumerate(arrays)]
    lengths = valid = None
    if kind.is_list:
        lengths = np.concatenate([np.diff(x.offsets) for x in chunks if x.offsets is not None])
    if masked:
        valid = np.ones(firsts[-1], bool)
        for i, chunk in enumerate(chunks):
            valid[firsts[i] : firsts[i + 1]] = True if chunk.valid is None else chunk.valid
    source = Objects if kind.value == OBJECTS else Dense
    return [source(chunk.values) for chunk in chunks], lengths, valid
