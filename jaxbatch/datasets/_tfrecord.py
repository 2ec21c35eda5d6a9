"""TFRecord: each record stands between its length and a checksum."""

import functools
import struct
from typing import IO, Any

import numpy as np

from jaxbatch._core.extras import require
from jaxbatch._files import framing
from jaxbatch._files.file import BadFile
from jaxbatch._files.find import Wanted, find
from jaxbatch._files.framing import PIECE, Contents, Found, Framing, Tables
from jaxbatch._files.paths import PathLike, Paths
from jaxbatch._sources.shards import Decoder, Shards, indexed
from jaxbatch.datasets._example import Examples
from jaxbatch.datasets._files import refuse_impostor, refuse_other_format

_WANTED = Wanted("TFRecord", r"\.tfrecord|-of-", r"\.tfrec$|\.records?$")
_HEADER, _FOOTER = 12, 4  # bytes
_LARGE = 2**15  # after a record of this size, only the next header is read, and not a whole piece


def load_tfrecord(
    paths: Paths, *, parse: bool = True, cache: PathLike | None = None, filesystem: Any = None
) -> Shards:
    """The records of TFRecord files, by position, with their checksums checked.

    A record is a dict from each feature's name to a vector of int64 or float32, or a list of bytes.
    The feature lists of a `SequenceExample` are lists of those. Plain files allow a full shuffle,
    and a gzipped file is a chunk, for `Chunks`. It needs the `tfrecord` extra, and no TensorFlow.

    Args:
        paths: A file, a folder, a glob, a brace range or a list of those, as paths or URLs. A
            folder means the files whose names hold `.tfrecord` or `-of-`.
        parse: With `False`, a record is its bytes.
        cache: A folder for the indexes, which otherwise take a pass over the files on every call.
        filesystem: A file system of fsspec or pyarrow.
    """
    if parse not in (False, True):
        raise TypeError(
            f"parse must be True or False, got {parse!r:.40}. The features need no description. "
            "To change each record, use Records(data, map=)."
        )
    frames, decoder = Frames(), Examples() if parse else Decoder()
    return Shards(indexed(find(paths, _WANTED, filesystem), frames, cache), decoder)


class Frames(Framing):
    def __init__(self) -> None:
        _crc32c()  # a missing extra is named now

    def compression(self, head: bytes, name: str) -> str | None:
        """The length of a plain file's first record may look like any magic number."""
        return None if _is_header(head[:_HEADER]) else super().compression(head, name)

    def examine(self, head: bytes, name: str) -> None:
        if len(head) >= _HEADER and not _is_header(head[:_HEADER]):
            refuse_impostor(head, name)
            refuse_other_format(name, "load_tfrecord")
            raise BadFile(
                f"{name} does not begin with a length and its checksum. It is damaged, is not "
                "TFRecord, or has ZLIB compression in place of GZIP. Write or copy it again; or, "
                "if it is no shard, pass a glob that leaves it out."
            )

    def scan(self, stream: IO[bytes], name: str, found: Found) -> tuple[int, Tables]:
        steps: dict[bytes, int] = {}  # by header, since small records have few lengths
        starts: list[int] = []
        block, base, at, step, count = b"", 0, 0, 0, 0  # `block` has the bytes from `base` on
        while True:
            if at - base + _HEADER > len(block):
                if starts and at - starts[0] >= PIECE:
                    found(starts)
                    starts, count = [], count + len(starts)
                if at > base + len(block) and not _skip_to(stream, at):
                    raise _cut_short(name, count + len(starts) - 1)
                block, base = (
                    block[at - base :] + stream.read(_HEADER if step > _LARGE else PIECE),
                    at,
                )
                if not block:
                    found(starts)
                    return at, {}
            if not (step := steps.get(header := block[at - base : at - base + _HEADER], 0)):
                step = _step(header, name, count + len(starts), at)
                if step <= _LARGE:
                    steps[header] = step
            starts.append(at)
            at += step

    def unwrap(self, found: Contents) -> list[bytes]:
        records = [content[_HEADER:-_FOOTER] for content in found.contents]
        stated = b"".join([content[-_FOOTER:] for content in found.contents])
        computed = np.fromiter(map(_crc32c(), records), "<u4", len(records))
        if _masked(computed).astype("<u4").tobytes() != stated:
            raise ValueError("its checksum is wrong")
        return records


def _step(header: bytes, name: str, row: int, at: int) -> int:
    """How far it is from a header to the next."""
    if len(header) < _HEADER:
        raise _cut_short(name, row)
    if not _is_header(header):
        raise BadFile(
            f"{name} is damaged: the length of record {row}, at byte {at:,}, fails its checksum, "
            "so the later records cannot be found. Copy it again."
        )
    if (length := int.from_bytes(header[:8], "little")) > framing.LARGEST_RECORD:
        raise framing.too_large(name, f"record {row}")
    return _HEADER + length + _FOOTER


def _skip_to(stream: IO[bytes], at: int) -> bool:
    """Whether the stream is that long, which seeking alone does not tell."""
    stream.seek(at - 1)
    return bool(stream.read(1))


def _is_header(header: bytes) -> bool:
    return struct.pack("<I", _masked(_crc32c()(header[:8]))) == header[8:]


def _masked(crc: Any) -> Any:
    """A checksum as TFRecord stores it, or an array of them."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.cache
def _crc32c() -> Any:
    return require("google_crc32c", "Reading TFRecord", "tfrecord").value


def _cut_short(name: str, row: int) -> BadFile:
    return BadFile(f"{name} is truncated: it ends inside record {row}. Copy it again.")
