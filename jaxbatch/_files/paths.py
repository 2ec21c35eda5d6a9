"""The arguments that name files and folders, checked."""

import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]

_URL = re.compile(r"\w{2,}:/")  # pathlib leaves a URL only one of its two slashes


def as_list(paths: Paths) -> list[str]:
    """Return the argument `paths` of a reader as a list of strings."""
    is_one = isinstance(paths, str | bytes | os.PathLike | Mapping | io.IOBase)
    given: list[Any] = [paths]
    if isinstance(paths, Iterable) and not is_one:
        given = list(paths)
    if not given:
        raise ValueError("paths is empty. Pass a path, a folder, a glob or a list of paths.")
    fix = "Pass the name of a file or a folder, a glob, or a list of those, for one dataset"
    return [one_path("paths", path, fix) for path in given]


def one_path(name: str, path: Any, fix: str) -> str:
    """Return the argument `name` as text. `fix` is the advice if it is no path."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, got a {type(path).__name__}. {fix}.")
    text = os.fspath(path)
    if not isinstance(path, str) and _URL.match(text):
        raise ValueError(
            f"{name} is {path!r}, a URL that has lost a slash to pathlib. Pass it as a string: "
            f"{text.replace(':/', '://', 1)!r}."
        )
    return text


def local_path(name: str, path: PathLike, kind: str = "file or folder") -> Path:
    """Return the argument `name`, which has to be a `kind` on a disk."""
    text = str(path)
    if "://" in text or _URL.match(text):
        raise ValueError(
            f"{name} must be a path on a disk, got the URL {path}. Pass a local or a mounted "
            f"{kind}."
        )
    return Path(one_path(name, path, f"Pass the name of a {kind}")).expanduser().absolute()


def local_folder(name: str, folder: PathLike) -> Path:
    """Return the argument `name`, which is a folder on a disk. It need not exist yet."""
    path = local_path(name, folder, "folder")
    if path.is_file():
        raise NotADirectoryError(f"{name} has to be a folder, but {path} is a file. Pass a folder.")
    for place in path, *path.parents:
        if place.is_symlink() and not place.exists():
            raise FileNotFoundError(
                f"{place} is a link to {place.readlink()}, which is not there. Make or mount that "
                f"folder, or pass another {name}."
            )
    return path


def cache_folder(cache: PathLike | None) -> Path | None:
    """Return the argument `cache` of a reader."""
    if cache is None:
        return None
    return local_folder("cache", cache)
