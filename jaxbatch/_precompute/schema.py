"""The structure of `f`'s records, the types of their fields, and how each field is stored.

A field's type follows from the set of forms that its values had. So it does not depend on the order
in which the pieces were made, or on who made them. Each form keeps the first input rows that gave
it, so that an error can name them.
"""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch.datasets._precomputed import Field, assemble, is_numpys_own

Structure: TypeAlias = Any
"""`None` for a value, and `(kind, keys, structures)` for a dict or a tuple. JSON can hold it."""

BYTE = np.dtype(np.uint8)
_USUAL_VALUES = {int, float, bool, str, bytes, list, np.ndarray}


def take_apart(record: Any, values: list[Any]) -> Structure:
    """Return the structure of a record, and add its values to `values` in the order of its keys."""
    # The first test is much quicker than the second.
    if type(record) in _USUAL_VALUES or not isinstance(record, Mapping | tuple):
        values.append(record)
        return None
    if isinstance(record, tuple):
        children = tuple([take_apart(item, values) for item in record])
        names = getattr(record, "_fields", ())
        if names:
            return type(record).__name__, names, children
        return "tuple", (), children
    keys = tuple(sorted(record, key=_sortable))
    return "dict", keys, tuple([take_apart(record[key], values) for key in keys])


def names_in(structure: Structure, path: tuple[str, ...] = ()) -> list[str]:
    """Return the name of each field, such as `"a/b"`."""
    if structure is None:
        return ["/".join(path)]
    _, keys, children = structure
    names = []
    for key, child in zip(keys or range(len(children)), children, strict=True):
        names += names_in(child, (*path, str(key)))
    return names


def require_structure(wanted: Structure, first: range, got: Structure, rows: range) -> None:
    if got != wanted:
        raise ValueError(
            f"For {rows_named(rows)}, f gave {outline(got)}, but for {rows_named(first)} it gave "
            f"{outline(wanted)}. Give every record the same fields."
        )


def outline(structure: Structure) -> str:
    """Return a structure as messages show it."""
    return repr(assemble(structure, itertools.repeat(...))).replace("Ellipsis", "...")


def rows_named(rows: range) -> str:
    if len(rows) == 1:
        return f"row {rows.start}"
    return f"rows {rows.start} to {rows.stop - 1}"


def field_named(name: str) -> str:
    if name:
        return f"the field {name!r}"
    return "the record"


class Form(NamedTuple):
    """The type of a value, apart from its length."""

    kind: str
    """`"number"`, `"str"`, `"bytes"`, or `"empty"` for a sequence that could be of any."""
    is_sequence: bool
    dtype: np.dtype = BYTE
    shape: tuple[int, ...] = ()
    """The axes after the first."""

    def __str__(self) -> str:
        if self.kind == "empty":
            return "an empty list"
        if self.kind == "number" and self.is_sequence:
            axes = ", ".join(["n", *map(str, self.shape)])
            return f"{self.dtype}[{axes}]"
        if self.kind == "number":
            return f"one {self.dtype}"
        if self.is_sequence:
            return f"a list of {self.kind}"
        return self.kind


class Seen(NamedTuple):
    """What one field has held."""

    forms: dict[Form, range]
    """Each form, with the first input rows that gave it."""
    shortest: int
    longest: int
    rounded: range | None
    """The first input rows with an integer that would be rounded if the field were of floats."""
    may_be_negative: bool = True
    """Whether it may hold a negative integer. Format version 1 did not note that."""

    def merged(self, later: "Seen") -> "Seen":
        forms = dict(self.forms)
        for form, rows in later.forms.items():
            forms.setdefault(form, rows)
        shortest = min(self.shortest, later.shortest)
        longest = max(self.longest, later.longest)
        may_be_negative = self.may_be_negative or later.may_be_negative
        return Seen(forms, shortest, longest, self.rounded or later.rounded, may_be_negative)

    def common_form(self, name: str) -> Form:
        """Return the form that holds all the values, or raise if there is none.

        Empty sequences have a say only if the field has no other values.
        """
        filled = [form for form in self.forms if form.kind != "empty"]
        if filled:
            first = filled[0]
        else:
            first = max(self.forms, key=lambda form: len(form.shape))
        for form in self.forms:
            is_alike = form.kind == "empty" or (form.kind, form.shape) == (first.kind, first.shape)
            if not is_alike or form.is_sequence != first.is_sequence:
                fix = "Give it one type, in which only the length of the first axis varies"
                raise self._conflict(name, first, form, fix)
        if not filled:
            return first._replace(kind="number")

        if len(filled) > 1 and not all(is_numpys_own(form.dtype) for form in filled):
            raise self._conflict(name, first, filled[-1], "Give it one dtype")
        distinct = {form.dtype for form in filled}
        dtype = np.result_type(*distinct)
        if dtypes.integers_join_as_floats(distinct) and not self.may_be_negative:
            dtype = np.dtype(np.uint64)
        if self.rounded and dtype.kind in "fc":
            raise ValueError(
                f"For {rows_named(self.rounded)}, {field_named(name)} holds an integer that would "
                f"be rounded, since other rows make the field {dtype}. Give it one dtype."
            )
        return first._replace(dtype=dtype)

    def _conflict(self, name: str, one: Form, other: Form, fix: str) -> ValueError:
        return ValueError(
            f"For {rows_named(self.forms[other])}, {field_named(name)} is {other}, but for "
            f"{rows_named(self.forms[one])} it is {one}. {fix}."
        )


