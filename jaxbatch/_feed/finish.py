"""The last phase, and the only traced one: unpack, gather, mask, transform and shard."""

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
from jaxbatch._feed.packing import unpack
from jaxbatch._feed.user_function import UserFunction, jit_for, traced_once
from jaxbatch._placement.layout import Layout
from jaxbatch._placement.shard import constrain, map_rows
from jaxbatch._reading.source import Request, Source, read_shaped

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
    """Return the batch of one step; or, for a block with `axes` leading axes, its batches stacked.

    A resident leaf has the rows of `block.rows`, which may give each leaf its own, by position.
    """
    # It is jitted, so that all the programs that hold a batch share one trace of it.
    program = jit_for([finisher.transform], _finish, home=finisher.layout.lead)
    function = functools.partial(program, finisher)
    for _ in range(axes):
        function = jax.vmap(function)
    return function(block)


def _finish(finisher: Finisher, block: Block) -> PyTree:
    layout = finisher.layout
    leaves = dict(block.leaves)
    if block.packed is not None:
        leaves |= unpack(block.packed, layout)
    leaves = _spread(leaves, layout) | gather(finisher, block)
    mask = None
    if block.mask is not None:
        mask = _spread(block.mask[layout.own(block.shape.size)], layout)
    batch = join(finisher.structure, leaves, mask)

    if finisher.transform is not None and mask is None:
        batch = _transformed(finisher, block, batch)
    elif finisher.transform is not None:
        examples = _spread(_transformed(finisher, block, batch.data), layout)
        batch = Masked(restrict(examples, batch.mask), batch.mask)

    if not layout.shardings:
        return batch
    batch = layout.arrange(batch)
    return jax.tree.map(constrain, batch, layout.reachable(layout.targets(batch)))


def _transformed(finisher: Finisher, block: Block, examples: PyTree) -> PyTree:
    """Map the transform over a batch. An example's key depends on its step and its slot."""
    assert finisher.transform is not None
    layout = finisher.layout
    keys = None
    if finisher.rng is not None and finisher.rng.keyed:
        own = layout.own(block.shape.size)
        slots = _spread(jnp.arange(own.start, own.stop, dtype=np.uint32), layout)
        keys = jax_keys(finisher.rng.fold(block.steps).fold(slots))
    transform = traced_once(finisher.transform)
    result = map_rows(transform, layout.lead, keys, _spread(examples, layout))
    if not jax.tree.leaves(result):
        raise TypeError(f"transform must return the example, but returned {result!r}.")
    return result


def gather(finisher: Finisher, block: Block) -> dict[int, PyTree]:
    """Return this process's rows of the resident leaves, for one step."""
    own = finisher.layout.own(block.shape.size)
    leaves = {}
    for i, source in finisher.resident.items():
        rows = block.rows[i] if isinstance(block.rows, dict) else block.rows
        request = Request(_spread(rows[own], finisher.layout), None, block.lengths(i))
        leaves[i] = read_shaped(source, request)
    return leaves


@functools.partial(jax.jit, static_argnums=2)
def gather_in_place(source: Source, block: Block, leaf: int) -> PyTree:
    """Return rows of a leaf on its own devices, whichever those are."""
    return read_shaped(source, Request(block.rows, None, block.lengths(leaf)))


def join(structure: Any, leaves: dict[int, PyTree], mask: Array | None) -> PyTree:
    """Put leaves and a mask together as a batch, in NumPy or in JAX."""
    batch = jax.tree.unflatten(structure, [leaves[i] for i in sorted(leaves)])
    if mask is None:
        return batch
    return Masked(restrict(batch, mask), mask)


def _spread(tree: PyTree, layout: Layout) -> PyTree:
    """Divide the rows of every array among the devices that build the batch."""
    lead = layout.lead
    if lead is None:
        return tree
    return jax.tree.map(lambda x: constrain(x, lead), tree)
