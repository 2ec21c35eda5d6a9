"""Whole epochs as one compiled loop."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, is_compiling, is_traced, uint32
from jaxbatch._data.dataset import Dataset
from jaxbatch._drivers.carry import thaw
from jaxbatch._drivers.loops import Loop, Step, whole_loop
from jaxbatch._drivers.progress import bar_class, can_report
from jaxbatch._drivers.runner import Runner
from jaxbatch._drivers.state import digest
from jaxbatch._drivers.streaming import stream
from jaxbatch._feed import tuning
from jaxbatch._feed.feed import Feed
from jaxbatch._feed.finish import Transform
from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._feed.plan import Plan, check_steps, epoch_of
from jaxbatch._feed.user_function import current
from jaxbatch._placement.agreement import FILES, check_agreement
from jaxbatch._placement.host import has_host
from jaxbatch._running.turns import taking_turns
from jaxbatch.samplers import Sampler
from jaxbatch.samplers._epochs import Remainder


def scan(
    f: Callable[..., tuple[Any, PyTree]],
    carry: Any,
    key: jax.Array | None,
    data: PyTree,
    sampler: Sampler | int,
    *,
    epochs: int = 1,
    epoch: Array | int = 0,
    steps: int | None = None,
    start: Array | int | None = None,
    remainder: Remainder | None = None,
    sharding: Any = None,
    transform: Transform | None = None,
    progress: bool = False,
    args: Sequence[Any] = (),
    with_step: bool = False,
    donate: bool = False,
    prefetch: int = 2,
    workers: int | None = None,
    processes: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, PyTree]:
    """Run `carry, y = f(carry, batch)` over the batches, compiled, holding one batch at a time.

    Data on the batch's devices runs as one program, also under `jit`, `vmap` and `grad`. Other data
    is streamed: compiled blocks of steps run while the next is read. `f` is traced once for each
    shape of batch. Another call with the same `f`, shapes and length compiles nothing.

    Args:
        f: The step. The carry and `y` keep one shape throughout. It uses the values that it closes
            over as they are now. If they have changed, it is traced again; but new values in
            arrays compile nothing.
        carry: Any pytree, such as a Linen `TrainState`, or NNX or Equinox modules. Use the
            returned one. Leaves that cannot be arrays pass through. A Python number in an Equinox
            module stays a setting unless `f` replaces it; other numbers become arrays.
        key: A JAX key, or `None` for the rows in order.
        data: The dataset.
        sampler: A sampler, or a batch size.
        epochs: How many epochs to run. One that `start` interrupts is the first.
        epoch: The epoch to begin at.
        steps: How many steps to run, in place of `epochs`.
        start: The step to begin at, in place of `epoch`. If it is traced, give `steps`.
        remainder: With a batch size: `"drop"`, `"pad"`, `"keep"` or `"wrap"`.
        sharding: Where batches go, as for `shard`.
        transform: `transform(key, example) -> example`, mapped over each batch.
        progress: Whether to show a bar. It needs the `progress` extra.
        args: What the step reads and does not change, for `f(carry, batch, *args)`. They may hold
            whatever a carry may. They are never copied, and new values compile nothing.
        with_step: Call `f(carry, batch, step, *args)`, with the global step as an int32.
        donate: Give up the carry's buffers, so that only one copy of it exists.
        prefetch: For streamed data, as for `Loader`.
        workers: Likewise.
        processes: Likewise.
        unroll: How many steps one iteration of the loop runs, as in `lax.scan`. The batches do not
            change. Steps run in blocks of at most about a thousand, and `True` unrolls a block.

    Returns:
        The last carry, and every `y` stacked.

    Examples:
        >>> def add(total, batch):
        ...     return total + batch.sum(), batch[0]
        >>> total, firsts = jb.scan(add, 0, None, jnp.arange(10), 5, epochs=2)
        >>> int(total), firsts.tolist()
        (90, [0, 5, 0, 5])
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, got a {type(args).__name__}. Pass args=(value,).")
    parameters = ["carry", "batch", "step"] if with_step else ["carry", "batch"]
    checks.function("f", f, *parameters, *(f"args[{i}]" for i in range(len(args))))
    unroll = _checked_unroll(unroll)
    if has_host(sharding):
        raise ValueError(
            'scan runs f in a compiled program, so no entry can stay on the "host". Leave such '
            "entries out of the data, or use a Loader. To look them up afterwards, add the leaf "
            "np.arange(len(...)), and return its batch in y."
        )
    with taking_turns():  # It enters the user's datasets, to ask for their lengths.
        dataset = Dataset(data)
    plan = Plan(key, dataset, sampler, remainder)
    first, count = _extent(plan, epochs, epoch, steps, start)
    traced = None
    if plan.is_traced or is_traced(first):
        traced = "the key, the sampler or the first step is traced"
    elif is_compiling():
        traced = "scan was called under jit"
    pipeline = Pipeline(dataset, sharding, transform, plan.key, traced=traced)
    if pipeline.layout.spans_processes and dataset.listings():
        check_agreement({FILES: digest(dataset.listings())}, pipeline.layout.devices)
    pipeline.check_sizes(plan)
    feed = Feed(plan, pipeline, prefetch, workers, processes)
    dataset.check_values()
    dataset.check_device_values()
    if progress:
        bar_class()  # It raises if the extra is missing.

    lease = current(f)
    step = Step(lease.function, bool(with_step), pipeline.finisher.transform, pipeline.layout.lead)
    with jax.transfer_guard_host_to_device("allow"), contextlib.closing(feed):
        runner = Runner(step, carry, tuple(args), pipeline, bool(donate))
        if pipeline.is_resident:
            ys = _in_one_program(runner, plan, first, count, unroll, progress)
        else:
            ys = stream(runner, feed, int(first), count, unroll, progress)
    return thaw(runner.carry), ys


def _in_one_program(
    runner: Runner, plan: Plan, first: Array | int, count: int, unroll: int, progress: bool
) -> PyTree:
    """Run all the steps over data that is on the batch's devices, and return every `y`."""
    reports = bool(progress and count and can_report())
    length = tuning.compiled_loop_length(plan, count, reports)
    loop = Loop(plan.shapes, plan.shape_numbers, count, length, unroll, reports)
    (ys,) = runner.run(whole_loop, loop, plan.sampler, plan.rng, uint32(first))
    if progress:  # The bar is to be finished before anything else is printed.
        jax.block_until_ready((runner.carry, ys))
    return ys


def _checked_unroll(unroll: Any) -> int:
    if unroll is True:
        return checks.LIMIT
    if unroll is False:
        return 1
    return checks.integer("unroll", unroll)


def _extent(plan: Plan, epochs: Any, epoch: Any, steps: Any, start: Any) -> tuple[Array | int, int]:
    """Return the first step, and the number of steps."""
    epochs = checks.integer("epochs", epochs, low=0)
    if start is None:
        first, count = plan.epoch_range(epoch, epochs)
    else:
        if is_traced(epoch) or epoch != 0:
            raise ValueError(f"Give epoch or start, not both; got epoch={epoch} and start={start}.")
        first = checks.counter("start", start)
        if not is_traced(first):
            stop = plan.sampler.num_steps(epoch_of(plan.sampler, int(first)) + epochs)
            count = max(0, stop - int(first))
        elif steps is None:
            raise ValueError("The length of a scan is static, so a traced start needs steps=.")
    if steps is not None:
        count = checks.integer("steps", steps, low=0)
    check_steps(first, count)
    return first, count
