"""Whole epochs as one compiled loop."""

import collections
import contextlib
import functools
import numbers
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, is_compiling, is_traced, uint32
from jaxbatch._data.dataset import Dataset
from jaxbatch._drivers.carry import SettingsChanged, freeze, numeric_settings, thaw
from jaxbatch._drivers.loops import Loop, Step, read_block, require_same_results, whole_loop
from jaxbatch._drivers.progress import Bar, bar_class, can_report
from jaxbatch._drivers.state import digest
from jaxbatch._feed import tuning
from jaxbatch._feed.block import BatchShape, Block
from jaxbatch._feed.feed import ONE_TYPE, Feed
from jaxbatch._feed.finish import Transform
from jaxbatch._feed.pipeline import Pipeline
from jaxbatch._feed.plan import Plan, check_steps, epoch_of
from jaxbatch._placement.agreement import FILES, check_agreement
from jaxbatch._placement.host import has_host
from jaxbatch._placement.layout import Layout, replicated
from jaxbatch._placement.shard import mesh_of
from jaxbatch._running.closures import warning_of_stale_models
from jaxbatch._running.programs import user_function
from jaxbatch.samplers import Sampler
from jaxbatch.samplers._passes import Remainder

_BLOCKS_ON_DEVICE = 2  # one that runs, and one that is queued behind it

# For each `f` and structure of carry: which numbers in Equinox modules `f` was seen to change.
_replaced: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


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
) -> tuple[Any, PyTree]:
    """Run `carry, y = f(carry, batch)` over the batches, compiled, holding one batch at a time.

    Data on the batch's devices runs as one program, also under `jit`, `vmap` and `grad`. Other data
    is streamed: compiled blocks of steps run while the next is read. `f` is traced once for each
    shape of batch. Another call with the same `f`, shapes and length compiles nothing.

    Args:
        f: The step. The carry and `y` keep one shape throughout. Values that it closes over are
            fixed at its first trace.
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
    names = ["step"] * bool(with_step) + [f"args[{i}]" for i in range(len(args))]
    checks.function("f", f, "carry", "batch", *names)
    if has_host(sharding):
        raise ValueError(
            'scan runs f in a compiled program, so no entry can stay on the "host". Leave such '
            "entries out of the data, or use a Loader. To look them up afterwards, add the leaf "
            "np.arange(len(...)), and return its batch in y."
        )
    dataset = Dataset(data)
    plan = Plan(key, dataset, sampler, remainder)
    first, count = _extent(plan, epochs, epoch, steps, start)
    traced = None
    if plan.is_traced() or is_traced(first):
        traced = "the key, the sampler or the first step is traced"
    elif is_compiling():
        traced = "scan was called under jit"
    pipeline = Pipeline(dataset, sharding, transform, plan.key, traced=traced)
    if pipeline.layout.spans_processes and (listings := dataset.listings()):
        check_agreement({FILES: digest(listings)}, pipeline.layout.devices)
    pipeline.check_sizes(plan)
    feed = Feed(plan, pipeline, prefetch, workers, processes)
    dataset.check_values()
    dataset.check_device_values()
    if progress:
        bar_class()

    step = Step(user_function(f), bool(with_step), pipeline.finisher.transform)
    with (
        jax.transfer_guard_host_to_device("allow"),
        warning_of_stale_models(f=step.f, transform=step.transform),
        contextlib.closing(feed),
    ):
        state = _State(step, carry, tuple(args), pipeline, bool(donate))
        if not pipeline.is_resident:
            if len(plan.shapes) > 1:
                pipeline.check_by_tracing(plan)
            ys = _stream(state, feed, int(first), count, progress)
        else:
            reports = bool(progress and count and can_report())
            length = tuning.for_compiled_loop(plan, count, reports)
            loop = Loop(plan.shapes, plan.shape_numbers, count, length, reports)
            (ys,) = state.advance(whole_loop, loop, plan.sampler, plan.rng, uint32(first))
            if progress:  # so that the bar is finished before anything else is printed
                jax.block_until_ready((state.carry, ys))
    return thaw(state.carry), ys


def _extent(plan: Plan, epochs: Any, epoch: Any, steps: Any, start: Any) -> tuple[Array | int, int]:
    """The first step, and the number of steps."""
    epochs = checks.integer("epochs", epochs, low=0)
    if start is None:
        first, count = plan.epoch_range(epoch, epochs)
    elif is_traced(epoch) or epoch != 0:
        raise ValueError(f"Give epoch or start, not both; got epoch={epoch} and start={start}.")
    elif not is_traced(first := checks.counter("start", start)):
        stop = plan.sampler.num_steps(epoch_of(plan.sampler, int(first)) + epochs)
        count = max(0, stop - int(first))
    elif steps is None:
        raise ValueError("The length of a scan is static, so a traced start needs steps=.")
    if steps is not None:
        count = checks.integer("steps", steps, low=0)
    check_steps(first, count)
    return first, count


class _State:
    """The carry and `args` of one call, frozen and on the batch's devices."""

    def __init__(self, step: Step, carry: Any, args: Any, pipeline: Pipeline, donate: bool) -> None:
        self._step, self._finisher, self._layout = step, pipeline.finisher, pipeline.layout
        known = _replaced.setdefault(step.f, collections.defaultdict(set))
        self._positions = known[jax.tree.structure(frozen := freeze(carry))]
        if self._positions:
            frozen = freeze(carry, self._positions)
        self.carry = _near_batches(frozen, self._layout)
        self._args = _near_batches(args := freeze(args), self._layout)
        # A stream always donates, so that its blocks share one carry and one program.
        is_wanted = donate or not pipeline.is_resident
        self._donate = is_wanted and not is_traced(self.carry, self._args)
        if self._donate:
            kept = self._args, self._finisher, None if donate else self.carry
            given = args, self._finisher, None if donate else frozen
            self.carry = _sole_owner((self.carry, frozen), (kept, given))

    def advance(self, loop: Callable[..., Any], static: Any, *arguments: Any) -> list[PyTree]:
        """Run a loop of `loops.py`, keep its carry, and give its other results."""
        failure = None
        while True:
            donate = self._donate and not is_traced(self.carry)
            program = functools.partial(self._step.jit(loop, static=1, donate=donate), static)
            try:
                with mesh_of(self._layout.lead):
                    self.carry, *rest = program(self.carry, self._args, self._finisher, *arguments)
                return rest
            except SettingsChanged as replaced:
                positions = replaced.args
            except (AttributeError, TypeError) as error:
                # `f` may have treated a number in an Equinox module as an array. Try it as one.
                if not (positions := tuple(numeric_settings(self.carry))):
                    if failure:
                        self._positions.clear()
                        raise failure from None
                    raise
                failure = error
            self._positions.update(positions)
            self.carry = _near_batches(freeze(thaw(self.carry), self._positions), self._layout)


