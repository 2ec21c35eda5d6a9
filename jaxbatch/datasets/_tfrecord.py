"""TFRecord: each record stands between its length and a checksum."""

import functools
import struct
from typing import IO, Any

import numpy as np

from jaxbatch._core.extras import require
from jaxbatch._files import framing
from jaxbatch._files.compression import compression_of, may_be_zlib
from jaxbatch._files.file import BadFile
from jaxbatch._files.find import find
from jaxbatch._files.framing import PIECE, Contents, Found, Framing, Tables
from jaxbatch._files.names import Format
from jaxbatch._files.paths import PathLike, Paths
from jaxbatch._files.places import in_threads
from jaxbatch._sources.shards import Decoder, Part, Shards, indexed
from jaxbatch.datasets._array_record import array_record_shard, is_array_record
from jaxbatch.datasets._example import Examples
from jaxbatch.datasets._mistakes import refuse_impostor, refuse_other_format

_EXTENSION = r"\.tfrec(?:ords?)?|\.records?|\.array_?records?|-of-\d+"
_FORMAT = Format("TFRecord", _EXTENSION, may_be_compressed=True)
_HEADER_BYTES = 12
_FOOTER_BYTES = 4
_LARGE = 2**15  # After a record of this size, only the next header is read, and not a whole piece.


def load_tfrecord(
    paths: Paths, *, parse: bool = True, cache: PathLike | None = None, filesystem: Any = None
) -> Shards:
    """The records of TFRecord or ArrayRecord files, by position, with their checksums checked.

    A record is a dict from each feature's name to a vector of int64 or float32, or a list of bytes.
    The feature lists of a `SequenceExample` are lists of those. Plain files allow a full shuffle,
    and one with GZIP or ZLIB compression is a chunk, for `Chunks`. It needs the `tfrecord` extra,
    or for ArrayRecord the `tfds` extra, and no TensorFlow.

    Args:
        paths: A file, a folder, a glob, a brace range or a list of those, as paths or URLs. A
            folder means its `.tfrecord`, `.tfrec`, `.record` and `.array_record` files, and those
            that end as `-of-00004` does.
        parse: With `False`, a record is its bytes.
        cache: A folder for the indexes, which otherwise take a pass over the files on every call.
        filesystem: A file system of fsspec or pyarrow.
    """
    if parse not in (False, True):
        raise TypeError(
            f"parse must be True or False, got {parse!r:.40}. The features need no description. "
            "To change each record, use Records(data, map=)."
        )
    frames = Frames()
    decoder = Examples() if parse else Decoder()
    files = find(paths, _FORMAT, filesystem)
    if not is_array_record(files[0]):  # A file of the other kind is then an error.
        return Shards(indexed(files, frames, cache), decoder)
    parts = [Part(shard, 0, shard.size) for shard in in_threads(array_record_shard, files)]
    return Shards(parts, decoder, always_chunks=True)


class Frames(Framing):
    def __init__(self) -> None:
        _crc32c()  # A missing extra is named now.

    def compression(self, head: bytes) -> str | None:
        if _is_header(head[:_HEADER_BYTES]):  # A record's length may look like any magic number.
            return None
        compression = compression_of(head)
        if compression is None and may_be_zlib(head):
            return "zlib"
        return compression

    def examine(self, head: bytes, name: str) -> None:
        if len(head) >= _HEADER_BYTES and not _is_header(head[:_HEADER_BYTES]):
            refuse_impostor(head, name)
            refuse_other_format(name, "load_tfrecord")
            raise BadFile(
                f"{name} does not begin with a length and its checksum, so it is damaged or is not "
                "TFRecord. Copy it again; or, if it is no shard, pass a glob that leaves it out."
            )

    def scan(self, stream: IO[bytes], name: str, found: Found) -> tuple[int, Tables]:
        known_steps: dict[bytes, int] = {}  # Small records have few lengths, and so few headers.
        starts: list[int] = []  # These have not been given to `found` yet.
        num_given = 0
        block = b""
        block_start = 0
        at = 0
        step = 0
        while True:
            offset = at - block_start
            if offset + _HEADER_BYTES > len(block):
                if starts and at - starts[0] >= PIECE:
                    found(starts)
                    num_given += len(starts)
                    starts = []
                if offset > len(block) and not _skip_to(stream, at):
                    raise _cut_short(name, num_given + len(starts) - 1)
                block = block[offset:] + stream.read(_HEADER_BYTES if step > _LARGE else PIECE)
                block_start = at
                offset = 0
                if not block:
                    found(starts)
                    return at, {}
            header = block[offset : offset + _HEADER_BYTES]
            step = known_steps.get(header, 0)
            if not step:
                step = _step(header, name, num_given + len(starts), at)
                if step <= _LARGE:
                    known_steps[header] = step
            starts.append(at)
            at += step

    def unwrap(self, found: Contents) -> list[bytes]:
        records = [content[_HEADER_BYTES:-_FOOTER_BYTES] for content in found.contents]
        stated = b"".join([content[-_FOOTER_BYTES:] for content in found.contents])
        computed = np.fromiter(map(_crc32c(), records), "<u4", len(records))
        if _masked(computed).astype("<u4").tobytes() != stated:
            raise ValueError("its checksum is wrong")
        return records


def _step(header: bytes, name: str, row: int, at: int) -> int:
    """Return how far it is from this header to the next."""
    if len(header) < _HEADER_BYTES:
        raise _cut_short(name, row)
    if not _is_header(header):
        raise BadFile(
            f"{name} is damaged: the length of record {row}, at byte {at:,}, fails its checksum, "
            "so the later records cannot be found. Copy it again."
        )
    length = int.from_bytes(header[:8], "little")
    if length > framing.LARGEST_RECORD:
        raise framing.too_large(name, f"record {row}")
    return _HEADER_BYTES + length + _FOOTER_BYTES


def _skip_to(stream: IO[bytes], at: int) -> bool:
    """Go to `at`, and return whether the stream is that long, which seeking alone does not tell."""
    stream.seek(at - 1)
    return bool(stream.read(1))


def _is_header(header: bytes) -> bool:
    return struct.pack("<I", _masked(_crc32c()(header[:8]))) == header[8:]


def _masked(crc: Any) -> Any:
    """Return a checksum, or an array of them, as TFRecord stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.cache
def _crc32c() -> Any:
    return require("google_crc32c", "Reading TFRecord", "tfrecord").value


def _cut_short(name: str, row: int) -> BadFile:
    return BadFile(f"{name} is truncated: it ends inside record {row}. Copy it again.")
