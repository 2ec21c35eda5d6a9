"""What made the folders of format version 1. They are never written again.

`precomputed-1` is finished. `precomputed-1-unfinished` was stopped by an error at row 8, and
`precomputed-1-joining` was killed after the first of its parts was written.
"""

import jax.numpy as jnp
import numpy as np

import jaxbatch as jb

ROWS = range(12)


def records(row):
    for i in range(row % 3):
        yield {
            "ids": np.arange(row % 4, dtype=np.uint16),
            "pair": (row, np.array([i, 0.5], jnp.bfloat16)),
            "price": jb.Masked(row / 4, row > 4),
            "texts": {"name": f"né{row}", "tags": [b"\0\xff"] * (row % 3 + i - 1)},
        }
