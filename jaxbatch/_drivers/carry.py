"""Carries that hold NNX objects, as plain pytrees that a loop can carry."""

import dataclasses
import sys
from typing import Any

import jax

from jaxbatch._arrays import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Split:
    leaves: list[Any]
    state: Any
    graph: Any = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})
    positions: tuple[int, ...] = dataclasses.field(metadata={"static": True})


def freeze(carry: PyTree) -> PyTree:
    """Split all NNX objects in one go, so that weights stay tied within and between them."""
    nnx = sys.modules.get("flax.nnx")  # if it was never imported, the carry has none
    if nnx is None:
        return carry

    def is_object(node: Any) -> bool:
        return isinstance(node, nnx.Pytree | nnx.Variable)

    leaves, structure = jax.tree.flatten(carry, is_object)
    positions = tuple(i for i, leaf in enumerate(leaves) if is_object(leaf))
    if not positions:
        return carry
    graph, state = nnx.split([leaves[i] for i in positions])
    return _Split([x for x in leaves if not is_object(x)], state, graph, structure, positions)


def thaw(carry: PyTree) -> PyTree:
    if not isinstance(carry, _Split):
        return carry
    objects = sys.modules["flax.nnx"].merge(carry.graph, carry.state, copy=True)
    leaves = list(carry.leaves)
    for position, node in zip(carry.positions, objects, strict=True):
        leaves.insert(position, node)
    return jax.tree.unflatten(carry.structure, leaves)


def keep_weak_types(new: PyTree, old: PyTree) -> PyTree:
    """Scalars that began as Python numbers stay weakly typed, or the next call compiles again."""

    def restore(after: jax.Array, before: jax.Array) -> jax.Array:
        was = jax.typeof(before)
        if was.weak_type and not was.shape and was.dtype == after.dtype:
            return jax.lax.full_like(before, after)
        return after

    return jax.tree.map(restore, new, old)
