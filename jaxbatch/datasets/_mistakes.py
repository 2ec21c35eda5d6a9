"""Errors that any reader may give: for a file that is no data at all, or is of another format."""

import re
from pathlib import Path

from jaxbatch._files.file import BadFile, File
from jaxbatch._files.names import uncompressed

# By its first bytes, in lower case: what a file is that stands where data should.
_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run: git lfs pull",
    b"<!doctype html": "is a web page, not the data. Download it again.",
    b"<html": "is a web page, not the data. Download it again.",
    b"pk\x03\x04": "is a zip archive, such as a .zip, .npz or .xlsx file. Extract or export it.",
}
# By the ending of a file's name: its format, and what reads that.
_READERS = {
    r"\.(jsonl|ndjson)": ("JSONL", "load_jsonl"),
    r"\.(parquet|parq|pq)": ("Parquet", "load_parquet"),
    r"\.(tar|tgz)": ("a tar archive", "load_tar"),
    r"\.tfrec(ords?)?": ("TFRecord", "load_tfrecord"),
    r"\.array_?record": ("ArrayRecord", "load_tfrecord"),
    r"\.arrow": ("an Arrow table", "pyarrow or Hugging Face's datasets, and then from_arrow"),
    r"\.npy": ("a NumPy array", "np.load"),
    r"\.[ct]sv": ("a table as text", "pandas.read_csv, and then from_arrow"),
}


def first_bytes(file: File) -> bytes:
    """Return the beginning of a file, which must not be empty or a known stand-in for data."""
    head = file.fetch(0, min(64, file.size))
    refuse_empty(head, file.name)
    refuse_impostor(head, file.name)
    return head


def refuse_empty(head: bytes, name: str) -> None:
    if not head:
        raise BadFile(f"{name} is empty. Download or save it again.")


def refuse_impostor(head: bytes, name: str) -> None:
    for start, problem in _IMPOSTORS.items():
        if head.lstrip().lower().startswith(start):
            raise BadFile(f"{name} {problem}")


def refuse_other_format(name: str, own: str) -> None:
    """Raise if the name of a file that the reader `own` cannot read tells which reader can."""
    for extension, (title, reader) in _READERS.items():
        if reader != own and re.search(rf"{extension}(-\d+-of-\d+)?$", uncompressed(name.lower())):
            raise BadFile(
                f"{name} is {title} by its name, and {own} cannot read it. Use {reader}; or, if it "
                "is not part of the data, pass a glob that leaves it out."
            )


def truncated(name: str, shape: tuple[int, ...], claimed: int, held: int) -> BadFile:
    return BadFile(
        f"{name} is truncated or damaged: its header claims shape {shape}, which is {claimed:,} "
        f"bytes, but it holds {held:,}. Download or save it again."
    )


def require_same_length(first: Path, first_rows: int, second: Path, second_rows: int) -> None:
    if first_rows != second_rows:
        raise ValueError(
            f"{first} has {first_rows} rows, but {second} has {second_rows}. Their lengths must "
            "match: check that they belong to the same split."
        )
