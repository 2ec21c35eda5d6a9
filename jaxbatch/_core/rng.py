"""Random keys that give the same bits in NumPy and in JAX.

`from_key` turns the user's key into an `Rng`. Everything random in the package comes from that by
`fold`: first with one of the constants below, and then with numbers such as the epoch or the row.
There is no state to advance, so any step can be computed without the steps before it.

`order` has the permutation behind `Rng.permute`. The public `permutation` is here.
"""

import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, is_traced, is_typed_key, namespace, uint32, varying_like
from jaxbatch._core.order import invert, permute
from jaxbatch._core.wide import Wide

# Each use of randomness first folds its own constant into the user's key. The constants are above
# every valid step, so that nothing drawn here is related to `fold_in(key, step)` or `split(key)`.
SAMPLING = 0xBA7C0001
TRANSFORM = 0xBA7C0002
SPLIT = 0xBA7C0003
MAP = 0xBA7C0004
PACK = 0xBA7C0005

_POSITIONS_AT_ONCE = 2**15  # The temporary arrays for this many positions fit in the CPU's cache.

# These are the constants of Threefry-2x32.
_KEY_PARITY = np.uint32(0x1BD11BDA)
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_SCALAR_CONSTANTS = [np.uint32(i) for i in range(32)]
_ARRAY_CONSTANTS = [np.array(i, np.uint32) for i in range(32)]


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
        """Whether there are keys. It is false when the user passed `key=None`."""
        return self._words is not None

    def fold(self, data: Array | int) -> "Rng":
        """Return a new key for each 32-bit integer in `data`, as `jax.random.fold_in` does."""
        if self._words is None:
            return self
        if namespace(self, data) is jnp:
            return Rng(_fold_in_jax(*self._words, uint32(data)))
        return Rng(_fold_in_numpy(*self._words, uint32(data)))

    def permute(self, n: Array | int, positions: Array) -> Array:
        """Return each key's order of `range(n)` at `positions`, which are below `n`, as int32."""
        if self._words is None:
            return positions.astype(np.int32)
        return permute(*self._words, n, positions)

    def below(self, n: Array | int) -> Array:
        """Return one uniform int32 in `range(n)` for each key. To draw more, `fold` first."""
        # Read the key's 64 bits as a fraction of 1. The upper half of its product with `n` is then
        # the whole part of `fraction * n`.
        fraction = bits(self)
        carried = Wide.product(fraction.low, n).high
        whole_part = Wide.product(fraction.high, n).plus(carried).high
        return whole_part.astype(np.int32)


def bits(rng: Rng) -> Wide:
    """Return the 64 bits of each key. They are uniformly random once the key has been folded."""
    if rng._words is None:
        raise ValueError(
            "This sampler draws at random, so it needs a key, such as jax.random.key(0)."
        )
    return Wide(*rng._words)


def whole_order(rng: Rng, n: int) -> np.ndarray:
    """Return all of one key's order of `range(n)`, in NumPy."""
    order = np.empty(n, np.int32)
    for start in range(0, n, _POSITIONS_AT_ONCE):
        stop = min(start + _POSITIONS_AT_ONCE, n)
        positions = np.arange(start, stop, dtype=np.uint32)
        order[start:stop] = rng.permute(n, positions)
    return order


def unpermute(rng: Rng, n: Array | int, values: np.ndarray) -> np.ndarray:
    """Return the positions at which `rng.permute` gives `values`. It runs only in NumPy."""
    if rng._words is None:
        return values
    return invert(*rng._words, n, values)


def jax_keys(rng: Rng) -> jax.Array:
    """Return the keys as an array of JAX keys, to hand to the user's code."""
    return _wrap_words(*bits(rng))


# A loop over `batch_at` passes the same key in every step. Fetching it from its device each time
# would wait for the steps that were launched before. A JAX array never changes, so it is kept.
_last_key: tuple[jax.Array | None, Rng] = (None, Rng(None))


def from_key(key: Any) -> Rng:
    """Check the user's key, and return it as an `Rng`. That is in NumPy unless it is traced."""
    global _last_key
    if key is None:
        return Rng(None)
    last_key, last_rng = _last_key
    if key is last_key:
        return last_rng

    words = _words_of(key)
    if not is_traced(words):
        words = np.array(jax.device_get(words))
    rng = Rng((words[0], words[1]))
    if len(words) == 4:
        # Some of JAX's generators, such as "rbg", have four words. All of them should count.
        rng = rng.fold(words[2]).fold(words[3])
    if isinstance(key, jax.Array) and not is_traced(words):
        _last_key = (key, rng)
    return rng


