"""JSON Lines, which have a value on each line, and `.json` files that are one array."""

import array
import codecs
import functools
import importlib
import json
import os
import re
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from jaxbatch._files import framing
from jaxbatch._files.file import BadFile, File
from jaxbatch._files.find import find
from jaxbatch._files.framing import PIECE, Contents, Found, Framing, Tables
from jaxbatch._files.names import Format, Role, is_named_json
from jaxbatch._files.paths import PathLike, Paths
from jaxbatch._sources.shards import Decoder, Shards, indexed
from jaxbatch.datasets._json_array import is_one_value, opening, scan_items
from jaxbatch.datasets._mistakes import refuse_impostor, refuse_other_format

_EXTENSION = r"\.(?:jsonl|jsonlines|ndjson|json)"
_METADATA = re.compile(
    r"(dataset_)?(infos?|meta(data)?|config|manifest|stats|schema|state|labels|classes)\.json"
)
_MOST_PARSED_BYTES = 2**24
_VALUE_START = rb'$|[-\d"{\[]|true|false|null|NaN|Infinity'
_CONTROL_CODE = rb"[\0-\x08\x0e-\x1f]"
_parse = json.JSONDecoder().raw_decode


def load_jsonl(paths: Paths, *, cache: PathLike | None = None, filesystem: Any = None) -> Shards:
    """The lines of JSONL files, as records by position. Each is what `json.loads` gives.

    Blank lines are no records. A `.json` file that is one array gives its items. Plain files allow
    a full shuffle. A compressed file is a chunk, for `Chunks`; `.zst` needs the `zstd` extra. The
    `json` extra gives the same records more quickly.

    Args:
        paths: A file, a folder, a glob, a brace range or a list of those, as paths or URLs. A
            folder means its `.jsonl`, `.ndjson` and `.json` files, compressed or not. Beside
            those, a `.json` file of one value is metadata.
        cache: A folder for the indexes, which otherwise take a pass over the files on every call.
        filesystem: A file system of fsspec or pyarrow.
    """
    format_ = Format("JSONL", _EXTENSION, may_be_compressed=True, role_of_json=_role_of_json)
    return Shards(indexed(find(paths, format_, filesystem), Values(), cache), _Json())


def _role_of_json(file: File, is_beside_jsonl: bool) -> Role:
    stream = file.stream(2**16)
    first = opening(stream)
    if not first or not is_one_value(stream):
        return Role.DATA
    is_named_as_metadata = _METADATA.fullmatch(os.path.basename(file.name).lower())
    if is_beside_jsonl or (is_named_as_metadata and first == b"{"):
        # Several indented objects begin as one does, so it is parsed before it is left out.
        try:
            if file.size <= _MOST_PARSED_BYTES:
                stream.seek(0)
                json.loads(stream.read())
        except (json.JSONDecodeError, UnicodeDecodeError):
            return Role.DOUBTFUL
        return Role.NOTE
    if first == b"[" and not is_named_as_metadata:
        return Role.DATA
    return Role.DOUBTFUL  # One object may be metadata, or a shard with a single record.


