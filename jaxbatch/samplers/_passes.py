"""Samplers that go through an order again and again, and cut it into batches."""

import abc
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, namespace, uint32
from jaxbatch._core.rng import Rng
from jaxbatch._sources.ragged import Ragged
from jaxbatch.samplers import _stages
from jaxbatch.samplers._protocol import Sampler, Selection, Shape, epoch_count, running_on, slots

Remainder: TypeAlias = Literal["drop", "pad", "keep", "wrap"]


class Passes(Sampler):
    """The batch sizes, their stages and the remainder. A subclass gives the order."""

    def _cut(self, n: int, batch_size: Any, remainder: Remainder | None) -> None:
        self.num_examples = n
        self._sizes = _stages.read_batch_sizes(batch_size)
        self.batch_size: Any = _stages.before(self._sizes, _stages.NEVER)
        checks.choice("remainder", remainder, ("drop", "pad", "keep", "wrap", None))
        self.remainder = remainder
        self.masked = remainder == "pad"
        if (size := max(size for _, size in self._sizes)) > n and remainder in ("drop", None):
            raise ValueError(
                f"batch_size={size} is larger than the {n} examples, so dropping the remainder "
                'would leave no batch. Lower it, or pass remainder="pad", "keep" or "wrap".'
            )
        self._stages = stages = _stages.lay_out(n, self._sizes, remainder)
        self._changes = tuple(stage.first for stage in stages[1:])
        self.shapes = tuple(dict.fromkeys(Shape(x) for s in stages for x in self._sizes_in(s)))
        if len(stages) == 1 and not (remainder == "wrap" and n % size):
            self.steps_per_epoch = stages[0].per_epoch

    @abc.abstractmethod
    def _rows(self, rng: Rng, epochs: Array, positions: Array) -> Array:
        """The order: the row at each position of each epoch."""

    @abc.abstractmethod
    def _positions(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        """Its inverse, in NumPy."""

    def _arrange(self, rng: Rng, rows: Array, positions: Array, count: Array) -> Array:
        """The slots of a batch, whose first `count` positions are its own."""
        return rows

    def num_steps(self, epochs: int = 1) -> int:
        """The number of steps in the first `epochs` epochs."""
        wraps = self.remainder == "wrap"
        return _stages.first_step_of(epoch_count(epochs), self.num_examples, self._stages, wraps)

    def select(self, rng: Rng, steps: Array) -> Selection:
        n, slot = uint32(self.num_examples), slots(steps, max(shape.size for shape in self.shapes))
        if self.remainder == "wrap" and self.steps_per_epoch is None:
            start, size = _stages.examples_before(steps, self.num_examples, self._stages)
            (epochs, positions), count = running_on(start, slot, self.num_examples), size
        else:
            epochs, offset, size = self._place(steps)
            positions, count = offset + slot, namespace(steps).minimum(size, n - offset)
            if self.remainder in ("pad", "keep") or self._changes:
                positions %= n
        shape = _stages.shape_numbers(self.shapes, count if self.remainder == "keep" else size)
        rows = self._arrange(rng, self._rows(rng, epochs, positions), positions, count)
        return Selection(rows, slot < count if self.masked else None, shape)

    def check(self, keyed: bool, ragged: Mapping[str, Ragged]) -> None:
        for stage in () if keyed or self.remainder else self._stages:
            if left := next(filter(None, self._left_over(stage)), 0):
                raise ValueError(
                    f"With key=None, batches of {stage.size} would skip the same last {left} of "
                    f'{self.num_examples} examples in every epoch. Pass remainder="pad" to count '
                    'each once, or "keep", "wrap" or "drop".'
                )

    def fingerprint(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "remainder": self.remainder or "drop"}

    def _staged(self, step: int) -> dict[str, Any]:
        return {"batch_size": _stages.before(self._sizes, step)}

    def _steps_of(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        positions = self._positions(rng, epoch, rows).astype(np.int64)
        steps = np.full(rows.shape, -1)
        for stage in self._stages:
            later, stop = epoch - stage.epoch, min(stage.stop, checks.LIMIT + 1)
            first, index = stage.first, (positions - stage.offset) // stage.size
            if self.remainder == "wrap":
                index = (later * self.num_examples - stage.offset + positions) // stage.size
            elif later > 0:
                first += stage.head + (later - 1) * stage.per_epoch
                index, stop = positions // stage.size, min(stop, first + stage.per_epoch)
            else:
                stop = 0 if later else min(stop, first + stage.head)
            steps = np.where((index >= 0) & (first + index < stop), first + index, steps)
        return steps

    def _place(self, steps: Array) -> tuple[Array, Array, Array]:
        """Each step's epoch, the position there of its first example, and its size."""
        if not self._changes:
            (stage,) = self._stages
            epochs, index = divmod(steps, uint32(stage.per_epoch))
            return epochs, index * uint32(stage.size), uint32(stage.size)
        xp, number = namespace(steps), _stages.in_force([0, *self._changes], steps)
        first, size, epoch, offset, head, per_epoch = (
            _stages.column([getattr(stage, name) for stage in self._stages], number)
            for name in ("first", "size", "epoch", "offset", "head", "per_epoch")
        )
        later, index = divmod(steps - first - head, per_epoch)
        is_head = steps - first < head
        offset = xp.where(is_head, offset + (steps - first) * size, index * size)
        return xp.where(is_head, epoch, epoch + 1 + later), offset, size

    def _left_over(self, stage: _stages.Stage) -> list[int]:
        """The remainders of the epochs whose ends the stage reaches."""
        steps, n = stage.stop - stage.first, self.num_examples
        ends = (stage.head, n - stage.offset), (stage.head + stage.per_epoch, n)
        return [examples % stage.size for end, examples in ends if steps >= end]

    def _sizes_in(self, stage: _stages.Stage) -> list[int]:
        if self.remainder != "keep":
            return [stage.size]
        fills_one = self.num_examples >= stage.size
        return [stage.size] * fills_one + list(filter(None, self._left_over(stage)))
