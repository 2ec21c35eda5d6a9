"""Helpers for code that runs unchanged on NumPy and on JAX arrays."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

Array: TypeAlias = jax.Array | np.ndarray
"""Traced or not. It is chex's `ArrayDevice | ArrayNumpy`, whose types mypy cannot see."""

PyTree: TypeAlias = Any

State = TypeVar("State")
Same = TypeVar("Same", bound=Array)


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


def uint32(x: Array | np.integer | int) -> Array:
    return x.astype(np.uint32) if isinstance(x, jax.Array) else np.asarray(x, np.uint32)


def varying_like(x: Array, *others: Array) -> Array:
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
    unfinished: Callable[[State], Array | np.bool_], body: Callable[[State], State], state: State
) -> State:
    if namespace(state) is jnp:
        return jax.lax.while_loop(unfinished, body, state)
    while unfinished(state):
        state = body(state)
    return state


def bytes_of(array: np.ndarray) -> memoryview:
    """The memory of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


def as_objects(values: Sequence[Any]) -> np.ndarray:
    """A vector of the values as they are, even if they are sequences themselves."""
    return np.fromiter(values, object, len(values))


def with_trailing_axes(mask: Array, values: Array) -> Array:
    """Give `mask` trailing axes of size 1, to line it up with the leading axes of `values`."""
    return mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim))


def offsets_of(lengths: Any) -> np.ndarray:
    """Where pieces of these lengths begin when laid end to end, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def first_difference(a: Array, b: Array) -> int | None:
    """Where two vectors first differ or one of them ends; `None` if they are equal."""
    if np.array_equal(a, b):
        return None
    shared = min(len(a), len(b))
    return int(np.append(a[:shared] != b[:shared], True).argmax())


def counting_within(lengths: np.ndarray) -> np.ndarray:
    """`0 .. length - 1` for each of the lengths, end to end."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


def pick(array: Array, rows: Array) -> Array:
    """`array[rows]` for rows that are in range, in NumPy or on any kind of mesh."""
    if not isinstance(rows, jax.Array) and not isinstance(array, jax.Array):
        return array[rows]
    array = jnp.asarray(array)
    sharding = _gathered_sharding(array, rows)
    return array.at[rows].get(
        mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=sharding
    )


def locate(offsets: Array, positions: Same, *, unroll: bool = True) -> Same:
    """The piece that holds each position, given `offsets_of` the pieces; never an empty one."""
    if not isinstance(positions, jax.Array) and not isinstance(offsets, jax.Array):
        return cast(Same, np.searchsorted(offsets[:-1], positions, side="right") - 1)
    zero = varying_like(jnp.asarray(positions) * 0, offsets[0])

    def has_begun(piece: Array) -> Array:
        return pick(offsets, piece).astype(piece.dtype) <= positions

    return cast(Same, last_where(has_begun, len(offsets) - 1, zero, unroll=unroll))


def last_where(holds: Callable[[Array], Array], size: int, zero: Array, *, unroll: bool) -> Array:
    """A binary search for the last index below `size` at which `holds`, in the shape of `zero`.

    A rolled loop compiles more quickly, but an accelerator has to run it from the host.
    """
    xp, levels = namespace(zero), (size - 1).bit_length()

    def halve(state: tuple[Array, Array]) -> tuple[Array, Array]:
        index, jump = state
        probe = xp.minimum(index + jump, size - 1)
        return xp.where(holds(probe), probe, index), jump >> 1

    state: tuple[Array, Array] = zero, np.asarray(2**levels // 2, zero.dtype)
    for _ in range(levels if unroll else 0):
        state = halve(state)
    return (state if unroll else repeat(levels, halve, state))[0]


def _gathered_sharding(array: jax.Array, rows: Array) -> NamedSharding | None:
    """On Explicit axes a gather has to be told: split it as the rows, and the rest as the array."""
    of_array, of_rows = jax.typeof(array).sharding, jax.typeof(rows).sharding
    mesh = of_array.mesh if of_rows.mesh.empty else of_rows.mesh
    if not mesh.explicit_axes:
        return None
    leading = [*of_rows.spec, *[None] * (rows.ndim - len(of_rows.spec))]
    used = set(jax.tree.leaves(leading))
    trailing = [None if used & set(jax.tree.leaves(axes)) else axes for axes in of_array.spec]
    return NamedSharding(mesh, PartitionSpec(*leading, *trailing[1:]))


def short_name(path: Sequence[Any]) -> str:
    """A path in a pytree as users write it, such as `"image/pixels"`."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")
