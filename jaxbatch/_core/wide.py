"""Exact 64-bit arithmetic on pairs of uint32, because JAX has no 64-bit integers with x64 off.

Samplers need it for products such as `step * batch_size`, and for probabilities, which they hold as
fractions of 2**64. Floats would not do, since they may round differently on each backend. Like the
functions of `arrays`, every method runs in NumPy and in JAX alike.
"""

from typing import NamedTuple

import numpy as np

from jaxbatch._core.arrays import Array, last_where, namespace, pick, repeat, uint32, varying_like


class Wide(NamedTuple):
    """An array of unsigned integers `high * 2**32 + low`. Sums wrap round at 2**64."""

    high: Array
    low: Array

    @classmethod
    def of(cls, values: object) -> "Wide":
        """Split Python or NumPy integers into their two words, to make a table."""
        array = np.asarray(values, np.uint64)
        return cls(high=(array >> 32).astype(np.uint32), low=array.astype(np.uint32))

    @classmethod
    def product(cls, a: Array | int, b: Array | int) -> "Wide":
        """Return all 64 bits of the product of two 32-bit integers.

        NumPy has uint64 for that. In JAX it is long multiplication with two digits of 16 bits each:

            a * b = a_high * b_high * 2**32
                  + (a_high * b_low + a_low * b_high) * 2**16
                  + a_low * b_low

        A product of two digits leaves room in 32 bits to add one more digit. So the two middle
        terms are added one at a time, and the upper digit of each sum is carried to the high word.
        """
        a = uint32(a)
        b = uint32(b)
        if namespace(a, b) is np:
            return cls.of(np.multiply(a, b, dtype=np.uint64))

        a_high = a >> 16
        a_low = a & 0xFFFF
        b_high = b >> 16
        b_low = b & 0xFFFF

        first_middle = a_high * b_low + ((a_low * b_low) >> 16)
        second_middle = a_low * b_high + (first_middle & 0xFFFF)
        high = a_high * b_high + (first_middle >> 16) + (second_middle >> 16)
        low = a * b  # It wraps round, which leaves just the low word.
        return cls(high, low)

    def numpy(self) -> np.ndarray:
        """Return the integers as one uint64 array."""
        high = np.asarray(self.high, np.uint64)
        low = np.asarray(self.low, np.uint64)
        return (high << np.uint64(32)) | low

    def at(self, index: Array) -> "Wide":
        """Return the elements at `index`, which has to be in range."""
        return Wide(pick(self.high, index), pick(self.low, index))

    def where(self, condition: Array, otherwise: "Wide") -> "Wide":
        """Return these elements where `condition` is true, and those of `otherwise` elsewhere."""
        xp = namespace(self, condition, otherwise)
        high = xp.where(condition, self.high, otherwise.high)
        low = xp.where(condition, self.low, otherwise.low)
        return Wide(high, low)

    def below(self, other: "Wide") -> Array:
        """Return `self < other`."""
        return (self.high < other.high) | ((self.high == other.high) & (self.low < other.low))

    def plus(self, other: "Wide | Array") -> "Wide":
        """Return `self + other`, where `other` may also be an array of 32-bit integers."""
        if not isinstance(other, Wide):
            other = Wide(high=uint32(0), low=uint32(other))
        low = self.low + other.low
        carry = uint32(low < self.low)  # A sum that has wrapped round is less than its terms.
        return Wide(self.high + other.high + carry, low)

    def minus(self, other: "Wide") -> "Wide":
        """Return `self - other`."""
        borrow = uint32(self.low < other.low)
        return Wide(self.high - other.high - borrow, self.low - other.low)

    def times(self, other: "Wide") -> tuple["Wide", "Wide"]:
        """Return the upper and the lower 64 bits of `self * other`.

        It is the long multiplication of `product`, with digits of 32 bits.
        """
        lowest = Wide.product(self.low, other.low)
        first_middle = Wide.product(self.high, other.low).plus(lowest.high)
        second_middle = Wide.product(self.low, other.high).plus(first_middle.low)
        highest = Wide.product(self.high, other.high)
        upper = highest.plus(first_middle.high).plus(second_middle.high)
        lower = Wide(high=second_middle.low, low=lowest.low)
        return upper, lower

    def divmod(self, n: Array | int) -> tuple[Array, Array]:
        """Return the low word of `self // n`, and `self % n`. `n` has to be below 2**31.

        It is long division in base 2. The high word matters only through its remainder. Each of 32
        steps then brings down one bit of the low word, and gives one bit of the quotient. The two
        share the variable `digits`: the dividend's bits leave it at the top as the quotient's enter
        at the bottom. Since the remainder is below 2**31, doubling it cannot overflow.
        """
        n = uint32(n)

        def divide_one_bit(state: tuple[Array, Array]) -> tuple[Array, Array]:
            digits, remainder = state
            remainder = (remainder << 1) | (digits >> 31)
            quotient_bit = uint32(remainder >= n)
            digits = (digits << 1) | quotient_bit
            remainder = remainder - quotient_bit * n
            return digits, remainder

        digits = varying_like(self.low, self.high, n)
        remainder = varying_like(self.high % n, self.low)
        return repeat(32, divide_one_bit, (digits, remainder))

    def search(self, values: "Wide") -> Array:
        """Return the index of the last entry that is at most each of the `values`, as int32.

        This has to be a sorted vector that starts at 0.
        """

        def is_at_most_value(index: Array) -> Array:
            return ~values.below(self.at(index))

        zero = varying_like(uint32(0), values.high, values.low, self.low[0])
        found = last_where(is_at_most_value, len(self.low), zero, unroll=False)
        return found.astype(np.int32)
