"""What can be wrong with any file, whatever its format."""

import re
from pathlib import Path

from jaxbatch._files.file import BadFile, File
from jaxbatch._files.find import opened
from jaxbatch._files.places import DISK

GZIP = b"\x1f\x8b"
COMPRESSED = r"\.(gz|gzip|zst|zstd|bz2|xz)"

_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run: git lfs pull",
    b"<!doctype html": "is a web page, not the data. Download it again.",
    b"<html": "is a web page, not the data. Download it again.",
    b"pk\x03\x04": "is a zip archive, such as a .zip, .npz or .xlsx file. Extract or export it.",
}
# By the ending of a file's name: its format, and what reads that.
_FORMATS = {
    r"\.(jsonl|ndjson)": ("JSONL", "load_jsonl"),
    r"\.(parquet|parq|pq)": ("Parquet", "load_parquet"),
    r"\.(tar|tgz)": ("a tar archive", "load_tar"),
    r"\.tfrec(ords?)?(-\d+-of-\d+)?": ("TFRecord", "load_tfrecord"),
    r"\.array_record-\d+-of-\d+": ("ArrayRecord", "load_tfds, given its folder"),
    r"\.npy": ("a NumPy array", "np.load"),
    r"\.[ct]sv": ("a table as text", "pandas.read_csv, and then from_arrow"),
}


def first_bytes(file: File | Path) -> bytes:
    """The beginning of a file that exists, is not empty and is not a known stand-in for data."""
    file = opened(DISK, str(file)) if isinstance(file, Path) else file
    refuse_empty(head := file.fetch(0, min(64, file.size)), file.name)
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
    """For a file that the reader `own` cannot read. Its name may tell which reader can."""
    for ending, (title, reader) in _FORMATS.items():
        if reader != own and re.search(f"{ending}({COMPRESSED})?$", name.lower()):
            raise BadFile(
                f"{name} is {title} by its name, and {own} cannot read it. Use {reader}; or, if it "
                "is not part of the data, pass a glob that leaves it out."
            )


def describe_folder(folder: Path) -> str:
    return DISK.describe(str(folder))


def truncated(path: Path | str, shape: tuple[int, ...], claimed: int, held: int) -> ValueError:
    return ValueError(
        f"{path} is truncated or damaged: its header claims shape {shape}, which is {claimed:,} "
        f"bytes, but it holds {held:,}. Download or save it again."
    )


def require_same_length(first: Path, first_rows: int, second: Path, second_rows: int) -> None:
    if first_rows != second_rows:
        raise ValueError(
            f"{first} has {first_rows} rows, but {second} has {second_rows}. Their lengths must "
            "match: check that they belong to the same split."
        )
