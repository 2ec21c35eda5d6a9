"""From a path, a folder, a glob, a brace range or a list of those to the files that they mean."""

import fnmatch
import functools
import itertools
import os
import posixpath
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxbatch._files.file import File
from jaxbatch._files.filesystems import place_of
from jaxbatch._files.paths import Paths, as_list
from jaxbatch._files.places import Entry, Place

_WILDCARD = re.compile(r"[*?\[]")
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MARKED = re.compile(r"\.|_[^=]*$")  # but `_day=1` is a partition
_LONGEST_RANGE = 10**6
_HELD_OUT = {"test", "validation", "valid", "val", "dev"}


class Wanted(NamedTuple):
    """The files that a folder means to one reader, as patterns for names in lower case."""

    title: str
    sure: str
    doubtful: str = "^$"
    """These may be data too. They are read if there are no others, and otherwise are an error."""


def find(paths: Paths, wanted: Wanted, filesystem: Any = None) -> list[File]:
    """A list and a brace range keep their order. A folder and a glob are sorted by name."""
    located = [place_of(path, filesystem) for path in as_list(paths)]
    found = located[0][0].each(lambda at: _Search(at[0], wanted).files(at[1]), located)
    return listed([file for files in found for file in files])


def file_at(path: str, filesystem: Any = None) -> File:
    """The one file of exactly this name."""
    return opened(*place_of(path, filesystem))


def opened(place: Place, path: str) -> File:
    identity = place.identify(path)
    if identity is None:
        raise _missing(place, path)
    if identity.is_folder:
        raise IsADirectoryError(
            f"{place.shown(path)} is a folder. Pass the path of the file itself."
        )
    return place.open(path, identity)


def listed(files: list[File]) -> list[File]:
    """Give one reader's files their `listing`. Saved states hold it, so it must never change.

    The names count from the folder that they share, so that a corpus may be moved.
    """
    paths = [file.name.replace(os.sep, "/") for file in files]
    shared = _shared_folder(paths)
    checksum = 0
    for file, path in zip(files, paths, strict=True):
        name = path.removeprefix(shared).lstrip("/")
        entry = f"{name}\0{file.size}\0".encode(errors="surrogateescape")
        checksum = zlib.crc32(entry, checksum)
    for file in files:
        file.listing = checksum
    return files


def holds_two_splits(names: Iterable[str]) -> str | None:
    """The name of a held-out split, if some of the names are of that and others are of train."""
    words = [set(re.findall("[a-z]+", name.lower())) for name in names]
    held = {word for each in words if "train" not in each for word in each & _HELD_OUT}
    is_mixed = held and any("train" in each and not each & _HELD_OUT for each in words)
    return min(held) if is_mixed else None


def walk(place: Place, folder: str, *, skips_marked: bool = True) -> Iterator[Entry]:
    """All that is below a folder, named from there on. It follows links, but not in a circle."""
    level = [(Entry("", folder, True), {place.real(folder)})]
    while level:
        listings, below = place.each(lambda x: place.entries(x[0].path), level), []
        for (parent, above), entries in zip(level, listings, strict=True):
            for name, path, is_folder in _unmarked(place, entries) if skips_marked else entries:
                if name.startswith(".") or (is_folder and (real := place.real(path)) in above):
                    continue
                yield (entry := Entry(f"{parent.name}/{name}".lstrip("/"), path, is_folder))
                if is_folder:
                    below.append((entry, above | {real}))
        level = below


