"""The compiled loops of `scan`: one chooses its own rows, and one runs a block that was read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import Array, PyTree, uint32
from jaxbatch._drivers.carry import keep_weak_types, refreeze, thaw
from jaxbatch._drivers.progress import Reporter
from jaxbatch._feed import tuning
from jaxbatch._feed.block import BatchShape, Block
from jaxbatch._feed.finish import Finisher, finish, gather
from jaxbatch._running.programs import UserFunction, jit_for
from jaxbatch.samplers import Rng, Sampler
from jaxbatch.samplers._protocol import select

_SMALL_ROW, _GATHERED_BYTES = 128, 2**21  # a larger row is quicker gathered in its own step


@dataclasses.dataclass(frozen=True)
class Step:
    """The user's step, as the static part of a program."""

    f: UserFunction
    with_step: bool
    transform: UserFunction | None

    def jit(self, function: Callable[..., Any], *, static: int = 0, donate: bool = False) -> Any:
        """`function(step, *static arguments, carry, ...)`, without its first argument."""
        carry = 1 + static
        options = {"static_argnums": tuple(range(carry)), "donate_argnums": (carry,) * donate}
        return functools.partial(jit_for([self.f, self.transform], function, **options), self)


@dataclasses.dataclass(frozen=True)
class Loop:
    """The static part of `whole_loop`."""

    shapes: tuple[BatchShape, ...]
    shape_numbers: tuple[int, ...]
    count: int
    block_length: int
    progress: bool


def whole_loop(
    step: Step,
    loop: Loop,
    carry: PyTree,
    args: PyTree,
    finisher: Finisher,
    sampler: Sampler,
    rng: Rng,
    first: Array,
) -> tuple[PyTree, PyTree]:
    """Run all the steps. Rows are chosen a block at a time, so a step holds no loop of ours."""
    reporter = Reporter(sampler, loop.count, finisher.layout.lead) if loop.progress else None

    def run_block(length: int, state: tuple[PyTree, Array, Any], _: None) -> tuple[PyTree, PyTree]:
        carry, done, due = state
        steps = first + done + jnp.arange(length, dtype=np.uint32)
        rows, mask, numbers = select(sampler, rng, steps)
        rest, block = _prepare(finisher, Block(loop.shapes[0], steps, rows, mask), loop)

        def branch(shape: BatchShape, carry: PyTree, one: Block) -> tuple[PyTree, PyTree]:
            rows, mask = jax.tree.map(lambda x: x[: shape.size], (one.rows, one.mask))
            cut = Block(shape, one.steps, rows, mask, one.leaves)
            return step.jit(_step)(carry, args, rest, cut)

        def body(carry: PyTree, both: tuple[Block, Array | None]) -> tuple[PyTree, PyTree]:
            one, number = both
            branches = [functools.partial(branch, shape) for shape in loop.shapes]
            if len(branches) == 1:
                return branches[0](carry, one)
            require_same_results([jax.eval_shape(each, carry, one) for each in branches])
            return jax.lax.switch(number, branches, carry, one)

        if numbers is not None:
            numbers = jnp.array(loop.shape_numbers, np.int32)[numbers]
        carry, ys = jax.lax.scan(body, carry, (block, numbers))
        done = done + uint32(length)
        return (carry, done, reporter and reporter.report(first, done, due)), ys

    length = loop.block_length
    blocks, left = divmod(loop.count, length)
    state = carry, uint32(0), reporter and reporter.begin(first)
    state, ys = jax.lax.scan(functools.partial(run_block, length), state, length=blocks)
    ys = jax.tree.map(lambda y: y.reshape(blocks * length, *y.shape[2:]), ys)
    if left:
        state, last = run_block(left, state, None)
        ys = jax.tree.map(lambda *parts: jax.lax.concatenate(parts, 0), ys, last)
    return keep_weak_types(state[0], carry), ys


def read_block(
    step: Step, count: int, carry: PyTree, args: PyTree, finisher: Finisher, block: Block
) -> tuple[PyTree, PyTree, Array]:
    """Run a block. The last result is a scalar to wait on, as the carry may be donated by then."""
    finisher, block = _prepare(finisher, block, None)
    body = step.jit(_step)
    last, ys = jax.lax.scan(lambda now, one: body(now, args, finisher, one), carry, block, count)
    return keep_weak_types(last, carry), ys, jnp.zeros((), bool)


def _step(step: Step, carry: PyTree, args: PyTree, finisher: Finisher, block: Block) -> PyTree:
    """Jitted, so that all the programs that contain a step share one trace of `f`."""
    number = [block.steps.astype(np.int32)] if step.with_step else []
    result = step.f(thaw(carry), finish(finisher, block), *number, *thaw(args))
    if not (isinstance(result, tuple | list) and len(result) == 2):
        got = "one array" if isinstance(result, jax.Array) else f"a {type(result).__name__}"
        raise TypeError(
            f"f must return a pair (carry, y), but returned {got}. "
            "With nothing to record, return (carry, None)."
        )
    return refreeze(result[0], carry), result[1]


def _prepare(finisher: Finisher, block: Block, loop: Loop | None) -> tuple[Finisher, Block]:
    """Do for a whole block what need not be done step by step: resolve views, gather small rows."""
    if not finisher.resident:
        return finisher, block
    resolved = {i: source.resolve(block.rows) for i, source in finisher.resident.items()}
    sources = {i: source for i, (source, _) in resolved.items()}
    rows = {i: numbers for i, (_, numbers) in resolved.items()}
    # The room is that of the longest block, so that `f` is traced once for all lengths of block.
    size = block.shape.size
    small, room = {}, _GATHERED_BYTES // (size * tuning.most_in_compiled_loop(size))
    for i, source in sources.items() if loop and len(loop.shapes) == 1 else ():
        if source.spec.row_bytes <= min(_SMALL_ROW, room):
            small[i], room = source, room - source.spec.row_bytes
    together = functools.partial(gather, dataclasses.replace(finisher, resident=small))
    leaves = jax.vmap(together)(Block(block.shape, None, rows, None)) if small else {}
    rest = {i: source for i, source in sources.items() if i not in small}
    block = dataclasses.replace(
        block, rows={i: rows[i] for i in rest}, leaves=block.leaves | leaves
    )
    return dataclasses.replace(finisher, resident=rest), block


def require_same_results(results: list[PyTree]) -> None:
    shapes = [jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", result) for result in results]
    for other in shapes[1:]:
        pairs = zip(jax.tree.leaves(shapes[0]), jax.tree.leaves(other), strict=False)
        if differing := next(((a, b) for a, b in pairs if a != b), None):
            raise ValueError(
                "Batches differ in shape, but the carry and y must keep one shape; f returned "
                f"{differing[0]} for one batch and {differing[1]} for another. Reduce over the "
                'batch in f, or use batches of one shape (remainder="pad"), or a Loader.'
            )
