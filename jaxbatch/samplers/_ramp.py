"""A batch size that grows or shrinks."""

import bisect
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, namespace, uint32
from jaxbatch._core.rng import Rng
from jaxbatch._core.wide import Wide
from jaxbatch._data.dataset import count_examples
from jaxbatch.samplers._partition import best_ceilings
from jaxbatch.samplers._protocol import (
    Sampler,
    Selection,
    Shape,
    Stream,
    epoch_count,
    round_up,
    running_on,
    slots,
)


class Ramp(Sampler):
    """A batch size that moves linearly, by examples seen, and then stays at `end_size`.

    With `T = floor(epochs * n)`, the batch at example position `p` has
    `floor(start_size + (end_size - start_size) * p / (T - 1))` real examples. Batches run on from
    one epoch's order into the next, so no example is skipped.

    Args:
        data: The dataset, or its number of examples.
        start_size: The size of the first batch.
        end_size: The size from the end of the ramp on.
        epochs: The length of the ramp, in passes over the data. It may be a fraction.
        shapes: The most sizes that batches are padded to. They are chosen to minimise padding.
        multiple_of: Rounds the padded sizes up, to divide among devices.

    Examples:
        >>> ramp = jb.Ramp(100, 4, 32, epochs=2, shapes=3)
        >>> [ramp.size_at(step) for step in (0, 5, 10, 1000)]
        [4, 7, 13, 32]
    """

    tables = ("_first_steps", "_positions", "_sizes", "_shape_indices")
    masked = True

    def __init__(
        self,
        data: PyTree | int,
        start_size: int,
        end_size: int,
        *,
        epochs: float,
        shapes: int = 8,
        multiple_of: int = 1,
    ) -> None:
        self.num_examples = count_examples(data)
        self.start_size = checks.integer("start_size", start_size)
        self.end_size = checks.integer("end_size", end_size)
        passes = checks.exact("epochs", epochs)
        self._total = math.floor(passes * self.num_examples)
        if not 0 < passes <= checks.LIMIT or not self._total:
            raise ValueError(
                f"epochs must be at least one example's share, and at most {checks.LIMIT:,}; got "
                f"{epochs}."
            )
        self.epochs = int(passes) if passes.denominator == 1 else float(passes)
        multiple = checks.integer("multiple_of", multiple_of)

        first_steps, positions, sizes = np.array(self._plateaus()).T
        # The final size lasts for ever. Weigh it as lasting as long as the ramp before it.
        durations = np.diff(first_steps, append=2 * first_steps[-1] + 1)
        padded, which = np.unique(round_up(sizes, multiple), return_inverse=True)
        weights = np.bincount(which, durations).astype(np.int64)
        ceilings = best_ceilings(padded, weights, checks.integer("shapes", shapes))
        self.shapes = tuple(Shape(size) for size in ceilings.tolist())

        self._first_steps = np.minimum(first_steps, checks.LIMIT + 1).astype(np.uint32)
        self._positions = Wide.of(positions)
        self._sizes = sizes.astype(np.int32)
        self._shape_indices = np.asarray(np.searchsorted(ceilings, sizes), np.int32)

    def _plateaus(self) -> tuple["Plateau", ...]:
        return plateaus_of(self.start_size, self.end_size, self._total)

    def _plateau_of(self, steps: Array) -> Array:
        return namespace(self, steps).searchsorted(self._first_steps, steps, side="right") - 1

    def size_at(self, step: Array | int) -> Array | int:
        """The number of real examples at `step`, which may be traced or an array of steps."""
        xp = namespace(self, step)
        steps = checks.indices("step", step, checks.LIMIT + 1)
        size = xp.asarray(self._sizes)[self._plateau_of(uint32(steps))]
        return int(size) if isinstance(size, np.generic) else size

    def num_steps(self, epochs: int = 1) -> int:
        """The number of steps in the first `epochs` epochs."""
        return steps_before(self._plateaus(), epoch_count(epochs) * self.num_examples)

    def select(self, rng: Rng, steps: Array) -> Selection:
        plateau, width = self._plateau_of(steps), self.shapes[-1].size
        size = uint32(self._sizes[plateau])
        taken = Wide.product(steps - self._first_steps[plateau], size)
        start = self._positions.at(plateau).plus(taken)
        slot = slots(steps, width)
        epochs, positions = running_on(start, slot, self.num_examples)
        return Selection(
            rng.fold(epochs).permute(self.num_examples, positions),
            slot < size,
            self._shape_indices[plateau][:, 0],
        )

    def _streams(self, keyed: bool) -> list[Stream]:
        return [Stream(0, self.num_examples, None if keyed else 1)]

    def fingerprint(self) -> dict[str, Any]:
        # The padded sizes are left out, so that `multiple_of` can follow the number of devices.
        return {"start_size": self.start_size, "end_size": self.end_size, "epochs": self.epochs}


class Plateau(NamedTuple):
    """Consecutive batches of one size."""

    first_step: int
    position: int
    size: int


def ramp_size(start: int, end: int, total: int, position: int) -> int:
    span = max(total - 1, 1)
    return start + (end - start) * min(position, span) // span


@functools.lru_cache(maxsize=16)
def plateaus_of(start: int, end: int, total: int) -> tuple[Plateau, ...]:
    """A ramp over `total` examples, as a plateau for each size. The last never ends."""
    plateaus = [Plateau(0, 0, start)]
    span = total - 1
    while plateaus[-1].size != end:
        step, position, size = plateaus[-1]
        if end > start:
            changes_at = -((start - size - 1) * span // (end - start))
        else:
            changes_at = (start - size) * span // (start - end) + 1
        batches = max(1, -((position - changes_at) // size))
        position += batches * size
        plateaus.append(Plateau(step + batches, position, ramp_size(start, end, total, position)))
    return tuple(plateaus)


def steps_before(plateaus: tuple[Plateau, ...], position: int) -> int:
    """The number of batches that begin before `position`."""
    last = plateaus[bisect.bisect_right(plateaus, position, key=lambda x: x.position) - 1]
    return last.first_step - (last.position - position) // last.size
