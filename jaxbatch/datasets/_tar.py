"""WebDataset shards: consecutive files of a tar archive, whose names agree, are one sample."""

import array
import posixpath
import re
import tarfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from jaxbatch._files.file import BadFile
from jaxbatch._files.find import Wanted, find
from jaxbatch._files.framing import PIECE, Contents, Found, Framing, Tables, compression_of
from jaxbatch._files.paths import PathLike, Paths
from jaxbatch._sources.shards import Decoder, Shards, indexed
from jaxbatch.datasets._files import refuse_empty, refuse_impostor, refuse_other_format

_WANTED = Wanted(".tar", r"\.(tar|tgz|tar\.gz)$", r"\.tar\.(zst|xz|bz2|lz4)$")
_UNPACKERS = {"gzip": "gunzip", "bz2": "bunzip2", "lzma": "unxz", "zstd": "unzstd"}
_METADATA = re.compile(r"(\./)?__[^/]*__/")
_LONGEST_CHAIN = 40  # of links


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
    return Shards(indexed(find(paths, _WANTED, filesystem), Samples(), cache), Decoder())


class Samples(Framing):
    """Sample `i` has the members `firsts[i]:firsts[i + 1]` of the other tables."""

    def compression(self, head: bytes, name: str) -> None:
        if compression := compression_of(head):
            refuse_other_format(name, "load_tar")
            raise BadFile(
                f"{name} is compressed, so it cannot be read by offset. Unpack it with "
                f"{_UNPACKERS[compression]}, to a plain .tar."
            )

    def examine(self, head: bytes, name: str) -> None:
        refuse_empty(head, name)
        refuse_impostor(head, name)

    def scan(self, stream: IO[bytes], name: str, found: Found) -> tuple[int, Tables]:
        members = _Members(stream, name)
        firsts, chosen, key_hashes, name_hashes = (array.array("q") for _ in range(4))
        key = None
        suffixes: set[str] = set()
        for i, member in enumerate(members.names()):
            new_key, suffix = _key_and_suffix(member)
            if not suffix or _METADATA.match(member):
                continue
            if members.sizes[i] < 0:
                raise BadFile(
                    f"{name} holds the link {member}, whose target is not a file in it. Write the "
                    "shard with tar --dereference, or without that link."
                )
            if new_key != key:
                key, suffixes = new_key, set()
                firsts.append(len(chosen))
                key_hashes.append(hash(key))
            if suffix in suffixes:
                raise _unreadable(name, member, "twice in one sample")
            suffixes.add(suffix)
            chosen.append(i)
            name_hashes.append(hash(member))
        if len(np.unique(key_hashes)) < len(firsts) and len(np.unique(name_hashes)) == len(chosen):
            raise BadFile(
                f"{name} holds files of one key apart from each other, so they would become "
                "separate samples. Unpack the shard, and write it again with tar --sort=name."
            )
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
        return list(map(self._sample, *found))

    def _sample(self, shard: Any, row: int, content: bytes) -> dict[str, Any]:
        tables, base, sample = shard.index.tables, int(shard.index.offsets[row]), dict[str, Any]()
        for i in range(*tables["firsts"][row : row + 2].tolist()):
            name = tables["names"][tables["name_starts"][i] : tables["name_stops"][i]].tobytes()
            sample["__key__"], suffix = _key_and_suffix(name.decode(errors="surrogateescape"))
            start, stop = (at := int(tables["starts"][i])), at + int(tables["sizes"][i])
            is_here = base <= start and stop <= base + len(content)  # a link may lead elsewhere
            sample[suffix] = (
                content[start - base : stop - base] if is_here else shard.file.whole(start, stop)
            )
        return sample


class _Members:
    """The files and links of an archive. A link has its target's bytes, or else a size of -1."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self.positions, self.starts, self.sizes = (array.array("q") for _ in range(3))
        self.joined_names, self.name_offsets, self.end = bytearray(), array.array("q", [0]), 0
        links = {}
        for member in _headers(stream, name):
            if member.issparse() and _key_and_suffix(member.name)[1]:
                raise _unreadable(name, member.name, "as a sparse file")
            if member.islnk() or member.issym():
                folder = posixpath.dirname(member.name) if member.issym() else ""
                links[len(self.sizes)] = posixpath.normpath(posixpath.join(folder, member.linkname))
            elif not member.isreg() or member.issparse():
                continue
            self.joined_names += member.name.encode(errors="surrogateescape")
            self.name_offsets.append(len(self.joined_names))
            self.positions.append(member.offset_data)
            self.starts.append(member.offset_data)
            self.sizes.append(member.size if member.isreg() else -1)
            self.end = member.offset_data + max(self.sizes[-1], 0)
        if links:
            self._follow(links)

    def names(self) -> Iterator[str]:
        for start, stop in zip(self.name_offsets, self.name_offsets[1:], strict=False):
            yield self.joined_names[start:stop].decode(errors="surrogateescape")

    def _follow(self, links: dict[int, str]) -> None:
        targets, names = set(links.values()), enumerate(map(posixpath.normpath, self.names()))
        numbers = {name: i for i, name in names if name in targets}
        for link in links:
            target: int | None = link
            for _ in range(_LONGEST_CHAIN):
                target = numbers.get(links[target]) if target in links else target
            if target is not None and target not in links:
                self.starts[link], self.sizes[link] = self.starts[target], self.sizes[target]


def _headers(stream: IO[bytes], name: str) -> Iterator[tarfile.TarInfo]:
    """Those of every archive in the stream, as `cat a.tar b.tar` lays them end to end."""
    try:
        while True:
            with tarfile.TarFile(fileobj=stream, encoding="utf-8") as archive:
                while (member := archive.next()) is not None:
                    archive.members.clear()  # type: ignore[attr-defined]
                    yield member
            # `tarfile` takes a header that is missing, damaged or all zeros for the end.
            if not _pass_end_marker(stream, archive.offset):
                return
    except tarfile.TarError as error:
        refuse_other_format(name, "load_tar")
        raise BadFile(
            f"{name} is truncated, damaged or not a tar archive ({error}). Copy it again."
        ) from error


def _pass_end_marker(stream: IO[bytes], start: int) -> bool:
    """Go past the zeros that end an archive. It gives whether anything follows them."""
    stream.seek(stop := start)
    rest = b""
    while not rest and (block := stream.read(PIECE)):
        rest = block.lstrip(b"\0")
        stop += len(block) - len(rest)
    if stop - start < tarfile.BLOCKSIZE:
        raise tarfile.ReadError(f"no end marker at byte {start:,}")
    # Writers fill the last record, whose size is 10,240 or a power of two.
    if stop - start > 2 * tarfile.BLOCKSIZE + max(tarfile.RECORDSIZE, stop & -stop):
        raise tarfile.ReadError(
            f"{stop - start:,} zeros from byte {start:,}, as in a download under way"
        )
    stream.seek(stop)
    return bool(rest)


def _key_and_suffix(name: str) -> tuple[str, str]:
    folder, slash, base = name.rpartition("/")
    stem, _, suffix = base.partition(".")
    return folder + slash + stem, suffix.lower() if stem else ""


def _unreadable(name: str, member: str, problem: str) -> BadFile:
    return BadFile(f"{name} holds {member} {problem}. Write the shard again without that.")