class Values(Framing):
    """A file of lines has the table `"blanks"`. A file that is one array has no table."""

    def examine(self, head: bytes, name: str) -> None:
        refuse_impostor(head, name)
        line = head.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")[0]
        begins_value = re.match(_VALUE_START, line)
        is_text = not re.search(_CONTROL_CODE, line) and (begins_value or line.isascii())
        if not (is_text and line.startswith((b"{", b"["))):
            refuse_other_format(name, "load_jsonl")
        if not is_text:
            raise BadFile(
                f"{name} is not UTF-8 text. If it is UTF-16, save it as UTF-8. If it is compressed "
                "other than by gzip, bzip2, xz or Zstandard, unpack it."
            )
        if not begins_value and not re.search(_EXTENSION, name.lower()):
            raise BadFile(f"{name} does not begin with JSON. Pass a glob that leaves it out.")
        if line.strip() == b"{" or (line.strip() == b"[" and not is_named_json(name)):
            raise BadFile(
                f"{name} is JSON that runs over several lines, but JSONL has a whole value on "
                "each. If it is one array, name it .json. If it is an object that holds the "
                "records, pass Records(json.load(file)[key])."
            )

    def scan(self, stream: IO[bytes], name: str, found: Found) -> tuple[int, Tables]:
        if is_named_json(name) and opening(stream) == b"[":
            is_array = is_one_value(stream)
            stream.seek(0)
            if is_array:
                return scan_items(stream, name, found), {}
        return _scan_lines(stream, name, found)

    def scan_again(self, shard: Any, content: IO[bytes], found: Found) -> int:
        if not shard.index.tables:
            return scan_items(content, shard.file.name, found, is_whole=False)
        end, _ = _scan_lines(content, shard.file.name, found)
        return end

    def unwrap(self, found: Contents) -> list[bytes]:
        """Make a line of each item of an array, which begins with the `[` or `,` before it."""
        if all(shard.index.tables for shard in set(found.shards)):
            return found.contents
        lines = []
        for shard, content in zip(found.shards, found.contents, strict=True):
            if not shard.index.tables:
                content = content[1:].replace(b"\n", b" ").strip() + b"\n"
            lines.append(content)
        return lines

    def place(self, shard: Any, row: int) -> str:
        if not shard.index.tables:
            return f"item {row}"
        blanks_before = np.searchsorted(shard.index.tables["blanks"], row, "right")
        return f"line {row + 1 + blanks_before}"


def _scan_lines(stream: IO[bytes], name: str, found: Found) -> tuple[int, Tables]:
    blanks = array.array("q")  # For each blank line, this has the number of records before it.
    position = 0
    num_records = 0
    while block := stream.read(PIECE):
        starts, is_record = _lines_in(block)
        # The last line may go on. The rest of it is passed over without being held.
        size = len(block)
        tail = block
        while tail and not tail.endswith(b"\n"):
            tail = stream.readline(PIECE)
            is_record[-1] |= bool(tail.strip())
            size += len(tail)
            if size - starts[-1] > framing.LARGEST_RECORD:
                raise framing.too_large(name, f"line {num_records + len(blanks) + len(starts)}")
        if not is_record.all():
            records_so_far = num_records + np.cumsum(is_record)
            blanks.extend(records_so_far[~is_record].tolist())
        found(position + starts[is_record])
        position += size
        num_records += int(is_record.sum())
    return position, {"blanks": np.asarray(blanks)}


def _lines_in(block: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Return where each line begins, and whether it has more than white space."""
    codes = np.frombuffer(block, np.uint8)
    edges = np.r_[0, np.flatnonzero(codes[:-1] == ord("\n")) + 1, len(block)]
    starts = edges[:-1]
    is_record = np.ones(len(starts), bool)
    may_be_blank = (codes[starts] <= ord(" ")) | (codes[starts] == codecs.BOM_UTF8[0])
    for i in np.flatnonzero(may_be_blank).tolist():
        line = block[edges[i] : edges[i + 1]]
        is_record[i] = bool(line.removeprefix(codecs.BOM_UTF8).strip())
    return starts, is_record


class _Json(Decoder):
    def one(self, stored: bytes) -> Any:
        try:
            return _quick_parser()(stored)
        except Exception:
            pass  # `json.loads` also takes NaN, a BOM and half a surrogate pair, and names faults.
        try:
            return json.loads(stored.partition(b"\n")[0])
        except UnicodeDecodeError as error:
            raise ValueError(f"it is not UTF-8, from byte {error.start} on") from None
        except json.JSONDecodeError as error:
            cause = f"{error.msg}, column {error.colno}"
            if b"\r" in stored.strip():
                cause += "; lines have to end in LF or CRLF"
            raise ValueError(f"it is not JSON ({cause})") from None


@functools.cache
def _quick_parser() -> Callable[[bytes], Any]:
    """Return a function that gives what `json.loads` does for the usual line, and else raises."""
    try:
        return importlib.import_module("msgspec.json").Decoder().decode
    except ImportError:
        return _parse_usual_line


def _parse_usual_line(line: bytes) -> Any:
    """This takes half the time of `json.loads`, which looks for the encoding and for spaces."""
    text = line.decode()
    record, end = _parse(text)
    if text[end:] != "\n":
        raise ValueError("There is more after the value.")
    return record
