"""What can be wrong with any file, whatever its format."""

import os
from pathlib import Path
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

GZIP = b"\x1f\x8b"

_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run: git lfs pull",
    b"<!doctype html": "is a web page, not the data. Download it again.",
    b"<html": "is a web page, not the data. Download it again.",
    b"pk\x03\x04": "is a zip archive, such as a .zip, .npz or .xlsx file. Extract or export it.",
}


def first_bytes(path: Path) -> bytes:
    """The beginning of a file that exists, is not empty and is not a known stand-in for data."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Pass the path of the file itself.")
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. {describe_folder(path.parent)}")
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise ValueError(f"{path} is empty. Download or save it again.")
    for start, problem in _IMPOSTORS.items():
        if head.lstrip().lower().startswith(start):
            raise ValueError(f"{path} {problem}")
    return head


def describe_folder(folder: Path) -> str:
    if not folder.is_dir():
        return f"There is no folder {folder}."
    names = sorted(entry.name for entry in folder.iterdir())
    listing = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
    return f"The folder {folder} holds: {listing or 'nothing'}."


def truncated(path: Path, shape: tuple[int, ...], claimed: int, held: int) -> ValueError:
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
