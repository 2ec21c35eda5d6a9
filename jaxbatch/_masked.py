"""Batches with empty slots, and averages that ignore them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbatch._arrays import Array, PyTree, align, namespace


class Masked(NamedTuple):
    """Data with padding. `mask` is true where `data` is real, and lines up with its leading axes.

    Examples:
        >>> data, mask = jb.batch_at(None, np.arange(10), 4, step=2, remainder="pad")
        >>> data[mask]
        array([8, 9])
    """

    data: PyTree
    mask: Array

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            raise TypeError(
                f"This is a Masked(data, mask), since it may hold padding, so it has no {index!r}. "
                "Unpack it first: batch, mask = padded."
            )
        return tuple.__getitem__(self, index)


def is_masked(node: PyTree) -> bool:
    return isinstance(node, Masked)


def restrict(batch: PyTree, mask: Array) -> PyTree:
    """Make every mask inside `batch` false in the slots where `mask` is."""

    def visit(node: PyTree) -> PyTree:
        if not is_masked(node):
            return node
        real = namespace(node.mask, mask).logical_and(node.mask, align(mask, node.mask))
        return Masked(restrict(node.data, mask), real)

    return jax.tree.map(visit, batch, is_leaf=is_masked)


def masked_mean(values: Array, mask: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """The mean of the real `values`, or 0 where nothing is real.

    Args:
        values: An array. What it holds in empty slots is ignored, even NaN.
        mask: Booleans, shaped like the leading axes of `values`.
        axis: The axes to average over; all of them by default.

    Examples:
        >>> float(jb.masked_mean(np.array([1.0, 3.0, np.nan]), np.array([True, True, False])))
        2.0
    """
    xp = namespace(values, mask)
    values, mask = xp.asarray(values), xp.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(f"mask must be boolean, got {mask.dtype}. Pass mask != 0.")
    if mask.shape != values.shape[: mask.ndim]:
        raise ValueError(
            f"mask has shape {mask.shape}, which is not how the shape of values, {values.shape}, "
            "begins. Pass one value per slot, not a loss that is already averaged."
        )
    inexact = jnp.issubdtype(values.dtype, jnp.inexact)
    result = values.dtype if inexact else xp.asarray(0.0).dtype
    wide = result if result.itemsize >= 4 else jnp.float32  # a bfloat16 cannot count past 256
    mask = align(mask, values)
    total = xp.where(mask, values.astype(wide), 0).sum(axis)
    count = (mask | xp.zeros_like(values, bool)).sum(axis)
    return (total / xp.maximum(count, 1).astype(wide)).astype(result)