def _near_batches(tree: PyTree, layout: Layout) -> PyTree:
    """Place a fresh carry as a returned one would be, so that a second call compiles nothing."""
    lead = layout.lead
    if (lead is not None and not lead.is_fully_addressable) or is_traced(tree) or is_compiling():
        return tree

    def move(leaf: Any) -> Any:
        if lead is None or not isinstance(leaf, jax.Array | np.ndarray | numbers.Number):
            return jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf
        return leaf if getattr(leaf, "committed", False) else jax.device_put(leaf, replicated(lead))

    return jax.tree.map(move, tree)


def _sole_owner(carry: tuple[PyTree, PyTree], kept: tuple[PyTree, PyTree]) -> PyTree:
    """Copy the arrays that cannot be donated: those that are `kept`, or in the carry twice.

    Each argument is a tree on the batch's devices, and the same tree as the user gave it.
    """

    def buffer(array: Any, given: Any) -> int | None:
        if not isinstance(array, jax.Array) or is_traced(array):
            return None
        try:
            return array.addressable_shards[0].data.unsafe_buffer_pointer()
        except Exception:  # it has no shard here, or its backend, like Pathways, shows no pointers
            return id(given)

    taken = set(map(buffer, *map(jax.tree.leaves, kept)))

    def own(leaf: Any, given: Any) -> Any:
        if (identity := buffer(leaf, given)) is not None and identity in taken:
            return jax.device_put(leaf, may_alias=False)
        taken.add(identity)
        return leaf

    return jax.tree.map(own, *carry)


def _stream(state: _State, feed: Feed, first: int, count: int, progress: bool) -> PyTree:
    """Run compiled blocks of steps while the next ones are read, and give every `y`."""
    plan, pipeline = feed.plan, feed.pipeline

    def run(block: Block) -> list[PyTree]:
        return state.advance(read_block, len(block), pipeline.send(block, with_steps=True))

    if not count:
        return run(feed.peek(0)[:0])[0]

    length = tuning.for_stream(plan, pipeline, count)
    done, ys = 0, None
    results: dict[BatchShape, PyTree] = {}
    running: collections.deque[tuple[Array, int]] = collections.deque()
    with contextlib.ExitStack() as stack:
        bar = Bar(plan.sampler, first, first + count) if progress else None
        if bar:
            stack.callback(bar.close)

        def wait_for_all_but(blocks: int) -> None:
            while len(running) > blocks:
                finished, step = running.popleft()
                jax.block_until_ready(finished)
                if bar:
                    bar.reach(step)

        blocks = feed.read(plan.blocks(first, first + count, length, even=True))
        for block in stack.enter_context(contextlib.closing(blocks)):
            # Launching runs ahead of the device. Unchecked, it would queue up the whole dataset.
            wait_for_all_but(_BLOCKS_ON_DEVICE - 1)
            changes = [change for _, change, _ in feed.changes(block)]
            try:
                y, finished = run(block)
                if changes or block.shape not in results:
                    row = jax.eval_shape(lambda y: jax.tree.map(lambda x: x[0], y), y)
                    results.setdefault(block.shape, row)
                    require_same_results([*results.values(), row])
            except (TypeError, ValueError) as error:
                if not changes:
                    raise
                raise ValueError(
                    f"{changes[0]}, which changes what f returns. {ONE_TYPE}"
                ) from error
            if changes:
                feed.warn_of_new_dtypes(block)
            ys = _write(ys if done else _allocate(y, count), y, np.int32(done))
            done += len(block)
            running.append((finished, first + done))
        if bar:
            wait_for_all_but(0)
    return ys


@functools.partial(jax.jit, static_argnums=1)
def _allocate(ys: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda y: jax.lax.broadcast(y[0], (count,)), ys)


@functools.partial(jax.jit, donate_argnums=0)
def _write(ys: PyTree, new: PyTree, at: Array) -> PyTree:
    return jax.tree.map(lambda y, x: jax.lax.dynamic_update_slice_in_dim(y, x, at, 0), ys, new)
