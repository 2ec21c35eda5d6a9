"""`Poisson` samples by the law that differentially private training accounts for.

By that law, each row is in each batch independently. To toss a coin for every row would cost as
much as the whole dataset, so a step does two things that together have the same law:

1. It draws the number of rows from the binomial distribution, by a binary search of 64 random bits
   in a table of cumulative probabilities.
2. It draws a uniform subset of that many rows.

Each costs about one batch of work. Both take all their bits from threefry, and none from
`Rng.permute`, whose order only passes for uniform.
"""

import itertools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, namespace, repeat_while, round_up, uint32
from jaxbatch._core.rng import Rng, bits
from jaxbatch._core.wide import Wide
from jaxbatch._data.dataset import count_examples
from jaxbatch._sources.ragged import Ragged
from jaxbatch.samplers._protocol import (
    Sampler,
    Selection,
    Shape,
    plain_number,
    require_key,
    slot_numbers,
)


class Poisson(Sampler):
    """Includes every example at every step independently, with probability `expected_size / n`.

    Batches have `max_size` slots and a mask. An empty draw is a fully masked batch. An epoch is
    `ceil(1 / rate)` steps. For privacy, the key has to be secret and needs more entropy than a
    32-bit seed; threefry is not a vetted cryptographic generator; and the sum over a batch has to
    be divided by `expected_size`, not averaged with `masked_mean`.

    No row is twice in a batch, and an empty draw is never skipped or drawn again. The count comes
    from an integer table of the binomial law, with 64 bits of precision at any `n`.

    Args:
        data: The dataset, or its number of examples.
        expected_size: The mean number of real examples. It may be fractional.
        max_size: The number of slots. By default the chance of overflow is under 1e-12 a step.
        multiple_of: Rounds `max_size` up, to divide among devices.

    Attributes:
        rate: Each example's chance at each step.
        truncation_probability: The chance that a step draws more than `max_size` examples. It
            then keeps a uniformly random `max_size` of them.

    Examples:
        >>> sampler = jb.Poisson(60_000, 256)
        >>> sampler.max_size, sampler.num_steps(), sampler.truncation_probability < 1e-12
        (376, 235, True)
    """

    tables = ("_thresholds",)
    masked = True

    def __init__(
        self,
        data: PyTree | int,
        expected_size: float,
        *,
        max_size: int | None = None,
        multiple_of: int = 1,
    ) -> None:
        n = count_examples(data)
        rate = checks.exact("expected_size", expected_size) / n
        if not 0 < rate <= 1:
            raise ValueError(
                f"expected_size={expected_size} of {n} examples is a rate of {float(rate):g}, "
                f"outside (0, 1]. Pass a size above 0 and at most {n}."
            )
        self.num_examples = n
        self._exact_rate = rate
        self.rate = float(rate)
        self.expected_size = plain_number(rate * n)
        self.steps_per_epoch = math.ceil(1 / rate)

        min_count, masses = _binomial_masses(n, rate)
        cumulative = list(itertools.accumulate(masses))
        total = cumulative[-1]

        if max_size is None:
            max_size = _size_that_rarely_overflows(min_count, cumulative)
        multiple = checks.integer("multiple_of", multiple_of)
        self.max_size: int = round_up(checks.integer("max_size", max_size), multiple)
        self.shapes = (Shape(self.max_size),)
        num_counts_that_fit = max(self.max_size - min_count + 1, 0)
        self.truncation_probability = sum(masses[num_counts_that_fit:]) / total

        # Threshold i is the chance of a count below `min_count + i`, in units of 2**-64.
        thresholds = [(mass << 64) // total for mass in cumulative[:-1]]
        self._min_count = min_count
        self._thresholds = Wide.of([0, *thresholds])

    def select(self, rng: Rng, steps: Array) -> Selection:
        xp = namespace(steps)
        step_rng = rng.fold(steps)
        count_bits = bits(step_rng.fold(0))
        counts = self._thresholds.search(count_bits) + self._min_count
        slots = slot_numbers(steps, self.max_size)
        mask = slots < uint32(counts)

        subset_rng = step_rng.fold(1)
        if self.num_examples <= 4 * self.max_size:
            # A batch holds so much of the data that repeats are common, and sorting it is cheap.
            rows = _subset_by_sorting(subset_rng, self.num_examples, slots)
        else:
            rows = _subset_by_rejection(subset_rng, self.num_examples, slots, mask)
        return Selection(xp.where(mask, rows, 0), mask)

    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        require_key(self, keyed)

    def fingerprint(self) -> dict[str, Any]:
        return {"expected_size": self._exact_rate.as_integer_ratio(), "max_size": self.max_size}


def _binomial_masses(n: int, rate: Fraction) -> tuple[int, list[int]]:
    """Return the lowest count worth listing, and the unnormalised mass of each count from there.

    The most likely count gets the mass 2**1100. The others follow from it, outwards, by the ratio

        P(k + 1) / P(k) = (n - k) / (k + 1) * rate / (1 - rate).

    Each side ends where a mass rounds to 0, which leaves out only chances too small for a float64.
    Python's integers make the result the same on every machine.
    """
    odds_for = rate.numerator
    odds_against = rate.denominator - rate.numerator
    mode = min(math.floor((n + 1) * rate), n)
    mass_of_mode = 2**1100

    below = []
    mass = mass_of_mode
    for k in range(mode, 0, -1):
        mass = mass * k * odds_against // ((n - k + 1) * odds_for)
        if mass == 0:
            break
        below.append(mass)

    above = []
    mass = mass_of_mode
    for k in range(mode, n):
        mass = mass * (n - k) * odds_for // ((k + 1) * odds_against)
        if mass == 0:
            break
        above.append(mass)

    return mode - len(below), [*reversed(below), mass_of_mode, *above]


def _size_that_rarely_overflows(min_count: int, cumulative: list[int]) -> int:
    """Return the least positive size that a count exceeds with a chance under 1e-12."""
    total = cumulative[-1]
    size = min_count
    for mass_that_fits in cumulative:
        if (total - mass_that_fits) * 10**12 < total:
            break
        size += 1
    return max(size, 1)


def _subset_by_sorting(rng: Rng, n: int, slots: Array) -> Array:
    """Return a row for each slot, from the front of all rows sorted by 64 random bits each."""
    xp = namespace(slots)
    all_rows = slot_numbers(slots, n)
    priorities = bits(rng.fold(all_rows))
    order = xp.lexsort((priorities.low, priorities.high), axis=-1)
    # There may be more slots than rows. The extra slots are always empty.
    return order[:, np.arange(slots.size) % n].astype(np.int32)


def _subset_by_rejection(rng: Rng, n: int, slots: Array, mask: Array) -> Array:
    """Return distinct rows for the real slots, by drawing with replacement until none repeats.

    Each attempt sorts the rows, so that repeats are neighbours. If the first gives 4 7 7 9, the
    second draws only the third slot again. No row is treated unlike another, so all subsets are
    equally likely.
    """
    xp = namespace(slots)

    def is_unfinished(state: tuple[Array, Array, Array]) -> Array | np.bool_:
        _, must_draw, _ = state
        return must_draw.any()

    def draw_again(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, must_draw, attempt = state
        new_rows = uint32(rng.fold(attempt).fold(slots).below(n))
        rows = xp.where(must_draw, new_rows, rows)
        rows = xp.sort(rows, axis=-1)
        is_repeat = (rows == xp.roll(rows, 1, axis=-1)) & (slots > 0)
        return rows, is_repeat, attempt + 1

    # Empty slots hold distinct numbers above every row, so they stay last and never repeat.
    rows = xp.where(mask, uint32(0), slots + uint32(n))
    rows, _, _ = repeat_while(is_unfinished, draw_again, (rows, mask, uint32(0)))
    return rows.astype(np.int32)
