"""Settings that change at given steps, and the arithmetic between steps and positions.

A user gives a setting in stages as a dict, such as `batch_size={0: 256, 2000: 1024}`. The first
half of this file reads such dicts. The second half is `BatchSchedule`, which says where in the data
each step is. `Epochs`, `Chunks` and `Mixture` all count their steps with it, and a plain batch size
is a schedule of one stage.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, ceil_div, locate, namespace, pick, uint32
from jaxbatch._core.wide import Wide
from jaxbatch.samplers._protocol import Shape

Value = TypeVar("Value")
Staged: TypeAlias = Value | Mapping[int, Value]
"""A setting as the user gives it: one value, or a dict from each first step to a value."""
StagePairs: TypeAlias = tuple[tuple[int, Value], ...]
"""The same setting once it is checked: `(first step, value)` pairs, in order, from step 0."""

NEVER = 2**200
"""A step that no run reaches. The last stage ends there."""


def read_stages(name: str, given: Any, read_value: Callable[[Any], Value]) -> StagePairs[Value]:
    """Return the stages of an argument. One that repeats the value before it is left out."""
    if not isinstance(given, Mapping):
        return ((0, read_value(given)),)

    string_keys = [key for key in given if isinstance(key, str)]
    if string_keys:
        raise TypeError(
            f"A dict of {name} gives stages, so its keys must be integer steps; got {string_keys}. "
            "With no stages, pass the value itself: for weights, a list in the order of the parts."
        )
    by_step = {}
    for key, value in given.items():
        by_step[checks.integer(f"A step of {name}", key, low=0)] = value
    steps = sorted(by_step)
    if 0 not in steps:
        raise ValueError(
            f"The stages of {name} must begin at step 0, got steps {steps}. Add the value that the "
            f"run began with, as in {{0: <that value>, {min(steps, default=2000)}: ...}}."
        )

    stages = []
    previous = None
    for step in steps:
        value = read_value(by_step[step])
        if value != previous:
            stages.append((step, value))
        previous = value
    return tuple(stages)


def read_batch_sizes(batch_size: Any) -> StagePairs[int]:
    """Return the stages of the argument `batch_size`."""
    return read_stages("batch_size", batch_size, lambda size: checks.integer("batch_size", size))


def saved_setting(stages: StagePairs[Any], step: int) -> Any:
    """Return a setting as a state that is saved at `step` holds it.

    That is the first stage, and every other that began before `step`. A single stage is saved as
    its plain value, so a run that began with `8` can go on with `{0: 8, step: 16}`.
    """
    begun = tuple((first, value) for first, value in stages if first == 0 or first < step)
    if len(begun) > 1:
        return begun
    _, value = begun[0]
    return value


def stage_numbers(first_steps: Sequence[int], steps: Array) -> Array:
    """Return the number of the stage that each step is in, given where the stages begin."""
    # `locate` expects the end of the last stage too, but never reads it.
    return locate(np.array([*first_steps, 0], np.uint32), steps)


def shape_numbers(shapes: tuple[Shape, ...], sizes: Array) -> Array | None:
    """Return the `shape` of a `Selection`, given a column with the batch size of each step."""
    if len(shapes) == 1:
        return None
    numbers: Any = 0
    for number, shape in enumerate(shapes):
        has_this_shape = sizes[:, 0] == shape.size
        numbers = numbers + number * has_this_shape.astype(np.int32)
    return numbers


class Stage(NamedTuple):
    """Consecutive steps of one batch size.

    Attributes:
        first_step: The first step of the stage.
        stop_step: The first step of the next stage, or `NEVER`.
        batch_size: The size of its batches.
        epoch: The epoch that the stage begins in.
        offset: The number of examples of that epoch which earlier stages have used.
        steps_left: The number of steps that the rest of that epoch takes, unless batches wrap.
        steps_per_epoch: The number of steps that a whole epoch takes, unless batches wrap.
    """

    first_step: int
    stop_step: int
    batch_size: int
    epoch: int
    offset: int
    steps_left: int
    steps_per_epoch: int


class BatchSchedule(NamedTuple):
    """Which positions of which epoch each step takes. It knows nothing of the order of the rows.

    Each stage goes on from where the one before it stopped. With 10 examples, the batch sizes
    `{0: 2, 2: 4}` and `remainder="pad"`, the steps are:

        step         0    1    2        3    4        5        6
        epoch        0    0    0        0    1        1        1
        positions    0 1  2 3  4 5 6 7  8 9  0 1 2 3  4 5 6 7  8 9

    The second stage begins at offset 4 of epoch 0. It has 2 steps left in that epoch, and 3 steps
    in each later one. Those numbers are worked out once, so any step is found with one division.

    With `remainder="wrap"`, step 3 would take 8 9 0 1. Epochs then do not begin with a step, so the
    schedule counts examples from the start of the run.
    """

    num_examples: int
    wraps: bool
    stages: tuple[Stage, ...]

    @classmethod
    def of(cls, n: int, batch_sizes: StagePairs[int], remainder: str | None) -> "BatchSchedule":
        """Return the schedule for epochs of `n` examples."""
        wraps = remainder == "wrap"
        stages = []
        epoch = 0
        offset = 0
        for (first_step, size), (stop_step, _) in itertools.pairwise([*batch_sizes, (NEVER, 0)]):
            if remainder in ("drop", None):
                steps_left = (n - offset) // size
                steps_per_epoch = n // size
            else:
                steps_left = ceil_div(n - offset, size)
                steps_per_epoch = ceil_div(n, size)
            stage = Stage(first_step, stop_step, size, epoch, offset, steps_left, steps_per_epoch)
            stages.append(stage)

            # Move to the end of this stage's last batch. If that finishes an epoch and batches do
            # not wrap, the next stage begins in that epoch with no steps left.
            num_steps = stop_step - first_step
            if wraps:
                epoch, offset = divmod(epoch * n + offset + num_steps * size, n)
            elif num_steps <= steps_left:
                offset = min(offset + num_steps * size, n)
            else:
                whole_epochs, last_batch = divmod(num_steps - steps_left - 1, steps_per_epoch)
                epoch += 1 + whole_epochs
                offset = min((last_batch + 1) * size, n)
        return cls(n, wraps, tuple(stages))

    @property
    def first_steps(self) -> tuple[int, ...]:
        """The first step of each stage."""
        return tuple(stage.first_step for stage in self.stages)

    def saved_batch_size(self, step: int) -> Any:
        """Return the batch size as a state that is saved at `step` holds it."""
        pairs = tuple((stage.first_step, stage.batch_size) for stage in self.stages)
        return saved_setting(pairs, step)

    def remainders(self, stage: Stage) -> list[int]:
        """Return how many examples are left over, at the ends of epochs that a stage reaches.

        There are at most two such numbers: one for the epoch that the stage begins in, and one for
        all its whole epochs. Zeros are left out.
        """
        num_steps = stage.stop_step - stage.first_step
        remainders = []
        if num_steps >= stage.steps_left:
            remainders.append((self.num_examples - stage.offset) % stage.batch_size)
        if num_steps >= stage.steps_left + stage.steps_per_epoch:
            remainders.append(self.num_examples % stage.batch_size)
        return [remainder for remainder in remainders if remainder > 0]

    def first_step_of(self, epoch: int) -> int:
        """Return the first step of `epoch`, which is the number of steps before it."""
        for stage in self.stages:
            epochs_ahead = epoch - stage.epoch
            if epochs_ahead <= 0:
                steps_ahead = 0
            elif self.wraps:
                examples_ahead = epochs_ahead * self.num_examples - stage.offset
                steps_ahead = ceil_div(examples_ahead, stage.batch_size)
            else:
                steps_ahead = stage.steps_left + (epochs_ahead - 1) * stage.steps_per_epoch
            step = stage.first_step + steps_ahead
            if step < stage.stop_step:
                break
        return step

    def batch_starts(self, steps: Array) -> tuple[Array, Array, Array]:
        """Return each step's epoch, its first position there, and its batch size.

        This is for schedules in which no batch crosses the end of an epoch.
        """
        if len(self.stages) == 1:
            (stage,) = self.stages
            size = uint32(stage.batch_size)
            epochs, step_in_epoch = divmod(steps, uint32(stage.steps_per_epoch))
            return epochs, step_in_epoch * size, size

        xp = namespace(steps)
        numbers = stage_numbers(self.first_steps, steps)
        sizes = self._look_up("batch_size", numbers)
        first_epochs = self._look_up("epoch", numbers)
        steps_left = self._look_up("steps_left", numbers)
        step_in_stage = steps - self._look_up("first_step", numbers)

        # A step is either in the epoch that its stage began in, or in one of the whole epochs after
        # that. Both cases are worked out for every step, and `where` keeps the right one.
        is_in_first_epoch = step_in_stage < steps_left
        offsets_if_first = self._look_up("offset", numbers) + step_in_stage * sizes
        steps_per_epoch = self._look_up("steps_per_epoch", numbers)
        whole_epochs, step_in_epoch = divmod(step_in_stage - steps_left, steps_per_epoch)

        epochs = xp.where(is_in_first_epoch, first_epochs, first_epochs + 1 + whole_epochs)
        offsets = xp.where(is_in_first_epoch, offsets_if_first, step_in_epoch * sizes)
        return epochs, offsets, sizes

    def examples_before(self, steps: Array) -> tuple[Wide, Array]:
        """Return how many examples the run has taken before each step, and the step's batch size.

        This is for schedules that wrap. The count passes 2**32 in ordinary runs, so it is `Wide`.
        """
        if len(self.stages) == 1:
            size = uint32(self.stages[0].batch_size)
            return Wide.product(steps, size), size

        numbers = stage_numbers(self.first_steps, steps)
        sizes = self._look_up("batch_size", numbers)
        step_in_stage = steps - self._look_up("first_step", numbers)
        stage_starts = [stage.epoch * self.num_examples + stage.offset for stage in self.stages]
        before_stage = Wide.of(stage_starts).at(numbers)
        return before_stage.plus(Wide.product(step_in_stage, sizes)), sizes

    def steps_of(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Return the step that takes each of the int64 `positions` of `epoch`, or -1 if none does.

        Each stage works out the step that it would take a position at, and is right if that step is
        one of its own.
        """
        steps = np.full(positions.shape, -1)
        for stage in self.stages:
            epochs_ahead = epoch - stage.epoch
            if epochs_ahead < 0:
                break

            # Find the run of steps that the stage has in this epoch, and its first position.
            first_step = stage.first_step
            stop_step = min(stage.stop_step, checks.LIMIT + 1)
            if self.wraps:
                first_position = stage.offset - epochs_ahead * self.num_examples
            elif epochs_ahead == 0:
                first_position = stage.offset
                stop_step = min(stop_step, first_step + stage.steps_left)
            else:
                first_position = 0
                first_step += stage.steps_left + (epochs_ahead - 1) * stage.steps_per_epoch
                stop_step = min(stop_step, first_step + stage.steps_per_epoch)

            candidates = first_step + (positions - first_position) // stage.batch_size
            is_in_run = (first_step <= candidates) & (candidates < stop_step)
            steps = np.where(is_in_run, candidates, steps)
        return steps

    def _look_up(self, field: str, numbers: Array) -> Array:
        """Return one field of `Stage` for each of the stage numbers, in NumPy or in JAX."""
        values = [getattr(stage, field) for stage in self.stages]
        return pick(np.array(values, np.uint32), numbers)
