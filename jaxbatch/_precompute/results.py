"""Calls `f` on some input rows, and gathers what it gives into blocks of columns.

`values.py` makes a flat array of each value, and a column is those arrays end to end. A block holds
a few megabytes.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._precompute.inputs import Given, Inputs
from jaxbatch._precompute.schema import (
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
from jaxbatch._precompute.values import Unfit, Value, as_value, columns_of, whole_column
from jaxbatch._sources.records import reworded

BLOCK_BYTES = 2**23
_OVERHEAD_BYTES = 200  # Python spends about this much on each value that is held.

_FLOAT = np.dtype(np.float64)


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
        structure, columns, count = columns_of(batch, rows)
        if not count:
            return 0
        whole_columns = [whole_column(column) for column in columns]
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
                value = as_value(given)
            except Unfit as error:
                cause = str(error).rstrip(". ")
                name = field_named(field.name)
                raise TypeError(f"For {rows_named(rows)}, {name} {cause}.") from None
            field.add(value, rows)
            self.nbytes += value.flat.nbytes + _OVERHEAD_BYTES
        self.records += 1


class _Gathered:
    """The values of one field of a block."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._forms: dict[Form, range] = {}
        self._flats: list[np.ndarray] = []
        self._rows_of_flats: list[range] = []
        self._lengths: list[int] = []
        self._sizes: list[int] = []

    def add(self, value: Value, rows: range) -> None:
        form, flat, sizes = value
        self._forms.setdefault(form, rows)
        self._sizes += sizes
        if form.is_sequence:
            self._lengths.append(len(sizes or flat))
        if len(flat):
            self._flats.append(flat)
            self._rows_of_flats.append(rows)

    def add_joined(self, value: Value, lengths: list[int], rows: range) -> None:
        """Add the values of several records, which lie end to end and have these lengths."""
        self.add(value, rows)
        if value.form.is_sequence:
            self._lengths[-1:] = lengths

    def seen(self) -> Seen:
        shortest = min(self._lengths, default=1)
        longest = max(self._lengths, default=1)
        return Seen(self._forms, shortest, longest, self._first_rounded(), self._has_negative)

    def column(self) -> Column:
        form = Seen(self._forms, 0, 0, None, self._has_negative).common_form(self.name)
        if not self._flats:
            values = np.zeros((0, *form.shape), form.dtype)
        elif len(self._flats) == 1:
            values = self._flats[0]
        else:
            values = np.concatenate(self._flats, dtype=form.dtype, casting="unsafe")
        values = np.ascontiguousarray(values, form.dtype)
        lengths = np.array(self._lengths, np.int64)
        sizes = np.array(self._sizes, np.int64)
        return Column(values, lengths, sizes)

    @functools.cached_property
    def _has_negative(self) -> bool:
        """It is asked once the block is full."""
        signed = [flat for flat in self._flats if flat.dtype.kind == "i"]
        if len(signed) > 64:  # So many are small, and one look at them all is quicker.
            signed = [np.concatenate(signed, None)]
        return any(flat.min(initial=0) < 0 for flat in signed)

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
