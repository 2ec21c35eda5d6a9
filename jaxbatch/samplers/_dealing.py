"""Whose turn it is in a `Mixture`. Saved states depend on every step here.

Turns are dealt down a binary tree whose leaves are the parts. A node that has seen `count` turns
has passed `round(count * share)` of them to its left child. So any turn can be followed to its part
with no state, and each level adds an error of at most half a turn.
"""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, last_where, uint32
from jaxbatch._core.wide import Wide
from jaxbatch.samplers import _stages
from jaxbatch.samplers._stages import Stage, Staged

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Dealing:
    """A tree for each stage of the weights. Every stage deals afresh, from its first turn."""

    left_shares: Wide
    """The trees as heaps, end to end. A node holds its left child's share, in units of 2**-64."""
    drawn: Wide
    """For each stage and each part, the turns that the part had before that stage."""
    parts: int = dataclasses.field(metadata=_STATIC)
    firsts: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    """The first step of each stage."""
    origins: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    """The first turn of each stage."""
    per_step: tuple[Stage, ...] = dataclasses.field(metadata=_STATIC)
    """The number of turns in a step, which has stages of its own."""

    @classmethod
    def of(
        cls,
        sizes: np.ndarray,
        weights: Staged[Sequence[float]],
        turns_per_step: tuple[tuple[int, int], ...],
    ) -> Self:
        trees = _stages.read_stages("weights", weights, functools.partial(_tree, sizes))
        firsts, per_step = tuple(dict(trees)), _stages.lay_out(1, turns_per_step, "wrap")
        origins = _stages.examples_before(np.array(firsts, np.uint32), 1, per_step)[0].numpy()
        shares = Wide.of([share for _, tree in trees for share in tree])
        dealing = cls(shares, Wide.of([]), len(sizes), firsts, tuple(origins.tolist()), per_step)
        whole_stages = dealing._of_each(np.diff(origins, append=origins[-1]))
        drawn = np.cumsum(whole_stages, axis=0) - whole_stages
        return dataclasses.replace(dealing, drawn=Wide.of(drawn.ravel()))

    @property
    def depth(self) -> int:
        return _depth(self.parts)

    def place(self, steps: Array) -> tuple[Array, Wide, Array]:
        """Each step's stage, the turns of that stage before the step, and the turns in the step."""
        start, size = _stages.examples_before(steps, 1, self.per_step)
        if len(self.firsts) == 1:
            return uint32(0), start, size
        stage = uint32(_stages.in_force(list(self.firsts), steps))
        return stage, start.minus(Wide.of(self.origins).at(stage)), size

    def turns(self, stage: Array, count: Wide) -> tuple[Array, Wide]:
        """The part that gets turn `count` of a stage, and how many turns that part had before."""
        node = count.low * 0 + 1
        for _ in range(self.depth):
            went_left, goes_left = self._deal(stage, node, count)
            count = went_left.where(goes_left, count.minus(went_left))
            node = 2 * node + uint32(~goes_left)
        part = node - uint32(2**self.depth)
        if len(self.firsts) > 1:
            count = count.plus(self.drawn.at(stage * uint32(self.parts) + part))
        return part, count

    def turns_before(self, steps: Array, parts: Array) -> np.ndarray:
        """How many turns each of `parts` has had before each step, in NumPy."""
        stage, count, _ = self.place(uint32(steps))
        before = self.drawn.at(stage * uint32(self.parts) + parts)
        return before.plus(self._dealt(stage, count, parts)).numpy()

    def turns_of_all(self, step: int) -> list[int]:
        """How many turns every part has had before one step."""
        steps, parts = np.array([min(step, checks.LIMIT + 1)]), uint32(np.arange(self.parts))
        return self.turns_before(steps, parts).tolist()

    def steps_of(self, parts: np.ndarray, turns: np.ndarray) -> np.ndarray:
        """The step at which each of `parts` has a turn of its own, or -1 if it never does."""

        def is_still_to_come(steps: Array) -> np.ndarray:
            return self.turns_before(steps, parts) <= turns

        steps = last_where(is_still_to_come, 2**31, np.zeros(parts.shape, np.int64), unroll=True)
        return np.where(is_still_to_come(steps + 1), -1, steps)

    def shares(self) -> np.ndarray:
        """Each part's share of the turns, with a row for each stage."""
        return self._of_each(np.full(len(self.firsts), 2**62)) / 2**62

    def settings(self, step: int, count: int) -> Any:
        """The weights, as a mixture of the first `count` parts saves them at `step`.

        Its tree is the leftmost subtree of this one. While the other parts have no weight, the
        nodes above that subtree pass every turn down to it, so the two deal alike.
        """
        top = 2 ** (self.depth - _depth(count))  # the root of that subtree
        levels = (range(top << level, (top + 1) << level) for level in range(_depth(count)))
        nodes = [0, *itertools.chain(*levels)]
        begun = bisect.bisect_left(self.firsts, step)
        if count < self.parts and self.shares()[:begun, count:].any():
            nodes = []  # no mixture of fewer parts has such weights
        tables = (x.reshape(len(self.firsts), -1)[:, nodes] for x in self.left_shares)
        trees = zip(*tables, strict=True)
        return _stages.before(tuple(zip(self.firsts, trees, strict=True)), step)

    def _deal(self, stage: Array, node: Array, count: Wide) -> tuple[Wide, Array]:
        """Of `count` turns at a node, how many went left; and whether the next one does."""
        # The left child has had round(count * share), and gets the next one if that number rises.
        share = self.left_shares.at(stage * uint32(2**self.depth) + node)
        whole, fraction = count.times(share)
        went_left = whole.plus(fraction.high >> 31)
        fraction = Wide(fraction.high ^ np.uint32(2**31), fraction.low)
        return went_left, fraction.plus(share).below(fraction)

    def _dealt(self, stage: Array, count: Wide, parts: Array) -> Wide:
        """How many of a stage's first `count` turns went to each of `parts`."""
        leaves = parts + uint32(2**self.depth)
        for level in reversed(range(self.depth)):
            went_left, _ = self._deal(stage, leaves >> (level + 1), count)
            count = count.minus(went_left).where((leaves >> level) % 2 == 1, went_left)
        return count

    def _of_each(self, counts: np.ndarray) -> np.ndarray:
        """`_dealt` for a count in each stage, as a table of stages and parts."""
        stages, parts = uint32(np.indices((len(self.firsts), self.parts)))
        return self._dealt(stages, Wide.of(counts[stages]), parts).numpy()


