"""Keys that give the same bits in NumPy and in JAX, and the public keyed order."""

import dataclasses
import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, is_traced, is_typed_key, namespace, uint32, varying_like
from jaxbatch._core.order import invert, permute
from jaxbatch._core.wide import Wide

# Folded into the user's key before anything else. They are above every valid step, so that
# nothing drawn here is related to `fold_in(key, step)` or `split(key)`.
SAMPLING, TRANSFORM, SPLIT, MAP, PACK = range(0xBA7C0001, 0xBA7C0006)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rng:
    """An array of threefry keys, held in NumPy or in JAX. It is a sampler's source of randomness.

    Every method broadcasts the keys against its arguments, and gives the same result on every
    backend. With `key=None` there are no keys: `fold` does nothing and `permute` keeps the order.
    """

    _words: tuple[Array, Array] | None = dataclasses.field(repr=False)

    @property
    def keyed(self) -> bool:
        """False when the user asked for `key=None`."""
        return self._words is not None

    def fold(self, data: Array | int) -> "Rng":
        """Independent keys for each 32-bit integer in `data`, as `jax.random.fold_in` gives."""
        if self._words is None:
            return self
        fold = _fold_in_jax if namespace(self, data) is jnp else _fold_in_numpy
        return Rng(fold(*self._words, uint32(data)))

    def permute(self, n: Array | int, positions: Array) -> Array:
        """The int32 values at `positions`, all below `n`, of each key's order of `range(n)`."""
        if self._words is None:
            return positions.astype(np.int32)
        return permute(*self._words, n, positions)

    def below(self, n: Array | int) -> Array:
        """One uniform int32 in `range(n)` for each key. `fold` first, to draw more than one."""
        whole, _ = bits(self).times(Wide(uint32(0), uint32(n)))
        return whole.low.astype(np.int32)


def bits(rng: Rng) -> Wide:
    """The 64 bits of each key. Those of a freshly folded key are one block of threefry output."""
    if rng._words is None:
        raise ValueError(
            "This sampler draws at random, so it needs a key, such as jax.random.key(0)."
        )
    return Wide(*rng._words)


def whole_order(rng: Rng, n: int) -> np.ndarray:
    """The order of `range(n)` in NumPy, made in pieces whose temporaries fit in the cache."""
    order = np.empty(n, np.int32)
    for first in range(0, n, 2**15):
        positions = np.arange(first, min(first + 2**15, n), dtype=np.uint32)
        order[first : first + len(positions)] = rng.permute(n, positions)
    return order


def unpermute(rng: Rng, n: Array | int, values: np.ndarray) -> np.ndarray:
    """The inverse of `rng.permute`, in NumPy."""
    return values if rng._words is None else invert(*rng._words, n, values)


def jax_keys(rng: Rng) -> jax.Array:
    return _wrap(*bits(rng))


def from_key(key: Any) -> Rng:
    """Check a user's key. The result is in NumPy unless the key is traced."""
    if key is None:
        return Rng(None)
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        raise TypeError(
            f"key must be a JAX key, got the integer {key}. Pass jax.random.key({key})."
        )
    words = key
    if is_typed_key(key):
        with jax.ensure_compile_time_eval():
            words = jax.random.key_data(key)
    is_array = isinstance(words, jax.Array | np.ndarray)
    if not is_array or words.dtype != np.uint32 or words.shape[-1:] not in ((2,), (4,)):
        got = f"{words.dtype}{list(words.shape)}" if is_array else type(key).__name__
        raise TypeError(
            f"key must be a JAX key such as jax.random.key(0), or None for no shuffling; "
            f"got {got}. The key comes before the data."
        )
    if words.ndim > 1:
        raise ValueError(
            f"key must be one key, got {words.shape[:-1]} of them. Use jax.vmap for several."
        )
    if not is_traced(words):
        words = np.array(jax.device_get(words))
    rng = Rng((words[0], words[1]))
    return rng.fold(words[2]).fold(words[3]) if len(words) == 4 else rng


def permutation(key: jax.Array | None, n: int, positions: Array | None = None) -> Array:
    """A keyed order of `range(n)`: the one in which `Epochs` visits the rows in epoch 0.

    Args:
        key: A JAX key, or `None` for `0, 1, 2, ...`.
        n: From 1 to 2**31 - 1.
        positions: Where to evaluate the order, at constant cost each; everywhere by default.

    Returns:
        int32 values shaped like `positions`: NumPy for NumPy positions, and otherwise JAX.

    Examples:
        >>> order = jb.permutation(jax.random.key(0), 5)
        >>> sorted(order.tolist())
        [0, 1, 2, 3, 4]
        >>> jb.permutation(jax.random.key(0), 2_000_000_000, np.arange(8)).shape
        (8,)
    """
    n = checks.integer("n", n)
    rng = from_key(key).fold(SAMPLING).fold(0)
    if positions is None:
        return _permute_in_jax(rng, n, None)
    checked = checks.indices("positions", positions, n)
    if namespace(rng, positions) is np:
        return rng.permute(n, checked)
    return _permute_in_jax(rng, n, checked)


@functools.partial(jax.jit, static_argnums=1)
def _permute_in_jax(rng: Rng, n: int, positions: jax.Array | None) -> Array:
    return rng.permute(n, jnp.arange(n, dtype=np.uint32) if positions is None else positions)


def _wrap(first: Array, second: Array) -> jax.Array:
    return jax.random.wrap_key_data(jnp.stack([first, second], axis=-1), impl="threefry2x32")


def _fold_in_jax(first: Array, second: Array, data: Array) -> tuple[Array, Array]:
    data = varying_like(data, first)
    first, second = varying_like(first, data), varying_like(second, data)
    fold = jax.random.fold_in
    for _ in data.shape:
        fold = jax.vmap(fold)
    words = jax.random.key_data(fold(_wrap(first, second), data))
    return words[..., 0], words[..., 1]


def _fold_in_numpy(first: Array, second: Array, data: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), of the block `(0, data)`."""
    keys = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    with np.errstate(over="ignore"):
        x, y = first, data + second
        for group in range(1, 6):
            for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
                x = x + y
                y = (y << turn | y >> (32 - turn)) ^ x
            x = x + keys[group % 3]
            y = y + (keys[(group + 1) % 3] + np.uint32(group))
    return x, y
