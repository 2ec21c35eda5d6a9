"""JSON Lines: a value on each line."""

import array
import codecs
import json
import re
from typing import IO, Any

import numpy as np

from jaxbatch._files import framing
from jaxbatch._files.file import BadFile
from jaxbatch._files.find import Wanted, find
from jaxbatch._files.framing import PIECE, Found, Framing, Tables
from jaxbatch._files.paths import PathLike, Paths
from jaxbatch._sources.shards import Decoder, Shards, indexed
from jaxbatch.datasets._files import COMPRESSED, refuse_impostor, refuse_other_format

_WANTED = Wanted("JSONL", rf"\.(jsonl|ndjson)({COMPRESSED})?$|\.json{COMPRESSED}$")
_parse = json.JSONDecoder().raw_decode


def load_jsonl(paths: Paths, *, cache: PathLike | None = None, filesystem: Any = None) -> Shards:
    """The lines of JSONL files, as records by position. Each is what `json.loads` gives.

    Blank lines are no records. Plain files allow a full shuffle. A compressed file is a chunk, for
    `Chunks`; `.zst` needs the `zstd` extra.

    Args:
        paths: A file, a folder, a glob, a brace range or a list of those, as paths or URLs. A
            folder means its `.jsonl`, `.ndjson` and `.json.gz` files, compressed or not.
        cache: A folder for the indexes, which otherwise take a pass over the files on every call.
        filesystem: A file system of fsspec or pyarrow.
    """
    return Shards(indexed(find(paths, _WANTED, filesystem), Lines(), cache), _Json())


class Lines(Framing):
    def examine(self, head: bytes, name: str) -> None:
        refuse_impostor(head, name)
        text = head.removeprefix(codecs.BOM_UTF8).lstrip()
        if text[:1] not in (b"", b"{", b"[") or b"\0" in text:
            refuse_other_format(name, "load_jsonl")
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in head[:2]:
            raise BadFile(f"{name} is UTF-16, or is not text. JSONL is UTF-8: save it as that.")
        if text.partition(b"\n")[0].strip() in (b"[", b"{"):
            raise BadFile(
                f"{name} is JSON that runs over several lines, but JSONL has a whole value on "
                "each. If it is one list, pass Records(json.load(file))."
            )

    def scan(self, stream: IO[bytes], name: str, found: Found) -> tuple[int, Tables]:
        blanks = array.array("q")  # for each blank line, how many records come before it
        at, records, opening = 0, 0, b""
        while block := stream.read(PIECE):
            opening = opening or block[:2]
            codes = np.frombuffer(block, np.uint8)
            starts = np.r_[0, np.flatnonzero(codes[:-1] == ord("\n")) + 1]
            is_record, size, tail = np.ones(len(starts), bool), len(block), block
            firsts = codes[starts]
            for i in np.flatnonzero((firsts <= ord(" ")) | (firsts == 0xEF)).tolist():
                line = block[starts[i] : starts[i + 1] if i + 1 < len(starts) else None]
                is_record[i] = bool(line.removeprefix(codecs.BOM_UTF8).strip())
            # The last line may go on, and is passed over without being held.
            while not tail.endswith(b"\n") and (tail := stream.readline(PIECE)):
                is_record[-1] |= not tail.isspace()
                if (size := size + len(tail)) - starts[-1] > framing.LARGEST_RECORD:
                    raise framing.too_large(name, f"line {records + len(blanks) + len(starts)}")
            if not is_record.all():
                blanks.extend((records + np.cumsum(is_record))[~is_record].tolist())
            found(at + starts[is_record])
            at, records = at + size, records + int(is_record.sum())
        if records == 1 and opening == b"[{" and not re.search(r"\.(jsonl|ndjson)", name):
            raise BadFile(
                f"{name} is one list on one line, and would be a single record. For a record of "
                "each item, pass Records(json.load(file)). If it is one record, name it .jsonl."
            )
        return at, {"blanks": np.asarray(blanks)}

    def place(self, shard: Any, row: int) -> str:
        return f"line {row + 1 + np.searchsorted(shard.index.tables['blanks'], row, 'right')}"


class _Json(Decoder):
    def one(self, stored: bytes) -> Any:
        try:  # for the usual line, this gives the same as `json.loads` in half the time
            record, end = _parse(text := stored.decode())
            if text[end:] == "\n":
                return record
        except ValueError:
            pass
        try:
            return json.loads(stored.partition(b"\n")[0])
        except json.JSONDecodeError as error:
            has_return = b"\r" in stored.strip()
            hint = "; lines have to end in LF or CRLF" * has_return
            raise ValueError(f"it is not JSON ({error.msg}, column {error.colno}{hint})") from None
