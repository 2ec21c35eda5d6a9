"""Turns one value of `f`, or a whole column of a batch, into a flat array and its `Form`.

The collator cannot do this, since it makes rows of one shape and forgets the type that each had.
Here lengths may differ without notice, and a field's dtype follows from all the forms in it.
"""

import array
import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._precompute.schema import (
    BYTE,
    Form,
    Structure,
    field_named,
    names_in,
    rows_named,
    take_apart,
)
from jaxbatch._sources.texts import ENCODING

_INT = np.dtype(np.int64)
_ONE_INT = Form("number", False, _INT)
_INTS = Form("number", True, _INT)


class Value(NamedTuple):
    form: Form
    flat: np.ndarray
    """A copy of the numbers, with a first axis. For text, it is the bytes."""
    sizes: tuple[int, ...] = ()
    """The number of bytes in each text."""


class Unfit(Exception):
    """A value cannot be stored. Whoever catches this knows the field and the row."""


# One value


def as_value(value: Any) -> Value:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return _numbers(value)
    if isinstance(value, str | bytes):
        return _texts([value], is_sequence=False)
    if isinstance(value, list):
        return _sequence(value)
    if type(value) is int:
        return _integers([value], _ONE_INT)
    numbers = _as_array(value)
    if numbers.dtype.kind in "OSUT":
        return as_value(numbers.tolist())
    return _numbers(numbers)


def _sequence(items: list[Any]) -> Value:
    if not items:
        return _numbers(np.zeros(0, _INT))
    if isinstance(items[0], str | bytes):
        return _texts(items, is_sequence=True)
    if type(items[0]) is int:
        try:
            return _integers(items, _INTS)
        except TypeError:  # Not all of them are integers.
            pass
    try:
        numbers = dtypes.to_numpy(items, "it", x64=True)
    except (TypeError, ValueError) as error:
        if "inhomogeneous" in str(error):
            raise Unfit(
                "is a list whose entries differ in shape. Pad them, or join them and store their "
                "lengths in another field"
            ) from None
        raise Unfit(f"cannot be stored: {error}") from None
    if numbers.dtype.kind in "OSU":
        raise Unfit(
            f"is {items!r:.60}, but a list has to hold only numbers, only strings or only bytes. "
            "Give each kind of value a field of its own. For several records, yield them"
        )
    return _numbers(numbers)


def _integers(items: list[Any], form: Form) -> Value:
    """This takes half the time of `np.array`, and never makes floats of large integers."""
    try:
        return Value(form, np.frombuffer(array.array("q", items), _INT))
    except OverflowError:
        pass
    try:
        flat = np.frombuffer(array.array("Q", items), np.uint64)
    except OverflowError:
        raise Unfit("holds integers that fit neither int64 nor uint64. Give them as text") from None
    return Value(form._replace(dtype=flat.dtype), flat)


def _as_array(value: Any) -> np.ndarray:
    if value is None:
        raise Unfit("is None. Give a number there, in a Masked; or return None to drop the row")
    if not hasattr(value, "__array__") and not isinstance(value, int | float | complex):
        example = "np.asarray(image), str(path) or int(date.timestamp())"
        if isinstance(value, Iterable):
            example = "list(values)"
        raise Unfit(
            f"is a {type(value).__name__}. Only numbers, strings, bytes, and lists or arrays of "
            f"them can be stored, so convert it, as with {example}"
        )
    try:
        return dtypes.to_numpy(value, "it", x64=True)
    except (TypeError, ValueError) as error:
        raise Unfit(f"cannot be stored: {error}") from None


def _numbers(numbers: np.ndarray, *, copy: bool | None = True) -> Value:
    """They are copied unless they are our own, since `f` may fill the same buffer again."""
    if not dtypes.is_numeric(numbers.dtype):
        message = f"has the dtype {numbers.dtype}. Convert it to numbers"
        if numbers.dtype.kind == "M":
            message += ', as with x.astype("datetime64[s]").astype(int)'
        raise Unfit(message)
    dtype = dtypes.native(numbers.dtype)
    shape = numbers.shape
    kind = "empty" if shape[:1] == (0,) else "number"
    form = Form(kind, bool(shape), dtype, shape[1:])
    return Value(form, np.array(numbers, dtype, copy=copy, ndmin=1))


def _texts(texts: list[Any], *, is_sequence: bool) -> Value:
    kind = str if isinstance(texts[0], str) else bytes
    odd = [text for text in texts if not isinstance(text, kind)]
    if odd:
        raise Unfit(f"is a list of {kind.__name__} that holds {odd[0]!r:.40} too. Make them alike")
    if kind is str:
        texts = [text.encode(*ENCODING) for text in texts]
    flat = np.frombuffer(b"".join(texts), BYTE)
    return Value(Form(kind.__name__, is_sequence), flat, tuple(map(len, texts)))


# A batch


def columns_of(batch: Any, rows: range) -> tuple[Structure, list[Any], int]:
    """Return a batch's structure, its columns as lists or NumPy arrays, and their length."""
    columns: list[Any] = []
    structure = take_apart(batch, columns)
    names_by_length = {}
    for i, name in enumerate(map(field_named, names_in(structure))):
        column = _as_column(columns[i])
        if column is None:
            raise TypeError(
                f"For {rows_named(rows)}, {name} is {columns[i]!r:.60}. With batch_size, f returns "
                "columns: arrays or lists, with an entry for each row."
            )
        columns[i] = column
        names_by_length[len(column)] = name
    if len(names_by_length) > 1:
        found = " and ".join(f"{name} has {length}" for length, name in names_by_length.items())
        raise ValueError(f"For {rows_named(rows)}, the columns differ in length: {found} rows.")
    # A batch with no column counts as one record, which is then refused for having no field.
    return structure, columns, next(iter(names_by_length), 1)


def _as_column(column: Any) -> list[Any] | np.ndarray | None:
    if isinstance(column, list):
        return column
    with contextlib.suppress(Unfit):
        numbers = _as_array(column)
        if numbers.ndim:
            return numbers
    return None


def whole_column(column: list[Any] | np.ndarray) -> tuple[Value, list[int]] | None:
    """Return a column as one value, and the length of each entry; or `None` if they are unlike.

    It gives the same as `as_value` of each entry would, and is many times quicker.
    """
    if isinstance(column, np.ndarray) and dtypes.is_numeric(column.dtype):
        length, *shape = column.shape[1:] or (1,)
        form, flat, _ = _numbers(column.reshape(len(column) * length, *shape))
        return Value(form._replace(is_sequence=column.ndim > 1), flat), [length] * len(column)

    types = set(map(type, column))
    if types in ({str}, {bytes}):
        return _texts(list(column), is_sequence=False), []
    if types in ({int}, {float}, {bool}):
        with contextlib.suppress(Unfit):
            return whole_column(_sequence(list(column)).flat)
    if types == {list} and {type(entry[0]) for entry in column if entry} == {int}:
        with contextlib.suppress(TypeError, OverflowError):
            integers = array.array("q")
            for entry in column:
                integers.fromlist(entry)
            return Value(_INTS, np.frombuffer(integers, _INT)), list(map(len, column))
    if types == {np.ndarray} and len({(x.dtype, x.ndim, x.shape[1:]) for x in column}) == 1:
        first = column[0]
        if first.ndim and dtypes.is_numeric(first.dtype):
            return _numbers(np.concatenate(column), copy=None), list(map(len, column))
    return None
