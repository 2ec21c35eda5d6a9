"""The keyed order: a bijection of `range(n)` that costs the same at any position.

Lay `range(n)` out row by row on a nearly square grid, whose last row may be short. A round rotates
each row by a keyed amount, and then each column. A rotation keeps every cell on the grid, so the
result is a permutation at every `n`, and no value has to be rejected and tried again. This is a
Feistel network whose two halves are a cell's row and column.

Saved states depend on every constant here.
"""

import numpy as np

from jaxbatch._core.arrays import Array, namespace, repeat, uint32, varying_like

# A small grid has few rotations to choose from, so it needs more rounds to pass for uniform.
_FROM_SIZE = np.array([16, 64, 1024, 2**18], np.uint32)
_ROUNDS = np.array([48, 24, 12, 8, 6], np.int32)
_POWERS_OF_FOUR = 4 ** np.arange(16, dtype=np.uint32)


def permute(key: Array, stride: Array, n: Array | int, positions: Array) -> Array:
    """The values at `positions` of the order that two uint32 words choose. Arguments broadcast."""
    xp = namespace(key, stride, n, positions)
    n, positions = uint32(n), uint32(positions)
    rounds, bits, width, rounded_up = _grid(n)

    def shuffle(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        row, column, key, left = state
        row_length = xp.minimum(n - (row << bits), width)
        new_column = _rotate(column, row_length, row ^ key)
        column_length = (rounded_up - new_column) >> bits
        new_row = _rotate(row, column_length, new_column ^ (key + stride))
        if rounds.size > 1:  # each size stops after its own number of rounds
            new_row = xp.where(left > 0, new_row, row)
            new_column = xp.where(left > 0, new_column, column)
        return new_row, new_column, key + stride + stride, left - 1

    with np.errstate(over="ignore"):
        positions = varying_like(positions, key, stride, n)
        start = positions >> bits, positions & (width - 1), varying_like(key, stride), rounds
        row, column, *_ = repeat(rounds.max(initial=0), shuffle, start)
    return ((row << bits) | column).astype(np.int32)


def invert(key: Array, stride: Array, n: Array | int, values: np.ndarray) -> np.ndarray:
    """The positions at which `permute` gives `values`, by running its rounds backwards in NumPy."""
    n, (rounds, bits, width, rounded_up) = uint32(n), _grid(uint32(n))
    with np.errstate(over="ignore"):
        cells = varying_like(uint32(values), key, stride, n)
        row, column, zero = cells >> bits, cells & (width - 1), cells * 0
        for i in reversed(range(int(rounds.max(initial=0)))):
            seed, length = key + stride * np.uint32(2 * i), (rounded_up - column) >> bits
            old_row = (row + length - _rotate(zero, length, column ^ (seed + stride))) % length
            length = np.minimum(n - (old_row << bits), width)
            old_column = (column + length - _rotate(zero, length, old_row ^ seed)) % length
            row = np.where(i < rounds, old_row, row)
            column = np.where(i < rounds, old_column, column)
    return np.asarray((row << bits) | column, np.int64)


def _grid(n: Array) -> tuple[Array, Array, Array, Array]:
    """The number of rounds, the bits and width of a row, and `n` plus all but one of a row."""
    bits = uint32(_rank(_POWERS_OF_FOUR, n - 1))
    width = np.uint32(1) << bits
    return namespace(n).asarray(_ROUNDS)[_rank(_FROM_SIZE, n)], bits, width, n + (width - 1)


def _rank(thresholds: np.ndarray, x: Array) -> Array:
    """How many of the thresholds are at most `x`."""
    return (x[..., None] >= thresholds.reshape((1,) * x.ndim + (-1,))).sum(-1, dtype=np.int32)


def _rotate(x: Array, length: Array, seed: Array) -> Array:
    """`(x + hash(seed)) % length`, for lengths up to 2**16 and without a division."""
    # `seed` has the shape of the result, so NumPy works in place.
    h: Array = seed * np.uint32(0x7FEB352D)
    h ^= h >> 15
    h *= np.uint32(0x846CA68B)
    h >>= 16
    h *= length
    h >>= 16
    h += x
    return namespace(h).minimum(h, h - length)  # the difference wraps round unless h >= length
