"""Calls `f` on some input rows, and gathers what it gives into blocks of columns.

A loader's `stack` cannot do this. Here the lengths of a field may differ without notice, its dtype
is known only once the last piece is made, and strings become bytes. So each value becomes a flat
array and a `Form`, and a column is those arrays end to end. A block holds a few megabytes.
"""

import array
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._precompute.inputs import Given, Inputs
from jaxbatch._precompute.schema import (
    BYTE,
    Form,
    Schema,
    Seen,
    Structure,
    field_named,
    names_in,
    require_structure,
    rows_named,
    take_apart,
)
from jaxbatch._sources.records import reworded
from jaxbatch._sources.texts import ENCODING

BLOCK_BYTES = 2**23
_OVERHEAD_BYTES = 200  # Python spends about this much on each value that is held.

_INT = np.dtype(np.int64)
_FLOAT = np.dtype(np.float64)
_ONE_INT = Form("number", False, _INT)
_INTS = Form("number", True, _INT)


class Column(NamedTuple):
    """One field of some records."""

    values: np.ndarray
    """The numbers or the bytes of all the records, end to end."""
    lengths: np.ndarray
    """How many entries each record has. It is empty unless the field holds sequences."""
    sizes: np.ndarray
    """How many bytes each text has. It is empty unless the field holds text."""


class Results:
    """What `f` gives for the input `rows`, which are a whole number of batches if `f` takes any."""

    def __init__(self, f: Callable[[Any], Any] | None, inputs: Inputs, rows: range) -> None:
        self._f = f
        self._inputs = inputs
        self._rows = rows
        self._unit = inputs.batch_size or 1
        self.counts = [0] * len(rows[:: self._unit])
        """How many records each call of `f` has given so far."""

    def rows_of_call(self, call: int) -> range:
        return self._rows[call * self._unit : (call + 1) * self._unit]

    def blocks(self, given: Given) -> Iterator["Block"]:
        if self._f is not None:
            given = _applied(self._f, given)
        block = Block()
        for rows, result in given:
            call = (rows.start - self._rows.start) // self._unit
            if not self._inputs.are_batches:
                block.add_record(result, rows)
                self.counts[call] += 1
            elif self._inputs.batch_size:
                self.counts[call] += block.add_batch(result, rows)
            else:  # These rows are only copied, and were read together to save time.
                block.add_batch(result, rows)
                self.counts[call : call + len(rows)] = [1] * len(rows)
            if block.nbytes >= BLOCK_BYTES:
                yield block
                block = Block()
        if block.records:
            yield block


def _applied(f: Callable[[Any], Any], given: Given) -> Given:
    """Yield each record or batch that `f` gives, with the input rows that it came from.

    The next input is read before a result is handed on. A jitted `f` returns at once, so its device
    computes during that read.
    """
    upcoming = next(given, None)
    while upcoming:
        rows, argument = upcoming
        try:
            result = f(argument)
        except Exception as error:
            raise reworded(error, f"f failed on {rows_named(rows)}") from error
        upcoming = next(given, None)
        if isinstance(result, Iterator):
            try:
                for each in result:
                    yield rows, each
            except Exception as error:
                raise reworded(error, f"f failed on {rows_named(rows)}") from error
        elif result is not None:
            yield rows, result


class Block:
    """Some consecutive records, as a column for each of their fields."""

    def __init__(self) -> None:
        self.records = 0
        self.nbytes = 0
        self._structure: Structure = None
        self._first_rows: range | None = None
        self._fields: list[_Gathered] = []

    def add_record(self, record: Any, rows: range) -> None:
        values: list[Any] = []
        structure = take_apart(record, values)
        if structure != self._structure or self._first_rows is None:
            self._expect(structure, rows)
        self._add_values(values, rows)

    def add_batch(self, batch: Any, rows: range) -> int:
        """Add the records in a batch of columns, and return how many there were."""
        structure, columns, count = _columns_of(batch, rows)
        if not count:
            return 0
        whole_columns = [_whole_column(column) for column in columns]
        if all(whole_columns):
            self._expect(structure, rows)
            for field, whole in zip(self._fields, whole_columns, strict=True):
                assert whole
                value, lengths = whole
                field.add_joined(value, lengths, rows)
                self.nbytes += value.flat.nbytes + _OVERHEAD_BYTES + 8 * count
            self.records += count
            return count

        for i, values in enumerate(zip(*columns, strict=True)):
            # A record's own row is known only if the batch has as many records as it got rows.
            own_rows = rows[i : i + 1] if count == len(rows) else rows
            if i == 0:
                self._expect(structure, own_rows)
            self._add_values(values, own_rows)
        return count

    def schema(self) -> Schema:
        seen = tuple(field.seen() for field in self._fields)
        return Schema(self._structure, self._first_rows, seen)

    def columns(self) -> list[Column]:
        return [field.column() for field in self._fields]

    def _expect(self, structure: Structure, rows: range) -> None:
        """Take the structure of the first record, and hold every later one to it."""
        if self._first_rows is not None:
            require_structure(self._structure, self._first_rows, structure, rows)
            return
        self._structure = structure
        self._first_rows = rows
        self._fields = [_Gathered(name) for name in names_in(structure)]
        if not self._fields:
            raise ValueError(
                f"For {rows_named(rows)}, f gave a record with no field. Return None to drop a row."
            )

    def _add_values(self, values: Iterable[Any], rows: range) -> None:
        for field, given in zip(self._fields, values, strict=True):
            try:
                value = _as_value(given)
            except _Unfit as error:
                cause = str(error).rstrip(". ")
                name = field_named(field.name)
                raise TypeError(f"For {rows_named(rows)}, {name} {cause}.") from None
            field.add(value, rows)
            self.nbytes += value.flat.nbytes + _OVERHEAD_BYTES
        self.records += 1


