"""`Weighted` draws rows with replacement, in proportion to a weight for each example.

The weights become integers, which are laid end to end so that each row owns an interval. The
weights 2, 0, 1 and 3 give:

    row         0       1     2       3
    interval    [0, 2)  none  [2, 3)  [3, 6)

A draw is a uniform integer below the total, and a binary search of the intervals' starts finds its
row. The real integers sum to about 2**62, so they are held as `Wide` pairs of uint32.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, ceil_div
from jaxbatch._core.rng import Rng, bits
from jaxbatch._core.wide import Wide
from jaxbatch._data.dataset import count_examples
from jaxbatch._sources.ragged import Ragged
from jaxbatch.samplers._protocol import Sampler, Selection, Shape, require_key, slot_numbers


class Weighted(Sampler):
    """Fills every slot independently, with row `i` in proportion to `weights[i]`.

    A draw costs O(log n). A zero weight is never drawn, and shares are exact to about 2**-60. An
    epoch is `ceil(n / batch_size)` steps.

    Args:
        weights: One finite number of at least 0 per example. They need not sum to 1.
        batch_size: The size over all devices and hosts.

    Examples:
        >>> sampler = jb.Weighted([0, 1, 0], 4)
        >>> jb.indices_at(jax.random.key(0), 3, sampler, step=0).tolist()
        [1, 1, 1, 1]
    """

    tables = ("_starts", "_total")

    def __init__(self, weights: Array | Sequence[float], batch_size: int) -> None:
        integer_weights = _as_integers(checks.weights(weights))
        self.num_examples = count_examples(len(integer_weights))
        self.batch_size = checks.integer("batch_size", batch_size)
        self.shapes = (Shape(self.batch_size),)
        self.steps_per_epoch = ceil_div(self.num_examples, self.batch_size)

        ends = np.cumsum(integer_weights)
        self._starts = Wide.of(ends - integer_weights)
        self._total = Wide.of(ends[-1:, None])

    def select(self, rng: Rng, steps: Array) -> Selection:
        slots = slot_numbers(steps, self.batch_size)
        random_bits = bits(rng.fold(steps).fold(slots))
        # The 64 bits are a fraction in [0, 1), so the product's upper half is below the total.
        draws, _ = random_bits.times(self._total)
        return Selection(self._starts.search(draws))

    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        require_key(self, keyed)

    def fingerprint(self) -> dict[str, Any]:
        return {"weights": (*self._starts, *self._total), "batch_size": self.batch_size}


def _as_integers(weights: np.ndarray) -> np.ndarray:
    """Return integers in proportion to `weights`, which sum to about 2**62.

    Scaling by a power of two is exact, and so is a sum of integers. A sum of floats is not, and
    could give another table on another machine.
    """
    # Scale the largest weight to 31 bits first, so that the sum cannot overflow.
    _, largest_exponent = np.frexp(weights.max())
    exponent = 31 - int(largest_exponent)
    rough_total = int(_scale(weights, exponent).sum())

    spare_bits = 62 - rough_total.bit_length()
    return _scale(weights, exponent + spare_bits)


def _scale(weights: np.ndarray, exponent: int) -> np.ndarray:
    """Return `weights * 2**exponent`, rounded up to integers."""
    with np.errstate(under="ignore"):
        return np.ceil(np.ldexp(weights, exponent)).astype(np.uint64)
