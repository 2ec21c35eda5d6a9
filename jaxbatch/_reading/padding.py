"""Sequences of different lengths, padded to rows of one length.

`Ragged`, `Windows`, `pack`, Parquet's lists and the `longest=` of `Records` all pad here. The
sequences are either spans of a source, or arrays that have been read already.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import Array, namespace, with_trailing_axes
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._core.masked import Masked
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.source import Request, Source, read_shaped
from jaxbatch._reading.spans import Spans, spans_of
from jaxbatch._reading.spec import RowType
from jaxbatch._running.threads import wait_for

_SHORT_ROW = 32  # In memory, shorter rows are quicker to gather than to copy span by span.


def read_padded(
    source: Source, starts: Array, counts: Array, width: int, cache: LeafCache | None
) -> Array:
    """Return `counts[i]` consecutive rows from each `starts[i]`, padded with zeros to `width`."""
    place = source.spec.place
    is_short_copy = place == "memory" and width < _SHORT_ROW and not source.inner()
    if place == "device" or is_short_copy:
        return _gather_padded(source, starts, counts, width)
    spans = spans_of(starts, counts, np.arange(len(starts)) * width)
    flat = read_spans(source, spans, len(starts) * width, cache)
    return flat.reshape(len(starts), width, *flat.shape[1:])


def read_spans(
    source: Source, spans: Spans, size: int, cache: LeafCache | None, fill: Any = 0
) -> np.ndarray:
    """Return `size` rows that hold the spans of a source, with `fill` wherever no span goes."""
    counts = spans[:, 1]
    out = _padding(source.spec.row, size, counts, fill)
    if not counts.all():
        spans = spans[counts > 0]
    wait_for(source.copy_spans(spans, out, cache))
    return out


def pad_sequences(sequences: Sequence[np.ndarray], width: int, value: RowType) -> Masked:
    """Return a row for each sequence, padded with zeros to `width`. `value` is an item's type."""
    lengths = np.array([len(sequence) for sequence in sequences], int)
    flat = _padding(value, len(sequences) * width, lengths, np.zeros((), value.dtype))
    data = flat.reshape(len(sequences), width, *value.shape)
    for row, sequence in zip(data, sequences, strict=True):
        if len(sequence):
            row[: len(sequence)] = sequence
    return Masked(data, mask_of(lengths, width))


def mask_of(lengths: Array, width: int) -> Array:
    """Return which slots are real in rows of `width` that hold sequences of these lengths."""
    columns = namespace(lengths).arange(width, dtype=lengths.dtype)
    return columns[None] < lengths[:, None]


def value_type(sequences: Sequence[np.ndarray], names: Sequence[str], x64: bool) -> RowType:
    """Return the type that holds the items of all the sequences, or raise if there is none.

    Empty sequences have a say only if all are empty. `names` are for messages.
    """
    filled = [i for i, sequence in enumerate(sequences) if len(sequence)]
    for i in filled:
        first = filled[0]
        if sequences[i].shape[1:] != sequences[first].shape[1:]:
            raise ValueError(
                f"{names[i]} has shape {sequences[i].shape}, and {names[first]} has "
                f"{sequences[first].shape}. Only the first axis may differ."
            )
    typed = [sequences[i] for i in filled] or sequences
    dtype = dtypes.native(dtypes.common_dtype(typed))
    dtypes.check_joined(sequences, dtype, names, x64)
    return RowType(typed[0].shape[1:], dtype)


def _padding(value: RowType, size: int, counts: np.ndarray, fill: Any) -> np.ndarray:
    """Return `size` rows of `fill`. They are left unset if sequences of `counts` will cover all."""
    out = aligned_empty((size, *value.shape), value.dtype)
    if counts.sum() < size:
        out[...] = fill
    return out


def _gather_padded(source: Source, starts: Array, counts: Array, width: int) -> Array:
    """Do what `read_padded` does with a single gather, in NumPy or in JAX."""
    xp = starts.__array_namespace__()
    columns = xp.arange(width, dtype=starts.dtype)[None]
    is_real = columns < counts[:, None]
    if not len(source):
        row = source.spec.row
        return xp.zeros(is_real.shape + row.shape, row.dtype)
    rows = xp.where(is_real, starts[:, None] + columns, 0)
    values = read_shaped(source, Request(rows))
    return xp.where(with_trailing_axes(is_real, values), values, xp.zeros((), values.dtype))
