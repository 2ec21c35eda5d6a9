"""`Ramp` gives batches whose size grows or shrinks.

The size of a batch depends on its position in the data, and that position is the sum of all earlier
sizes. To reach any step without adding those up, the ramp is stored as plateaus: runs of steps that
have one size. `Ramp(100, 4, 32, epochs=2)` begins with these:

    first step    position    size
    0             0           4
    2             8           5
    4             18          6

Step 3 is one step into the second plateau, so it takes 5 examples from position 8 + 5 on. There is
at most one plateau for each size, however long the ramp lasts.

`compat.BatchSizeVaryingDataLoader` follows the same sizes, through the functions below the class.
"""

import bisect
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, ceil_div, namespace, round_up, uint32
from jaxbatch._core.rng import Rng
from jaxbatch._core.wide import Wide
from jaxbatch._data.dataset import count_examples
from jaxbatch.samplers._padding import best_padded_sizes
from jaxbatch.samplers._protocol import (
    Sampler,
    Selection,
    Shape,
    Stream,
    epochs_and_positions,
    plain_number,
    read_epochs,
    slot_numbers,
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
        epochs: The length of the ramp, in epochs. It may be a fraction.
        shapes: The most sizes that batches are padded to. They are chosen to minimise padding.
        multiple_of: Rounds the padded sizes up, to divide among devices.

    Examples:
        >>> ramp = jb.Ramp(100, 4, 32, epochs=2, shapes=3)
        >>> [ramp.size_at(step) for step in (0, 5, 10, 1000)]
        [4, 7, 13, 32]
    """

    # Each table has an entry for each plateau.
    tables = ("_first_steps", "_positions", "_sizes", "_shape_numbers")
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
        exact_epochs = checks.exact("epochs", epochs)
        self._ramp_examples = math.floor(exact_epochs * self.num_examples)
        if self._ramp_examples < 1 or exact_epochs > checks.LIMIT:
            raise ValueError(
                f"epochs must be at least one example's share, and at most {checks.LIMIT:,}; got "
                f"{epochs}."
            )
        self.epochs = plain_number(exact_epochs)
        multiple = checks.integer("multiple_of", multiple_of)
        max_shapes = checks.integer("shapes", shapes)

        first_steps, positions, sizes = np.array(self._plateaus()).T
        padded_sizes = _choose_padded_sizes(first_steps, round_up(sizes, multiple), max_shapes)
        self.shapes = tuple(Shape(size) for size in padded_sizes.tolist())

        # A plateau that begins after the last step is never reached, but has to fit in 32 bits.
        self._first_steps = np.minimum(first_steps, checks.LIMIT + 1).astype(np.uint32)
        self._positions = Wide.of(positions)
        self._sizes = sizes.astype(np.int32)
        self._shape_numbers = np.asarray(np.searchsorted(padded_sizes, sizes), np.int32)

    def size_at(self, step: Array | int) -> Array | int:
        """Return the number of real examples at `step`, which may be traced or an array."""
        xp = namespace(self, step)
        steps = checks.indices("step", step, checks.LIMIT + 1)
        plateau = self._plateau_of(uint32(steps))
        size = xp.asarray(self._sizes)[plateau]
        if isinstance(size, np.generic):
            return int(size)
        return size

    def num_steps(self, epochs: int = 1) -> int:
        """Return the number of steps in the first `epochs` epochs."""
        return steps_before(self._plateaus(), read_epochs(epochs) * self.num_examples)

    def select(self, rng: Rng, steps: Array) -> Selection:
        plateau = self._plateau_of(steps)
        sizes = uint32(self._sizes[plateau])
        steps_into_plateau = steps - self._first_steps[plateau]
        examples_into_plateau = Wide.product(steps_into_plateau, sizes)
        examples_before = self._positions.at(plateau).plus(examples_into_plateau)

        slots = slot_numbers(steps, self.shapes[-1].size)
        epochs, positions = epochs_and_positions(examples_before, slots, self.num_examples)
        rows = rng.fold(epochs).permute(self.num_examples, positions)
        return Selection(rows, slots < sizes, self._shape_numbers[plateau][:, 0])

    def fingerprint(self) -> dict[str, Any]:
        # The padded sizes are left out, so that `multiple_of` can follow the number of devices.
        return {"start_size": self.start_size, "end_size": self.end_size, "epochs": self.epochs}

    def _streams(self, keyed: bool) -> list[Stream]:
        return [Stream.of_epochs(self.num_examples, keyed)]

    def _plateaus(self) -> tuple["Plateau", ...]:
        """Return the plateaus as Python integers, which are concrete when the tables are traced."""
        return plateaus_of(self.start_size, self.end_size, self._ramp_examples)

    def _plateau_of(self, steps: Array) -> Array:
        """Return the number of the plateau that each step is on."""
        xp = namespace(self, steps)
        return xp.searchsorted(self._first_steps, steps, side="right") - 1


class Plateau(NamedTuple):
    """Consecutive batches of one size. `position` counts the examples before the first of them."""

    first_step: int
    position: int
    size: int


def ramp_size(start: int, end: int, total: int, position: int) -> int:
    """Return the size of the batch at `position`, on a ramp over `total` examples."""
    last_position = max(total - 1, 1)
    return start + (end - start) * min(position, last_position) // last_position


@functools.lru_cache(maxsize=16)
def plateaus_of(start: int, end: int, total: int) -> tuple[Plateau, ...]:
    """Return the plateaus of a ramp over `total` examples. The last one never ends."""
    last_position = total - 1
    step = 0
    position = 0
    size = start
    plateaus = [Plateau(step, position, size)]
    while size != end:
        # Solve the formula of `ramp_size` for the first position that gives another size.
        if end > start:
            next_change = ceil_div((size + 1 - start) * last_position, end - start)
        else:
            next_change = (start - size) * last_position // (start - end) + 1

        # The plateau has every batch that begins before that position.
        num_batches = max(1, ceil_div(next_change - position, size))
        step += num_batches
        position += num_batches * size
        size = ramp_size(start, end, total, position)
        plateaus.append(Plateau(step, position, size))
    return tuple(plateaus)


def steps_before(plateaus: tuple[Plateau, ...], position: int) -> int:
    """Return the number of batches that begin before `position`."""
    num_begun = bisect.bisect_right(plateaus, position, key=lambda plateau: plateau.position)
    plateau = plateaus[num_begun - 1]
    return plateau.first_step + ceil_div(position - plateau.position, plateau.size)


def _choose_padded_sizes(first_steps: np.ndarray, sizes: np.ndarray, max_shapes: int) -> np.ndarray:
    """Return the sizes to pad to, given each plateau's first step and its size."""
    # The last plateau lasts for ever. It is counted as lasting as long as the ramp before it.
    durations = np.diff(first_steps, append=2 * first_steps[-1] + 1)
    distinct_sizes, size_numbers = np.unique(sizes, return_inverse=True)
    steps_per_size = np.bincount(size_numbers, durations).astype(np.int64)
    return best_padded_sizes(distinct_sizes, steps_per_size, max_shapes)
