"""What passes from one phase to the next."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree
from jaxbatch._feed.packing import Packed


class BatchShape(NamedTuple):
    """A sampler's `Shape`, as it applies to one dataset."""

    size: int
    lengths: tuple[tuple[tuple[str, int], ...], ...] = ()
    """For each leaf, the name and the length of each field that is padded; empty if none is."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    """Consecutive steps of one shape. Each array has a first axis of steps, until it is indexed.

    A field that a compiled program does not use is set to `None` before it is sent there.
    """

    shape: BatchShape = dataclasses.field(metadata={"static": True})
    steps: Any
    rows: Any
    mask: Any
    leaves: dict[int, PyTree] = dataclasses.field(default_factory=dict)
    """By their positions in the dataset, the values of the leaves that have been read."""
    packed: Packed | None = None
    """The same after their transfer, for which the small ones were joined."""

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, steps: Any) -> "Block":
        mask = None if self.mask is None else self.mask[steps]
        leaves = jax.tree.map(lambda x: x[steps], self.leaves) if self.leaves else {}
        return Block(self.shape, self.steps[steps], self.rows[steps], mask, leaves)

    def with_leaves(self, leaves: dict[int, PyTree]) -> "Block":
        return Block(self.shape, self.steps, self.rows, self.mask, leaves, self.packed)

    def only_rows(self) -> "Block":
        """Return a block with nothing but the row numbers, for a program that gathers them."""
        return Block(self.shape, None, self.rows, None)

    def padded_to(self, length: int) -> "Block":
        """Return a block of `length` steps, in which the last step is repeated."""
        if len(self) == length:
            return self
        steps = np.minimum(np.arange(length), len(self) - 1)
        # Rows that a program chose come in blocks of the full length already.
        return jax.tree.map(lambda x: x[steps] if len(x) < length else x, self)

    def lengths(self, leaf: int) -> Mapping[str, int]:
        """Return the length to which each field of a leaf is padded."""
        if not self.shape.lengths:
            return {}
        return dict(self.shape.lengths[leaf])
