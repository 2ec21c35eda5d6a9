"""Exact 64-bit arithmetic on pairs of uint32, because JAX has no 64-bit integers with x64 off."""

from typing import NamedTuple

import numpy as np

from jaxbatch._core.arrays import Array, last_where, namespace, pick, repeat, uint32, varying_like


class Wide(NamedTuple):
    """An array of unsigned integers `high * 2**32 + low`. Sums wrap round at 2**64."""

    high: Array
    low: Array

    @classmethod
    def of(cls, values: object) -> "Wide":
        """Split Python or NumPy integers, to make a table."""
        array = np.asarray(values, np.uint64)
        return cls((array >> 32).astype(np.uint32), array.astype(np.uint32))

    @classmethod
    def product(cls, a: Array | int, b: Array | int) -> "Wide":
        """The whole product of two 32-bit integers."""
        a, b = uint32(a), uint32(b)
        a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
        middle = a1 * b0 + (a0 * b0 >> 16)
        other_middle = a0 * b1 + (middle & 0xFFFF)
        return cls(a1 * b1 + (middle >> 16) + (other_middle >> 16), a * b)

    def numpy(self) -> np.ndarray:
        return np.asarray(self.high, np.uint64) << np.uint64(32) | np.asarray(self.low, np.uint64)

    def at(self, index: Array) -> "Wide":
        return Wide(pick(self.high, index), pick(self.low, index))

    def where(self, condition: Array, otherwise: "Wide") -> "Wide":
        xp = namespace(self, condition, otherwise)
        return Wide(*(xp.where(condition, a, b) for a, b in zip(self, otherwise, strict=True)))

    def below(self, other: "Wide") -> Array:
        return (self.high < other.high) | ((self.high == other.high) & (self.low < other.low))

    def plus(self, other: "Wide | Array") -> "Wide":
        high, low = other if isinstance(other, Wide) else (np.uint32(0), uint32(other))
        low = self.low + low
        return Wide(self.high + high + uint32(low < self.low), low)

    def minus(self, other: "Wide") -> "Wide":
        return Wide(self.high - other.high - uint32(self.low < other.low), self.low - other.low)

    def times(self, other: "Wide") -> tuple["Wide", "Wide"]:
        """The upper and the lower 64 bits of the product."""
        lowest = Wide.product(self.low, other.low)
        middle = Wide.product(self.high, other.low).plus(lowest.high)
        other_middle = Wide.product(self.low, other.high).plus(middle.low)
        upper = Wide.product(self.high, other.high).plus(middle.high).plus(other_middle.high)
        return upper, Wide(other_middle.low, lowest.low)

    def divmod(self, n: Array | int) -> tuple[Array, Array]:
        """The quotient's lower 32 bits, and the remainder, for `n` below 2**31."""
        n = uint32(n)

        def next_bit(state: tuple[Array, Array]) -> tuple[Array, Array]:
            # Long division: the dividend's bits leave `digits` as the quotient's enter.
            digits, rest = state
            rest = rest << 1 | digits >> 31
            fits = uint32(rest >= n)
            return digits << 1 | fits, rest - fits * n

        start = varying_like(self.low, self.high, n), varying_like(self.high % n, self.low)
        return repeat(32, next_bit, start)

    def search(self, values: "Wide") -> Array:
        """The index of the last entry at most each value, in a sorted table that starts at 0."""
        zero = varying_like(uint32(0), *values, self.low[0])
        found = last_where(lambda i: ~values.below(self.at(i)), len(self.low), zero, unroll=False)
        return found.astype(np.int32)
