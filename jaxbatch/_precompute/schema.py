"""The types that `f` has given so far, and the one in which each field is stored.

A field's type follows from the set of forms that its values had. So it does not depend on the order
in which the pieces were made, or on who made them.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._precompute.values import (
    BYTE,
    Form,
    Structure,
    field_named,
    names_in,
    outline,
    rows_named,
)
from jaxbatch.datasets._precomputed import Field, is_numpys_own


class Seen(NamedTuple):
    """What one field has held."""

    forms: dict[Form, range]
    """Each form, with the first input rows that gave it."""
    shortest: int
    longest: int
    rounded: range | None = None
    """The first input rows with an integer that would be rounded if the field were of floats."""

    def beside(self, later: "Seen") -> "Seen":
        forms = self.forms | {k: rows for k, rows in later.forms.items() if k not in self.forms}
        shortest, longest = min(self.shortest, later.shortest), max(self.longest, later.longest)
        return Seen(forms, shortest, longest, self.rounded or later.rounded)

    def common(self, name: str) -> Form:
        """The form that holds them all. Empty sequences have a say only if there is no other."""
        filled = [form for form in self.forms if form.kind != "empty"]
        first = filled[0] if filled else max(self.forms, key=lambda form: len(form.shape))
        for form in self.forms:
            is_alike = form.kind == "empty" or (form.kind, form.shape) == (first.kind, first.shape)
            if not is_alike or form.is_sequence != first.is_sequence:
                fix = "Give it one type, in which only the length of the first axis varies"
                raise self._conflict(name, first, form, fix)
        if not filled:
            return first._replace(kind="number")
        if len(filled) > 1 and not all(is_numpys_own(form.dtype) for form in filled):
            raise self._conflict(name, first, filled[-1], "Give it one dtype")
        dtype = np.result_type(*(form.dtype for form in filled))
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
    structure: Structure = None
    rows: range | None = None
    """The first input rows that gave a record; `None` while there has been none."""
    seen: tuple[Seen, ...] = ()

    def beside(self, later: "Schema") -> "Schema":
        if self.rows is None or later.rows is None:
            return self if later.rows is None else later
        require_structure(self.structure, self.rows, later.structure, later.rows)
        seen = tuple(a.beside(b) for a, b in zip(self.seen, later.seen, strict=True))
        return dataclasses.replace(self, seen=seen)

    def fields(self, ragged: Collection[str]) -> list[Field]:
        """How each field is stored. It raises if the forms of one do not go together."""
        if self.rows is None:
            return []
        names, fields = names_in(self.structure), []
        if unknown := sorted(set(ragged) - set(names)):
            fix = ' A record that is one value has no name, so pass ragged=[""].' * (names == [""])
            raise ValueError(
                f"ragged names {unknown}, but the fields of f's records are {names}.{fix}"
            )
        for name, seen in zip(names, self.seen, strict=True):
            kind, is_sequence, dtype, shape = form = seen.common(name)
            if name in ragged and not (kind == "number" and is_sequence):
                raise ValueError(
                    f"ragged names {name!r}, but for {rows_named(self.rows)} that is {form}. Name "
                    "only sequences of numbers."
                )
            if kind != "number":
                fields.append(Field(name, "list of " * is_sequence + kind, BYTE, ()))
            elif name in ragged or seen.shortest != seen.longest:
                fields.append(Field(name, "ragged", dtype, shape))
            else:
                fields.append(Field(name, "array", dtype, (seen.longest,) * is_sequence + shape))
        return fields

    def to_json(self) -> Any:
        return self.rows and _plain([self.structure, self.rows, self.seen])

    @classmethod
    def from_json(cls, stored: Any) -> "Schema":
        def seen(forms: Any, shortest: int, longest: int, rounded: Any) -> Seen:
            found = {Form(x[0], x[1], np.dtype(x[2]), x[3]): range(*rows) for x, rows in forms}
            return Seen(found, shortest, longest, rounded and range(*rounded))

        if stored is None:
            return cls()
        structure, rows, fields = _frozen(stored)
        return cls(structure, range(*rows), tuple(seen(*field) for field in fields))


def require_structure(wanted: Structure, first: range, got: Structure, rows: range) -> None:
    if got != wanted:
        raise ValueError(
            f"For {rows_named(rows)}, f gave {outline(got)}, but for {rows_named(first)} it gave "
            f"{outline(wanted)}. Give every record the same fields."
        )


def _plain(value: Any) -> Any:
    if isinstance(value, range):
        return [value.start, value.stop]
    if isinstance(value, list | tuple | dict):
        return list(map(_plain, value.items() if isinstance(value, dict) else value))
    return value.name if isinstance(value, np.dtype) else value


def _frozen(stored: Any) -> Any:
    return tuple(map(_frozen, stored)) if isinstance(stored, list) else stored
