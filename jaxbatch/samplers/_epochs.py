"""`Epochs` gives every example once in each epoch, in a new order each time.

The `BatchSchedule` of `_stages.py` says which positions of which epoch a step takes. The epoch's
order then says which row is at each position. Here that order is a keyed permutation of all rows.
`Chunks` is a subclass that replaces it.
"""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, namespace, uint32
from jaxbatch._core.rng import Rng, unpermute
from jaxbatch._data.dataset import count_examples
from jaxbatch._sources.ragged import Ragged
from jaxbatch.samplers._protocol import (
    Sampler,
    Selection,
    Shape,
    Stream,
    epochs_and_positions,
    read_epochs,
    slot_numbers,
)
from jaxbatch.samplers._stages import NEVER, BatchSchedule, Staged, read_batch_sizes, shape_numbers

Remainder: TypeAlias = Literal["drop", "pad", "keep", "wrap"]


class Epochs(Sampler):
    """Batches of one size, without replacement. An integer in place of a sampler means this.

    Args:
        data: The dataset, or its number of examples.
        batch_size: The size over all devices and hosts. Or stages, as a dict from the first step to
            the size, such as `{0: 256, 2000: 1024}`; each goes on from where the data stood.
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
        self, data: PyTree | int, batch_size: Staged[int], *, remainder: Remainder | None = None
    ) -> None:
        n = count_examples(data)
        batch_sizes = read_batch_sizes(batch_size)
        checks.choice("remainder", remainder, ("drop", "pad", "keep", "wrap", None))
        largest_size = max(size for _, size in batch_sizes)
        if largest_size > n and remainder in ("drop", None):
            raise ValueError(
                f"batch_size={largest_size} is larger than the {n} examples, so dropping the "
                'remainder would leave no batch. Lower it, or pass remainder="pad", "keep" or '
                '"wrap".'
            )

        schedule = BatchSchedule.of(n, batch_sizes, remainder)
        self.num_examples = n
        self.batch_size = schedule.saved_batch_size(NEVER)
        self.remainder = remainder
        self.masked = remainder == "pad"
        self.shapes = _batch_shapes(schedule, remainder)
        self._schedule = schedule
        self._stage_starts = schedule.first_steps[1:]

        crosses_epochs = schedule.wraps and n % largest_size != 0
        if not self._stage_starts and not crosses_epochs:
            self.steps_per_epoch = schedule.stages[0].steps_per_epoch

    def num_steps(self, epochs: int = 1) -> int:
        """Return the number of steps in the first `epochs` epochs."""
        return self._schedule.first_step_of(read_epochs(epochs))

    def select(self, rng: Rng, steps: Array) -> Selection:
        n = uint32(self.num_examples)
        width = max(shape.size for shape in self.shapes)
        slots = slot_numbers(steps, width)

        # `sizes` is each step's batch size, and `counts` the number of real examples in it.
        if self._schedule.wraps and self.steps_per_epoch is None:
            examples_before, sizes = self._schedule.examples_before(steps)
            epochs, positions = epochs_and_positions(examples_before, slots, self.num_examples)
            counts = sizes
        else:
            epochs, offsets, sizes = self._schedule.batch_starts(steps)
            positions = offsets + slots
            counts = namespace(steps).minimum(sizes, n - offsets)
            if self.remainder in ("pad", "keep") or self._stage_starts:
                # Unused slots can lie beyond the end of the epoch, but have to hold valid rows.
                positions %= n

        rows = self._batch_rows(rng, epochs, positions, counts)
        mask = None
        if self.masked:
            mask = slots < counts
        if self.remainder == "keep":
            sizes = counts
        return Selection(rows, mask, shape_numbers(self.shapes, sizes))

    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        if keyed or self.remainder is not None:
            return
        for stage in self._schedule.stages:
            remainders = self._schedule.remainders(stage)
            if remainders:
                raise ValueError(
                    f"With key=None, batches of {stage.batch_size} would skip the same last "
                    f"{remainders[0]} of {self.num_examples} examples in every epoch. Pass "
                    'remainder="pad" to count each once, or "keep", "wrap" or "drop".'
                )

    def fingerprint(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "remainder": self.remainder or "drop"}

    def _staged_settings(self, step: int) -> dict[str, Any]:
        return {"batch_size": self._schedule.saved_batch_size(step)}

    def _streams(self, keyed: bool) -> list[Stream]:
        return [Stream.of_epochs(self.num_examples, keyed)]

    def _steps_of(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        positions = self._positions_of(rng, epoch, rows)
        return self._schedule.steps_of(epoch, positions.astype(np.int64))

    # These two methods are the order, which `Chunks` overrides.

    def _batch_rows(self, rng: Rng, epochs: Array, positions: Array, counts: Array) -> Array:
        """Return the rows of the batches that take `positions`. The first `counts` are real."""
        return rng.fold(epochs).permute(self.num_examples, positions)

    def _positions_of(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        """Return the position of each row in the order of `epoch`, in NumPy."""
        return unpermute(rng.fold(epoch), self.num_examples, rows)


def _batch_shapes(schedule: BatchSchedule, remainder: Remainder | None) -> tuple[Shape, ...]:
    """Return the distinct shapes of the batches, which under `"keep"` include the short ones."""
    sizes = []
    for stage in schedule.stages:
        if remainder != "keep" or stage.batch_size <= schedule.num_examples:
            sizes.append(stage.batch_size)
        if remainder == "keep":
            sizes.extend(schedule.remainders(stage))
    return tuple(Shape(size) for size in dict.fromkeys(sizes))
