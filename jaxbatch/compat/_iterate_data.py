"""`IterateData` is the endless iterator of SCICO's input pipeline.

Its batches have to equal SCICO's, so it orders the rows with `jax.random.permutation`, and not with
one of our samplers. The core's `take_from` reads those rows. `create_input_iter` uses this class
for its order, and puts the batches on the devices.
"""

import warnings
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import PyTree
from jaxbatch._core.rng import from_key
from jaxbatch._data.dataset import Dataset
from jaxbatch._data.subset import select_rows
from jaxbatch._drivers.functions import take_from
from jaxbatch._reading.source import Source
from jaxbatch._sources.columns import as_source
from jaxbatch._sources.index import consecutive


class IterateData:
    """An endless iterator over a pytree of arrays, whose batches equal SCICO's bit for bit.

    The remainder is dropped. NumPy leaves give NumPy batches, and JAX leaves give JAX batches.

    Args:
        dt: The data. Its size is that of `dt["image"]` where there is one.
        batch_size: The size of a batch.
        train: Whether to shuffle, anew for each epoch.
        key: The key; `jax.random.PRNGKey(0)` by default.

    Attributes:
        n: The number of examples.
        steps_per_epoch: `n // batch_size`.
        perms: The current table of row numbers, `(steps_per_epoch, batch_size)`.
        ns: How many batches have been taken from it. It can be assigned.

    Examples:
        >>> next(jb.IterateData({"image": np.arange(10)}, 5))
        {'image': array([0, 3, 9, 5, 1])}
    """

    def __init__(
        self, dt: PyTree, batch_size: int, train: bool = True, key: jax.Array | None = None
    ) -> None:
        self.dt = dt
        self.train = train
        self.batch_size = checks.integer("batch_size", batch_size)
        if key is None:
            key = jax.random.PRNGKey(0)
        from_key(key)  # This raises if it is not a key, even when `train` leaves it unused.
        self.key = key

        self._data = _cut_to_image_length(dt)
        self._dataset = Dataset(self._data, "dt", numeric=False)
        self.n = self._dataset.count()
        if self.batch_size > self.n:
            raise ValueError(
                f"batch_size={batch_size} is larger than the {self.n} examples. Lower it."
            )
        self.steps_per_epoch = self.n // self.batch_size
        self.reset()

    def reset(self) -> None:
        """Make a new table, and start at its first batch."""
        if self.train:
            self.key, subkey = jax.random.split(self.key)
            order = jax.random.permutation(subkey, self.n)
        else:
            order = jnp.arange(self.n)
        rows_per_epoch = self.steps_per_epoch * self.batch_size
        self.perms = order[:rows_per_epoch].reshape(-1, self.batch_size)
        self.ns = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> PyTree:
        if self.ns >= self.steps_per_epoch:
            if self.train:
                self.reset()
            self.ns = 0

        table = jax.device_get(self.perms)
        batch = take_from(self._dataset, table[self.ns])
        self.ns += 1
        return batch


def _cut_to_image_length(dt: PyTree) -> PyTree:
    """Return `dt`, with each leaf that is longer than `dt["image"]` cut to that length.

    SCICO counts only the images, so code that was written for it may have longer leaves. Shorter
    leaves are left for `Dataset` to refuse.
    """
    has_images = isinstance(dt, Mapping) and "image" in dt
    if not has_images:
        return dt
    images = Dataset(dt["image"], "dt['image']", numeric=False)
    n = images.count()

    leaves, structure = jax.tree.flatten_with_path(dt, lambda node: isinstance(node, Source))
    cut_leaves = []
    for path, leaf in leaves:
        name = f"dt{jax.tree_util.keystr(path)}"
        source = as_source(leaf, name)
        if len(source) <= n:
            cut_leaves.append(leaf)
            continue
        warnings.warn(
            f"{name} has {len(source)} rows, but dt['image'] has {n}. Only the first {n} are used.",
            stacklevel=3,
        )
        if isinstance(leaf, np.ndarray | jax.Array):
            cut_leaves.append(leaf[:n])
        else:
            cut_leaves.append(select_rows(source, consecutive(0, n), n, may_copy=False))
    return jax.tree.unflatten(structure, cut_leaves)
