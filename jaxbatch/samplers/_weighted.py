"""Draws with replacement, in proportion to a weight per example."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array
from jaxbatch._core.rng import Rng, bits
from jaxbatch._core.wide import Wide
from jaxbatch._data.dataset import count_examples
from jaxbatch._sources.ragged import Ragged
from jaxbatch.samplers._protocol import Sampler, Selection, Shape, require_key, slots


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
    _draws_independently = True

    def __init__(self, weights: Array | Sequence[float], batch_size: int) -> None:
        tickets = _tickets(checks.weights(weights))
        self.num_examples = count_examples(len(tickets))
        self.batch_size = checks.integer("batch_size", batch_size)
        self.shapes = (Shape(self.batch_size),)
        self.steps_per_epoch = -(-self.num_examples // self.batch_size)
        ends = np.cumsum(tickets)
        self._starts = Wide.of(ends - tickets)
        self._total = Wide.of(ends[-1:, None])

    def select(self, rng: Rng, steps: Array) -> Selection:
        ticket, _ = bits(rng.fold(steps).fold(slots(steps, self.batch_size))).times(self._total)
        return Selection(self._starts.search(ticket))

    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        require_key(self, keyed)

    def fingerprint(self) -> dict[str, Any]:
        return {"weights": (*self._starts, *self._total), "batch_size": self.batch_size}


def _tickets(weights: np.ndarray) -> np.ndarray:
    """Integers in proportion to `weights`, which sum to about 2**62.

    Scaling by powers of two is exact and sums of integers are too, so every machine gets the same.
    """
    exponent = 31 - int(np.frexp(weights.max())[1])
    with np.errstate(under="ignore"):
        for _ in range(2):  # a rough total first, which says how far the weights can be scaled
            tickets = np.ceil(np.ldexp(weights, exponent)).astype(np.uint64)
            exponent += 62 - int(tickets.sum()).bit_length()
    return tickets
