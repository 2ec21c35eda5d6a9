"""The files in a tar archive, and where their bytes lie. `_tar.py` groups them into samples."""

import array
import posixpath
import tarfile
from collections.abc import Iterator
from typing import IO

from jaxbatch._core.arrays import ceil_div
from jaxbatch._files.compression import compression_of
from jaxbatch._files.file import BadFile
from jaxbatch._files.framing import PIECE
from jaxbatch.datasets._mistakes import refuse_other_format

DANGLING = -1
"""The size of a link whose target is no file of the archive."""
SPARSE = -2
"""The size of a sparse file, whose bytes do not lie in one piece."""

_LONGEST_CHAIN = 40  # of links
_UNPACKERS = {"gzip": "gunzip", "bz2": "bunzip2", "lzma": "unxz", "zstd": "unzstd"}
# A writer ends an archive with two blocks of zeros, and then fills up its last record with more.
_END_MARKER = 2 * tarfile.BLOCKSIZE
_RECORD_SIZES = {tarfile.RECORDSIZE, *(2**power for power in range(9, 25))}


class Members:
    """The files and links of an archive, in arrays. A link has the bytes of its target."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
        self.positions = array.array("q")
        """Where the header of each member ends."""
        self.starts = array.array("q")
        """Where its bytes begin. That is the same, except for a link."""
        self.sizes = array.array("q")
        self.joined_names = bytearray()
        self.name_offsets = array.array("q", [0])
        self.end = 0
        targets = {}
        for member in _headers(stream, name):
            if member.islnk() or member.issym():
                folder = posixpath.dirname(member.name) if member.issym() else ""
                target = posixpath.normpath(posixpath.join(folder, member.linkname))
                targets[len(self.sizes)] = target
                self._add(member, DANGLING)
            elif member.issparse():
                self._add(member, SPARSE)
            elif member.isreg():
                self._add(member, member.size)
        if targets:
            self._follow_links(targets)

    def names(self) -> Iterator[str]:
        for start, stop in zip(self.name_offsets, self.name_offsets[1:], strict=False):
            yield self.joined_names[start:stop].decode(errors="surrogateescape")

    def _add(self, member: tarfile.TarInfo, size: int) -> None:
        self.joined_names += member.name.encode(errors="surrogateescape")
        self.name_offsets.append(len(self.joined_names))
        self.positions.append(member.offset_data)
        self.starts.append(member.offset_data)
        self.sizes.append(size)
        self.end = member.offset_data + max(size, 0)

    def _follow_links(self, targets: dict[int, str]) -> None:
        wanted = set(targets.values())
        numbers = {}
        for number, name in enumerate(map(posixpath.normpath, self.names())):
            if name in wanted:
                numbers[name] = number
        for link in targets:
            member = link
            for _ in range(_LONGEST_CHAIN):
                if member not in targets:
                    break
                member = numbers.get(targets[member], member)
            self.starts[link] = self.starts[member]
            self.sizes[link] = self.sizes[member]


def _headers(stream: IO[bytes], name: str) -> Iterator[tarfile.TarInfo]:
    """Yield those of every archive in the stream, as `cat a.tar b.tar` lays them end to end."""
    ends = []  # For each archive, this has where its zeros begin and end.
    try:
        has_more = True
        while has_more:
            with tarfile.TarFile(fileobj=stream, encoding="utf-8") as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    yield member
            # `tarfile` takes a header that is missing, damaged or all zeros for the end.
            has_more = _pass_zeros(stream, archive.offset)
            ends.append((archive.offset, stream.tell()))
        _check_ends(ends)
    except tarfile.TarError as error:
        refuse_other_format(name, "load_tar")
        stream.seek(0)
        compression = compression_of(stream.read(tarfile.BLOCKSIZE))
        if compression:
            raise BadFile(
                f"{name} is compressed, so it cannot be read by offset. Unpack it with "
                f"{_UNPACKERS[compression]}, to a plain .tar."
            ) from None
        raise BadFile(
            f"{name} is truncated, damaged or not a tar archive ({error}). Copy it again."
        ) from error


def _pass_zeros(stream: IO[bytes], start: int) -> bool:
    """Go past the zeros that end an archive, and return whether anything follows them."""
    stream.seek(start)
    stop = start
    rest = b""
    while not rest:
        block = stream.read(PIECE)
        if not block:
            break
        rest = block.lstrip(b"\0")
        stop += len(block) - len(rest)
    if stop - start < (_END_MARKER if rest else tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"there is no header and no end marker at byte {start:,}")
    stream.seek(stop)
    return bool(rest)


def _check_ends(ends: list[tuple[int, int]]) -> None:
    """Raise for zeros that no writer made, since those stand where files have been lost."""
    first_start, first_stop = ends[0]
    if len(ends) == 1 and first_stop - first_start <= _END_MARKER + tarfile.RECORDSIZE:
        return  # Even a writer of its own kind may end with this many.
    # Any others are trusted only if every archive was filled up to the same size of record.
    sizes = _RECORD_SIZES
    origin = 0
    for start, stop in ends:
        needed = start + _END_MARKER - origin
        sizes = {size for size in sizes if ceil_div(needed, size) * size == stop - origin}
        origin = stop
    if not sizes:
        raise tarfile.ReadError(
            f"it has {first_stop - first_start:,} zeros from byte {first_start:,} on; if cat has "
            "joined the archives of different programs, load those apart"
        )
