"""The compiled programs that turn row numbers and staged rows into finished batches."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch import _rng
from jaxbatch._arrays import Array, PyTree
from jaxbatch._drivers.schedule import Form
from jaxbatch._masked import Masked, restrict
from jaxbatch._placement.layout import Layout, along, replicated, same_place
from jaxbatch._placement.transfer import constrain, put
from jaxbatch._rng import Rng
from jaxbatch._sources.base import Source
from jaxbatch._sources.dataset import rebuild, take_rows

Transform: TypeAlias = Callable[[Any, PyTree], PyTree]


class Draw(NamedTuple):
    """What changes from one batch to the next. Whatever the program has no use for is `None`."""

    step: Array | None
    rows: Array | None
    mask: Array | None
    staged: dict[int, PyTree]


class Fixed(NamedTuple):
    """What all batches share. It is always an argument of a program, and never a constant."""

    resident: dict[int, Source]
    rng: Rng | None


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The static part of making a batch."""

    structure: Any
    form: Form
    transform: Transform | None
    layout: Layout


@functools.partial(jax.jit, static_argnums=0)
def assemble(recipe: Recipe, fixed: Fixed, draw: Draw) -> PyTree:
    """One batch. Every driver makes its batches with this function."""
    layout, own = recipe.layout, recipe.layout.own(recipe.form.size)

    def spread(tree: PyTree) -> PyTree:
        lead = layout.lead
        return tree if lead is None else jax.tree.map(lambda x: constrain(x, lead), tree)

    rows, mask = spread(jax.tree.map(lambda x: x[own], (draw.rows, draw.mask)))
    leaves = spread(draw.staged)
    for i, source in fixed.resident.items():
        leaves[i] = take_rows(source, rows, recipe.form.length(i))
    batch = rebuild(recipe.structure, [leaves[i] for i in sorted(leaves)], mask)

    if recipe.transform is not None:
        keys = None
        if fixed.rng is not None and fixed.rng.keyed:
            slots = spread(jnp.arange(own.start, own.stop, dtype=np.uint32))
            keys = _rng.jax_keys(fixed.rng.fold(draw.step).fold(slots))
        batch = jax.vmap(recipe.transform)(keys, spread(batch if mask is None else batch.data))
        if not jax.tree.leaves(batch):
            raise TypeError(f"transform must return the example, but returned {batch!r}.")
        if mask is not None:
            batch = Masked(restrict(spread(batch), mask), mask)

    if not layout.shardings:
        return batch
    batch = layout.arrange(batch)
    return jax.tree.map(constrain, batch, _reachable(layout, layout.targets(batch)))


def _reachable(layout: Layout, targets: PyTree) -> PyTree:
    """One program has one set of devices. Leaves for other devices are moved after it."""
    lead = layout.lead
    assert lead is not None
    return jax.tree.map(lambda s: s if same_place(s, lead) else replicated(lead), targets)


@functools.partial(jax.jit, static_argnames="length")
def gather(source: Source, rows: Array, *, length: int | None) -> PyTree:
    """Rows of a device leaf, on its own devices."""
    return take_rows(source, rows, length)


@functools.partial(jax.jit, static_argnums=(0, 3))
def stack(recipe: Recipe, fixed: Fixed, draws: Draw, axes: int) -> PyTree:
    """The batches of draws that have `axes` leading axes, as one pytree."""
    function: Callable[[Draw], PyTree] = functools.partial(assemble, recipe, fixed)
    for _ in range(axes):
        function = jax.vmap(function)
    return function(draws)


def program(
    recipe: Recipe, axes: int, count: int | None, targets: PyTree
) -> Callable[[Fixed, Draw], PyTree]:
    """`stack`, with exactly the shardings that the user gave.

    With a `count`, the first axis of the draws has that length, and becomes a list of batches.
    """
    # As arguments, and not constants, these let all the batches share one compiled kernel.
    positions = None
    if count is not None:
        targets, positions = [targets] * count, list(np.arange(count, dtype=np.uint32))
    if (lead := recipe.layout.lead) is None:
        positions = jax.device_put(positions)
    else:
        positions = jax.tree.map(lambda x: put(np.asarray(x), replicated(lead)), positions)
    shardings, structure = jax.tree.flatten(targets)
    run = _cached_program(recipe, axes, structure, *shardings)
    return lambda fixed, draws: run(fixed, draws, positions)


@functools.lru_cache(maxsize=256)
def _cached_program(recipe: Recipe, axes: int, structure: Any, *shardings: Any) -> Any:
    """It holds no array, since users free memory by deleting all of `jax.live_arrays()`."""
    lead, targets = recipe.layout.lead, jax.tree.unflatten(structure, shardings)

    def batches(fixed: Fixed, draws: Draw, positions: list[Array] | None) -> PyTree:
        if positions is None:
            return stack(recipe, fixed, draws, axes)
        return [assemble(recipe, fixed, _pick(draws, position)) for position in positions]

    if lead is None:
        return jax.jit(batches)
    outputs = _reachable(recipe.layout, targets) if shardings else None
    # With this, NumPy arguments go straight to their devices, far quicker than by device_put.
    inputs: Any = None, Draw(None, None, None, along(lead, axes)), None  # type: ignore[arg-type]
    run = jax.jit(batches, in_shardings=inputs, out_shardings=outputs)
    if outputs in (None, targets):
        return run
    return lambda *arguments: jax.tree.map(put, run(*arguments), targets)


@jax.jit
def _pick(draws: Draw, position: Array) -> Draw:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, position, 0, False), draws)
