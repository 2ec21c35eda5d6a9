"""Brace ranges, wildcards and folders, turned into the paths of the files that they cover.

It knows no format. `selection.py` decides which of those files a reader takes.
"""

import fnmatch
import functools
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxbatch._files.places import Entry, Place

_WILDCARD = re.compile(r"[*?\[]")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_LONGEST_RANGE = 10**6

# Spark and its like work in folders such as `_temporary`, but `_day=1` is a partition.
_WORK_FOLDER = re.compile(r"_(?!_)[^=]*|__magic.*")

THUMBNAILS = "@eaDir"
"""The hidden folder that Synology's servers put in every other."""


class Match(NamedTuple):
    """A file that a folder or a glob covers."""

    path: str
    wildcard: str | None
    """The last part of the glob, if that matched its name. `None` if it lies in a given folder."""


def without_braces(place: Place, pattern: str) -> list[str]:
    """Return the patterns that braces stand for. Braces in a name that exists are left alone."""
    for braces in _BRACES.finditer(pattern):
        before = pattern[: braces.start()]
        after = pattern[braces.end() :]
        literal = before + braces[0] + after.partition("/")[0]
        if "*" not in literal and place.probe(literal):
            continue
        patterns = []
        for choice in _choices(braces):
            if _BRACES.search(after):
                patterns += without_braces(place, before + choice + after)
            else:
                patterns.append(before + choice + after)
        return patterns
    return [pattern]


def has_wildcard(pattern: str) -> bool:
    return bool(_WILDCARD.search(pattern))


def root_of(place: Place, glob: str) -> str:
    """Return the folder that comes before the first wildcard."""
    root, slash, _ = _WILDCARD.split(glob)[0].rpartition("/")
    return root or slash or place.here


def in_folder(place: Place, folder: str) -> list[Match]:
    """Return the files at any depth of a folder, sorted by name."""
    entries = sorted(walk(place, folder))
    return [Match(entry.path, None) for entry in entries if not entry.is_folder]


def in_glob(place: Place, glob: str) -> list[Match]:
    """Return the files that match, and those in the folders that match, sorted by name."""
    start = _WILDCARD.split(glob)[0].rfind("/") + 1
    parts = [part for part in glob[start:].split("/") if part]
    found = [Entry("", root_of(place, glob), is_folder=True)]
    for part in parts:
        folders = [entry for entry in found if entry.is_folder]
        found = []
        for entries in place.each(functools.partial(_matching, place, part), folders):
            found += entries

    matches = []
    for entry in sorted(found, key=lambda entry: place.plain(entry.path)):
        if entry.is_folder:
            matches += in_folder(place, entry.path)
        elif not glob.endswith("/"):
            matches.append(Match(entry.path, place.plain(parts[-1])))
    return matches


def walk(place: Place, folder: str, *, skips_work_folders: bool = True) -> Iterator[Entry]:
    """Yield all that is below a folder and is not hidden, with names that begin there.

    It follows links, but not in a circle.
    """
    # Each folder comes with the real paths of itself and of the folders above it.
    level = [(Entry("", folder, is_folder=True), {place.real(folder)})]
    while level:
        listings = place.each(place.entries, [parent.path for parent, _ in level])
        next_level = []
        for (parent, above), entries in zip(level, listings, strict=True):
            for entry in entries:
                if is_hidden(entry) or (skips_work_folders and _is_work_folder(entry)):
                    continue
                name = f"{parent.name}/{entry.name}".lstrip("/")
                named = Entry(name, entry.path, entry.is_folder)
                if entry.is_folder:
                    real = place.real(entry.path)
                    if real in above:
                        continue
                    next_level.append((named, above | {real}))
                yield named
        level = next_level


def is_hidden(entry: Entry) -> bool:
    return entry.name.startswith(".") or entry.name == THUMBNAILS


def shared_folder(paths: list[str]) -> str:
    """Return the deepest folder that holds all the paths."""
    first = min(paths, default="").split("/")[:-1]
    last = max(paths, default="").split("/")[:-1]
    shared = []
    for one, other in zip(first, last, strict=False):
        if one != other:
            break
        shared.append(one)
    return "/".join(shared)


def without_links_to_others(place: Place, matches: list[Match]) -> list[Match]:
    """Keep one path to each file. But two links to a file that lies elsewhere both count.

    That is how the cache of Hugging Face holds two files with equal contents.
    """
    real_folder = functools.cache(place.real)
    shared = shared_folder([match.path for match in matches])
    # A file's location is its name in the real folder. It may itself be a link.
    by_location: dict[str, Match] = {}
    for match in matches:
        folder, name = posixpath.split(match.path)
        location = f"{real_folder(folder)}/{name}"
        is_direct = location == real_folder(shared) + match.path[len(shared) :]
        if is_direct or location not in by_location:
            by_location[location] = match

    kept = {}
    for location, match in by_location.items():
        target = place.real(location)
        if target == location or target not in by_location:
            kept[match.path] = match
    in_order = dict.fromkeys(match.path for match in matches)
    return [kept[path] for path in in_order if path in kept]


def _matching(place: Place, part: str, folder: Entry) -> list[Entry]:
    """Return what one part of a glob matches in a folder."""
    if part == "..":
        return [Entry(part, f"{folder.path}/..", is_folder=True)]
    try:
        entries = list(place.entries(folder.path))
    except (FileNotFoundError, NotADirectoryError):
        return []
    if part == ".":
        return [folder]
    if part == "**":
        return [folder, *walk(place, folder.path)]

    name = place.plain(part)
    literal = [entry for entry in entries if entry.name == name]
    if literal:
        return literal
    if not name.startswith((".", "_")):
        entries = [x for x in entries if not is_hidden(x) and not _is_work_folder(x)]
    return [entry for entry in entries if fnmatch.fnmatchcase(entry.name, name)]


def _is_work_folder(entry: Entry) -> bool:
    return entry.is_folder and bool(_WORK_FOLDER.fullmatch(entry.name))


def _choices(braces: re.Match[str]) -> list[str]:
    first, last, listing = braces.groups()
    if listing is not None:
        return listing.split(",")
    if abs(int(last) - int(first)) >= _LONGEST_RANGE:
        raise ValueError(f"{braces[0]} has more than {_LONGEST_RANGE:,} names. Pass a glob.")
    width = 0
    if any(end.startswith("0") and len(end) > 1 for end in (first, last)):
        width = max(len(first), len(last))
    step = 1 if int(first) <= int(last) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]