@dataclasses.dataclass(frozen=True)
class Schema:
    """What some records have held. The default stands for no record at all."""

    structure: Structure = None
    rows: range | None = None
    """The first input rows that gave a record."""
    seen: tuple[Seen, ...] = ()

    def merged(self, later: "Schema") -> "Schema":
        if later.rows is None:
            return self
        if self.rows is None:
            return later
        require_structure(self.structure, self.rows, later.structure, later.rows)
        seen = tuple(own.merged(other) for own, other in zip(self.seen, later.seen, strict=True))
        return Schema(self.structure, self.rows, seen)

    def fields(self, ragged: Collection[str]) -> list[Field]:
        """Return how each field is stored. Raise if the forms of one do not go together."""
        if self.rows is None:
            return []
        names = names_in(self.structure)
        _check_ragged_names(ragged, names)
        fields = []
        for name, seen in zip(names, self.seen, strict=True):
            form = seen.common_form(name)
            if name in ragged and not (form.kind == "number" and form.is_sequence):
                raise ValueError(
                    f"ragged names {name!r}, but for {rows_named(self.rows)} that is {form}. Name "
                    "only sequences of numbers."
                )
            if form.kind != "number" and form.is_sequence:
                fields.append(Field(name, f"list of {form.kind}", BYTE, ()))
            elif form.kind != "number":
                fields.append(Field(name, form.kind, BYTE, ()))
            elif not form.is_sequence:
                fields.append(Field(name, "array", form.dtype, ()))
            elif name in ragged or seen.shortest != seen.longest:
                fields.append(Field(name, "ragged", form.dtype, form.shape))
            else:
                fields.append(Field(name, "array", form.dtype, (seen.longest, *form.shape)))
        return fields

    def to_json(self) -> Any:
        if self.rows is None:
            return None
        return _as_lists([self.structure, self.rows, self.seen])

    @classmethod
    def from_json(cls, stored: Any) -> "Schema":
        if stored is None:
            return cls()
        structure, first_rows, fields = _as_tuples(stored)
        seen = []
        for stored_forms, shortest, longest, rounded, *sign in fields:
            forms = {}
            for (kind, is_sequence, dtype, shape), rows in stored_forms:
                forms[Form(kind, is_sequence, np.dtype(dtype), shape)] = range(*rows)
            seen.append(Seen(forms, shortest, longest, rounded and range(*rounded), *sign))
        return cls(structure, range(*first_rows), tuple(seen))


def _sortable(key: Any) -> tuple[bool, Any]:
    if not isinstance(key, str | int):
        raise TypeError(f"f gave a dict with the key {key!r}. Keys must be strings or Python ints.")
    return isinstance(key, str), key


def _check_ragged_names(ragged: Collection[str], names: list[str]) -> None:
    unknown = sorted(set(ragged) - set(names))
    if not unknown:
        return
    message = f"ragged names {unknown}, but the fields of f's records are {names}."
    if names == [""]:
        message += ' A record that is one value has no name, so pass ragged=[""].'
    raise ValueError(message)


def _as_lists(value: Any) -> Any:
    if isinstance(value, range):
        return [value.start, value.stop]
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [_as_lists(item) for item in value]
    return value


def _as_tuples(stored: Any) -> Any:
    if isinstance(stored, list):
        return tuple(_as_tuples(item) for item in stored)
    return stored
