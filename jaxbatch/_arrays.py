"""Helpers for code that runs unchanged on NumPy and on JAX arrays."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = Any
"""A NumPy array or a JAX array, traced or not."""

PyTree: TypeAlias = Any

State = TypeVar("State")


def namespace(*trees: PyTree) -> Any:
    """`jax.numpy` if any leaf is a JAX array, and otherwise `numpy`."""
    return jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(trees)) else np


def is_traced(*trees: PyTree) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))


def is_typed_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_compiling() -> bool:
    """Whether operations are being recorded into a program, even those on constants."""
    return is_traced(jax.lax.iota(np.int32, 0))


def uint32(x: Array | int) -> Array:
    return x.astype(np.uint32) if isinstance(x, jax.Array) else np.asarray(x, np.uint32)


def tie(x: Array, *others: Array) -> Array:
    """`x`, broadcast against `others`.

    Unlike a plain broadcast, it also takes on their sharding and the `shard_map` axes that they
    vary over. The state of a loop and the arguments of `vmap` need that.
    """
    for other in others:
        x = x + (other * 0).astype(x.dtype)
    return x


def repeat(count: Array | int, body: Callable[[State], State], state: State) -> State:
    """Apply `body` `count` times. In JAX the loop stays rolled, so that it compiles quickly."""
    if namespace(state) is jnp:
        return jax.lax.fori_loop(0, count, lambda _, state: body(state), state)
    for _ in range(count):
        state = body(state)
    return state


def repeat_while(
    unfinished: Callable[[State], Array], body: Callable[[State], State], state: State
) -> State:
    if namespace(state) is jnp:
        return jax.lax.while_loop(unfinished, body, state)
    while unfinished(state):
        state = body(state)
    return state


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty` on a 64-byte boundary, so that a CPU device can take it over without a copy."""
    if dtype.hasobject or not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    buffer = np.empty(size + 63, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % 64)


def align(mask: Array, values: Array) -> Array:
    """Give `mask` trailing axes of size 1, to line it up with the leading axes of `values`."""
    return mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))
