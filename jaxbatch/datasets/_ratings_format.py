"""How a ratings file is laid out, and what one of its lines means."""

import csv
import dataclasses
import io
import re
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

COLUMNS = {"user": "i8", "item": "i8", "rating": "f4", "timestamp": "i8"}

_NAMES = {
    **dict.fromkeys(("user", "userid", "uid"), "user"),
    **dict.fromkeys(("item", "itemid", "movie", "movieid", "iid"), "item"),
    **dict.fromkeys(("rating", "ratings", "score"), "rating"),
    **dict.fromkeys(("timestamp", "time", "unixtimestamp"), "timestamp"),
}
_DELIMITERS = ("::", "\t", ";", ",", "|", " ")  # ";" comes with decimal commas, so it is before ","
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_BLANK = re.compile(r'[\s,;:|"\ufeff\x1a]*')


@dataclasses.dataclass(frozen=True)
class RatingsFormat:
    path: Path
    delimiter: str
    columns: tuple[str | None, ...]
    """The meaning of each field; `None` for one that is not read."""

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(
            [(c, COLUMNS[c]) if c else (f"f{i}", "U1") for i, c in enumerate(self.columns)]
        )

    def parse(self, line: str, number: int) -> tuple[Any, ...] | None:
        """The values of a line, or `None` for a blank line or a repeated header."""
        if _BLANK.fullmatch(line):
            return None
        fields, count = _split(line, self.delimiter), len(self.columns)
        if not _NUMBER.match(fields[0]) and _header(fields)[:count] == self.columns:
            return None
        try:
            if any(fields[count:]) or len(fields) < count:
                raise ValueError(f"expected {count} fields, found {len(fields)}")
            return tuple(
                _value(c, text) if c else "" for c, text in zip(self.columns, fields, strict=False)
            )
        except ValueError as error:
            raise _bad_line(self.path, number, line, str(error)) from None


def detect_format(file: io.TextIOBase, path: Path) -> tuple[RatingsFormat, int, str]:
    """Read past titles and the header. Gives the format, and the first rating's number and line."""
    before: list[tuple[int, str]] = []
    for number, line in enumerate(iter(file.readline, ""), 1):
        if _BLANK.fullmatch(line):
            continue
        if delimiter := next((d for d in _DELIMITERS if _is_rating(_split(line, d), d)), None):
            if len(fields := _split(line, delimiter)) == 3 and all(fields):
                _refuse_three_columns(path, number, file.readline(), delimiter)
            return RatingsFormat(path, delimiter, _columns(before, delimiter, path)), number, line
        if len(before) >= 100 or not any(map(str.isalpha, line)):
            raise _bad_line(path, number, line, "expected user, item, rating and timestamp")
        before.append((number, line))
    if before and not any(_header(_split(before[-1][1], ","))):
        raise _bad_line(path, *before[-1], "expected user, item, rating and timestamp")
    raise ValueError(f"{path} holds no ratings. Download or save it again.")


def _refuse_three_columns(path: Path, number: int, second: str, delimiter: str) -> NoReturn:
    """`second` is the line after the first rating, and tells one short line from a short file."""
    if len(_split(second, delimiter)) > 3:
        raise ValueError(f"{path}, line {number}: expected 4 fields, found 3. Mend or remove it.")
    raise ValueError(
        f"{path}, line {number}: the ratings have three columns, so the timestamp is missing. Add "
        "a column of zeros, named timestamp if there is a header; or read it with pandas.read_csv."
    )


def _columns(before: list[tuple[int, str]], delimiter: str, path: Path) -> tuple[str | None, ...]:
    """The columns that the header names. Lines above the header are titles."""
    for at, (number, line) in reversed(list(enumerate(before))):
        headers = [_header(_split(line, d)) for d in dict.fromkeys((delimiter, *_DELIMITERS[:-1]))]
        names = max(headers, key=lambda names: sum(map(bool, names)))
        if len(set(filter(None, names))) < (3 if delimiter == " " else 2):
            continue
        if sorted(filter(None, names)) != sorted(COLUMNS):
            raise _bad_line(
                path,
                number,
                line,
                "the header must name user, item, rating and timestamp once each",
            )
        if at + 1 < len(before):
            raise _bad_line(path, *before[at + 1], "expected a rating after the header")
        return names
    if before and delimiter != " " and sum(map(bool, _split(before[-1][1], delimiter))) >= 4:
        raise _bad_line(
            path,
            *before[-1],
            "cannot tell which column is which; name them user, item, rating and timestamp",
        )
    return tuple(COLUMNS)


def _header(fields: list[str]) -> tuple[str | None, ...]:
    return tuple(_NAMES.get(re.sub(r"[\W_]", "", field).lower()) for field in fields)


def _is_rating(fields: list[str], delimiter: str) -> bool:
    """Whether a line is meant as a rating, even a damaged one, and so is not a title."""
    numeric = [bool(_NUMBER.fullmatch(field)) for field in fields]
    return sum(numeric) >= 3 or (delimiter != " " and len(fields) >= 3 and numeric[0])


def _split(line: str, delimiter: str) -> list[str]:
    line = line.strip("\n\ufeff\x1a")
    if delimiter in ("::", " ") or '"' not in line or len(line) > csv.field_size_limit():
        fields = line.split(delimiter.strip(" ") or None)
    else:
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [field.strip().strip("\"'") for field in fields]


def _value(column: str, text: str) -> float | int:
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"the {column} {text[:20]!r} is not a number")
    value = Decimal(text.replace(",", "."))
    if abs(value) >= 2**63 or (value < 0 and column in ("user", "item")):
        raise ValueError(f"the {column} {text[:20]!r} is out of range")
    if column == "rating":
        return float(value)
    # 1.000 may be a thousand, and 9.6E+08 has lost its last digits.
    decimals = -int(value.as_tuple().exponent)
    if value != int(value) or decimals < 0 or (decimals == 3 and "e" not in text.lower()):
        raise ValueError(f"the {column} {text[:20]!r} is not a plain whole number")
    return int(value)


def _bad_line(path: Path, number: int, line: str, problem: str) -> ValueError:
    return ValueError(
        f"{path}, line {number}: {problem}. Mend or remove the line {line.strip()[:80]!r}."
    )
