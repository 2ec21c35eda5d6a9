"""The keyed order: a permutation of `range(n)` that costs the same to evaluate at any position.

It needs no table, so a compiled program can find the rows of any step by itself. Samplers reach it
through `Rng.permute`, in `rng`.

Lay `range(n)` out row by row on a nearly square grid, whose width is a power of two and whose last
row may be short. For `n = 10` that is:

    0 1 2 3
    4 5 6 7
    8 9

A round rotates each row by an amount that is a hash of the key and the row's number, and then each
column likewise. A rotation keeps every cell on the grid, so the result is a permutation at every
`n`, and no value has to be rejected and tried again. To evaluate the order at one position, follow
that one cell through the rounds. This is a Feistel network whose two halves are a cell's row and
column.

The key is two uint32 words, `key` and `stride`. The rotations are seeded with `key`,
`key + stride`, `key + 2 * stride` and so on. All arithmetic wraps round at 2**32.

Saved states depend on every constant here.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core.arrays import Array, namespace, repeat, uint32, varying_like

# A small grid has few rotations to choose from, so it needs more rounds to pass for uniform. Sizes
# below 16 get 48 rounds, those below 64 get 24, and so on.
_SIZE_THRESHOLDS = np.array([16, 64, 1024, 2**18], np.uint32)
_ROUNDS = np.array([48, 24, 12, 8, 6], np.int32)

_POWERS_OF_FOUR = 4 ** np.arange(16, dtype=np.uint32)


def permute(key: Array, stride: Array, n: Array | int, positions: Array) -> Array:
    """Return the int32 values of the order at `positions`. All the arguments broadcast."""
    xp = namespace(key, stride, n, positions)
    grid = _Grid.of_size(uint32(n))

    def one_round(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        row, column, seed, rounds_left = state
        new_column = _rotate(column, grid.row_length(row, xp), row ^ seed)
        seed = seed + stride
        new_row = _rotate(row, grid.column_length(new_column), new_column ^ seed)
        seed = seed + stride
        if grid.rounds.size > 1:
            # There are several sizes, and each stops after its own number of rounds.
            is_running = rounds_left > 0
            new_row = xp.where(is_running, new_row, row)
            new_column = xp.where(is_running, new_column, column)
        return new_row, new_column, seed, rounds_left - 1

    with np.errstate(over="ignore"):
        cells = varying_like(uint32(positions), key, stride, grid.size)
        row, column = grid.row_and_column(cells)
        state = (row, column, varying_like(key, stride), grid.rounds)
        row, column, _, _ = repeat(grid.rounds.max(initial=0), one_round, state)
    return grid.cell(row, column).astype(np.int32)


def invert(key: Array, stride: Array, n: Array | int, values: np.ndarray) -> np.ndarray:
    """Return the positions at which `permute` gives `values`. It runs only in NumPy.

    It undoes the rounds from the last to the first. A rotation of the columns leaves each cell in
    its column, so its hash can be computed again from the result. The same holds for the rows.
    """
    grid = _Grid.of_size(uint32(n))
    with np.errstate(over="ignore"):
        cells = varying_like(uint32(values), key, stride, grid.size)
        row, column = grid.row_and_column(cells)
        zero = cells * 0

        def rotate_back(x: Array, length: Array, seed: Array) -> Array:
            amount = _rotate(zero, length, seed)
            return (x + length - amount) % length

        for number in reversed(range(int(grid.rounds.max(initial=0)))):
            seed = key + stride * np.uint32(2 * number)
            old_row = rotate_back(row, grid.column_length(column), column ^ (seed + stride))
            old_column = rotate_back(column, grid.row_length(old_row, np), old_row ^ seed)
            has_run = number < grid.rounds
            row = np.where(has_run, old_row, row)
            column = np.where(has_run, old_column, column)
    return np.asarray(grid.cell(row, column), np.int64)


class _Grid(NamedTuple):
    """The grid that holds `range(size)`. Each field has an element for each of several sizes."""

    size: Array
    rounds: Array
    width: Array
    width_bits: Array
    """The width is `2**width_bits`, so a shift by this many bits multiplies or divides by it."""
    padded_size: Array
    """This is `size + width - 1`, which makes a division by the width round up."""

    @classmethod
    def of_size(cls, size: Array) -> "_Grid":
        # The width is the least power of two whose square, `4**width_bits`, is at least the size.
        width_bits = uint32(_count_at_most(_POWERS_OF_FOUR, size - 1))
        width = np.uint32(1) << width_bits
        size_class = _count_at_most(_SIZE_THRESHOLDS, size)
        rounds = namespace(size).asarray(_ROUNDS)[size_class]
        return cls(size, rounds, width, width_bits, padded_size=size + (width - 1))

    def row_and_column(self, cell: Array) -> tuple[Array, Array]:
        return cell >> self.width_bits, cell & (self.width - 1)

    def cell(self, row: Array, column: Array) -> Array:
        return (row << self.width_bits) | column

    def row_length(self, row: Array, xp: Any) -> Array:
        """Return the width, or for the last row the number of cells that are left."""
        cells_left = self.size - (row << self.width_bits)
        return xp.minimum(cells_left, self.width)

    def column_length(self, column: Array) -> Array:
        """Return `ceil((size - column) / width)`, the number of rows that reach this column."""
        return (self.padded_size - column) >> self.width_bits


def _count_at_most(thresholds: np.ndarray, x: Array) -> Array:
    """Return how many of the thresholds are at most each element of `x`."""
    if namespace(x) is np:
        return np.searchsorted(thresholds, x, side="right")
    # The ranks are made equal, since the user may have turned off JAX's promotion of ranks.
    thresholds = thresholds.reshape((1,) * x.ndim + (-1,))
    return (x[..., None] >= thresholds).sum(-1, dtype=np.int32)


def _rotate(x: Array, length: Array, seed: Array) -> Array:
    """Return `(x + amount) % length`, where the amount is a hash of `seed` in `range(length)`.

    The length is at most 2**16. No step divides, since that is slow. `seed` has the shape of the
    result, so NumPy can do every step after the first in place.
    """
    # Mix the seed. Each product carries low bits upward, and the shift brings high bits down.
    value: Array = seed * np.uint32(0x7FEB352D)
    value ^= value >> 15
    value *= np.uint32(0x846CA68B)

    # The top 16 bits are mixed best. Read them as a fraction of 1, and take that much of `length`.
    value >>= 16
    value *= length
    value >>= 16

    # The sum is below `2 * length`. If it is below `length` too, the difference wraps round to a
    # huge number. So the smaller of the two is the remainder.
    value += x
    return namespace(value).minimum(value, value - length)
