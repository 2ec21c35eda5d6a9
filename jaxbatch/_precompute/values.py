"""What `f` gives, taken apart: a record into its values, and a value into a flat array."""

import array
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._sources.texts import ENCODING
from jaxbatch.datasets._precomputed import assemble

Structure: TypeAlias = Any
"""`None` for a value, and `(kind, keys, structures)` for a dict or a tuple."""

BYTE, INT = np.dtype(np.uint8), np.dtype(np.int64)
_PLAIN = {int, float, bool, str, bytes, list, np.ndarray}


class Form(NamedTuple):
    """The type of a value, apart from its length."""

    kind: str
    """`"number"`, `"str"`, `"bytes"`, or `"empty"` for a sequence that could be of any."""
    is_sequence: bool
    dtype: np.dtype = BYTE
    shape: tuple[int, ...] = ()
    """The axes after the first."""

    def __str__(self) -> str:
        if self.kind == "number":
            axes = ", ".join(["n", *map(str, self.shape)])
            return f"{self.dtype}[{axes}]" if self.is_sequence else f"one {self.dtype}"
        return (
            "an empty list" if self.kind == "empty" else "a list of " * self.is_sequence + self.kind
        )


class Value(NamedTuple):
    form: Form
    flat: np.ndarray
    """A copy of the numbers, with a first axis. For text, its bytes."""
    sizes: tuple[int, ...] = ()
    """The number of bytes in each text."""


class Unfit(Exception):
    """A value that cannot be stored. Whoever catches it knows the field and the row."""


def rows_named(rows: range) -> str:
    return f"row {rows.start}" if len(rows) == 1 else f"rows {rows.start} to {rows.stop - 1}"


def field_named(name: str) -> str:
    return f"the field {name!r}" if name else "the record"


def take_apart(record: Any, values: list[Any]) -> Structure:
    """The structure of a record. Its values are added to `values`, in the order of sorted keys."""
    if type(record) in _PLAIN or not isinstance(record, Mapping | tuple):
        values.append(record)
        return None
    if isinstance(record, tuple):
        keys = getattr(record, "_fields", ())
        kind = type(record).__name__ if keys else "tuple"
        return kind, keys, tuple([take_apart(item, values) for item in record])
    keys = tuple(sorted(record, key=_sortable))
    return "dict", keys, tuple([take_apart(record[key], values) for key in keys])


def _sortable(key: Any) -> tuple[bool, Any]:
    if not isinstance(key, str | int):
        raise TypeError(f"f gave a dict with the key {key!r}. Keys must be strings or Python ints.")
    return isinstance(key, str), key


def names_in(structure: Structure, path: tuple[str, ...] = ()) -> list[str]:
    """The name of each value, such as `"a/b"`."""
    if structure is None:
        return ["/".join(path)]
    _, keys, nodes = structure
    pairs = zip(keys or range(len(nodes)), nodes, strict=True)
    return [name for key, node in pairs for name in names_in(node, (*path, str(key)))]


def outline(structure: Structure) -> str:
    """A structure as messages show it."""
    return repr(assemble(structure, iter(lambda: ..., None))).replace("Ellipsis", "...")


def as_value(value: Any) -> Value:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return _numbers(value)
    if isinstance(value, str | bytes):
        return _texts([value], is_sequence=False)
    if isinstance(value, list):
        return _sequence(value)
    if type(value) is int:
        return Value(Form("number", False, INT), _integers([value]))
    numbers = _array(value)
    if numbers.dtype.kind in "OSUT":
        return as_value(numbers.tolist())
    return _numbers(numbers)


def _sequence(items: list[Any]) -> Value:
    if not items:
        return _numbers(np.zeros(0, INT))
    if isinstance(items[0], str | bytes):
        return _texts(items, is_sequence=True)
    if type(items[0]) is int:
        try:
            return Value(Form("number", True, INT), _integers(items))
        except TypeError:  # there are floats among them, or worse
            pass
    try:
        numbers = dtypes.to_numpy(items, "it", x64=True)
    except (TypeError, ValueError) as error:
        is_uneven = "inhomogeneous" in str(error)
        raise Unfit(
            "is a list whose entries differ in shape. Pad them, or join them and store their "
            "lengths in another field"
            if is_uneven
            else f"cannot be stored: {error}"
        ) from None
    if numbers.dtype.kind in "OSU":
        raise Unfit(
            f"is {items!r:.60}, but a list has to hold only numbers, only strings or only bytes. "
            "Give each kind of value a field of its own. For several records, yield them"
        )
    return _numbers(numbers)


def _integers(items: list[Any]) -> np.ndarray:
    """This takes half the time of `np.array`, and never makes floats of large integers."""
    try:
        return np.frombuffer(array.array("q", items), INT)
    except OverflowError:
        raise Unfit("holds an integer that int64 cannot. Give it as np.uint64 or as text") from None


