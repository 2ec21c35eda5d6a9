"""The key and the inputs that the recorded orders are made from."""

import jax
import numpy as np

KEY = jax.random.key(2024)


def numbers(count, below):
    """Scattered integers that depend on no library's generator."""
    return (np.arange(1, count + 1, dtype=np.uint64) ** 2 * 2654435761 >> 7).astype(
        np.int64
    ) % below


def lengths(count):
    return numbers(count, 50) * numbers(count, 47) // 5