def rarest(shares: np.ndarray) -> dict[int, float]:
    """For each part that ever has a share, its least in any stage where it has one."""
    return {part: own[own > 0].min() for part, own in enumerate(shares.T) if own.any()}


def _depth(parts: int) -> int:
    return (parts - 1).bit_length()


def _tree(sizes: np.ndarray, weights: Any) -> list[int]:
    shares = checks.weights(weights)
    if len(sizes) != len(shares):
        raise ValueError(
            f"sizes has {len(sizes)} entries and weights has {len(shares)}. Their lengths "
            "must match: give one weight per part in every stage, and 0 until a part joins."
        )
    if (empty := (sizes == 0) & (shares > 0)).any():
        raise ValueError(f"Part {empty.argmax()} is empty, so its weight must be 0.")
    leaves = 2 ** _depth(len(sizes))
    tree = [0] * leaves + [checks.exact("weights", share) for share in shares.tolist()]
    tree += [0] * (2 * leaves - len(tree))
    left_shares = [0] * leaves
    for node in range(leaves - 1, 0, -1):
        tree[node] = tree[2 * node] + tree[2 * node + 1]
        if tree[node]:
            left_shares[node] = min(math.ceil(tree[2 * node] * 2**64 / tree[node]), 2**64 - 1)
    return left_shares
