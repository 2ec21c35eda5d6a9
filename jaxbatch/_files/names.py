"""What the name of a file says: whether it holds a reader's data, and of which split it is."""

import collections
import enum
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from jaxbatch._files.file import File
from jaxbatch._files.places import Place

COMPRESSED = r"\.(?:gz|gzip|zst|zstd|bz2|xz|lzma|lz4|zlib|zz|deflate|snappy|br|zip)"
_SHARD = r"(?:[-_.]\d+[-_]of)?[-_]\d+"
_UNFINISHED = r"\.(?:part|partial|crdownload|download|incomplete|tmp|gstmp|aria2)$"
_EXTENSION = r"\.[a-z]\w*$(?<!\d\d)"  # Spark's `.c000` is a number.
_NOTE = re.compile(
    r"""(?ix)
    ^(readme|licen[cs]e(-[a-z]+)?|copying|notice|notes|citation|changelog)(\.(md|txt|rst|cff))?$
    | ^(?-i:[A-Z_-]+)$ | ^(make|docker)file$
    | ^(md5|sha\d*|b2|check)sums?(\.txt)?$
    | \.(crc|md5|sha\d+|sig|asc|lock|bak|orig|json)$ | ~$
    | [._](idx|index)$ | \.idx\.\w+$
    """
)

_TRAINING = re.compile(r"train(ing)?(set|data)?")
_HELD_OUT = re.compile(r"(test(ing)?|val(id(ation|ate)?)?|eval(uation)?|dev|h[eo]ldout)(set|data)?")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")


class Role(enum.Enum):
    """What a file is to one reader."""

    DATA = enum.auto()
    DOUBTFUL = enum.auto()
    """It may be data under another name, as `part-00001` and `b.jsonl.1` may."""
    UNFINISHED = enum.auto()
    """It is data that is still being written, as `b.jsonl.part` is."""
    OTHER = enum.auto()
    """Its extension is that of another format."""
    NOTE = enum.auto()
    """It only accompanies data, as a licence, a checksum, an index or `_SUCCESS` does."""


class Format(NamedTuple):
    """How the files of one reader are told from others."""

    title: str
    extension: str
    """A regular expression. A shard's number may follow it."""
    may_be_compressed: bool = False
    is_raw: bool = False
    """Any bytes are valid in this format, so the reader would not notice a stray file."""
    role_of_json: Callable[[File, bool], Role] | None = None
    """Looks into a `.json` file. It is told whether there is data with another extension."""
    check_folders: Callable[[Place, str, set[str]], None] | None = None
    """May refuse the folders that hold the files. It is told the one that was searched."""

    def role(self, name: str) -> Role:
        """Return the role of a file, by its base name."""
        finished = re.sub(f"(?i){_UNFINISHED}", "", name)
        if finished != name and self.role(finished) in (Role.DATA, Role.DOUBTFUL):
            return Role.UNFINISHED
        if self.ending(name) and not name.lower().endswith(".json"):
            return Role.DATA
        if _NOTE.search(name):
            return Role.NOTE
        if re.search(f"(?i)(?:{self.extension})(?![a-z])", name):
            return Role.DOUBTFUL
        if name.startswith("_"):
            return Role.NOTE
        if re.search(f"(?i){_EXTENSION}", uncompressed(name)):
            return Role.OTHER
        return Role.DOUBTFUL

    def ending(self, name: str) -> str:
        """Return the extension and all that follows it, if the name is of this format."""
        compression = f"(?:{COMPRESSED})?" if self.may_be_compressed else ""
        found = re.search(f"(?i)(?:{self.extension}){compression}(?:{_SHARD})?{compression}$", name)
        return found[0] if found else ""

    def stem(self, name: str) -> str:
        """Return what two names have in common if they are two forms of one file."""
        stem = re.sub(f"(?i)(?:{self.extension}|{COMPRESSED})(?![a-z0-9])", "", name)
        if "-of-" in name:
            # Hugging Face has put a hash in the name of each upload of a shard.
            stem = re.sub(r"(?<=\d)-[0-9a-f]{16}$", "", stem)
        return stem


def uncompressed(name: str) -> str:
    return re.sub(f"(?i){COMPRESSED}$", "", name)


def is_named_json(name: str) -> bool:
    return uncompressed(name).lower().endswith(".json")


def split_words(name: str) -> tuple[list[str], list[str]]:
    """Return the words in a name that stand for splits, and its other words."""
    splits = []
    others = []
    for word in map(str.lower, _WORD.findall(name)):
        if _TRAINING.fullmatch(word):
            splits.append("train")
        elif _HELD_OUT.fullmatch(word):
            splits.append(word)
        else:
            others.append(word)
    return splits, others


def two_splits_in(names: Iterable[str]) -> str | None:
    """If some names are of the training split and others are held out, say so for a message.

    Words that all these names have tell nothing, as `eval` in `eval_train` and `eval_test`.
    """
    counts = {}
    for name in names:
        splits, _ = split_words(name)
        if splits:
            counts[name] = collections.Counter(splits)
    shared = next(iter(counts.values()), collections.Counter())
    for count in counts.values():
        shared = shared & count

    first_name_of: dict[str, str] = {}
    for name, count in counts.items():
        own = count - shared
        if own:  # `train_eval` is held out.
            first_name_of.setdefault(min(own.keys() - {"train"}, default="train"), name)
    training = first_name_of.pop("train", None)
    if not (training and first_name_of):
        return None
    split, held_out = min(first_name_of.items())
    return f"both train and {split} ({training} and {held_out})"
