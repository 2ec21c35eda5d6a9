"""From a path, a folder, a glob or a list of paths to the files that they mean."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from jaxbatch.datasets._files import PathLike, describe_folder

Paths: TypeAlias = PathLike | Iterable[PathLike]


def as_list(paths: Paths) -> list[str]:
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not given:
        raise ValueError("paths is empty. Pass a path, a folder, a glob or a list of paths.")
    return [os.fspath(path) for path in given]


def expand(paths: Paths, suffixes: tuple[str, ...]) -> list[str]:
    """Absolute paths. A list keeps its order; a folder or a glob is sorted by name.

    A folder means its files with one of the `suffixes`, at any depth.
    """
    found = []
    for path in map(os.path.expanduser, as_list(paths)):
        if os.path.isfile(path):
            found.append(os.path.abspath(path))
            continue
        matches = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
        files = []
        for match in matches:
            if os.path.isdir(match):
                names = (name for name in walk(match) if is_data(name, suffixes))
                files += [os.path.join(match, name) for name in sorted(names)]
            elif not os.path.basename(match).startswith("_"):
                files.append(match)
        if not files:
            folder = Path(path) if os.path.isdir(path) else Path(path).parent
            raise FileNotFoundError(
                f"{path} matches no {' or '.join(suffixes)} file. {describe_folder(folder)}"
            )
        found += dict.fromkeys(map(os.path.abspath, files))
    return found


def is_data(relative: str, suffixes: tuple[str, ...]) -> bool:
    """Writers mark what is not data, such as `_SUCCESS` and `_temporary/`, with a dot or a bar."""
    is_marked = any(name.startswith(("_", ".")) and "=" not in name for name in relative.split("/"))
    return relative.lower().endswith(suffixes) and not is_marked


def walk(folder: str, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The files below a folder that are not hidden, with `/` between names. It follows links."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
            else:
                yield prefix + entry.name
