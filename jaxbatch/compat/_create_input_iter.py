"""`create_input_iter` is SCICO's whole input pipeline, from a dataset to batches for `pmap`.

`IterateData` makes each epoch's table of row numbers. A native `Loader` follows that table, and
does the reading, the casting and the prefetching.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxbatch._core.arrays import Array, PyTree
from jaxbatch._drivers.loader import Loader
from jaxbatch._placement.layout import PerLocalDevice
from jaxbatch.compat._iterate_data import IterateData
from jaxbatch.samplers import Rng, Sampler, Selection, Shape


def create_input_iter(
    key: jax.Array | None,
    dataset: PyTree,
    batch_size: int,
    size_device_prefetch: int = 2,
    dtype: DTypeLike | None = None,
    train: bool = True,
) -> Iterator[PyTree]:
    """Return the batches of `IterateData`, laid out for `pmap` and prefetched onto local devices.

    Args:
        key: The key; `jax.random.PRNGKey(0)` for `None`.
        dataset: The data.
        batch_size: The size of this process's batch.
        size_device_prefetch: How far to read ahead; 0 for not at all.
        dtype: What to cast the floating leaves to, if anything.
        train: Whether to shuffle, anew for each epoch.

    Examples:
        >>> batches = jb.create_input_iter(jax.random.key(0), {"image": np.ones((64, 3))}, 16)
        >>> devices = jax.local_device_count()
        >>> next(batches)["image"].shape == (devices, 16 // devices, 3)
        True
    """
    order = IterateData(dataset, batch_size, train, key)
    transform = None
    if dtype is not None:
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a floating dtype or None, got {dtype!r}.")
        transform = _cast_transform(np.dtype(dtype))

    def loader_for_current_table() -> Loader:
        sampler = _TableSampler(order.n, jax.device_get(order.perms))
        return Loader(
            None,
            order._data,  # This is `dataset`, with its longer leaves already cut.
            sampler,
            sharding=PerLocalDevice(),
            transform=transform,
            prefetch=size_device_prefetch,
        )

    def endless_batches(loader: Loader) -> Iterator[PyTree]:
        while True:
            yield from loader
            if train:
                order.reset()
                loader = loader_for_current_table()

    # The first loader is made outside the generator, so that a wrong argument is refused at once.
    return endless_batches(loader_for_current_table())


class _TableSampler(Sampler):
    """Gives the rows of a `(steps, batch_size)` table, and repeats that table in every epoch."""

    tables = ("table",)

    def __init__(self, num_examples: int, table: np.ndarray) -> None:
        steps_per_epoch, batch_size = table.shape
        self.num_examples = num_examples
        self.table = table
        self.steps_per_epoch = steps_per_epoch
        self.shapes = (Shape(batch_size),)

    def select(self, rng: Rng, steps: Array) -> Selection:
        steps_into_epoch = steps[:, 0] % len(self.table)
        return Selection(self.table[steps_into_epoch])


@functools.cache
def _cast_transform(dtype: np.dtype) -> Callable[[jax.Array | None, PyTree], PyTree]:
    """Return a `transform` for `Loader` that casts the floating leaves to `dtype`.

    It is cached so that all calls get the same function, which is then compiled only once.
    """

    def cast_leaf(leaf: jax.Array) -> jax.Array:
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf.astype(dtype)
        return leaf

    def cast_example(key: jax.Array | None, example: PyTree) -> PyTree:
        return jax.tree.map(cast_leaf, example)

    return cast_example
