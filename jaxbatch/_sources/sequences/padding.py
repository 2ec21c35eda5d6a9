"""Sequences in rows of one length: their padding, and the numbers that tell them apart."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxbatch._core.arrays import Array, namespace
from jaxbatch._core.masked import Masked
from jaxbatch._sources.interface.source import RowType


def pad(sequences: Sequence[np.ndarray], width: int, value: RowType) -> Masked:
    """A row for each sequence of `value`, with zeros after its end."""
    data = np.zeros((len(sequences), width, *value.shape), value.dtype)
    for row, sequence in zip(data, sequences, strict=True):
        if len(sequence):
            row[: len(sequence)] = sequence
    return Masked(data, mask_of(np.array([len(x) for x in sequences], int), width))


def mask_of(lengths: Array, width: int) -> Array:
    return namespace(lengths).arange(width, dtype=lengths.dtype)[None] < lengths[:, None]


def number_segments(begins: Array) -> dict[str, Array]:
    """Segments from 1 in each row and positions from 0 in each, from where segments begin."""
    xp = namespace(begins)
    columns = xp.arange(begins.shape[1], dtype=np.int32)[None]
    starts = begins.astype(np.int32) * columns
    latest = np.maximum.accumulate(starts, 1) if xp is np else jax.lax.cummax(starts, 1)
    return {"segment_ids": xp.cumsum(begins, 1, dtype=np.int32), "positions": columns - latest}
