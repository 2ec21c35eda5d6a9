"""Settings that change at given steps, and where in the data each change finds the run."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, locate, pick, uint32
from jaxbatch._core.wide import Wide
from jaxbatch.samplers._protocol import Shape

Value = TypeVar("Value")
Staged: TypeAlias = Value | Mapping[int, Value]
NEVER = 2**200  # the step at which the last stage ends


def read_stages(
    name: str, given: Any, check: Callable[[Any], Value]
) -> tuple[tuple[int, Value], ...]:
    """Each first step with its value. A stage that repeats the value before it is no stage."""
    if not isinstance(given, Mapping):
        return ((0, check(given)),)
    if names := [step for step in given if isinstance(step, str)]:
        raise TypeError(
            f"A dict of {name} gives stages, so its keys must be integer steps; got {names}. With "
            "no stages, pass the value itself: for weights, a list in the order of the parts."
        )
    steps = {checks.integer(f"A step of {name}", step, low=0): x for step, x in given.items()}
    if 0 not in steps:
        raise ValueError(
            f"The stages of {name} must begin at step 0, got steps {sorted(steps)}. Add the value "
            f"that the run began with, as in {{0: <that value>, {min(steps, default=2000)}: ...}}."
        )
    stages = [(step, check(steps[step])) for step in sorted(steps)]
    return tuple(next(run) for _, run in itertools.groupby(stages, lambda stage: stage[1]))


def read_batch_sizes(given: Any) -> tuple[tuple[int, int], ...]:
    return read_stages("batch_size", given, lambda size: checks.integer("batch_size", size))


def before(stages: tuple[tuple[int, Value], ...], step: int) -> Any:
    """What a state saved at `step` depends on. For one stage, that is its plain value."""
    past = tuple(stage for stage in stages if stage[0] < max(step, 1))
    return past if len(past) > 1 else past[0][1]


def in_force(firsts: list[int], steps: Array) -> Array:
    """The number of the stage of each step."""
    return locate(np.array([*firsts, 0], np.uint32), steps)


def column(values: Any, stage: Array) -> Array:
    """Each step's value of a list with one for each stage."""
    return pick(np.array(values, np.uint32), stage)


class Stage(NamedTuple):
    """Steps of one batch size. The first begins `offset` examples into `epoch`."""

    first: int
    stop: int
    size: int
    epoch: int
    offset: int
    head: int
    """The steps that are left of that epoch, if epochs do not wrap."""
    per_epoch: int


def lay_out(n: int, sizes: tuple[tuple[int, int], ...], remainder: str | None) -> tuple[Stage, ...]:
    """At each stage, the data goes on from where it stood."""
    stages, epoch, offset = [], 0, 0
    for (first, size), (stop, _) in itertools.pairwise([*sizes, (NEVER, 0)]):
        spare = 0 if remainder in ("drop", None) else size - 1
        head, per_epoch = (n - offset + spare) // size, (n + spare) // size
        stages.append(Stage(first, stop, size, epoch, offset, head, per_epoch))
        steps = stop - first
        if remainder == "wrap":
            epoch, offset = divmod(epoch * n + offset + steps * size, n)
        elif steps <= head:
            offset = min(offset + steps * size, n)
        else:
            later, index = divmod(steps - head - 1, per_epoch)
            epoch, offset = epoch + 1 + later, min((index + 1) * size, n)
    return tuple(stages)


def first_step_of(epoch: int, n: int, stages: tuple[Stage, ...], wraps: bool) -> int:
    for stage in stages:
        later = epoch - stage.epoch
        if wraps:
            ahead = -((stage.offset - later * n) // stage.size)
        else:
            ahead = stage.head + (later - 1) * stage.per_epoch if later > 0 else 0
        if (step := stage.first + max(ahead, 0)) < stage.stop:
            break
    return step


def examples_before(steps: Array, n: int, stages: tuple[Stage, ...]) -> tuple[Wide, Array]:
    """For stages that wrap: the position of each step's first example, and its size."""
    if len(stages) == 1:
        size = uint32(stages[0].size)
        return Wide.product(steps, size), size
    stage = in_force([s.first for s in stages], steps)
    size, first = column([s.size for s in stages], stage), column([s.first for s in stages], stage)
    start = Wide.of([s.epoch * n + s.offset for s in stages]).at(stage)
    return start.plus(Wide.product(steps - first, size)), size


def shape_numbers(shapes: tuple[Shape, ...], sizes: Array) -> Any:
    """For a column of sizes, the `shape` of a `Selection`."""
    matches = (i * (sizes[:, 0] == shape.size).astype(np.int32) for i, shape in enumerate(shapes))
    return sum(matches) if len(shapes) > 1 else None
