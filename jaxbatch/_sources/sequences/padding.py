"""The numbers that tell apart the sequences in one row."""

import jax
import numpy as np

from jaxbatch._core.arrays import Array, namespace


def number_segments(begins: Array) -> dict[str, Array]:
    """Segments from 1 in each row and positions from 0 in each, from where segments begin."""
    xp = namespace(begins)
    columns = xp.arange(begins.shape[1], dtype=np.int32)[None]
    starts = begins.astype(np.int32) * columns
    latest = np.maximum.accumulate(starts, 1) if xp is np else jax.lax.cummax(starts, 1)
    return {"segment_ids": xp.cumsum(begins, 1, dtype=np.int32), "positions": columns - latest}
