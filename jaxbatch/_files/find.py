"""From the `paths` that a reader is given to its files.

`patterns.py` finds what a folder or a glob covers, and `selection.py` chooses among that.
"""

import os
import posixpath
import zlib
from typing import Any

from jaxbatch._files import patterns
from jaxbatch._files.file import File
from jaxbatch._files.locate import locate
from jaxbatch._files.names import Format
from jaxbatch._files.paths import Paths, as_list
from jaxbatch._files.places import Place
from jaxbatch._files.selection import Selection


def find(paths: Paths, format_: Format, filesystem: Any = None) -> list[File]:
    """Return the files in their order: a list's and a brace range's own, and else by name."""
    located = locate(as_list(paths), filesystem)
    first_place, _ = located[0]

    def files_of(located_path: tuple[Place, str]) -> list[File]:
        place, path = located_path
        expanded = patterns.without_braces(place, path)
        return _joined(place.each(lambda pattern: _files(place, pattern, format_), expanded))

    return listed(_joined(first_place.each(files_of, located)))


def listed(files: list[File]) -> list[File]:
    """Give one reader's files their `listing`. Saved states hold it, so it must never change.

    The names count from the folder that they share, so that a corpus may be moved.
    """
    paths = [file.name.replace(os.sep, "/") for file in files]
    shared = patterns.shared_folder(paths)
    checksum = 0
    for file, path in zip(files, paths, strict=True):
        name = path.removeprefix(shared).lstrip("/")
        entry = f"{name}\0{file.size}\0".encode(errors="surrogateescape")
        checksum = zlib.crc32(entry, checksum)
    for file in files:
        file.listing = checksum
    return files


def _files(place: Place, pattern: str, format_: Format) -> list[File]:
    """Return the files of one file's name, one folder or one glob."""
    identity = None if "*" in pattern else place.identify(pattern)
    if identity and not identity.is_folder:
        return [place.open(pattern, identity)]

    advice = ""
    if identity:
        root = pattern
        matches = patterns.in_folder(place, pattern)
        glob = posixpath.join(place.shown(pattern), "*")
        advice = f' For files that are named otherwise, pass a glob such as "{glob}".'
    elif patterns.has_wildcard(pattern):
        root = patterns.root_of(place, pattern)
        matches = patterns.in_glob(place, pattern)
    else:
        root = posixpath.dirname(pattern) or place.here
        matches = []
    paths = Selection(place, format_, pattern, root).choose(matches)
    if not paths:
        problem = f"{place.shown(pattern)} matches no {format_.title} file."
        raise FileNotFoundError(f"{problem} {place.describe(root)}{advice}")
    return place.each(place.file, paths)


def _joined(lists: list[list[File]]) -> list[File]:
    return [file for files in lists for file in files]
