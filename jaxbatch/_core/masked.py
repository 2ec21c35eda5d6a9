"""Batches with empty slots, and averages that ignore them."""

from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp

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
        """The data, with `value` in the empty slots. A `Masked` inside it has its own filled too.

        Examples:
            >>> jb.take(jb.Ragged.from_list([[5, 6], [7]]), [0, 1]).filled(-100).tolist()
            [[5, 6], [7, -100]]
        """

        def fill(node: PyTree) -> PyTree:
            if is_masked(node):
                return Masked(node.filled(value), node.mask)
            same = value if is_traced(value) else checks.scalar_of("value", value, node.dtype)
            xp = namespace(node, self.mask, same)
            return xp.where(with_trailing_axes(self.mask, node), node, same.astype(node.dtype))

        return jax.tree.map(fill, restrict(self.data, self.mask), is_leaf=is_masked)

    def left_padded(self) -> "Masked":
        """The same, with the padding first along the mask's last axis, as generation wants it.

        Examples:
            >>> jb.take(jb.Ragged.from_list([[5, 6], [7]]), [0, 1]).left_padded().data.tolist()
            [[5, 6], [0, 7]]
        """
        xp, axis = namespace(self), self.mask.ndim - 1
        order = xp.argsort(self.mask, axis=axis, stable=True)
        return jax.tree.map(
            lambda x: xp.take_along_axis(x, with_trailing_axes(order, x), axis), self
        )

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
    return isinstance(node, Masked)


def restrict(batch: PyTree, mask: Array) -> PyTree:
    """Make every mask inside `batch` false in the slots where `mask` is."""

    def visit(node: PyTree) -> PyTree:
        if not is_masked(node):
            return node
        real = namespace(node.mask, mask).logical_and(
            node.mask, with_trailing_axes(mask, node.mask)
        )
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
    mask = with_trailing_axes(mask, values)
    total = xp.where(mask, values.astype(wide), 0).sum(axis)
    count = (mask | xp.zeros_like(values, bool)).sum(axis)
    return (total / xp.maximum(count, 1).astype(wide)).astype(result)