def _words_of(key: Any) -> Array:
    """Return the two or four uint32 words of one key, which is typed or is a `PRNGKey`."""
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        raise TypeError(
            f"key must be a JAX key, got the integer {key}. Pass jax.random.key({key})."
        )
    words = key
    if is_typed_key(key):
        with jax.ensure_compile_time_eval():  # A concrete key stays concrete, even inside `jit`.
            words = jax.random.key_data(key)
    if not isinstance(words, jax.Array | np.ndarray):
        raise _not_a_key(type(key).__name__)
    if words.dtype != np.uint32 or words.ndim == 0 or words.shape[-1] not in (2, 4):
        raise _not_a_key(f"{words.dtype}{list(words.shape)}")
    if words.ndim > 1:
        raise ValueError(
            f"key must be one key, got {words.shape[:-1]} of them. Use jax.vmap for several."
        )
    return words


def _not_a_key(received: str) -> TypeError:
    return TypeError(
        "key must be a JAX key such as jax.random.key(0), or None for no shuffling; "
        f"got {received}. The key comes before the data."
    )


def permutation(key: jax.Array | None, n: int, positions: Array | None = None) -> Array:
    """Return a keyed order of `range(n)`: the one in which `Epochs` visits the rows in epoch 0.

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
    epoch = 0
    rng = from_key(key).fold(SAMPLING).fold(epoch)
    if positions is None:
        return _permute_in_jax(rng, n, None)
    checked = checks.indices("positions", positions, n)
    if namespace(rng, positions) is np:
        return rng.permute(n, checked)
    return _permute_in_jax(rng, n, checked)


@functools.partial(jax.jit, static_argnums=1)
def _permute_in_jax(rng: Rng, n: int, positions: jax.Array | None) -> Array:
    if positions is None:
        positions = jnp.arange(n, dtype=np.uint32)
    return rng.permute(n, positions)


def _wrap_words(first: Array, second: Array) -> jax.Array:
    words = jnp.stack([first, second], axis=-1)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _fold_in_jax(first: Array, second: Array, data: Array) -> tuple[Array, Array]:
    """Return the words of `jax.random.fold_in`, for keys and data that broadcast."""
    data = varying_like(data, first)
    first = varying_like(first, data)
    second = varying_like(second, data)
    fold_in = jax.random.fold_in
    for _ in range(data.ndim):  # It takes one key and one integer, so it is mapped over each axis.
        fold_in = jax.vmap(fold_in)
    keys = fold_in(_wrap_words(first, second), data)
    words = jax.random.key_data(keys)
    return words[..., 0], words[..., 1]


def _fold_in_numpy(first: Any, second: Any, data: Any) -> tuple[Array, Array]:
    """Return the same words as `_fold_in_jax`, without JAX.

    For a single batch, nearly all the time is the overhead of NumPy's calls. That is least for
    scalars, and for arrays it is least if the constants are arrays too.
    """
    shape = np.broadcast(first, second, data).shape
    if math.prod(shape) == 1:
        x, y = _threefry(first.flat[0], second.flat[0], data.flat[0], _SCALAR_CONSTANTS)
        return x.reshape(shape), y.reshape(shape)
    if first.size == 1:  # NumPy takes a slower way if it has to broadcast an axis.
        first = first.reshape(())
        second = second.reshape(())
    x, y = _threefry(first, second, data, _ARRAY_CONSTANTS)
    return x.reshape(shape), y.reshape(shape)


def _threefry(first: Any, second: Any, data: Any, constants: Sequence[Any]) -> tuple[Any, Any]:
    """Encrypt the block `(0, data)` under a key. `constants[i]` is the number `i`, as a uint32.

    The cipher is Threefry-2x32 (Salmon et al., 2011). It has five groups of four rounds. A round
    mixes the block's two words, `x` and `y`, by an addition, a rotation and an xor. Before the
    first group and after each one, two of the three `key_words` are added to the block, in turn.
    """
    key_words = (first, second, first ^ second ^ _KEY_PARITY)
    with np.errstate(over="ignore"):
        y = data + second
        x = first + np.zeros_like(y)  # Both are new and have the full shape, to change in place.
        for group in range(1, 6):
            for distance in _ROTATIONS[(group - 1) % 2]:
                x += y
                wrapped = y >> constants[32 - distance]
                y <<= constants[distance]
                y |= wrapped
                y ^= x
            x += key_words[group % 3]
            y += key_words[(group + 1) % 3] + constants[group]
    return x, y
