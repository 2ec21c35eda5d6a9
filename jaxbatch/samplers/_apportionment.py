r"""How a `Mixture` divides its draws among its parts, in proportion to their weights.

A *draw* is the unit that the weights count: an example if the mixture has a batch size, and a whole
batch if it has none. For any draw of a run, this file says which part gets it, and how many draws
that part had before. It uses no randomness and no state. `_mixture.py` turns the answer into rows.

With two parts, the left one has had `round(count * share)` of the first `count` draws, with halves
rounded up. It gets the next draw if that number then rises. For the weights 3 and 1:

    count                  0     1     2      3     4
    round(count * 3/4)     0     1     2      2     3
    the next draw goes     left  left  right  left  left

More parts are the leaves of a binary tree, in which every node divides its own draws by that rule.
For the weights 3, 1 and 4, the root gives half to the left, where the table above applies:

               node 1: 4/8
              /           \
       node 2: 3/4      node 3: 4/4
        /      \          /      \
     part 0  part 1    part 2   (none)

Take draw 4. The root has sent 2 of the draws before it to the left, and sends this one there too.
So it is draw 2 of node 2, which goes right, to part 1, as that part's draw 0. Each level rounds by
at most half a draw, which is why a part stays within `ceil(log2(parts))` draws of its share.

Saved states depend on every detail here.
"""