class _Value(NamedTuple):
    form: Form
    flat: np.ndarray
    """A copy of the numbers, with a first axis. For text, it is the bytes."""
    sizes: tuple[int, ...] = ()
    """The number of bytes in each text."""


class _Unfit(Exception):
    """A value cannot be stored. Whoever catches this knows the field and the row."""


class _Gathered:
    """The values of one field of a block."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._forms: dict[Form, range] = {}
        self._flats: list[np.ndarray] = []
        self._rows_of_flats: list[range] = []
        self._lengths: list[int] = []
        self._sizes: list[int] = []

    def add(self, value: _Value, rows: range) -> None:
        form, flat, sizes = value
        self._forms.setdefault(form, rows)
        self._sizes += sizes
        if form.is_sequence:
            self._lengths.append(len(sizes or flat))
        if len(flat):
            self._flats.append(flat)
            self._rows_of_flats.append(rows)

    def add_joined(self, value: _Value, lengths: list[int], rows: range) -> None:
        """Add the values of several records, which lie end to end and have these lengths."""
        self.add(value, rows)
        if value.form.is_sequence:
            self._lengths[-1:] = lengths

    def seen(self) -> Seen:
        shortest = min(self._lengths, default=1)
        longest = max(self._lengths, default=1)
        return Seen(self._forms, shortest, longest, self._first_rounded())

    def column(self) -> Column:
        form = Seen(self._forms, 0, 0, None).common_form(self.name)
        if not self._flats:
            values = np.zeros((0, *form.shape), form.dtype)
        elif len(self._flats) == 1:
            values = self._flats[0]
        else:
            values = np.concatenate(self._flats, dtype=form.dtype, casting="unsafe")
        values = np.ascontiguousarray(values, form.dtype)
        return Column(values, np.array(self._lengths, _INT), np.array(self._sizes, _INT))

    def _first_rounded(self) -> range | None:
        """Return the first rows with an integer that float64 cannot hold."""
        flats = self._flats
        wide = [i for i, x in enumerate(flats) if x.itemsize == 8 and x.dtype.kind in "iu"]
        if len(wide) > 64 and len({flats[i].dtype for i in wide}) == 1:
            # Usually there is no such integer, and one look at them all shows that.
            together = np.concatenate([flats[i] for i in wide], None)
            if not dtypes.is_rounded(together, _FLOAT):
                return None
        for i in wide:
            if dtypes.is_rounded(flats[i], _FLOAT):
                return self._rows_of_flats[i]
        return None


# One value


def _as_value(value: Any) -> _Value:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return _numbers(value)
    if isinstance(value, str | bytes):
        return _texts([value], is_sequence=False)
    if isinstance(value, list):
        return _sequence(value)
    if type(value) is int:
        return _Value(_ONE_INT, _integers([value]))
    numbers = _as_array(value)
    if numbers.dtype.kind in "OSUT":
        return _as_value(numbers.tolist())
    return _numbers(numbers)


def _sequence(items: list[Any]) -> _Value:
    if not items:
        return _numbers(np.zeros(0, _INT))
    if isinstance(items[0], str | bytes):
        return _texts(items, is_sequence=True)
    if type(items[0]) is int:
        try:
            return _Value(_INTS, _integers(items))
        except TypeError:  # Not all of them are integers.
            pass
    try:
        numbers = dtypes.to_numpy(items, "it", x64=True)
    except (TypeError, ValueError) as error:
        if "inhomogeneous" in str(error):
            raise _Unfit(
                "is a list whose entries differ in shape. Pad them, or join them and store their "
                "lengths in another field"
            ) from None
        raise _Unfit(f"cannot be stored: {error}") from None
    if numbers.dtype.kind in "OSU":
        raise _Unfit(
            f"is {items!r:.60}, but a list has to hold only numbers, only strings or only bytes. "
            "Give each kind of value a field of its own. For several records, yield them"
        )
    return _numbers(numbers)


def _integers(items: list[Any]) -> np.ndarray:
    """This takes half the time of `np.array`, and never makes floats of large integers."""
    try:
        return np.frombuffer(array.array("q", items), _INT)
    except OverflowError:
        raise _Unfit("holds an integer beyond int64. Give it as np.uint64 or as text") from None


def _as_array(value: Any) -> np.ndarray:
    if value is None:
        raise _Unfit("is None. Give a number there, in a Masked; or return None to drop the row")
    if not hasattr(value, "__array__") and not isinstance(value, int | float | complex):
        example = "np.asarray(image), str(path) or int(date.timestamp())"
        if isinstance(value, Iterable):
            example = "list(values)"
        raise _Unfit(
            f"is a {type(value).__name__}. Only numbers, strings, bytes, and lists or arrays of "
            f"them can be stored, so convert it, as with {example}"
        )
    try:
        return dtypes.to_numpy(value, "it", x64=True)
    except (TypeError, ValueError) as error:
        raise _Unfit(f"cannot be stored: {error}") from None


def _numbers(numbers: np.ndarray, *, copy: bool | None = True) -> _Value:
    """They are copied unless they are our own, since `f` may fill the same buffer again."""
    if not dtypes.is_numeric(numbers.dtype):
        message = f"has the dtype {numbers.dtype}. Convert it to numbers"
        if numbers.dtype.kind == "M":
            message += ', as with x.astype("datetime64[s]").astype(int)'
        raise _Unfit(message)
    dtype = dtypes.native(numbers.dtype)
    shape = numbers.shape
    kind = "empty" if shape[:1] == (0,) else "number"
    form = Form(kind, bool(shape), dtype, shape[1:])
    return _Value(form, np.array(numbers, dtype, copy=copy, ndmin=1))


def _texts(texts: list[Any], *, is_sequence: bool) -> _Value:
    kind = str if isinstance(texts[0], str) else bytes
    odd = [text for text in texts if not isinstance(text, kind)]
    if odd:
        raise _Unfit(f"is a list of {kind.__name__} that holds {odd[0]!r:.40} too. Make them alike")
    if kind is str:
        texts = [text.encode(*ENCODING) for text in texts]
    flat = np.frombuffer(b"".join(texts), BYTE)
    return _Value(Form(kind.__name__, is_sequence), flat, tuple(map(len, texts)))


# A batch


def _columns_of(batch: Any, rows: range) -> tuple[Structure, list[Any], int]:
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
    with contextlib.suppress(_Unfit):
        numbers = _as_array(column)
        if numbers.ndim:
            return numbers
    return None


def _whole_column(column: list[Any] | np.ndarray) -> tuple[_Value, list[int]] | None:
    """Return a column as one value, and the length of each entry; or `None` if they are unlike.

    It gives the same as `_as_value` of each entry would, and is many times quicker.
    """
    if isinstance(column, np.ndarray) and dtypes.is_numeric(column.dtype):
        length, *shape = column.shape[1:] or (1,)
        form, flat, _ = _numbers(column.reshape(len(column) * length, *shape))
        return _Value(form._replace(is_sequence=column.ndim > 1), flat), [length] * len(column)

    types = set(map(type, column))
    if types in ({str}, {bytes}):
        return _texts(list(column), is_sequence=False), []
    if types in ({int}, {float}, {bool}):
        with contextlib.suppress(_Unfit):
            return _whole_column(_sequence(list(column)).flat)
    if types == {list} and {type(entry[0]) for entry in column if entry} == {int}:
        with contextlib.suppress(TypeError, OverflowError):
            integers = array.array("q")
            for entry in column:
                integers.fromlist(entry)
            return _Value(_INTS, np.frombuffer(integers, _INT)), list(map(len, column))
    if types == {np.ndarray} and len({(x.dtype, x.ndim, x.shape[1:]) for x in column}) == 1:
        first = column[0]
        if first.ndim and dtypes.is_numeric(first.dtype):
            return _numbers(np.concatenate(column), copy=None), list(map(len, column))
    return None
