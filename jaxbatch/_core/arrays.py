"""Small functions on arrays, most of which run unchanged in NumPy and in JAX.

Rows are chosen in NumPy when the data is on the host, and in JAX inside a compiled program. Both
have to give the same result. So samplers and sources are written once: they take their functions
from `namespace`, and use the loops and searches of this module where the two libraries differ.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

Array: TypeAlias = jax.Array | np.ndarray
"""An array of either library. JAX's may be traced."""

PyTree: TypeAlias = Any

State = TypeVar("State")
ArrayT = TypeVar("ArrayT", bound=Array)
Size = TypeVar("Size", int, np.ndarray)


def namespace(*trees: PyTree) -> Any:
    """Return `jax.numpy` if any leaf is a JAX array, and otherwise `numpy`."""
    for leaf in jax.tree.leaves(trees):
        if isinstance(leaf, jax.Array):
            return jnp
    return np


def is_traced(*trees: PyTree) -> bool:
    """Return whether any leaf is traced, so that its value is not known yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_typed_key(x: Any) -> bool:
    """Return whether `x` is an array of keys such as `jax.random.key` makes."""
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_compiling() -> bool:
    """Return whether operations are being recorded into a program, even those on constants."""
    return is_traced(jax.lax.iota(np.int32, 0))


def uint32(x: Array | np.integer | int) -> Array:
    """Cast `x` to uint32. A JAX array stays in JAX, and anything else becomes a NumPy array."""
    if isinstance(x, jax.Array):
        return x.astype(np.uint32)
    return np.asarray(x, np.uint32)


def varying_like(x: Array, *others: Array) -> Array:
    """Return `x`, broadcast against `others`.

    It adds zeros that are computed from each of the others. So, unlike a plain broadcast, the
    result also takes on their sharding and the `shard_map` axes that they vary over. The state of a
    loop and the arguments of `vmap` need that.
    """
    for other in others:
        x = x + (other * 0).astype(x.dtype)
    return x


def repeat(count: Array | int, body: Callable[[State], State], state: State) -> State:
    """Apply `body` to `state`, `count` times. In JAX the loop stays rolled, to compile quickly."""
    if namespace(state) is jnp:
        return jax.lax.fori_loop(0, count, lambda _, state: body(state), state)
    for _ in range(count):
        state = body(state)
    return state


def repeat_while(
    unfinished: Callable[[State], Array | np.bool_], body: Callable[[State], State], state: State
) -> State:
    """Apply `body` to `state` for as long as `unfinished(state)` is true."""
    if namespace(state) is jnp:
        return jax.lax.while_loop(unfinished, body, state)
    while unfinished(state):
        state = body(state)
    return state


def bytes_of(array: np.ndarray) -> memoryview:
    """Return the memory of a contiguous array as flat bytes, without a copy."""
    return array.reshape(-1).view(np.uint8).data


def as_objects(values: Sequence[Any]) -> np.ndarray:
    """Return a vector that holds the values as they are, even if they are sequences themselves."""
    return np.fromiter(values, object, len(values))


def with_trailing_axes(mask: Array, values: Array) -> Array:
    """Give `mask` trailing axes of size 1, to line it up with the leading axes of `values`."""
    missing_axes = values.ndim - mask.ndim
    return mask.reshape(mask.shape + (1,) * missing_axes)


def ceil_div(dividend: Size, divisor: Any) -> Size:
    """Return the quotient rounded up, in exact integer arithmetic."""
    return -(-dividend // divisor)


def round_up(size: Size, multiple: int) -> Size:
    """Return the least multiple of `multiple` that is at least `size`."""
    return ceil_div(size, multiple) * multiple


def run_edges(values: np.ndarray) -> np.ndarray:
    """Return where each run of equal values begins, and then the end of the last.

    For example, `[7, 7, 2, 7]` has the edges `[0, 2, 3, 4]`.
    """
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return np.concatenate([[0], changes, [len(values)]])


def offsets_of(lengths: Any) -> np.ndarray:
    """Return where pieces of these lengths begin when laid end to end, and where the last ends.

    For example, the lengths `[2, 0, 3]` have the offsets `[0, 2, 2, 5]`.
    """
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def ragged_arange(lengths: np.ndarray) -> np.ndarray:
    """Count from 0 within each of the lengths. For example, `[2, 0, 3]` gives `[0, 1, 0, 1, 2]`."""
    offsets = offsets_of(lengths)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)


def first_difference(a: Array, b: Array) -> int | None:
    """Return where two vectors first differ or one of them ends, or `None` if they are equal."""
    if np.array_equal(a, b):
        return None
    shorter = min(len(a), len(b))
    differs = a[:shorter] != b[:shorter]
    if differs.any():
        return int(differs.argmax())
    return shorter


def pick(array: Array, rows: Array) -> Array:
    """Return `array[rows]`, in NumPy or on any kind of mesh. The rows have to be in range."""
    if not isinstance(rows, jax.Array) and not isinstance(array, jax.Array):
        return array[rows]
    array = jnp.asarray(array)
    sharding = _sharding_of_gather(array, rows)
    return array.at[rows].get(
        mode="promise_in_bounds", wrap_negative_indices=False, out_sharding=sharding
    )


def _sharding_of_gather(array: jax.Array, rows: Array) -> NamedSharding | None:
    """Return the sharding of `array[rows]` on a mesh with Explicit axes, where JAX has to be told.

    The leading axes of the result are split as `rows` is, and the others as those of `array` are.
    """
    array_sharding = jax.typeof(array).sharding
    rows_sharding = jax.typeof(rows).sharding
    mesh = rows_sharding.mesh
    if mesh.empty:
        mesh = array_sharding.mesh
    if not mesh.explicit_axes:
        return None

    spec = list(rows_sharding.spec)
    spec += [None] * (rows.ndim - len(spec))
    used_by_rows = set(jax.tree.leaves(spec))
    for mesh_axes in list(array_sharding.spec)[1:]:
        if used_by_rows.isdisjoint(jax.tree.leaves(mesh_axes)):
            spec.append(mesh_axes)
        else:
            spec.append(None)  # An axis of the mesh can split only one axis of the result.
    return NamedSharding(mesh, PartitionSpec(*spec))


def locate(offsets: Array, positions: ArrayT, *, unroll: bool = True) -> ArrayT:
    """Return the piece that holds each position, given `offsets_of` the pieces.

    That is the last piece which begins at or before the position, so it is never an empty one.
    `unroll` is passed on to `last_where`.
    """
    if not isinstance(positions, jax.Array) and not isinstance(offsets, jax.Array):
        return cast(ArrayT, np.searchsorted(offsets[:-1], positions, side="right") - 1)

    def has_begun(piece: Array) -> Array:
        return pick(offsets, piece).astype(piece.dtype) <= positions

    zero = varying_like(jnp.asarray(positions) * 0, offsets[0])
    return cast(ArrayT, last_where(has_begun, len(offsets) - 1, zero, unroll=unroll))


def last_where(holds: Callable[[Array], Array], size: int, zero: Array, *, unroll: bool) -> Array:
    """Return the last index below `size` at which `holds` is true, by a binary search.

    The search starts at 0, and tries to jump forward by each power of two, from the largest down.
    It keeps a jump if the condition still holds there. Every element thus takes the same number
    of steps, and a whole array of searches runs at once.

    Args:
        holds: The condition, for an array of indices. It is true up to some index, then false.
        size: The number of indices.
        zero: Zeros with the shape, dtype and sharding of the result.
        unroll: Whether JAX writes the steps out. A rolled loop compiles more quickly, but an
            accelerator has to run it from the host.
    """
    xp = namespace(zero)
    num_steps = (size - 1).bit_length()

    def try_jump(state: tuple[Array, Array]) -> tuple[Array, Array]:
        index, jump = state
        target = xp.minimum(index + jump, size - 1)
        index = xp.where(holds(target), target, index)
        return index, jump >> 1

    longest_jump = np.asarray(2**num_steps // 2, zero.dtype)
    state: tuple[Array, Array] = (zero, longest_jump)
    if unroll:
        for _ in range(num_steps):
            state = try_jump(state)
    else:
        state = repeat(num_steps, try_jump, state)
    index, _ = state
    return index


def short_name(path: Sequence[Any]) -> str:
    """Return a path in a pytree as users write it, such as `"image/pixels"`."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")
