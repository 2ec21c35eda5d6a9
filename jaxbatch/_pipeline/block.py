"""What passes from one phase to the next."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax

from jaxbatch._core.arrays import PyTree
from jaxbatch.samplers import Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    """Consecutive steps of one shape. Every array has an axis for them in front, unless it is one
    step. On the way to a program, whatever that has no use for is `None`."""

    shape: Shape = dataclasses.field(metadata={"static": True})
    """Its `length` pairs `"<position of the leaf>/<field>"` with what that field is padded to."""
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
        return _lengths(self.shape.length, leaf) if self.shape.length else {}


@functools.lru_cache(maxsize=1024)
def _lengths(pairs: tuple[tuple[str, int], ...], leaf: int) -> Mapping[str, int]:
    prefix = f"{leaf}/"
    return {name.removeprefix(prefix): length for name, length in pairs if name.startswith(prefix)}
