"""WebDataset shards: consecutive files of a tar archive, whose names agree, are one sample."""

import array
import re
from typing import IO, Any

import numpy as np

from jaxbatch._files.file import BadFile
from jaxbatch._files.find import find
from jaxbatch._files.framing import Contents, Found, Framing, Tables
from jaxbatch._files.names import Format
from jaxbatch._files.paths import PathLike, Paths
from jaxbatch._sources.shards import Decoder, Shards, indexed
from jaxbatch.datasets._mistakes import refuse_empty, refuse_impostor
from jaxbatch.datasets._tar_members import DANGLING, SPARSE, Members

_FORMAT = Format(".tar", r"\.tar|\.tgz")
_METADATA = re.compile(r"(\./)?__[^/]*__/")


def load_tar(paths: Paths, *, cache: PathLike | None = None, filesystem: Any = None) -> Shards:
    """The samples of WebDataset shards, as records by position.

    A sample is `{"__key__": str, suffix: bytes}`: the consecutive files of one shard whose names
    agree up to the first dot of their base name. Links within a shard are followed.

    Args:
        paths: A file, a folder, a glob, a brace range or a list of those, as paths or URLs. The
            archives must not be compressed.
        cache: A folder for the indexes, which otherwise take a pass over the headers on every
            call. An index is rebuilt if its shard has changed, or if it is damaged.
        filesystem: A file system of fsspec or pyarrow.
    """
    return Shards(indexed(find(paths, _FORMAT, filesystem), Samples(), cache), Decoder())


class Samples(Framing):
    """Sample `i` has the members `firsts[i]:firsts[i + 1]` of the other tables."""

    def compression(self, head: bytes) -> None:
        """An archive begins with the name of a file, which may look like any magic number."""

    def examine(self, head: bytes, name: str) -> None:
        refuse_empty(head, name)
        refuse_impostor(head, name)

    def scan(self, stream: IO[bytes], name: str, found: Found) -> tuple[int, Tables]:
        members = Members(stream, name)
        chosen, firsts = _samples_of(members, name)
        found(np.take(members.positions, np.take(chosen, firsts)))
        tables = {
            "firsts": np.r_[firsts, len(chosen)],
            "starts": np.take(members.starts, chosen),
            "sizes": np.take(members.sizes, chosen),
            "name_starts": np.take(members.name_offsets, chosen),
            "name_stops": np.take(members.name_offsets[1:], chosen),
            "names": np.asarray(members.joined_names),
        }
        return members.end, tables

    def unwrap(self, found: Contents) -> list[dict[str, Any]]:
        return list(map(_sample, *found))


def _samples_of(members: Members, name: str) -> tuple[array.array, array.array]:
    """Return the members that belong to samples, and which of those begins each sample."""
    chosen = array.array("q")
    firsts = array.array("q")
    # For each sample, these have a hash of its key, and one of all its members' names.
    key_hashes = array.array("q")
    member_hashes = array.array("q")
    last_key = None
    suffixes: set[str] = set()
    for number, member in enumerate(members.names()):
        key, suffix = _key_and_suffix(member)
        if not suffix or _METADATA.match(member):
            continue
        if key != last_key:
            last_key = key
            suffixes = set()
            firsts.append(len(chosen))
            key_hashes.append(hash(key))
            member_hashes.append(0)
        if members.sizes[number] == DANGLING:
            raise BadFile(
                f"{name} holds the link {member}, whose target is not a file in it. Write the "
                "shard with tar --dereference, or without that link."
            )
        if members.sizes[number] == SPARSE:
            raise BadFile(f"{name} holds {member} as a sparse file. Write it without --sparse.")
        if suffix in suffixes:
            raise BadFile(f"{name} holds {member} twice in one sample. Write it again with one.")
        suffixes.add(suffix)
        chosen.append(number)
        member_hashes[-1] ^= hash(member)

    # A key may come again with the same files, as in shards that were joined.
    if len(np.unique(member_hashes)) > len(np.unique(key_hashes)):
        raise BadFile(
            f"{name} holds files of one key apart from each other, so they would become separate "
            "samples. Unpack the shard, and write it again with tar --sort=name."
        )
    return chosen, firsts


def _sample(shard: Any, row: int, content: bytes) -> dict[str, Any]:
    """Return a sample, given the bytes from its first file to that of the next sample."""
    tables = shard.index.tables
    content_start = int(shard.index.offsets[row])
    sample: dict[str, Any] = {}
    for i in range(*tables["firsts"][row : row + 2].tolist()):
        name = tables["names"][tables["name_starts"][i] : tables["name_stops"][i]].tobytes()
        key, suffix = _key_and_suffix(name.decode(errors="surrogateescape"))
        sample["__key__"] = key
        start = int(tables["starts"][i])
        stop = start + int(tables["sizes"][i])
        if content_start <= start and stop <= content_start + len(content):
            sample[suffix] = content[start - content_start : stop - content_start]
        else:  # It is a link to the file of another sample.
            sample[suffix] = shard.file.whole(start, stop)
    return sample


def _key_and_suffix(name: str) -> tuple[str, str]:
    folder, slash, base = name.rpartition("/")
    stem, _, suffix = base.partition(".")
    if not stem:  # The file is hidden.
        suffix = ""
    return folder + slash + stem, suffix.lower()
