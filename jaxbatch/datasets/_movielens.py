"""MovieLens ratings, as published and as spreadsheets and editors save them."""

import codecs
import io
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxbatch._files.paths import PathLike
from jaxbatch.datasets._files import GZIP, describe_folder, first_bytes
from jaxbatch.datasets._ratings_format import COLUMNS, RatingsFormat, detect_format

_FILE_NAMES = ("u.data", "ratings.dat", "ratings.csv")
_CHUNK = 2**18  # characters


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
    path = _find(Path(path).expanduser())
    with path.open(encoding=_encoding(path), errors="replace") as file:
        form, line, first = detect_format(file, path)
        chunks = []
        for text in itertools.chain([first], _chunks(file)):
            chunks.append(_parse(text, form, line))
            line += text.count("\n")
    ratings = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in COLUMNS}
    if not text.endswith("\n") and form.columns[-1] == "timestamp":
        _check_last_timestamp(ratings["timestamp"], path, line)
    for name in ("user", "item"):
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
        raise FileNotFoundError(f"Found none of {', '.join(_FILE_NAMES)}. {describe_folder(path)}")
    if len(found) > 1:
        raise ValueError(f"{path} holds both {found[0].name} and {found[1].name}. Pass one file.")
    return found[0]


def _encoding(path: Path) -> str:
    head = first_bytes(path)
    if head.startswith(GZIP):
        raise ValueError(f"{path} is compressed. Unpack it with gunzip.")
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(head) > 1 and head[:2].count(0) == 1:
        return "utf-16-le" if head[0] else "utf-16-be"
    return "utf-8-sig"  # other encodings differ only in titles and in columns that are not read


def _chunks(file: io.TextIOBase) -> Iterator[str]:
    while text := file.read(_CHUNK):
        yield text + file.readline()


def _parse(text: str, form: RatingsFormat, line: int) -> np.ndarray:
    """Whole lines, of which the first has the number `line`.

    NumPy's parser is many times quicker, and takes all that is plain. `form.parse` has the last
    word on anything else, and names the line at fault.
    """
    plain, delimiter = text, form.delimiter
    if delimiter != ",":
        plain = plain.replace(",", ".")
    if delimiter == "::":
        plain, delimiter = plain.replace("::", ","), ","
    try:
        with warnings.catch_warnings(action="error"):
            lines, between = plain.split("\n"), delimiter.strip(" ") or None
            table = np.loadtxt(lines, form.dtype, None, between, ndmin=1, quotechar='"')
        valid = np.isfinite(table["rating"]) & (table["user"] >= 0) & (table["item"] >= 0)
        if valid.all() and ('"' not in text or len(table) >= text.count("\n")):
            return table
    except (ValueError, Warning):
        pass
    rows = (form.parse(row, number) for number, row in enumerate(text.split("\n"), line))
    return np.array(list(filter(None, rows)), form.dtype)


def _check_last_timestamp(timestamps: np.ndarray, path: Path, line: int) -> None:
    """A download that stops within the last number still parses, but with digits missing."""
    earliest = timestamps[:-1].min(initial=timestamps.max())
    if earliest >= 10**8 and timestamps[-1] < earliest // 4:
        raise ValueError(
            f"{path}, line {line}: the file seems truncated within the timestamp {timestamps[-1]}. "
            "Download it again. If that value is right, end the line with a newline."
        )
