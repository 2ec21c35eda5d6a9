"""Every example once per epoch, in a new order each time."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxbatch import _checks
from jaxbatch._arrays import Array, PyTree, uint32
from jaxbatch._rng import Rng
from jaxbatch._sources.dataset import count_examples
from jaxbatch._sources.ragged import Ragged
from jaxbatch._wide import Wide
from jaxbatch.samplers._protocol import Sampler, Selection, Shape, epoch_count

Remainder: TypeAlias = Literal["drop", "pad", "keep", "wrap"]


class Epochs(Sampler):
    """Batches of one size, without replacement. An integer in place of a sampler means this.

    Args:
        data: The dataset, or its number of examples.
        batch_size: The size over all devices and hosts.
        remainder: What becomes of a last batch that the examples do not fill: `"drop"` it,
            `"pad"` and mask it, `"keep"` it short, or `"wrap"` into the next epoch's order.
            Unset, it is dropped with a key, and is an error with `key=None`.

    Examples:
        >>> jb.Epochs(10, 4, remainder="pad").num_steps(epochs=2)
        6
        >>> jb.permutation_table(None, 10, jb.Epochs(10, 4, remainder="wrap")).tolist()
        [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 0, 1]]
    """

    def __init__(
        self, data: PyTree | int, batch_size: int, *, remainder: Remainder | None = None
    ) -> None:
        self.num_examples = n = count_examples(data)
        self.batch_size = size = _checks.integer("batch_size", batch_size)
        _checks.choice("remainder", remainder, ("drop", "pad", "keep", "wrap", None))
        self.remainder = remainder
        self.masked = remainder == "pad"

        full, left = divmod(n, size)
        if not full and remainder in ("drop", None):
            raise ValueError(
                f"batch_size={size} is larger than the {n} examples, so dropping the remainder "
                'would leave no batch. Lower it, or pass remainder="pad", "keep" or "wrap".'
            )
        if remainder == "keep" and left:
            self.shapes = (Shape(size), Shape(left)) if full else (Shape(left),)
        else:
            self.shapes = (Shape(size),)
        if not (remainder == "wrap" and left):
            self.steps_per_epoch = full + bool(left and remainder in ("pad", "keep"))

    def num_steps(self, epochs: int = 1) -> int:
        """The number of steps in the first `epochs` epochs."""
        if self.steps_per_epoch is None:
            return -(-epoch_count(epochs) * self.num_examples // self.batch_size)
        return super().num_steps(epochs)

    def select(self, rng: Rng, steps: Array) -> Selection:
        n, width = self.num_examples, self.shapes[0].size
        if self.steps_per_epoch is None:
            return Selection(continuous_rows(rng, n, Wide.product(steps, width), width))
        epoch, index = divmod(steps, uint32(self.steps_per_epoch))
        positions = index * uint32(width) + slots(steps, width)
        real = positions < n
        if self.steps_per_epoch * width > n:
            positions %= uint32(n)
        return Selection(
            rng.fold(epoch).permute(n, positions),
            real if self.masked else None,
            ~real[:, -1] if len(self.shapes) > 1 else None,
        )

    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        left = self.num_examples % self.batch_size
        if left and not keyed and self.remainder is None:
            raise ValueError(
                f"With key=None, batches of {self.batch_size} would skip the same last {left} of "
                f'{self.num_examples} examples in every epoch. Pass remainder="pad" to count each '
                'once, or "keep", "wrap" or "drop".'
            )

    def fingerprint(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "remainder": self.remainder or "drop"}


def slots(steps: Array, width: int) -> Array:
    """`0 .. width - 1` as a row, to broadcast against the column `steps`."""
    return steps.__array_namespace__().arange(width, dtype=np.uint32)[None]


def continuous_rows(rng: Rng, n: int, start: Wide, width: int) -> Array:
    """`width` rows from each position `start` on, in all epochs' orders laid end to end."""
    epoch, offset = start.divmod(n)
    later, positions = divmod(offset + slots(offset, width), uint32(n))
    return rng.fold(epoch + later).permute(n, positions)
