"""Batches with empty slots, and averages that ignore them.

A compiled program needs fixed shapes, so a short batch and a short sequence are both padded. Each
reaches the user as a `Masked`. They can be nested: a padded batch of padded sequences has a mask
for its rows, and inside it a mask for their elements.
"""

from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, is_traced, namespace, with_trailing_axes


class Masked(NamedTuple):
    """Data with padding. `mask` is true where `data` is real, and lines up with its leading axes.

    Examples:
        >>> data, mask = jb.batch_at(None, np.arange(10), 4, step=2, remainder="pad")
        >>> data[mask]
        array([8, 9])
    """

    data: PyTree
    mask: Array

    def filled(self, value: Any) -> PyTree:
        """Return the data with `value` in its empty slots, and in those of any `Masked` inside it.

        Examples:
            >>> jb.take(jb.Ragged.from_list([[5, 6], [7]]), [0, 1]).filled(-100).tolist()
            [[5, 6], [7, -100]]
        """

        def fill(node: PyTree) -> PyTree:
            if is_masked(node):
                return Masked(node.filled(value), node.mask)
            if not hasattr(node, "dtype"):  # It is a Python value of one record, such as a string.
                return node if self.mask else value
            scalar = value
            if not is_traced(value):
                scalar = checks.scalar_of("value", value, node.dtype)
            xp = namespace(node, self.mask, scalar)
            is_real = with_trailing_axes(self.mask, node)
            return xp.where(is_real, node, scalar.astype(node.dtype))

        data = restrict(self.data, self.mask)
        return jax.tree.map(fill, data, is_leaf=is_masked)

    def left_padded(self) -> "Masked":
        """Return a copy with the padding first along the mask's last axis, as generation wants it.

        Examples:
            >>> jb.take(jb.Ragged.from_list([[5, 6], [7]]), [0, 1]).left_padded().data.tolist()
            [[5, 6], [0, 7]]
        """
        xp = namespace(self)
        axis = self.mask.ndim - 1
        # False sorts before true, and a stable sort keeps the real values in their order.
        order = xp.argsort(self.mask, axis=axis, stable=True)

        def reorder(leaf: Array) -> Array:
            return xp.take_along_axis(leaf, with_trailing_axes(order, leaf), axis)

        return jax.tree.map(reorder, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise TypeError(
            "This is a Masked(data, mask), and one array would mix its values with its mask. "
            "Unpack it first. The real values are np.asarray(data)[np.asarray(mask)]."
        )

    def __jax_array__(self) -> NoReturn:
        self.__array__()

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            raise TypeError(
                f"This is a Masked(data, mask), since it may hold padding, so it has no {index!r}. "
                "Unpack it first: batch, mask = padded."
            )
        return tuple.__getitem__(self, index)


def is_masked(node: PyTree) -> bool:
    """Return whether `node` is a `Masked`. Pass it as `is_leaf` to keep each one whole."""
    return isinstance(node, Masked)


def restrict(batch: PyTree, mask: Array) -> PyTree:
    """Return `batch` with every mask inside it made false wherever the outer `mask` is false."""

    def visit(node: PyTree) -> PyTree:
        if not is_masked(node):
            return node
        xp = namespace(node.mask, mask)
        is_real = xp.logical_and(node.mask, with_trailing_axes(mask, node.mask))
        return Masked(restrict(node.data, mask), is_real)

    return jax.tree.map(visit, batch, is_leaf=is_masked)


def masked_mean(values: Array, mask: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """Return the mean of the real `values`, or 0 where nothing is real.

    Args:
        values: An array. What it holds in empty slots is ignored, even NaN.
        mask: Booleans, shaped like the leading axes of `values`.
        axis: The axes to average over; all of them by default.

    Examples:
        >>> float(jb.masked_mean(np.array([1.0, 3.0, np.nan]), np.array([True, True, False])))
        2.0
    """
    xp = namespace(values, mask)
    values = xp.asarray(values)
    mask = xp.asarray(mask)
    if mask.dtype != bool:
        raise TypeError(f"mask must be boolean, got {mask.dtype}. Pass mask != 0.")
    if mask.shape != values.shape[: mask.ndim]:
        raise ValueError(
            f"mask has shape {mask.shape}, which is not how the shape of values, {values.shape}, "
            "begins. Pass one value per slot, not a loss that is already averaged."
        )

    result_dtype = values.dtype
    if not jnp.issubdtype(result_dtype, jnp.inexact):
        result_dtype = xp.asarray(0.0).dtype  # This is the library's default float.
    sum_dtype = result_dtype
    if sum_dtype.itemsize < 4:
        sum_dtype = np.dtype(np.float32)  # A bfloat16, for one, cannot count past 256.

    mask = with_trailing_axes(mask, values)
    total = xp.where(mask, values.astype(sum_dtype), 0).sum(axis)
    # Unlike `broadcast_to`, this also gives the mask the sharding of the values.
    full_mask = mask | xp.zeros_like(values, bool)
    count = xp.maximum(full_mask.sum(axis), 1)
    mean = total / count.astype(sum_dtype)
    return mean.astype(result_dtype)