import bisect
import dataclasses
import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Self

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, last_where, uint32
from jaxbatch._core.wide import Wide
from jaxbatch.samplers._stages import (
    BatchSchedule,
    Staged,
    StagePairs,
    read_stages,
    saved_setting,
    stage_numbers,
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Apportionment:
    """A tree for each stage of the weights. Each stage counts its draws from 0 again.

    Attributes:
        left_shares: The trees, end to end. Each is stored as a heap: node 1 is the root, and node
            `i` has the children `2 * i` and `2 * i + 1`. An entry is the share of the node's draws
            that go left, in units of 2**-64.
        earlier_draws: A flat table of stages by parts, with the part's draws before the stage.
        num_parts: The number of parts.
        first_steps: The first step of each stage.
        first_draws: The first draw of each stage.
        schedule: The number of draws in each step, which can have stages of its own.
    """

    left_shares: Wide
    earlier_draws: Wide
    num_parts: int = dataclasses.field(metadata={"static": True})
    first_steps: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    first_draws: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    schedule: BatchSchedule = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, sizes: np.ndarray, weights: Staged[Sequence[float]], draws_per_step: StagePairs[int]
    ) -> Self:
        """Return the apportionment of the user's `weights`, for parts with `sizes` examples."""
        first_steps = []
        left_shares = []
        for step, tree in read_stages("weights", weights, functools.partial(_read_tree, sizes)):
            first_steps.append(step)
            left_shares.extend(tree)

        # Draws run on without regard to epochs, as the examples of a schedule that wraps do.
        schedule = BatchSchedule.of(1, draws_per_step, "wrap")
        draws_before, _ = schedule.examples_before(np.array(first_steps, np.uint32))
        first_draws = draws_before.numpy()
        trees = cls(
            left_shares=Wide.of(left_shares),
            earlier_draws=Wide.of([]),
            num_parts=len(sizes),
            first_steps=tuple(first_steps),
            first_draws=tuple(first_draws.tolist()),
            schedule=schedule,
        )

        # The trees themselves say what each part gets in each stage. No stage follows the last, so
        # its length is not needed, and is taken as 0.
        stage_lengths = np.diff(first_draws, append=first_draws[-1])
        draws_in_stage = trees._count_for_all_parts(stage_lengths)
        earlier_draws = np.cumsum(draws_in_stage, axis=0) - draws_in_stage
        return dataclasses.replace(trees, earlier_draws=Wide.of(earlier_draws.ravel()))

    @property
    def depth(self) -> int:
        """The number of nodes between the top of a tree and a part."""
        return _tree_depth(self.num_parts)

    def locate_steps(self, steps: Array) -> tuple[Array, Wide, Array]:
        """Return each step's stage, its first draw in that stage, and its number of draws."""
        draws, sizes = self.schedule.examples_before(steps)
        if len(self.first_steps) == 1:
            return uint32(0), draws, sizes
        stages = uint32(stage_numbers(self.first_steps, steps))
        stage_starts = Wide.of(self.first_draws).at(stages)
        return stages, draws.minus(stage_starts), sizes

    def assign(self, stages: Array, draws: Wide) -> tuple[Array, Wide]:
        """Return the part that gets each draw of a stage, and how many draws that part had before.

        This walks down the tree. At each node, `draws` is the number that reached the node earlier.
        """
        nodes = draws.low * 0 + 1
        for _ in range(self.depth):
            went_left, goes_left = self._split(stages, nodes, draws)
            went_right = draws.minus(went_left)
            draws = went_left.where(goes_left, went_right)
            nodes = 2 * nodes + uint32(~goes_left)
        parts = nodes - uint32(2**self.depth)
        if len(self.first_steps) > 1:
            draws = draws.plus(self._draws_before_stage(stages, parts))
        return parts, draws

    def draws_before(self, step: int) -> list[int]:
        """Return how many draws each part has had before `step`."""
        steps = np.array([min(step, checks.LIMIT + 1)])
        parts = uint32(np.arange(self.num_parts))
        return self._draws_before_steps(steps, parts).tolist()

    def steps_of(self, parts: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Return the step at which each of `parts` has its own draw number `draws`, or -1 if never.

        A part's count only rises, so a binary search finds the last step that begins before it.
        """

        def is_still_to_come(steps: Array) -> np.ndarray:
            return self._draws_before_steps(steps, parts) <= draws

        zeros = np.zeros(parts.shape, np.int64)
        steps = last_where(is_still_to_come, checks.LIMIT + 1, zeros, unroll=True)
        return np.where(is_still_to_come(steps + 1), -1, steps)

    def shares(self) -> np.ndarray:
        """Return each part's share of the draws, with a row for each stage."""
        many_draws = 2**62
        counts = np.full(len(self.first_steps), many_draws)
        return self._count_for_all_parts(counts) / many_draws

    def saved_weights(self, step: int, num_parts: int) -> Any:
        """Return the weights as a mixture of only the first `num_parts` parts saves them at `step`.

        A state holds the trees. The tree of fewer parts is the leftmost subtree of this one. While
        the other parts have no weight, the nodes above that subtree send it every draw, so both
        mixtures give the same batches. That is what lets a dataset join a run.
        """
        subtree_depth = _tree_depth(num_parts)
        subtree_root = 2 ** (self.depth - subtree_depth)
        nodes = [0]  # A heap begins with an unused entry.
        for level in range(subtree_depth):
            leftmost = subtree_root * 2**level
            nodes.extend(range(leftmost, leftmost + 2**level))

        if num_parts < self.num_parts:
            num_begun = bisect.bisect_left(self.first_steps, step)
            if self.shares()[:num_begun, num_parts:].any():
                # A new part had weight too early. No saved state matches an empty tree.
                nodes = []

        num_stages = len(self.first_steps)
        high = self.left_shares.high.reshape(num_stages, -1)[:, nodes]
        low = self.left_shares.low.reshape(num_stages, -1)[:, nodes]
        trees = zip(high, low, strict=True)
        return saved_setting(tuple(zip(self.first_steps, trees, strict=True)), step)

    def _split(self, stages: Array, nodes: Array, counts: Wide) -> tuple[Wide, Array]:
        """Return how many of a node's first `counts` draws went left, and whether the next does.

        The answer is `floor(count * share + 1/2)`, in fixed point. A share has 64 bits after the
        point, so the upper half of the product is its whole part, and the lower half its fraction.
        """
        shares = self.left_shares.at(stages * uint32(2**self.depth) + nodes)
        whole, fraction = counts.times(shares)

        # Adding 1/2 carries the fraction's top bit into the whole part, and flips that bit.
        went_left = whole.plus(fraction.high >> 31)
        fraction = Wide(fraction.high ^ np.uint32(2**31), fraction.low)

        # One more draw adds the share once more. The whole part rises if the fraction overflows.
        goes_left = fraction.plus(shares).below(fraction)
        return went_left, goes_left

    def _count_for_parts(self, stages: Array, counts: Wide, parts: Array) -> Wide:
        """Return how many of a stage's first `counts` draws went to each of `parts`.

        This walks down the tree too, but to a known leaf. The leading bits of the leaf's number are
        the nodes on its path, and the bit after each says which way to go.
        """
        leaves = parts + uint32(2**self.depth)
        for level in reversed(range(self.depth)):
            nodes = leaves >> (level + 1)
            is_on_right = (leaves >> level) % 2 == 1
            went_left, _ = self._split(stages, nodes, counts)
            went_right = counts.minus(went_left)
            counts = went_right.where(is_on_right, went_left)
        return counts

    def _count_for_all_parts(self, stage_counts: np.ndarray) -> np.ndarray:
        """Return a table of stages by parts, which divides a number of draws for each stage."""
        stages, parts = uint32(np.indices((len(self.first_steps), self.num_parts)))
        return self._count_for_parts(stages, Wide.of(stage_counts[stages]), parts).numpy()

    def _draws_before_stage(self, stages: Array, parts: Array) -> Wide:
        return self.earlier_draws.at(stages * uint32(self.num_parts) + parts)

    def _draws_before_steps(self, steps: Array, parts: Array) -> np.ndarray:
        """Return how many draws each of `parts` has had before its entry of `steps`, in NumPy."""
        stages, counts, _ = self.locate_steps(uint32(steps))
        in_this_stage = self._count_for_parts(stages, counts, parts)
        return self._draws_before_stage(stages, parts).plus(in_this_stage).numpy()


def _tree_depth(num_parts: int) -> int:
    """Return `ceil(log2(num_parts))`."""
    return (num_parts - 1).bit_length()


def _read_tree(sizes: np.ndarray, weights: Any) -> list[int]:
    """Check the weights of one stage, and return their tree as a heap of left shares."""
    weights = checks.weights(weights)
    if len(sizes) != len(weights):
        raise ValueError(
            f"sizes has {len(sizes)} entries and weights has {len(weights)}. Their lengths "
            "must match: give one weight per part in every stage, and 0 until a part joins."
        )
    is_empty_with_weight = (sizes == 0) & (weights > 0)
    if is_empty_with_weight.any():
        raise ValueError(f"Part {is_empty_with_weight.argmax()} is empty, so its weight must be 0.")

    # `totals[node]` sums the weights below the node. The leaves are the heap's second half.
    num_leaves = 2 ** _tree_depth(len(sizes))
    totals = [Fraction(0)] * (2 * num_leaves)
    for part, weight in enumerate(weights.tolist()):
        totals[num_leaves + part] = checks.exact("weights", weight)

    left_shares = [0] * num_leaves
    for node in reversed(range(1, num_leaves)):
        left_total = totals[2 * node]
        totals[node] = left_total + totals[2 * node + 1]
        if totals[node] > 0:
            share = math.ceil(left_total / totals[node] * 2**64)
            # A share of 1 does not fit, but one that is 2**-64 less sends every draw left too.
            left_shares[node] = min(share, 2**64 - 1)
    return left_shares
