"""Records, gathered into columns. Only a few megabytes of them are in memory at a time."""

from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core.dtypes import is_rounded
from jaxbatch._precompute.schema import Schema, Seen, require_structure
from jaxbatch._precompute.values import (
    INT,
    Form,
    Structure,
    Value,
    at_once,
    columns_of,
    names_in,
    records_in,
    rows_named,
    take_apart,
    values_of,
)

_FLOAT = np.dtype(np.float64)
_OVERHEAD = 200  # bytes that Python spends on each value that is held


class Column(NamedTuple):
    """One field of some records."""

    values: np.ndarray
    """End to end."""
    lengths: np.ndarray
    """For sequences: how many entries each record has."""
    sizes: np.ndarray
    """For text: how many bytes each one has."""


class _Growing:
    """A column that is being gathered."""

    def __init__(self) -> None:
        self.forms: dict[Form, range] = {}
        self.flats: list[np.ndarray] = []
        self.rows: list[range] = []
        self.lengths: list[int] = []
        self.sizes: list[int] = []

    def add(self, value: Value, rows: range) -> None:
        form, flat, sizes = value
        self.forms.setdefault(form, rows)
        self.sizes += sizes
        if form.is_sequence:
            self.lengths.append(len(sizes or flat))
        if len(flat):
            self.flats.append(flat)
            self.rows.append(rows)

    def add_all(self, joined: Value, lengths: list[int], rows: range) -> None:
        """The values of several records, end to end."""
        self.add(joined, rows)
        if joined.form.is_sequence:
            self.lengths[-1:] = lengths

    def seen(self) -> Seen:
        shortest, longest = min(self.lengths, default=1), max(self.lengths, default=1)
        return Seen(self.forms, shortest, longest, self._rounded())

    def _rounded(self) -> range | None:
        """The first rows with an integer that float64 cannot hold."""
        wide = [i for i, x in enumerate(self.flats) if x.itemsize == 8 and x.dtype.kind in "iu"]
        if len(wide) > 64 and len({self.flats[i].dtype for i in wide}) == 1:
            together = np.concatenate([self.flats[i] for i in wide], None)
            if not is_rounded(together, _FLOAT):
                return None  # the usual case, in one step
        return next((self.rows[i] for i in wide if is_rounded(self.flats[i], _FLOAT)), None)

    def column(self, name: str) -> Column:
        _, _, dtype, shape = Seen(self.forms, 0, 0).common(name)
        flats = self.flats or [np.zeros((0, *shape), dtype)]
        values = (
            flats[0] if len(flats) == 1 else np.concatenate(flats, dtype=dtype, casting="unsafe")
        )
        return Column(
            np.ascontiguousarray(values, dtype),
            np.array(self.lengths, INT),
            np.array(self.sizes, INT),
        )


class Gatherer:
    def __init__(self) -> None:
        self._structure: Structure = None
        self._first: range | None = None
        self._columns: list[_Growing] = []
        self.count = self.nbytes = 0

    def add_record(self, record: Any, rows: range) -> None:
        fields: list[Any] = []
        structure = take_apart(record, fields)
        if structure != self._structure or self._first is None:
            self._begin(structure, len(fields), rows)
        for column, value in zip(self._columns, values_of(structure, fields, rows), strict=True):
            column.add(value, rows)
            self.nbytes += value.flat.nbytes + _OVERHEAD
        self.count += 1

    def add_batch(self, batch: Any, rows: range) -> int:
        """Gives the number of records in it."""
        structure, columns, count = columns_of(batch, rows)
        joined = [at_once(column) for column in columns] if count else []
        if count and all(joined):
            self._begin(structure, len(columns), rows)
            for column, (value, lengths) in zip(self._columns, filter(None, joined), strict=True):
                column.add_all(value, lengths, rows)
                self.nbytes += value.flat.nbytes + _OVERHEAD + 8 * count
            self.count += count
        else:
            for record, own in records_in(structure, columns, rows):
                self.add_record(record, own)
        return count

    def _begin(self, structure: Structure, fields: int, rows: range) -> None:
        if self._first is not None:
            return require_structure(self._structure, self._first, structure, rows)
        if not fields:
            raise ValueError(
                f"For {rows_named(rows)}, f gave a record with no field. Return None to drop a row."
            )
        self._structure, self._first = structure, rows
        self._columns = [_Growing() for _ in range(fields)]

    def schema(self) -> Schema:
        return Schema(self._structure, self._first, tuple(x.seen() for x in self._columns))

    def columns(self) -> list[Column]:
        return [
            x.column(name) for name, x in zip(names_in(self._structure), self._columns, strict=True)
        ]
