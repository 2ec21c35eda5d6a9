"""Sequences in rows of one length: their padding, and the numbers that tell them apart."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import Array, namespace
from jaxbatch._core.masked import Masked
from jaxbatch._reading.spec import RowType


def value_type(sequences: Sequence[np.ndarray], names: Sequence[str], x64: bool) -> RowType:
    """The type that holds the values of all the sequences. Empty ones count only if all are."""
    filled = [i for i, sequence in enumerate(sequences) if len(sequence)]
    for i in filled:
        if sequences[i].shape[1:] != sequences[filled[0]].shape[1:]:
            raise ValueError(
                f"{names[i]} has shape {sequences[i].shape}, and {names[filled[0]]} has "
                f"{sequences[filled[0]].shape}. Only the first axis may differ."
            )
    typed = [sequences[i] for i in filled] or sequences
    dtype = dtypes.native(np.result_type(*{sequence.dtype for sequence in typed}))
    dtypes.check_joined(sequences, dtype, names, x64)
    return RowType(typed[0].shape[1:], dtype)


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
