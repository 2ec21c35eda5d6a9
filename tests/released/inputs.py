"""The key and the inputs that the recorded orders are made from."""

import jax
import numpy as np

import jaxbatch as jb

KEY = jax.random.key(2024)


def state_of_version_1(key, sampler, step):
    """Over data with no files, a state differs from one of version 1 only in that number."""
    rows = np.broadcast_to(np.int8(0), sampler.num_examples)
    return jb.Loader(key, rows, sampler, start=step).get_state() | {"version": 1}


def numbers(count, below):
    """Scattered integers that depend on no library's generator."""
    return (np.arange(1, count + 1, dtype=np.uint64) ** 2 * 2654435761 >> 7).astype(
        np.int64
    ) % below


def lengths(count):
    return numbers(count, 50) * numbers(count, 47) // 5
