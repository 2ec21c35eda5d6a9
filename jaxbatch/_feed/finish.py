"""The third phase, and the only traced one: gather, mask, transform and shard."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import Array, PyTree
from jaxbatch._core.masked import Masked, restrict
from jaxbatch._core.rng import Rng, jax_keys
from jaxbatch._feed.block import Block
from jaxbatch._placement.layout import Layout
from jaxbatch._placement.shard import constrain, map_rows
from jaxbatch._running.programs import UserFunction, jit_for
from jaxbatch._sources.interface import Request, Source

Transform: TypeAlias = Callable[[Any, PyTree], PyTree]
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Finisher:
    """What all batches share. It is always an argument of a program, and never a constant."""

    resident: dict[int, Source]
    """By position, the leaves that are on the batch's devices."""
    rng: Rng | None
    structure: Any = dataclasses.field(metadata=_STATIC)
    transform: UserFunction | None = dataclasses.field(metadata=_STATIC)
    layout: Layout = dataclasses.field(metadata=_STATIC)


def finish(finisher: Finisher, block: Block, axes: int = 0) -> PyTree:
    """The batch of one step; or, for a block with `axes` leading axes, its batches as one pytree.

    A resident leaf has the rows of `block.rows`, which may give each leaf its own, by position.
    """
    # Jitted, so that all the programs that hold a batch share one trace of the transform.
    function = functools.partial(jit_for([finisher.transform], _finish), finisher)
    for _ in range(axes):
        function = jax.vmap(function)
    return function(block)


def _finish(finisher: Finisher, block: Block) -> PyTree:
    layout, own = finisher.layout, finisher.layout.own(block.shape.size)
    mask = None if block.mask is None else spread(block.mask[own], layout)
    leaves = spread(block.leaves, layout) | gather(finisher, block)
    batch = join(finisher.structure, leaves, mask)

    if finisher.transform is not None:
        keys = None
        if finisher.rng is not None and finisher.rng.keyed:
            slots = spread(jnp.arange(own.start, own.stop, dtype=np.uint32), layout)
            keys = jax_keys(finisher.rng.fold(block.steps).fold(slots))
        examples = spread(batch if mask is None else batch.data, layout)
        batch = map_rows(finisher.transform, layout.lead, keys, examples)
        if not jax.tree.leaves(batch):
            raise TypeError(f"transform must return the example, but returned {batch!r}.")
        if mask is not None:
            batch = Masked(restrict(spread(batch, layout), mask), mask)

    if not layout.shardings:
        return batch
    batch = layout.arrange(batch)
    return jax.tree.map(constrain, batch, layout.reachable(layout.targets(batch)))


def gather(finisher: Finisher, block: Block) -> dict[int, PyTree]:
    """This process's rows of the resident leaves, for one step."""
    own, leaves = finisher.layout.own(block.shape.size), {}
    for i, source in finisher.resident.items():
        rows = block.rows[i] if isinstance(block.rows, dict) else block.rows
        request = Request(spread(rows[own], finisher.layout), None, block.lengths(i))
        leaves[i] = source.read_shaped(request)
    return leaves


@functools.partial(jax.jit, static_argnums=2)
def gather_in_place(source: Source, block: Block, leaf: int) -> PyTree:
    """Rows of a leaf on its own devices, whichever those are."""
    return source.read_shaped(Request(block.rows, None, block.lengths(leaf)))


def join(structure: Any, leaves: dict[int, PyTree], mask: Array | None) -> PyTree:
    batch = jax.tree.unflatten(structure, [leaves[i] for i in sorted(leaves)])
    return batch if mask is None else Masked(restrict(batch, mask), mask)


def spread(tree: PyTree, layout: Layout) -> PyTree:
    lead = layout.lead
    return tree if lead is None else jax.tree.map(lambda x: constrain(x, lead), tree)