def _array(value: Any) -> np.ndarray:
    if not hasattr(value, "__array__") and not isinstance(value, int | float | complex):
        if value is None:
            raise Unfit("is None. Give a number there, in a Masked; or return None to drop the row")
        fix = "np.asarray(image), str(path) or int(date.timestamp())"
        raise Unfit(
            f"is a {type(value).__name__}. Only numbers, strings, bytes, and lists or arrays of "
            "them can be stored, so convert it, as with "
            + ("list(values)" if isinstance(value, Iterable) else fix)
        )
    try:
        return dtypes.to_numpy(value, "it", x64=True)
    except (TypeError, ValueError) as error:
        raise Unfit(f"cannot be stored: {error}") from None


def _numbers(numbers: np.ndarray, *, copy: bool | None = True) -> Value:
    """They are copied unless they are our own, since `f` may fill the same buffer again."""
    if not dtypes.is_numeric(numbers.dtype):
        fix = 'as with x.astype("datetime64[s]").astype(int)' * (numbers.dtype.kind == "M")
        raise Unfit(f"has the dtype {numbers.dtype}. Convert it to numbers {fix}")
    dtype, shape = dtypes.native(numbers.dtype), numbers.shape
    kind = "empty" if shape[:1] == (0,) else "number"
    return Value(
        Form(kind, bool(shape), dtype, shape[1:]), np.array(numbers, dtype, copy=copy, ndmin=1)
    )


def _texts(texts: list[Any], *, is_sequence: bool) -> Value:
    kind = str if isinstance(texts[0], str) else bytes
    if odd := [text for text in texts if not isinstance(text, kind)]:
        raise Unfit(f"is a list of {kind.__name__} that also holds {odd[0]!r:.40}. Make them alike")
    encoded = [text.encode(*ENCODING) for text in texts] if kind is str else texts
    flat = np.frombuffer(b"".join(encoded), BYTE)
    return Value(Form(kind.__name__, is_sequence), flat, tuple(map(len, encoded)))


def at_once(column: list[Any] | np.ndarray) -> tuple[Value, list[int]] | None:
    """A whole column as one value, and the length of each entry; `None` unless they are alike.

    It is many times quicker than `as_value` of each entry, and gives the same.
    """
    if isinstance(column, np.ndarray) and dtypes.is_numeric(column.dtype):
        length, *shape = column.shape[1:] or (1,)
        form, flat, _ = _numbers(column.reshape(len(column) * length, *shape))
        return Value(form._replace(is_sequence=column.ndim > 1), flat), [length] * len(column)
    kinds = set(map(type, column))
    if kinds in ({str}, {bytes}):
        return _texts(list(column), is_sequence=False), []
    if kinds in ({int}, {float}, {bool}):
        with contextlib.suppress(Unfit):
            return at_once(_sequence(list(column)).flat)
    if kinds == {list} and {type(x[0]) for x in column if x} == {int}:
        with contextlib.suppress(TypeError, OverflowError):
            integers = array.array("q")
            for entry in column:
                integers.fromlist(entry)
            value = Value(Form("number", True, INT), np.frombuffer(integers, INT))
            return value, list(map(len, column))
    if kinds != {np.ndarray} or len({(x.dtype, x.ndim, x.shape[1:]) for x in column}) > 1:
        return None
    if not column[0].ndim or not dtypes.is_numeric(column[0].dtype):
        return None
    return _numbers(np.concatenate(column), copy=None), list(map(len, column))


def values_of(structure: Structure, fields: list[Any], rows: range) -> list[Value]:
    values = []
    for field in fields:
        try:
            values.append(as_value(field))
        except Unfit as error:
            name = field_named(names_in(structure)[len(values)])
            raise TypeError(f"For {rows_named(rows)}, {name} {str(error).rstrip('. ')}.") from None
    return values


def columns_of(batch: Any, rows: range) -> tuple[Structure, list[Any], int]:
    """A batch's structure, its columns as lists or NumPy arrays, and their length."""
    columns: list[Any] = []
    structure = take_apart(batch, columns)
    names = list(map(field_named, names_in(structure)))
    for i, column in enumerate(columns):
        try:
            columns[i] = column if isinstance(column, list) else _array(column)
            is_column = isinstance(column, list) or columns[i].ndim > 0
        except Unfit:
            is_column = False
        if not is_column:
            raise TypeError(
                f"For {rows_named(rows)}, {names[i]} is {column!r:.60}. With batch_size, f returns "
                "columns: arrays or lists, with an entry for each row."
            )
    if len(lengths := {len(column): name for name, column in zip(names, columns, strict=True)}) > 1:
        found = " and ".join(f"{name} has {length}" for length, name in lengths.items())
        raise ValueError(f"For {rows_named(rows)}, the columns differ in length: {found} rows.")
    return structure, columns, next(iter(lengths), 1)


def records_in(
    structure: Structure, columns: list[Any], rows: range
) -> Iterator[tuple[Any, range]]:
    """Each record of a batch, with its row. That is known if the batch has as many as it got."""
    is_in_step = not columns or len(columns[0]) == len(rows)
    for i, fields in enumerate(zip(*columns, strict=True)):
        yield assemble(structure, iter(fields)), rows[i : i + 1] if is_in_step else rows
