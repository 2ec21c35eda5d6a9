"""The pure functions: row numbers and batches at any step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, is_traced
from jaxbatch._core.masked import Masked
from jaxbatch._data.dataset import Dataset, plain_length
from jaxbatch._drivers.hosts import check_same_data
from jaxbatch._feed.block import BatchShape, Block
from jaxbatch._feed.feed import read_now
from jaxbatch._feed.finish import Transform, gather_in_place, join
from jaxbatch._feed.launch import Launcher
from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._feed.plan import Plan
from jaxbatch._feed.read import Reader
from jaxbatch._placement.layout import Layout
from jaxbatch._placement.shard import our_launches
from jaxbatch.samplers import Rng, Sampler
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
    plan = Plan(key, data, sampler, remainder)
    return _row_numbers(_epoch(plan, epoch, "permutation_table"))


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
    return _row_numbers(_step(Plan(key, data, sampler, remainder), step))


def step_of(
    key: jax.Array | None,
    data: PyTree | int,
    sampler: Sampler | int,
    rows: Any,
    *,
    epoch: int = 0,
    remainder: Remainder | None = None,
) -> np.ndarray:
    """The step at which each of `rows` comes in the order of `epoch`, or -1 if it never does.

    It is the inverse of `indices_at`, for `Epochs`, `Chunks` and `Mixture`, and its time does not
    depend on the size of the data. For a `Mixture`, `epoch` counts the passes through the row's own
    part. It works on the host, and gives int32 in the shape of `rows`.

    Examples:
        >>> key = jax.random.key(0)
        >>> jb.step_of(key, 1000, 8, jb.indices_at(key, 1000, 8, step=40)).tolist()
        [40, 40, 40, 40, 40, 40, 40, 40]
    """
    plan = Plan(key, data, sampler, remainder)
    if plan.is_traced or is_traced(rows, epoch):
        raise TypeError("step_of works on the host, so nothing can be traced. Call it outside jit.")
    checked = np.asarray(checks.indices("rows", rows, plan.sampler.num_examples), np.int64)
    with np.errstate(over="ignore"):
        steps = plan.sampler._steps_of(plan.rng, checks.integer("epoch", epoch, 0), checked.ravel())
    return steps.astype(np.int32).reshape(checked.shape)


def take(data: PyTree, indices: Array | Masked, *, sharding: Any = None) -> PyTree:
    """The rows `indices` of every leaf, with the shape of `indices` in front.

    Host leaves give NumPy and device leaves give JAX arrays, unless `sharding` is given; it
    applies to the last axis of `indices`. `Masked` indices give a `Masked` batch. A row number out
    of range is an error, but a traced one can only be clipped.

    Examples:
        >>> jb.take({"x": np.arange(10) * 10}, [3, 1])
        {'x': array([30, 10])}
    """
    return take_from(_dataset(data, sharding), indices, sharding)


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

    It also works inside `pmap` and `shard_map`, on each device's own data, and so does `scan`.

    Where the batch is a global array, the hosts compare each key and dataset the first time that
    the main thread passes it. Under `jit` that happens while the function is traced, so every host
    has to trace it. The same holds for `take` and `epoch_batches`.

    Examples:
        >>> jb.batch_at(None, np.arange(10) * 10, 5, step=3)
        array([50, 60, 70, 80, 90])
    """
    size = None
    if sharding is None and transform is None:
        size = plain_length(data)
    if size and not is_traced(key, sampler, step):
        # A loop over a replay buffer comes here in every step, so it takes the shortest way.
        block = _step(Plan(key, size, sampler, remainder), step)
        arrays, structure = jax.tree.flatten(data)
        leaves = {i: array.take(block.rows, axis=0) for i, array in enumerate(arrays)}
        return join(structure, leaves, block.mask)

    dataset = _dataset(data, sharding)
    plan = Plan(key, dataset, sampler, remainder)
    return _batches(dataset, _step(plan, step), sharding, transform, plan)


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
    dataset = _dataset(data, sharding)
    plan = Plan(key, dataset, sampler, remainder)
    return _batches(dataset, _epoch(plan, epoch, "epoch_batches"), sharding, transform, plan)


def take_from(dataset: Dataset, indices: Array | Masked, sharding: Any = None) -> PyTree:
    mask = None
    if isinstance(indices, Masked):
        indices, mask = indices
    rows = checks.indices("indices", indices, dataset.size)
    if mask is not None:
        mask = _checked_mask(mask, rows.shape)
    if sharding is not None and not rows.ndim:
        raise ValueError("One example has no batch axis to shard. Pass a vector of indices.")
    size = rows.shape[-1] if rows.ndim else 1
    return _batches(dataset, Block(BatchShape(size), None, rows, mask), sharding)


def _checked_mask(mask: Any, shape: tuple[int, ...]) -> Array:
    if not is_traced(mask):
        mask = checks.concrete("mask", mask)
    if mask.shape != shape or mask.dtype != bool:
        raise ValueError(
            f"The mask of indices must be booleans of shape {shape}, like the indices; "
            f"got {mask.dtype}{list(mask.shape)}."
        )
    return mask


def _dataset(data: PyTree, sharding: Any) -> Dataset:
    # With a sharding, some entries may stay on the host, and the pipeline checks the others.
    return Dataset(data, numeric=sharding is None)


def _step(plan: Plan, step: Any) -> Block:
    step = checks.counter("step", step)
    if plan.is_traced or is_traced(step):
        plan.require_one_shape("A traced key, sampler or step")
    return plan.block(step, 1)[0]


def _epoch(plan: Plan, epoch: Any, name: str) -> Block:
    plan.require_one_shape(name)
    return plan.block(*plan.epoch_range(epoch))


def _row_numbers(block: Block) -> jax.Array | Masked:
    rows = jnp.asarray(block.rows)
    return rows if block.mask is None else Masked(rows, jnp.asarray(block.mask))


def _batches(
    dataset: Dataset,
    block: Block,
    sharding: Any,
    transform: Transform | None = None,
    plan: Plan | None = None,
) -> PyTree:
    key = plan.key if plan else None
    traced = None
    if is_traced(block.rows):
        traced = "the key, the step or the indices are traced"
    dataset.check_device_values()
    if sharding is None and transform is None:
        if traced:
            dataset.require_on_device(traced)
        check_same_data(key, dataset, Layout())
        return _gathered_in_place(dataset, block, key)

    pipeline = Pipeline(dataset, sharding, transform, key, traced=traced)
    check_same_data(key, dataset, pipeline.layout)
    if plan:
        pipeline.check_sizes(plan)
    pipeline.layout.check_size(block.shape.size)
    batches = Launcher(pipeline).stacked(read_now(pipeline, block))
    is_all_numpy = len(pipeline.reader.sources) == len(dataset.sources)
    if is_all_numpy and sharding is None and not is_traced(batches):
        return jax.tree.map(np.array, batches)
    return batches


def _gathered_in_place(dataset: Dataset, block: Block, key: Rng | None) -> PyTree:
    """Return batches whose leaves stay where the data is, since no program has to join them."""
    leaves = Reader(dataset, key).read(block, slice(None), narrows=False)
    if len(leaves) == len(dataset.sources):
        return join(dataset.structure, leaves, block.mask)
    with our_launches():
        for i, source in enumerate(dataset.sources):
            if i not in leaves:
                leaves[i] = gather_in_place(source, block.only_rows(), i)
        mask = None if block.mask is None else jnp.asarray(block.mask)
    return join(dataset.structure, leaves, mask)
