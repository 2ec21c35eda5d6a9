"""The compiled loops of `scan`: one chooses its own rows, and one runs a transferred block."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxbatch._core.arrays import Array, PyTree, uint32
from jaxbatch._drivers.carry import keep_weak_types, refreeze, thaw
from jaxbatch._drivers.progress import reporter_for
from jaxbatch._feed import tuning
from jaxbatch._feed.block import BatchShape, Block
from jaxbatch._feed.finish import Finisher, finish, gather
from jaxbatch._feed.program import Program
from jaxbatch._feed.user_function import UserFunction, jit_for
from jaxbatch.samplers import Rng, Sampler
from jaxbatch.samplers._protocol import select

_SMALL_ROW = 128  # A row of more bytes is quicker gathered in its own step.
_GATHERED_BYTES = 2**21


@dataclasses.dataclass(frozen=True)
class Step:
    """The user's step, as the static part of a program."""

    f: UserFunction
    with_step: bool
    transform: UserFunction | None
    home: Sharding | None
    """It is on the devices that the step runs on, if the user has chosen them."""

    def jit(
        self, function: Callable[..., Any], *, static: int = 0, donate: bool = False
    ) -> Program:
        """Compile `function(step, *static arguments, carry, ...)`."""
        carry_position = 1 + static
        return jit_for(
            [self.f, self.transform],
            function,
            home=self.home,
            static_argnums=tuple(range(carry_position)),
            donate_argnums=(carry_position,) if donate else (),
        )


class Unrolled(NamedTuple):
    """The static part of `transferred_block`."""

    length: int
    unroll: int


@dataclasses.dataclass(frozen=True)
class Loop:
    """The static part of `whole_loop`."""

    shapes: tuple[BatchShape, ...]
    shape_numbers: tuple[int, ...]
    count: int
    block_length: int
    unroll: int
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
    reporter = reporter_for(sampler, loop.count, finisher.layout.lead) if loop.progress else None

    def run_block(length: int, state: tuple[PyTree, Array, Any], _: None) -> tuple[PyTree, PyTree]:
        carry, done, due = state
        steps = first + done + jnp.arange(length, dtype=np.uint32)
        rows, mask, numbers = select(sampler, rng, steps)
        rest, block = _resolve_views(finisher, Block(loop.shapes[0], steps, rows, mask))
        if len(loop.shapes) == 1:
            rest, block = _gather_small_rows(rest, block)

        def branch(shape: BatchShape, carry: PyTree, one: Block) -> tuple[PyTree, PyTree]:
            rows, mask = jax.tree.map(lambda x: x[: shape.size], (one.rows, one.mask))
            cut = Block(shape, one.steps, rows, mask, one.leaves)
            return step.jit(_step)(step, carry, args, rest, cut)

        def body(carry: PyTree, both: tuple[Block, Array | None]) -> tuple[PyTree, PyTree]:
            one, number = both
            branches = [functools.partial(branch, shape) for shape in loop.shapes]
            if len(branches) == 1:
                return branches[0](carry, one)
            require_same_results([jax.eval_shape(each, carry, one) for each in branches])
            return jax.lax.switch(number, branches, carry, one)

        if numbers is not None:
            numbers = jnp.array(loop.shape_numbers, np.int32)[numbers]
        carry, ys = jax.lax.scan(body, carry, (block, numbers), unroll=min(loop.unroll, length))
        done = done + uint32(length)
        if reporter:
            due = reporter.report(first, done, due)
        return (carry, done, due), ys

    length = loop.block_length
    blocks, left = divmod(loop.count, length)
    first_report = reporter.begin(first) if reporter else None
    state = (carry, uint32(0), first_report)
    state, ys = jax.lax.scan(functools.partial(run_block, length), state, length=blocks)
    ys = jax.tree.map(lambda y: y.reshape(blocks * length, *y.shape[2:]), ys)
    if left:
        state, last = run_block(left, state, None)
        ys = jax.tree.map(lambda *parts: jax.lax.concatenate(parts, 0), ys, last)
    return keep_weak_types(state[0], carry), ys


def transferred_block(
    step: Step, loop: Unrolled, carry: PyTree, args: PyTree, finisher: Finisher, block: Block
) -> tuple[PyTree, PyTree, Array]:
    """Run a block. The last result is a scalar to wait on, as the carry may be donated by then."""
    finisher, block = _resolve_views(finisher, block)

    def body(carry: PyTree, one: Block) -> tuple[PyTree, PyTree]:
        return step.jit(_step)(step, carry, args, finisher, one)

    unroll = max(1, min(loop.unroll, loop.length))
    last, ys = jax.lax.scan(body, carry, block, loop.length, unroll=unroll)
    return keep_weak_types(last, carry), ys, jnp.zeros((), bool)


def _step(step: Step, carry: PyTree, args: PyTree, finisher: Finisher, block: Block) -> PyTree:
    """Run one step. It is jitted, so that all the programs that hold it share one trace of `f`."""
    number = [block.steps.astype(np.int32)] if step.with_step else []
    result = step.f(thaw(carry), finish(finisher, block), *number, *thaw(args))
    if not (isinstance(result, tuple | list) and len(result) == 2):
        got = "one array" if isinstance(result, jax.Array) else f"a {type(result).__name__}"
        raise TypeError(
            f"f must return a pair (carry, y), but returned {got}. "
            "With nothing to record, return (carry, None)."
        )
    return refreeze(result[0], carry), result[1]


def _resolve_views(finisher: Finisher, block: Block) -> tuple[Finisher, Block]:
    """Do the arithmetic of views for a whole block. Each leaf then has row numbers of its own."""
    sources = {}
    rows = {}
    for i, view in finisher.resident.items():
        sources[i], rows[i] = view.resolve(block.rows)
    return dataclasses.replace(finisher, resident=sources), dataclasses.replace(block, rows=rows)


def _gather_small_rows(finisher: Finisher, block: Block) -> tuple[Finisher, Block]:
    """Gather the leaves with small rows for a whole block, and leave the others to each step."""
    # The room is that of the longest block, so that `f` is traced once for all lengths of block.
    size = block.shape.size
    room = _GATHERED_BYTES // (size * tuning.most_steps_chosen(size))
    small = {}
    large = {}
    for i, source in finisher.resident.items():
        if source.spec.row_bytes <= min(_SMALL_ROW, room):
            small[i] = source
            room -= source.spec.row_bytes
        else:
            large[i] = source
    if not small:
        return finisher, block
    gather_small = functools.partial(gather, dataclasses.replace(finisher, resident=small))
    leaves = jax.vmap(gather_small)(block.only_rows())
    block = dataclasses.replace(block, rows={i: block.rows[i] for i in large}, leaves=leaves)
    return dataclasses.replace(finisher, resident=large), block


def require_same_results(results: list[PyTree]) -> None:
    """Raise unless `f` gave results of the same shapes and dtypes for batches that differ."""

    def types(result: PyTree) -> list[str]:
        return [f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(result)]

    for other in results[1:]:
        for first_type, other_type in zip(types(results[0]), types(other), strict=False):
            if first_type != other_type:
                raise ValueError(
                    "Batches differ in shape, but the carry and y must keep one shape; f returned "
                    f"{first_type} for one batch and {other_type} for another. Reduce over the "
                    'batch in f, or use batches of one shape (remainder="pad"), or a Loader.'
                )
