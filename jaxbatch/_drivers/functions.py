"""The pure functions: row numbers and batches at any step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch import _checks
from jaxbatch._arrays import Array, PyTree, is_traced
from jaxbatch._drivers.assembly import Assembler
from jaxbatch._drivers.programs import Transform, gather
from jaxbatch._drivers.schedule import Block, Form, Schedule
from jaxbatch._masked import Masked
from jaxbatch._placement.transfer import own_context
from jaxbatch._sources.dataset import Dataset, rebuild, take_rows
from jaxbatch.samplers import Sampler
from jaxbatch.samplers._epochs import Remainder


def permutation_table(
    key: jax.Array | None,
    data: PyTree | int,
    sampler: Sampler | int,
    *,
    epoch: Array | int = 0,
    remainder: Remainder | None = None,
) -> jax.Array | Masked:
    """The row numbers of one epoch, as int32 of shape `(steps, batch)`, or a `Masked` of them.

    `data` may be the number of examples. `epoch` may be traced where epochs are of equal length.

    Examples:
        >>> jb.permutation_table(None, 7, 3, remainder="drop").tolist()
        [[0, 1, 2], [3, 4, 5]]
    """
    schedule = Schedule(key, data, sampler, remainder)
    return _row_numbers(_epoch(schedule, epoch, "permutation_table"))


def indices_at(
    key: jax.Array | None,
    data: PyTree | int,
    sampler: Sampler | int,
    step: Array | int,
    *,
    remainder: Remainder | None = None,
) -> jax.Array | Masked:
    """The row numbers of one step, as int32 of shape `(batch,)`, or a `Masked` of them.

    `data` may be the number of examples. `step` counts across epochs, and may be traced.

    Examples:
        >>> jb.indices_at(None, 10, 4, step=2, remainder="wrap").tolist()
        [8, 9, 0, 1]
    """
    return _row_numbers(_step(Schedule(key, data, sampler, remainder), step))


def take(data: PyTree, indices: Array | Masked, *, sharding: Any = None) -> PyTree:
    """The rows `indices` of every leaf, with the shape of `indices` in front.

    Host leaves give NumPy and device leaves give JAX arrays, unless `sharding` is given; it
    applies to the last axis of `indices`. `Masked` indices give a `Masked` batch. A row number out
    of range is an error, but a traced one can only be clipped.

    Examples:
        >>> jb.take({"x": np.arange(10) * 10}, [3, 1])
        {'x': array([30, 10])}
    """
    return take_from(Dataset(data), indices, sharding)


def batch_at(
    key: jax.Array | None,
    data: PyTree,
    sampler: Sampler | int,
    step: Array | int,
    *,
    remainder: Remainder | None = None,
    sharding: Any = None,
    transform: Transform | None = None,
) -> PyTree:
    """The batch of one step, in NumPy or JAX as `take` gives it.

    `step` counts across epochs. It may be traced if the data is on a device and all batches have
    one shape.

    Examples:
        >>> jb.batch_at(None, np.arange(10) * 10, 5, step=3)
        array([50, 60, 70, 80, 90])
    """
    dataset = Dataset(data)
    schedule = Schedule(key, dataset, sampler, remainder)
    return _batches(dataset, _step(schedule, step), sharding, transform, schedule)


def epoch_batches(
    key: jax.Array | None,
    data: PyTree,
    sampler: Sampler | int,
    *,
    epoch: Array | int = 0,
    remainder: Remainder | None = None,
    sharding: Any = None,
    transform: Transform | None = None,
) -> PyTree:
    """All the batches of one epoch, as leaves of shape `(steps, batch, ...)`.

    This is a shuffled copy of the data; `scan` holds one batch at a time.

    Examples:
        >>> jb.epoch_batches(jax.random.key(0), np.ones((10, 3)), 4).shape
        (2, 4, 3)
    """
    dataset = Dataset(data)
    schedule = Schedule(key, dataset, sampler, remainder)
    return _batches(
        dataset, _epoch(schedule, epoch, "epoch_batches"), sharding, transform, schedule
    )


def take_from(dataset: Dataset, indices: Array | Masked, sharding: Any = None) -> PyTree:
    rows, mask = indices if isinstance(indices, Masked) else (indices, None)
    rows = _checks.indices("indices", rows, dataset.size)
    if mask is not None:
        mask = mask if is_traced(mask) else _checks.concrete("mask", mask)
        if mask.shape != rows.shape or mask.dtype != bool:
            raise ValueError(
                f"The mask of indices must be booleans of shape {rows.shape}, like the indices; "
                f"got {mask.dtype}{list(mask.shape)}."
            )
    if sharding is not None and not rows.ndim:
        raise ValueError("One example has no batch axis to shard. Pass a vector of indices.")
    return _batches(
        dataset, Block(Form(rows.shape[-1] if rows.ndim else 1), None, rows, mask), sharding
    )


def _step(schedule: Schedule, step: Any) -> Block:
    step = _checks.counter("step", step)
    if schedule.is_traced() or is_traced(step):
        schedule.require_one_form("A traced key, sampler or step")
    block = schedule.block(step, 1)
    return Block(block.form, *jax.tree.map(lambda x: x[0], block[1:]))


def _epoch(schedule: Schedule, epoch: Any, name: str) -> Block:
    schedule.require_one_form(name)
    return schedule.block(*schedule.epoch_range(epoch))


def _row_numbers(block: Block) -> jax.Array | Masked:
    rows = jnp.asarray(block.rows)
    return rows if block.mask is None else Masked(rows, jnp.asarray(block.mask))


def _batches(
    dataset: Dataset,
    block: Block,
    sharding: Any,
    transform: Transform | None = None,
    schedule: Schedule | None = None,
) -> PyTree:
    traced, reason = is_traced(block.rows), "the key, the step or the indices are traced"
    on_host = not any(source.on_device for source in dataset.sources)
    if sharding is not None or transform is not None:
        assembler = Assembler(dataset, sharding, transform, schedule.key if schedule else None)
        if schedule:
            assembler.check_sizes(schedule)
        assembler.layout.check_size(block.form.size)
        if traced:
            assembler.make_resident(reason)
        batch = assembler.stacked(block)
        back = on_host and sharding is None and not is_traced(batch)
        return jax.tree.map(np.array, batch) if back else batch

    # Nothing has to meet in one program, so every leaf stays where it is.
    if traced:
        dataset.require_on_device(reason)
    leaves = []
    for i, source in enumerate(dataset.sources):
        if source.on_device:
            with own_context():
                leaves.append(gather(source, block.rows, length=block.form.length(i)))
        else:
            leaves.append(take_rows(source, block.rows, block.form.length(i)))
    mask = block.mask if on_host or block.mask is None else jnp.asarray(block.mask)
    return rebuild(dataset.structure, leaves, mask)
