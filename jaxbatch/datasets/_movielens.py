"""MovieLens ratings, as published and as spreadsheets save them. NumPy parses the lines."""

import csv
import io
import itertools
import re
import warnings
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._files.compression import compression_of, reading_whole
from jaxbatch._files.file import BadFile
from jaxbatch._files.paths import PathLike, local_path
from jaxbatch._files.places import DISK
from jaxbatch.datasets._mistakes import first_bytes

_FILE_NAMES = ("u.data", "ratings.dat", "ratings.csv")
_DTYPES = {"user": "i8", "item": "i8", "rating": "f4", "timestamp": "i8"}
_HEADINGS = {
    "user": ("user", "userid", "uid"),
    "item": ("item", "itemid", "movie", "movieid", "iid"),
    "rating": ("rating", "ratings", "score"),
    "timestamp": ("timestamp", "time", "unixtimestamp"),
}
_DELIMITERS = "\t;,|"  # `;` comes with decimal commas, so it is before `,`.
_BLANK = ' \t\n,;|"\x1a'
_CHUNK = 2**18  # characters


class _Layout(NamedTuple):
    delimiter: str | None
    """`None` stands for any white space."""
    columns: list[str]
    """The name of each field. Those that are not read have names that are not in `_DTYPES`."""


def load_movielens(path: PathLike, *, dense_ids: bool = False) -> dict[str, np.ndarray]:
    """Read MovieLens ratings: `u.data`, `ratings.dat` or `ratings.csv`, or the folder of one.

    A file may have a BOM, CRLF, blank lines, a title, quotes, named columns in any order, or
    semicolons with decimal commas. A line that does not parse is an error with its number. The ids
    have gaps, and JAX does not report a read beyond an embedding table, so use `dense_ids`.

    Args:
        path: The file or its folder.
        dense_ids: Number `"user"` and `"item"` from 0 without gaps, in the order of their ids, so
            that a table of `max() + 1` rows has one row for each. The ids in the file are then
            `"user_id"` and `"item_id"`.

    Returns:
        `"user"` and `"item"` (int32, or int64 if they need it), `"rating"` (float32) and
        `"timestamp"` (int64), in the order of the file.
    """
    file = DISK.file(str(_find(local_path("path", path))))
    with reading_whole(file.stream(_CHUNK), compression_of(first_bytes(file)), file.name) as stream:
        # Only a title or a column that is not read can have bytes that are not ASCII.
        text = io.TextIOWrapper(stream, "utf-8-sig", errors="replace")
        tables = _tables(text, file.name)
        text.detach()
    ratings = {name: np.concatenate([table[name] for table in tables]) for name in _DTYPES}
    for name in "user", "item":
        if ratings[name].max() < 2**31:
            ratings[name] = ratings[name].astype(np.int32)
        if dense_ids:
            ratings[f"{name}_id"] = ratings[name]
            ratings[name] = np.unique(ratings[name], return_inverse=True)[1].astype(np.int32)
    return ratings


def _find(path: Path) -> Path:
    if not path.is_dir():
        return path
    found = [path / name for name in _FILE_NAMES if (path / name).exists()]
    if not found:
        raise FileNotFoundError(f"Found none of {', '.join(_FILE_NAMES)}. {DISK.describe(path)}")
    if len(found) > 1:
        raise ValueError(f"{path} holds both {found[0].name} and {found[1].name}. Pass one file.")
    return found[0]


def _tables(file: io.TextIOBase, name: str) -> list[np.ndarray]:
    """Return the ratings, in a table for each chunk of lines."""
    layout, number, first_line = _read_to_first_rating(file, name)
    later_chunks = iter(lambda: file.read(_CHUNK) + file.readline(), "")
    tables = []
    for chunk in itertools.chain([first_line], later_chunks):
        try:
            tables.append(_parse(chunk, layout))
        except ValueError:
            for offset, line in enumerate(chunk.split("\n")):
                _require_rating(line, layout, f"{name}, line {number + offset}")
            raise
        number += chunk.count("\n")

    # A download that stops within the last number still parses, but with digits missing.
    if not chunk.endswith("\n") and layout.columns[-1] == "timestamp":
        times = np.concatenate([table["timestamp"] for table in tables])
        earliest = times[:-1].min(initial=times.max())
        if earliest >= 10**8 and times[-1] < earliest // 4:
            raise BadFile(
                f"{name}, line {number}: the file seems truncated within the timestamp "
                f"{times[-1]}. Download it again. If that value is right, end the line."
            )
    return tables


