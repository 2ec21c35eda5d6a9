"""Several datasets in fixed proportions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbatch import _checks
from jaxbatch._arrays import Array, uint32
from jaxbatch._rng import Rng
from jaxbatch._sources.dataset import count_examples
from jaxbatch._wide import Wide
from jaxbatch.samplers._epochs import slots
from jaxbatch.samplers._protocol import Sampler, Selection, Shape


class Mixture(Sampler):
    """Interleaves datasets that `concat` laid end to end, in proportion to `weights`.

    After every step, each part's count is within `ceil(log2(parts))` examples of its share. Each
    part goes through its own shuffled epochs, without replacement. An epoch of the mixture is
    `ceil(sum(sizes) / batch_size)` steps.

    Args:
        sizes: The number of examples in each part.
        weights: Each part's share of the examples drawn. They need not sum to 1.
        batch_size: The size over all devices and hosts.

    Examples:
        >>> sampler = jb.Mixture([100, 2], [3, 1], 8)
        >>> jb.indices_at(None, 102, sampler, step=0).tolist()
        [0, 1, 100, 2, 3, 4, 101, 5]
    """

    tables = ("_left_shares", "_starts", "_sizes")

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], batch_size: int) -> None:
        counts, shares = _checks.counts("sizes", sizes), _checks.weights(weights)
        if len(counts) != len(shares):
            raise ValueError(
                f"sizes has {len(counts)} entries and weights has {len(shares)}. Their lengths "
                "must match: give one weight per part."
            )
        if (empty := (counts == 0) & (shares > 0)).any():
            raise ValueError(f"Part {empty.argmax()} is empty, so its weight must be 0.")
        self.num_examples = count_examples(int(counts.sum()))
        self.batch_size = _checks.integer("batch_size", batch_size)
        self.shapes = (Shape(self.batch_size),)
        self.steps_per_epoch = -(-self.num_examples // self.batch_size)
        self._starts = (np.cumsum(counts) - counts).astype(np.int32)
        self._sizes = counts.astype(np.uint32)

        # A binary tree as a heap, with the parts as its leaves. Each node deals the examples that
        # reach it to its two children; it stores the left one's share, in units of 2**-64.
        self._depth = (len(counts) - 1).bit_length()
        leaves = 2**self._depth
        tree = [0] * leaves + [_checks.exact("weights", share) for share in shares.tolist()]
        tree += [0] * (2 * leaves - len(tree))
        left_shares = [0] * leaves
        for node in range(leaves - 1, 0, -1):
            tree[node] = tree[2 * node] + tree[2 * node + 1]
            if tree[node]:
                left_shares[node] = min(math.ceil(tree[2 * node] * 2**64 / tree[node]), 2**64 - 1)
        self._left_shares = Wide.of(left_shares)

    def select(self, rng: Rng, steps: Array) -> Selection:
        # How many examples reached this node before each slot's own.
        count = Wide.product(steps, self.batch_size).plus(slots(steps, self.batch_size))
        node = count.low * 0 + 1
        for _ in range(self._depth):
            # The left child has had round(count * share). It gets this one if that goes up.
            share = self._left_shares.at(node)
            whole, fraction = count.times(share)
            went_left = whole.plus(fraction.high >> 31)
            fraction = Wide(fraction.high ^ np.uint32(2**31), fraction.low)
            goes_left = fraction.plus(share).below(fraction)
            count = went_left.where(goes_left, count.minus(went_left))
            node = 2 * node + uint32(~goes_left)
        part = node - uint32(2**self._depth)
        size = self._sizes[part]
        epoch, position = count.divmod(size)
        return Selection(self._starts[part] + rng.fold(part).fold(epoch).permute(size, position))

    def fingerprint(self) -> dict[str, Any]:
        return {
            "sizes": self._sizes,
            "weights": tuple(self._left_shares),
            "batch_size": self.batch_size,
        }
