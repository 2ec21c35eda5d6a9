"""Poisson sampling, the law that differentially private training accounts for.

Including each row independently is the same as drawing a binomial count, and then a uniform subset
of that size. Both cost about one batch, and both take all their bits from threefry.
"""

import itertools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, namespace, repeat_while, uint32
from jaxbatch._core.rng import Rng, bits
from jaxbatch._core.wide import Wide
from jaxbatch._data.dataset import count_examples
from jaxbatch._sources.ragged import Ragged
from jaxbatch.samplers._protocol import Sampler, Selection, Shape, require_key, round_up, slots


class Poisson(Sampler):
    """Includes every example at every step independently, with probability `expected_size / n`.

    Batches have `max_size` slots and a mask. An empty draw is a fully masked batch. An epoch is
    `ceil(1 / rate)` steps. For privacy, the key has to be secret and needs more entropy than a
    32-bit seed; threefry is not a vetted cryptographic generator; and the sum over a batch has to
    be divided by `expected_size`, not averaged with `masked_mean`.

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
    _draws_independently = True

    def __init__(
        self,
        data: PyTree | int,
        expected_size: float,
        *,
        max_size: int | None = None,
        multiple_of: int = 1,
    ) -> None:
        self.num_examples = n = count_examples(data)
        self._rate = rate = checks.exact("expected_size", expected_size) / n
        if not 0 < rate <= 1:
            raise ValueError(
                f"expected_size={expected_size} of {n} examples is a rate of {float(rate):g}, "
                f"outside (0, 1]. Pass a size above 0 and at most {n}."
            )
        self.rate = float(rate)
        self.expected_size = int(rate * n) if (rate * n).denominator == 1 else float(rate * n)
        self.steps_per_epoch = math.ceil(1 / rate)

        fewest, cumulative = _binomial(n, rate)
        total = cumulative[-1]
        if max_size is None:
            rare = next(i for i, mass in enumerate(cumulative) if (total - mass) * 10**12 < total)
            max_size = max(fewest + rare, 1)
        multiple = checks.integer("multiple_of", multiple_of)
        self.max_size: int = round_up(checks.integer("max_size", max_size), multiple)
        self.shapes = (Shape(self.max_size),)
        fitting = cumulative[: max(self.max_size - fewest + 1, 0)]
        self.truncation_probability = (total - fitting[-1]) / total if fitting else 1.0

        self._fewest = fewest
        self._thresholds = Wide.of([0, *((mass << 64) // total for mass in cumulative[:-1])])

    def select(self, rng: Rng, steps: Array) -> Selection:
        xp, n = namespace(steps), self.num_examples
        rng = rng.fold(steps)
        count = self._thresholds.search(bits(rng.fold(0))) + self._fewest
        slot = slots(steps, self.max_size)
        real = slot < uint32(count)
        # Rejecting repeats is slow when most rows are drawn, and then ranking them all is cheap.
        draw = _rank_all if n <= 4 * self.max_size else _reject_repeats
        return Selection(xp.where(real, draw(rng.fold(1), n, slot, real), 0), real)

    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        require_key(self, keyed)

    def fingerprint(self) -> dict[str, Any]:
        return {"expected_size": self._rate.as_integer_ratio(), "max_size": self.max_size}


def _binomial(n: int, rate: Fraction) -> tuple[int, list[int]]:
    """The lowest count worth listing, and the unnormalised cumulative masses from there on.

    Python's integers make the table the same on every machine. It leaves out only masses too small
    for a float64.
    """
    hit, miss = rate.numerator, rate.denominator - rate.numerator
    mode = min(math.floor((n + 1) * rate), n)
    below, above = [1 << 1100], [1 << 1100]
    for k in range(mode, 0, -1):
        if not (mass := below[-1] * k * miss // ((n - k + 1) * hit)):
            break
        below.append(mass)
    for k in range(mode, n):
        if not (mass := above[-1] * (n - k) * hit // ((k + 1) * miss)):
            break
        above.append(mass)
    return mode - len(below) + 1, list(itertools.accumulate(below[:0:-1] + above))


def _rank_all(rng: Rng, n: int, slot: Array, real: Array) -> Array:
    priority = bits(rng.fold(slots(slot, n)))
    order = namespace(slot).lexsort((priority.low, priority.high), axis=-1)
    return order[:, np.arange(slot.size) % n].astype(np.int32)


def _reject_repeats(rng: Rng, n: int, slot: Array, real: Array) -> Array:
    """Draw rows with replacement, and repeats again. By symmetry all sets are as likely."""
    xp = namespace(slot)

    def draw(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, wanted, attempt = state
        fresh = uint32(rng.fold(attempt).fold(slot).below(n))
        rows = xp.sort(xp.where(wanted, fresh, rows), axis=-1)
        return rows, (rows == xp.roll(rows, 1, axis=-1)) & (slot > 0), attempt + 1

    # Empty slots hold distinct numbers above every row, so they stay last and never repeat.
    start = xp.where(real, uint32(0), slot + uint32(n)), real, uint32(0)
    return repeat_while(lambda state: state[1].any(), draw, start)[0].astype(np.int32)
