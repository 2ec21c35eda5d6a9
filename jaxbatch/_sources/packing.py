"""Whole sequences packed into rows of one length."""

import bisect
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch import _checks
from jaxbatch._arrays import Array
from jaxbatch._sources.ragged import Ragged


def pack(
    ragged: Ragged, length: int, *, too_long: Literal["error", "split", "truncate"] = "error"
) -> dict[str, Array]:
    """Pack sequences into as few rows as best-fit decreasing finds, in memory.

    Args:
        ragged: The sequences. Empty ones take no room and get no segment.
        length: The length of a row.
        too_long: For a sequence longer than a row: raise an `"error"`, `"split"` it into pieces
            that each count as a sequence, or `"truncate"` it.

    Returns:
        `"tokens"`, `"segment_ids"` and `"positions"`, each `(rows, length)`, with the tokens'
        feature axes behind. Segments count from 1 in each row, and 0 is padding. Positions count
        from 0 in each segment. They are on a device if `ragged` is.

    Examples:
        >>> packed = jb.pack(jb.Ragged.from_list([[1, 2], [3, 4, 5], [6]]), 4)
        >>> packed["tokens"].tolist(), packed["segment_ids"].tolist()
        ([[3, 4, 5, 6], [1, 2, 0, 0]], [[1, 1, 1, 2], [1, 1, 0, 0]])
    """
    if not isinstance(ragged, Ragged):
        raise TypeError(
            f"ragged must be a Ragged, got {type(ragged).__name__}. Use Ragged.from_list."
        )
    length = _checks.integer("length", length)
    _checks.choice("too_long", too_long, ("error", "split", "truncate"))
    starts, sizes = _pieces(_checks.concrete("ragged", ragged.offsets), length, too_long)
    order = np.argsort(-sizes, kind="stable")
    starts, sizes = starts[order], sizes[order]
    rows, columns, segments = _best_fit(sizes.tolist(), length)

    flat = jax.device_get(ragged)._flat if ragged.on_device else ragged._flat
    shape = (rows.max(initial=-1) + 1, length)
    tokens = np.zeros((shape[0] * length, *flat.shape[1:]), flat.dtype)
    segment_ids, positions = np.zeros((2, len(tokens)), np.int32)
    at_once = max(1, 2**20 // length)  # keeps the index arrays small
    for first in range(0, len(sizes), at_once):
        some = slice(first, first + at_once)
        size = sizes[some]
        within = np.arange(size.sum()) - np.repeat(np.cumsum(size) - size, size)
        to = np.repeat(rows[some] * length + columns[some], size) + within
        tokens[to] = flat[np.repeat(starts[some], size) + within]
        segment_ids[to], positions[to] = np.repeat(segments[some], size), within
    packed = {"tokens": tokens, "segment_ids": segment_ids, "positions": positions}
    place = jnp.asarray if ragged.on_device else np.asarray
    return {name: place(x.reshape(shape + x.shape[1:])) for name, x in packed.items()}


def _pieces(offsets: np.ndarray, length: int, too_long: str) -> tuple[np.ndarray, np.ndarray]:
    """The start and size of everything to be packed."""
    offsets = offsets.astype(np.int64)
    sizes = np.diff(offsets)
    if too_long == "error" and (sizes > length).any():
        raise ValueError(
            f"Sequence {sizes.argmax()} has length {sizes.max()}, longer than a row of {length}. "
            'Raise length, or pass too_long="split" or too_long="truncate".'
        )
    count = -(-sizes // length) if too_long == "split" else np.minimum(sizes, 1)
    skipped = (np.arange(count.sum()) - np.repeat(np.cumsum(count) - count, count)) * length
    starts = np.repeat(offsets[:-1], count) + skipped
    return starts, np.minimum(np.repeat(sizes, count) - skipped, length)


def _best_fit(sizes: list[int], length: int) -> np.ndarray:
    """Put each piece in the fullest row with room for it. Gives rows, columns and segments."""
    rooms: list[int] = []  # the distinct amounts of room that rows have, sorted
    rows_with: dict[int, list[int]] = {}
    filled: list[int] = []  # segments so far in each row
    places: list[int] = []
    for size in sizes:
        at = bisect.bisect_left(rooms, size)
        if at == len(rooms):
            row, room = len(filled), length
            filled.append(0)
        else:
            room = rooms[at]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rows_with[room], rooms[at]
        filled[row] += 1
        places += row, length - room, filled[row]
        if room - size not in rows_with:
            rows_with[room - size] = []
            bisect.insort(rooms, room - size)
        rows_with[room - size].append(row)
    return np.array(places, np.int64).reshape(-1, 3).T
