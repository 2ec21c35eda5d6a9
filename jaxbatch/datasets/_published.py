"""Ratings laid out as MovieLens publishes them, parsed eight digits at a time."""

import numpy as np

from jaxbatch.datasets._ratings_format import COLUMNS, RatingsFormat

# The digits' values in the last 0 to 8 bytes of a little-endian word.
_LAST_DIGITS = np.array([0x0F0F0F0F0F0F0F0F >> 8 * n << 8 * n for n in range(8, -1, -1)], np.uint64)
_MOST_DIGITS = 16


def parse_published(text: str, form: RatingsFormat) -> dict[str, np.ndarray] | None:
    """The columns of lines of four plain numbers, or `None` if `text` holds anything else.

    A rating may have one decimal. Every line, the last one too, has to end with a newline.
    """
    if form.columns != tuple(COLUMNS) or not text.isascii() or not text.endswith("\n"):
        return None
    # The padding lets a whole word be read before the end of every field.
    raw = np.frombuffer(b"0" * _MOST_DIGITS + text.encode(), np.uint8)
    words = np.ndarray(len(raw) - 7, "V8", raw, strides=(1,))
    is_mark, is_point = raw - np.uint8(ord("0")) > 9, raw == ord(".")
    marks = np.flatnonzero(is_mark ^ is_point)
    of_a_line = (3 * form.delimiter + "\n").encode()
    if raw.take(marks).tobytes() != of_a_line * (len(marks) // len(of_a_line)):
        return None

    # A field's width is the gap before a mark. Within a delimiter such as "::" there must be none.
    gaps = (np.diff(marks, prepend=_MOST_DIGITS - 1) - 1).reshape(-1, len(of_a_line)).T
    ends, widths = (x[:: len(form.delimiter)].copy() for x in (marks.reshape(gaps.T.shape).T, gaps))
    if gaps.sum() != widths.sum():
        return None
    has_tenth = is_point.take(ends[2] - 2) & (widths[2] > 2)
    tenths = (raw.take(ends[2] - 1) & 0x0F) * has_tenth
    ends[2] -= 2 * has_tenth
    widths[2] -= 2 * has_tenth
    if np.count_nonzero(is_point) != np.count_nonzero(has_tenth):
        return None
    if widths.min() < 1 or widths.max() > _MOST_DIGITS:
        return None

    user, item, stars, timestamp = (
        _integers(words, *field) for field in zip(ends, widths, strict=True)
    )
    rating = ((10 * stars + tenths) / 10).astype(np.float32)
    return {"user": user, "item": item, "rating": rating, "timestamp": timestamp}


def _integers(words: np.ndarray, ends: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """The numbers written in the `widths` bytes before `ends`."""
    x = words[ends - 8].view("<u8") & _LAST_DIGITS.take(widths, mode="clip")
    # Join neighbours into numbers of two digits, then four, then eight.
    x = (x * (10 << 8 | 1) >> 8) & 0x00FF00FF00FF00FF
    x = (x * (100 << 16 | 1) >> 16) & 0x0000FFFF0000FFFF
    x = (x * (10_000 << 32 | 1) >> 32).view(np.int64)
    return x if widths.max() <= 8 else x + 10**8 * _integers(words, ends - 8, widths - 8)
