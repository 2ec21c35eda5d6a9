"""Which files a reader takes from a folder or a glob: all of its format, each once, or none.

The docstring of `jaxbatch.datasets` states these rules for users.
"""

import collections
import fnmatch
import itertools
import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxbatch._files.names import Format, Role, is_named_json, two_splits_in, uncompressed
from jaxbatch._files.patterns import Match, shared_folder, without_links_to_others
from jaxbatch._files.places import Place

_SHARD_NUMBER = re.compile(r"(.*?)(?<!\d)(\d{1,6})(([-_]?of[-_]?(\d{1,6}))(?!\d).*)")
_MOST_NAMED = 3  # A message names this many files.


class _Shard(NamedTuple):
    """A file whose name has a number and a total, as in `train-00001-of-00004.jsonl`."""

    match: Match
    folder: str
    prefix: str
    digits: str
    suffix: str
    total: int

    def name_with(self, number: int) -> str:
        return f"{self.prefix}{number:0{len(self.digits)}}{self.suffix}"


class Selection:
    """The choice among the files that one `pattern` covers. They all lie below `root`."""

    def __init__(self, place: Place, format_: Format, pattern: str, root: str) -> None:
        self._place = place
        self._format = format_
        self._pattern = place.shown(pattern)
        self._root = root

    def choose(self, matches: list[Match]) -> list[str]:
        """Return the paths to read, or raise if they would not be the data, whole and once."""
        roles = self._candidates(without_links_to_others(self._place, matches))
        paths = [match.path for match in roles]
        if self._format.check_folders:
            folders = set(map(posixpath.dirname, paths))
            self._format.check_folders(self._place, self._root, folders)
        self._refuse_unfinished(roles)
        self._refuse_doubtful(roles)
        self._refuse_two_splits(paths)
        for shards in self._sets_of_shards(list(roles)):
            self._refuse_missing_shards(shards)
        self._refuse_two_forms(paths)
        return paths

    def _candidates(self, matches: list[Match]) -> dict[Match, Role]:
        """Return the files that are data or may be, in their order."""
        roles = {match: self._format.role(self._name(match.path)) for match in matches}
        data = {match.path for match in matches if roles[match] is Role.DATA}
        role_of_json = self._format.role_of_json
        if role_of_json:
            jsons = [match for match in matches if match.path.lower().endswith(".json")]
            files = self._place.each(self._place.file, [match.path for match in jsons])
            has_others = not all(map(is_named_json, data))
            found = self._place.each(lambda file: role_of_json(file, has_others), files)
            roles.update(zip(jsons, found, strict=True))

        candidates: dict[Match, Role] = {}
        for match, role in roles.items():
            # A wildcard takes any extension, since it may have been written for just that one.
            if role is Role.NOTE or (role is Role.OTHER and match.wildcard is None):
                continue
            # The reader cannot take `a.tar.zst`, so `a.tar` beside it has been unpacked for it.
            if role is Role.DOUBTFUL and uncompressed(match.path) in data:
                continue
            candidates[match] = role
        return candidates

    def _refuse_unfinished(self, roles: dict[Match, Role]) -> None:
        unfinished = [match.path for match, role in roles.items() if role is Role.UNFINISHED]
        if unfinished:
            raise ValueError(
                f"{self._pattern} has data that is still being written or downloaded: "
                f"{self._listed(unfinished)}. Finish or delete that; or pass a list of the files "
                "to read."
            )

    def _refuse_doubtful(self, roles: dict[Match, Role]) -> None:
        """Files with other names are read if they are all that there is, or a wildcard has them.

        The reader then fails on any that is not of its format. A raw format has no such check.
        """
        data = [match.path for match, role in roles.items() if role is Role.DATA]
        doubted = [match for match, role in roles.items() if role is not Role.DATA]
        is_mixed = len(set(roles.values())) > 1
        is_in_folder = any(match.wildcard is None for match in doubted)
        if self._format.is_raw:
            is_refused = is_mixed or is_in_folder
        else:
            is_refused = bool(data) and is_in_folder
        if not is_refused:
            return

        message = (
            f"{self._pattern} has files that may be data, but are not named as "
            f"{self._format.title} files are: {self._listed([match.path for match in doubted])}. "
            "So that none is left out or misread, say what to do. To read them, pass a list that "
            "names them, or has a glob for them."
        )
        endings = {re.sub(r"\d", "?", self._format.ending(self._name(path))) for path in data}
        if endings and self._pattern == self._place.shown(self._root):
            globs = [posixpath.join(self._pattern, f"**/*{ending}") for ending in sorted(endings)]
            raise ValueError(f"{message} To leave them out, pass {globs}.")
        raise ValueError(f"{message} To leave them out, pass a glob that does not match them.")

    def _refuse_two_splits(self, paths: list[str]) -> None:
        start = len(shared_folder(paths))
        both = two_splits_in(self._place.plain(path[start:]).lstrip("/") for path in paths)
        if both:
            raise ValueError(
                f"{self._pattern} has files of {both}, which would become one dataset. Pass a glob "
                'for one split, such as "folder/**/*train*"; or, to join them, a list with a glob '
                "for each."
            )

    def _sets_of_shards(self, matches: list[Match]) -> Iterator[list[_Shard]]:
        """Yield the shards that belong together. Usually they are those of one folder."""
        by_name = collections.defaultdict(list)
        first_in_folder: dict[tuple[str, str], _Shard] = {}
        for match in matches:
            numbered = _SHARD_NUMBER.fullmatch(self._name(match.path))
            if not numbered:
                continue
            prefix, digits, suffix, of_total, total = numbered.groups()
            shard = _Shard(match, posixpath.dirname(match.path), prefix, digits, suffix, int(total))
            by_name[prefix, shard.total].append(shard)
            first = first_in_folder.setdefault((shard.folder, prefix), shard)
            if first.total != shard.total:
                raise ValueError(
                    f"{self._pattern} has two sets of shards, which may hold the same data: "
                    f"{self._listed([first.match.path, match.path])}. Delete one set, or pass a "
                    f'glob for one, such as "folder/*{of_total}*".'
                )

        for shards in by_name.values():
            has_repeats = len({shard.digits for shard in shards}) < len(shards)
            if not has_repeats:  # This is one set, even if it is spread over folders.
                yield shards
                continue
            by_folder = collections.defaultdict(list)
            for shard in shards:
                by_folder[shard.folder].append(shard)
            yield from by_folder.values()

    def _refuse_missing_shards(self, shards: list[_Shard]) -> None:
        example = shards[0]
        numbers = {int(shard.digits) for shard in shards}
        wildcard = example.match.wildcard or "*"

        def missing_from(first: int) -> Iterator[str]:
            for number in range(first, first + example.total):
                name = example.name_with(number)
                if number not in numbers and fnmatch.fnmatchcase(name, wildcard):
                    yield posixpath.join(example.folder, name)

        # Shards are counted from 0 or from 1. The wildcard may have passed over the one that tells.
        if 0 in numbers or example.total in numbers:
            countings = [0 if 0 in numbers else 1]
        elif self._place.probe(posixpath.join(example.folder, example.name_with(0))):
            countings = [0]
        else:
            countings = [0, 1]
        for first in countings:
            missing = list(itertools.islice(missing_from(first), _MOST_NAMED + 1))
            if missing:
                raise FileNotFoundError(
                    f"{self._pattern} lacks shards of a set of {example.total}: "
                    f"{self._listed(missing)}. Copy them there; or, to read a part of the set, "
                    "pass a list of its files or a brace range."
                )

    def _refuse_two_forms(self, paths: list[str]) -> None:
        by_stem: dict[tuple[str, str], str] = {}
        for path in paths:
            stem = (posixpath.dirname(path), self._format.stem(self._name(path)))
            first = by_stem.setdefault(stem, path)
            if first != path:
                raise ValueError(
                    f"{self._pattern} has two forms of one file, whose data would come twice: "
                    f"{self._listed([first, path])}. Delete one, or pass a glob that matches only "
                    "one. If they differ, pass a list with both."
                )

    def _name(self, path: str) -> str:
        return self._place.plain(posixpath.basename(path))

    def _listed(self, paths: list[str]) -> str:
        names = ", ".join(map(self._place.shown, paths[:_MOST_NAMED]))
        if len(paths) > _MOST_NAMED:
            return f"{names} and more"
        return names
