"""What made `precomputed-1`, a folder of format version 1. That folder is never written again."""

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
