"""What passes from one phase to the next."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from jaxbatch._core.arrays import PyTree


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
    """By position, the values of the leaves that have been read."""

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, steps: Any) -> "Block":
        mask = None if self.mask is None else self.mask[steps]
        leaves = jax.tree.map(lambda x: x[steps], self.leaves) if self.leaves else {}
        return Block(self.shape, self.steps[steps], self.rows[steps], mask, leaves)

    def lengths(self, leaf: int) -> Mapping[str, int]:
        return dict(self.shape.lengths[leaf]) if self.shape.lengths else {}