class _Search:
    """The files of one path."""

    def __init__(self, place: Place, wanted: Wanted) -> None:
        self._place = place
        self._wanted = wanted
        self._identify = functools.cache(place.identify)

    def files(self, pattern: str) -> list[File]:
        def open_one(path: str) -> File:
            identity = self._identify(path)
            if identity is None:
                raise _missing(self._place, path)
            return self._place.open(path, identity)

        found = self._place.each(self._paths, self._without_braces(pattern))
        return self._place.each(open_one, [path for paths in found for path in paths])

    def _without_braces(self, pattern: str) -> list[str]:
        for braces in _BRACES.finditer(pattern):
            before, after = pattern[: braces.start()], pattern[braces.end() :]
            literal = before + braces[0] + after.partition("/")[0]
            if "*" in literal or not self._identify(literal):
                patterns = [before + choice + after for choice in _choices(braces)]
                if not _BRACES.search(after):
                    return patterns
                return [path for each in patterns for path in self._without_braces(each)]
        return [pattern]

    def _paths(self, pattern: str) -> list[str]:
        place, (title, sure, doubtful) = self._place, self._wanted
        identity = None if "*" in pattern else self._identify(pattern)
        if identity and not identity.is_folder:
            return [pattern]
        paths, doubted = [], []
        for match in [Entry("", pattern, True)] if identity else self._glob(pattern):
            if not match.is_folder:
                paths.append(match.path)
                continue
            for name, path, is_folder in sorted(walk(place, match.path)):
                base = posixpath.basename(name).lower()
                if not is_folder and re.search(sure, base):
                    paths.append(path)
                elif not is_folder and re.search(doubtful, base):
                    doubted.append(path)
        if not paths and not doubted:
            folder = pattern if identity else posixpath.dirname(pattern.partition("*")[0])
            glob = posixpath.join(place.shown(pattern), "*")
            raise FileNotFoundError(
                f"{place.shown(pattern)} matches no {title} file. "
                + place.describe(folder or place.here)
                + f' For files that are named otherwise, pass a glob such as "{glob}".'
                * bool(identity)
            )
        if paths:
            self._refuse_to_leave_out(doubted, set(paths))
        paths = self._each_once(paths or doubted)
        shared = len(_shared_folder(paths))
        held_out = holds_two_splits(place.plain(path[shared:]) for path in paths)
        if held_out:
            raise ValueError(
                f"{place.shown(pattern)} has files of both train and {held_out}, which would "
                'become one dataset. Pass a glob for one, such as "folder/**/*train*"; or, to join '
                "them, a list with a glob for each."
            )
        return paths

    def _refuse_to_leave_out(self, doubted: list[str], taken: set[str]) -> None:
        # Beside `a.tar`, the file `a.tar.zst` is only what it was unpacked from.
        left_out = [x for x in doubted if x not in taken and x.rpartition(".")[0] not in taken]
        if left_out:
            example = self._place.shown(min(left_out))
            suffix = posixpath.splitext(min(taken))[1]
            raise ValueError(
                f"{len(left_out)} files that may be data, such as {example}, are not named as "
                f"{self._wanted.title} files are, and would be left out. To read them, pass a glob "
                f'such as "folder/*". To leave them out, pass one such as "folder/**/*{suffix}", '
                "or a list of the files."
            )

    def _glob(self, pattern: str) -> list[Entry]:
        if not (wildcard := _WILDCARD.search(pattern)):
            return []
        root, slash, _ = pattern[: wildcard.start()].rpartition("/")
        parts = [part for part in pattern[len(root + slash) :].split("/") if part]
        found = [Entry("", root or slash or self._place.here, True)]
        for i, part in enumerate(parts, 1):
            is_last = i == len(parts) and not pattern.endswith("/")
            below = self._place.each(functools.partial(self._below, part), found)
            found = [x for entries in below for x in entries if x.is_folder or is_last]
        return sorted(found, key=lambda entry: self._place.plain(entry.path))

    def _below(self, part: str, folder: Entry) -> list[Entry]:
        """What one part of a glob matches in a folder."""
        place, name = self._place, self._place.plain(part)
        if part == "..":
            return [Entry(part, f"{folder.path}/..", True)]
        try:
            entries = list(place.entries(folder.path))
        except (FileNotFoundError, NotADirectoryError):
            return []
        if part in ("**", "."):
            return [folder, *(walk(place, folder.path) if part == "**" else ())]
        if literal := [entry for entry in entries if entry.name == name]:
            return literal
        candidates = entries if name.startswith((".", "_")) else _unmarked(place, entries)
        return [entry for entry in candidates if fnmatch.fnmatchcase(entry.name, name)]

    def _each_once(self, paths: Sequence[str]) -> list[str]:
        """A link beside its target adds nothing. Two links to a file that lies elsewhere do."""
        real, homes = self._place.real, functools.cache(self._place.real)
        shared = _shared_folder(paths)
        chosen: dict[str, str] = {}
        for path in paths:
            folder, name = posixpath.split(path)
            home = f"{homes(folder)}/{name}"
            if home not in chosen or home == homes(shared) + path[len(shared) :]:
                chosen[home] = path
        kept = {x for home, x in chosen.items() if (to := real(home)) == home or to not in chosen}
        return [path for path in dict.fromkeys(paths) if path in kept]


def _shared_folder(paths: Sequence[str]) -> str:
    folders = (path.split("/")[:-1] for path in (min(paths, default=""), max(paths, default="")))
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*folders, strict=False))
    return "/".join(name for name, _ in pairs)


def _unmarked(place: Place, entries: Iterable[Entry]) -> list[Entry]:
    """Writers mark what is not data, such as `_SUCCESS` and `_temporary/`, with a dot or a bar."""
    entries = list(entries)
    for entry in entries:
        if entry.name == "_delta_log":
            table = place.shown(posixpath.dirname(entry.path))
            raise ValueError(
                f"{table} is a Delta table, whose files also hold deleted and superseded rows. "
                f"For the live ones, pass polars.read_delta({table!r}) to from_arrow. If it has no "
                "partitions and no deletion vectors, you can also pass "
                "deltalake.DeltaTable(...).file_uris() to load_parquet."
            )
    return [entry for entry in entries if not _MARKED.match(entry.name)]


def _choices(braces: re.Match[str]) -> list[str]:
    first, last, listing = braces.groups()
    if listing is not None:
        return listing.split(",")
    if abs(int(last) - int(first)) >= _LONGEST_RANGE:
        raise ValueError(f"{braces[0]} has more than {_LONGEST_RANGE:,} names. Pass a glob.")
    is_padded = any(end.startswith("0") and len(end) > 1 for end in (first, last))
    width, step = max(len(first), len(last)) * is_padded, 1 if int(first) <= int(last) else -1
    return [str(n).zfill(width) for n in range(int(first), int(last) + step, step)]


def _missing(place: Place, path: str) -> FileNotFoundError:
    folder = posixpath.dirname(path) or place.here
    return FileNotFoundError(f"{place.shown(path)} does not exist. {place.describe(folder)}")