def _read_to_first_rating(file: io.TextIOBase, name: str) -> tuple[_Layout, int, str]:
    """Return the layout, and the number and the text of the first line after any titles."""
    header = None
    for number, line in enumerate(iter(file.readline, ""), 1):
        place = f"{name}, line {number}"
        if "\0" in line:
            raise BadFile(f"{name} is UTF-16, or is not text. Save it as UTF-8.")
        if not line.strip(_BLANK):
            continue
        delimiter, fields = _split(line)
        if header:
            return _Layout(delimiter, header), number, line
        is_number = [bool(re.fullmatch(r"[-+\d.,][-+\d.,eE]*", field)) for field in fields]
        has_letters = any(map(str.isalpha, line))
        if sum(is_number) >= 3 or not has_letters or (delimiter and is_number[0]):
            return _Layout(delimiter, list(_DTYPES)), number, line
        header = _columns_named(fields, delimiter, place)
    raise BadFile(f"{name} holds no ratings. Download or save it again.")


def _split(line: str) -> tuple[str | None, list[str]]:
    """Return the delimiter of a line, and its fields up to the last that is not empty."""
    line = line[: csv.field_size_limit()].replace("::", "\t").rstrip(_BLANK)
    outside_quotes = "".join(line.split('"')[::2])
    for delimiter in _DELIMITERS:
        if delimiter in outside_quotes:
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            return delimiter, [field.strip() for field in fields]
    return None, line.split()


def _columns_named(fields: list[str], delimiter: str | None, place: str) -> list[str] | None:
    """Return the columns that a header names, or `None` if the line is a title."""
    columns = []
    for position, field in enumerate(fields):
        word = re.sub(r"[\W_]", "", field).lower()
        meant = [column for column, headings in _HEADINGS.items() if word in headings]
        columns.append(meant[0] if meant else f"unread {position}")
    known = [column for column in columns if column in _DTYPES]
    if sorted(known) == sorted(_DTYPES):
        return columns
    if len(known) >= 3 or (delimiter and sum(map(bool, fields)) >= 4):
        raise BadFile(
            f"{place}: cannot tell which column is which. The header must name user, item, rating "
            "and timestamp once each. If there is no timestamp, add a column of zeros."
        )
    return None


def _parse(text: str, layout: _Layout) -> np.ndarray:
    """Return the ratings in some whole lines, or raise a `ValueError`."""
    if layout.delimiter == "\t":
        text = text.replace("::", "\t")  # NumPy takes no delimiter of two characters.
    try:
        return _load(text.rstrip("\n").split("\n"), layout, read_rating=None)
    except ValueError:  # Tidying takes longer than parsing, so a file as published is spared it.
        return _load(_tidy_lines(text, layout), layout, lambda x: float(x.replace(",", ".")))


def _load(
    lines: list[str], layout: _Layout, read_rating: Callable[[str], float] | None
) -> np.ndarray:
    dtype = np.dtype([(column, _DTYPES.get(column, "U1")) for column in layout.columns])
    if not any(map(str.strip, lines)):
        return np.empty(0, dtype)
    converters: Any = {layout.columns.index("rating"): read_rating} if read_rating else None
    with warnings.catch_warnings(action="error"):  # NumPy 2.0 only warns that 1.5 is no integer.
        table = np.loadtxt(lines, dtype, None, layout.delimiter, converters, ndmin=1, quotechar='"')
    if len(table) < len(lines):
        raise ValueError("a quote is not closed")
    if not np.isfinite(table["rating"]).all() or min(table["user"].min(), table["item"].min()) < 0:
        raise ValueError("an id is negative, or a rating is not finite")
    return table


def _tidy_lines(text: str, layout: _Layout) -> list[str]:
    # Ids that have been floats are written `7.0` by pandas, and `7.000e+00` by `np.savetxt`.
    text = re.sub(r"\.0\b", "", text)
    text = re.sub(r"\d\.(\d+)[eE]\+(\d\d)\b", _written_out, text)
    lines = [line for line in text.split("\n") if line.strip(_BLANK)]
    if layout.columns[-1] in _DTYPES:  # Then any delimiters after the last field are padding.
        return [line.rstrip(" \t,;|") for line in lines]
    return lines


def _written_out(number: re.Match[str]) -> str:
    decimals, exponent = number.groups()
    if len(decimals) < int(exponent):  # A spreadsheet has dropped the last digits, as in 9.6E+08.
        return number[0]
    return f"{Decimal(number[0]).normalize():f}"


def _require_rating(line: str, layout: _Layout, place: str) -> None:
    try:
        _parse(line, layout)
    except ValueError as error:
        cause = str(error).partition(" at row")[0][:80]
        raise BadFile(
            f"{place} is not a user, an item, a rating and a timestamp ({cause}). Mend or remove "
            f"the line {line.strip()[:80]!r}. If no line has a timestamp, add a column of zeros."
        ) from None
