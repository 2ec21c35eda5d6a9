"""Whole epochs as one compiled loop."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch import _checks
from jaxbatch._arrays import Array, PyTree, is_compiling, is_traced, uint32
from jaxbatch._drivers.assembly import Assembler
from jaxbatch._drivers.carry import freeze, keep_weak_types, thaw
from jaxbatch._drivers.feed import block_length, read_ahead
from jaxbatch._drivers.programs import Draw, Fixed, Recipe, Transform, assemble
from jaxbatch._drivers.progress import Bar, bar_class, scan_with_bar
from jaxbatch._drivers.schedule import Schedule, check_steps, epoch_of, select
from jaxbatch._placement.layout import replicated
from jaxbatch._sources.dataset import Dataset
from jaxbatch.samplers import Rng, Sampler
from jaxbatch.samplers._epochs import Remainder

Step: TypeAlias = Callable[[Any, PyTree], tuple[Any, PyTree]]

_MOST_STEPS_IN_A_BLOCK = 128


def scan(
    f: Step,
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
) -> tuple[Any, PyTree]:
    """Run `carry, y = f(carry, batch)` over the batches, compiled, holding one batch at a time.

    Data on the batch's devices runs as one program, also under `jit`, `vmap` and `grad`. Other data
    is streamed: compiled blocks of steps run while the next is read. `f` is traced once for each
    shape of batch. Another call with the same `f`, shapes and length compiles nothing.

    Args:
        f: The step. The carry and `y` keep one shape throughout.
        carry: Any pytree, such as a Linen `TrainState` or NNX modules. Use the returned one.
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

    Returns:
        The last carry, and every `y` stacked.

    Examples:
        >>> def add(total, batch):
        ...     return total + batch.sum(), batch[0]
        >>> total, firsts = jb.scan(add, 0, None, jnp.arange(10), 5, epochs=2)
        >>> int(total), firsts.tolist()
        (90, [0, 5, 0, 5])
    """
    _checks.function("f", f, "carry", "batch")
    dataset = Dataset(data)
    schedule = Schedule(key, dataset, sampler, remainder)
    assembler = Assembler(dataset, sharding, transform, schedule.key)
    assembler.check_sizes(schedule)
    first, count = _extent(schedule, epochs, epoch, steps, start)
    if progress:
        bar_class()
    if schedule.is_traced() or is_traced(first):
        assembler.make_resident("the key, the sampler or the first step is traced")
    elif (assembler.host or assembler.elsewhere) and is_compiling():
        assembler.make_resident("scan was called under jit")

    f, carry = _hashable(f), _near_batches(freeze(carry), assembler)
    with jax.transfer_guard_host_to_device("allow"):
        if assembler.host or assembler.elsewhere:
            dataset.check_values()
            carry, ys = _stream(f, carry, schedule, assembler, first, count, progress)
        else:
            recipes, bar = tuple(map(assembler.recipe, schedule.forms)), bool(progress and count)
            arrays = carry, assembler.fixed, schedule.sampler, schedule.rng, uint32(first)
            carry, ys = _whole(f, recipes, schedule.form_of_shape, count, bar, *arrays)
            if progress:  # so that the bar is finished before anything else is printed
                jax.block_until_ready((carry, ys))
    return thaw(carry), ys


def _extent(
    schedule: Schedule, epochs: Any, epoch: Any, steps: Any, start: Any
) -> tuple[Array | int, int]:
    """The first step, and the number of steps."""
    epochs = _checks.integer("epochs", epochs, low=0)
    if start is None:
        first, count = schedule.epoch_range(epoch, epochs)
    elif is_traced(epoch) or epoch != 0:
        raise ValueError(f"Give epoch or start, not both; got epoch={epoch} and start={start}.")
    elif not is_traced(first := _checks.counter("start", start)):
        stop = schedule.sampler.num_steps(epoch_of(schedule.sampler, first) + epochs)
        count = max(0, stop - first)
    elif steps is None:
        raise ValueError("The length of a scan is static, so a traced start needs steps=.")
    if steps is not None:
        count = _checks.integer("steps", steps, low=0)
    check_steps(first, count)
    return first, count


def _hashable(f: Step) -> Step:
    """Programs are cached by `f`. One that has no hash is compiled for this call alone."""
    try:
        hash(f)
    except TypeError:
        return functools.partial(f)
    return f


def _near_batches(carry: PyTree, assembler: Assembler) -> PyTree:
    """Put a new carry where the returned one will be, so that one program serves both."""
    lead = assembler.layout.lead
    if lead is None or not lead.is_fully_addressable or is_traced(carry) or is_compiling():
        return carry
    home = replicated(lead)
    return jax.tree.map(
        lambda x: x if getattr(x, "committed", 0) else jax.device_put(x, home), carry
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(
    f: Step, recipe: Recipe, carry: PyTree, fixed: Fixed, draw: Draw
) -> tuple[PyTree, PyTree]:
    """Jitted, so that all the programs that contain a step share one trace of `f`."""
    result = f(thaw(carry), assemble(recipe, fixed, draw))
    if not (isinstance(result, tuple | list) and len(result) == 2):
        got = "one array" if isinstance(result, jax.Array) else f"a {type(result).__name__}"
        raise TypeError(
            f"f must return a pair (carry, y), but returned {got}. "
            "With nothing to record, return (carry, None)."
        )
    return freeze(result[0]), result[1]


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _whole(
    f: Step,
    recipes: tuple[Recipe, ...],
    recipe_of_shape: tuple[int, ...],
    count: int,
    progress: bool,
    carry: PyTree,
    fixed: Fixed,
    sampler: Sampler,
    rng: Rng,
    first: Array,
) -> tuple[PyTree, PyTree]:
    def branch(recipe: Recipe, carry: PyTree, step: Array, rows: Array, mask: Array) -> PyTree:
        rows, mask = jax.tree.map(lambda x: x[0, : recipe.form.size], (rows, mask))
        return _step(f, recipe, carry, fixed, Draw(step, rows, mask, {}))

    def body(state: tuple[PyTree, Array], _: None) -> tuple[PyTree, PyTree]:
        carry, done = state
        step = first + done
        rows, mask, shape = select(sampler, rng, step[None])
        branches = [functools.partial(branch, recipe) for recipe in recipes]
        if shape is None or len(branches) == 1:
            carry, y = branches[0](carry, step, rows, mask)
        else:
            _require_same_results([jax.eval_shape(b, carry, step, rows, mask) for b in branches])
            index = jnp.array(recipe_of_shape, np.int32)[shape[0]]
            carry, y = jax.lax.switch(index, branches, carry, step, rows, mask)
        return (carry, done + 1), y

    if progress:
        (last, _), ys = scan_with_bar(body, (carry, uint32(0)), sampler, first, count)
    else:
        (last, _), ys = jax.lax.scan(body, (carry, uint32(0)), length=count)
    return keep_weak_types(last, carry), ys


def _stream(
    f: Step,
    carry: PyTree,
    schedule: Schedule,
    assembler: Assembler,
    first: int,
    count: int,
    progress: bool,
) -> tuple[PyTree, PyTree]:
    if not count:
        block = schedule.block(0, 1)
        draws = jax.tree.map(lambda x: x[:0], assembler.stacked_draw(block, assembler.read(block)))
        return _block(f, assembler.recipe(block.form), 0, carry, assembler.fixed, draws)

    length = block_length(schedule, assembler, _MOST_STEPS_IN_A_BLOCK, count)
    blocks = schedule.blocks(first, first + count, length, even=True)
    done, ys, forms = 0, None, {}
    with contextlib.ExitStack() as stack:
        bar = Bar(schedule.sampler, first, first + count) if progress else None
        if bar:
            stack.callback(bar.close)
        reads = stack.enter_context(contextlib.closing(read_ahead(assembler, blocks, depth=2)))
        for block, read in reads:
            draws, running = assembler.stacked_draw(block, read), (carry, ys)
            # Launching runs ahead of the device. Unchecked, it would queue up the whole dataset.
            jax.block_until_ready(running)
            size = len(block.steps)
            carry, y = _block(f, assembler.recipe(block.form), size, carry, assembler.fixed, draws)
            if block.form not in forms:
                forms[block.form] = jax.eval_shape(lambda y: jax.tree.map(lambda x: x[0], y), y)
                _require_same_results(list(forms.values()))
            ys = _write(ys if done else _allocate(y, count), y, np.int32(done))
            done += size
            if bar:
                bar.reach(first + done)
    return carry, ys


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _block(
    f: Step, recipe: Recipe, count: int, carry: PyTree, fixed: Fixed, draws: Draw
) -> tuple[PyTree, PyTree]:
    last, ys = jax.lax.scan(lambda c, draw: _step(f, recipe, c, fixed, draw), carry, draws, count)
    return keep_weak_types(last, carry), ys


@functools.partial(jax.jit, static_argnums=1)
def _allocate(ys: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda y: jax.lax.broadcast(y[0], (count,)), ys)


@functools.partial(jax.jit, donate_argnums=0)
def _write(ys: PyTree, new: PyTree, at: Array) -> PyTree:
    return jax.tree.map(lambda y, x: jax.lax.dynamic_update_slice_in_dim(y, x, at, 0), ys, new)


def _require_same_results(results: list[PyTree]) -> None:
    shapes = [jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", result) for result in results]
    for other in shapes[1:]:
        pairs = zip(jax.tree.leaves(shapes[0]), jax.tree.leaves(other), strict=False)
        if differing := next(((a, b) for a, b in pairs if a != b), None):
            raise ValueError(
                "Batches differ in shape, but the carry and y must keep one shape; f returned "
                f"{differing[0]} for one batch and {differing[1]} for another. Reduce over the "
                'batch in f, or use batches of one shape (remainder="pad"), or a Loader.'
            )
