"""Tells a file that is one JSON value from one of lines, and finds the items of an array.

Neither holds the file in memory. `_jsonl.py` reads the items as it reads lines.
"""

import codecs
import json
import re
from typing import IO, Any

from jaxbatch._files import framing
from jaxbatch._files.file import BadFile
from jaxbatch._files.framing import PIECE, Found

_parse = json.JSONDecoder().raw_decode
_SPACE = " \t\r\n"
_NOT_SPACE = re.compile(f"[^{_SPACE}]")
_LONGEST_TOKEN = 16  # An error that is nearer to the end of the text may only mean "cut off".


def opening(stream: Any) -> bytes:
    """Return the first character of a buffered stream that is not white space, and stay put."""
    return stream.peek(1).removeprefix(codecs.BOM_UTF8).lstrip()[:1]


def is_one_value(stream: IO[bytes]) -> bool:
    """Return whether a stream has a single line, or a first line whose value goes on."""
    first = opening(stream)
    last = b""  # This becomes the last character of the first line that is not blank.
    while piece := stream.readline(PIECE):
        last = piece.removeprefix(codecs.BOM_UTF8).rstrip()[-1:] or last
        if last and piece.endswith(b"\n"):
            break
    if last in (b"{", b"[", b",") or (first == b"[" and last != b"]"):
        return True
    while piece := stream.read(2**12):
        if piece.strip():
            return False
    return True


def scan_items(stream: IO[bytes], name: str, found: Found, *, is_whole: bool = True) -> int:
    """Tell `found` where the `[` or `,` before each item is, and return where the last item ends.

    If the stream is not the whole file, it is a run of items that lacks the closing `]`.
    """
    # As Latin-1, each byte is one character, and UTF-8 inside a string does the parser no harm.
    text = stream.read(PIECE).decode("latin-1")
    at = len(text) - len(text.lstrip(_SPACE + codecs.BOM_UTF8.decode("latin-1")))
    base = 0  # This is where `text` begins in the stream.
    count = 0
    has_ended = False
    while True:
        first_item = _after_space(text, at + 1)
        if text.startswith("[", at) and text.startswith("]", first_item):  # The array is empty.
            at = first_item
        starts, at, error = _whole_items(text, at)
        found([base + start for start in starts])
        count += len(starts)
        if error is None:
            break
        is_near_end = error.pos > len(text) - _LONGEST_TOKEN
        may_go_on = is_near_end or error.msg.startswith("Unterminated string")
        if has_ended or not may_go_on:
            raise BadFile(
                f"{name} is truncated or damaged in item {count} of its array, after byte "
                f"{base + at:,} ({error.msg}). Correct it, or copy it again."
            )
        if len(text) - at > framing.LARGEST_RECORD:
            raise framing.too_large(name, f"item {count}")

        # Reading as much again as is held keeps the time for a large item linear.
        more = stream.read(max(PIECE, len(text) - at))
        has_ended = not more
        if has_ended and not is_whole:
            more = b"]"
        text = text[at:] + more.decode("latin-1")
        base += at
        at = 0

    if text[at + 1 :].strip() or stream.read(PIECE).strip():
        raise BadFile(
            f"{name} goes on after its array, which ends at byte {base + at:,}. Make it one array, "
            "or put each record on a line of its own."
        )
    return base + at


def _whole_items(text: str, at: int) -> tuple[list[int], int, json.JSONDecodeError | None]:
    """Go from the `[` or `,` at `at` over the items that are whole in `text`.

    Return where they begin, where the next one does, and the parser's error there. There is no
    error if the array has ended.
    """
    starts: list[int] = []
    while not text.startswith("]", at):
        try:
            _, end = _parse(text, _after_space(text, at + 1))
            end = _after_space(text, end)
            if not text.startswith((",", "]"), end):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
        except json.JSONDecodeError as error:
            return starts, at, error
        starts.append(at)
        at = end
    return starts, at, None


def _after_space(text: str, at: int) -> int:
    found = _NOT_SPACE.search(text, at)
    return found.start() if found else len(text)
