"""The interface of SCICO's input pipeline."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree
from jaxbatch._core.rng import from_key
from jaxbatch._data.dataset import Dataset, count_examples
from jaxbatch._data.subset import select_rows
from jaxbatch._drivers.functions import take_from
from jaxbatch._drivers.loader import Loader
from jaxbatch._placement.layout import PerLocalDevice, layout_of
from jaxbatch._reading.source import Source
from jaxbatch._sources.columns import as_source
from jaxbatch._sources.index import consecutive
from jaxbatch.samplers import Rng, Sampler, Selection, Shape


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
        self.dt, self.train = dt, train
        self.batch_size = checks.integer("batch_size", batch_size)
        self.key = jax.random.PRNGKey(0) if key is None else key
        from_key(self.key)
        self._data = _first_rows(dt)
        self._dataset = Dataset(self._data, "dt", numeric=False)
        self.n = count_examples(self._dataset.size)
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
        self.perms = order[: self.steps_per_epoch * self.batch_size].reshape(-1, self.batch_size)
        self.ns = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> PyTree:
        if self.ns >= self.steps_per_epoch:
            self._next_epoch()
        batch = take_from(self._dataset, jax.device_get(self.perms)[self.ns])
        self.ns += 1
        return batch

    def _next_epoch(self) -> None:
        if self.train:
            self.reset()
        self.ns = 0


def prepare_data(xs: PyTree) -> PyTree:
    """Reshape every leaf to `(jax.local_device_count(), -1, ...)`, and transfer nothing.

    Examples:
        >>> jb.prepare_data(np.ones((16, 3))).shape[0] == jax.local_device_count()
        True
    """
    layout = layout_of(PerLocalDevice())
    for path, leaf in jax.tree.leaves_with_path(xs):
        name = f"xs{jax.tree_util.keystr(path)}"
        layout.check_size(len(as_source(leaf, name)), f"The leaf is {name}.")
    return layout.arrange(xs)


def create_input_iter(
    key: jax.Array | None,
    dataset: PyTree,
    batch_size: int,
    size_device_prefetch: int = 2,
    dtype: Any = None,
    train: bool = True,
) -> Iterator[PyTree]:
    """The batches of `IterateData`, laid out for `pmap` and prefetched onto the local devices.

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
    tables = IterateData(dataset, batch_size, train, key)
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating dtype or None, got {dtype!r}.")

    def load_epoch() -> Loader:
        return Loader(
            None,
            tables._data,
            _Table(tables.n, jax.device_get(tables.perms)),
            sharding=PerLocalDevice(),
            transform=None if dtype is None else _caster(np.dtype(dtype)),
            prefetch=size_device_prefetch,
        )

    def batches(loader: Loader) -> Iterator[PyTree]:
        while True:
            yield from loader
            if train:
                tables.reset()
                loader = load_epoch()

    return batches(load_epoch())


class _Table(Sampler):
    tables = ("table",)

    def __init__(self, num_examples: int, table: np.ndarray) -> None:
        self.num_examples, self.table = num_examples, table
        self.steps_per_epoch, self.shapes = len(table), (Shape(table.shape[1]),)

    def select(self, rng: Rng, steps: Array) -> Selection:
        return Selection(self.table[steps[:, 0] % len(self.table)])


@functools.cache
def _caster(dtype: np.dtype) -> Any:
    def cast(leaf: jax.Array) -> jax.Array:
        return leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return lambda _, example: jax.tree.map(cast, example)


def _first_rows(dt: PyTree) -> PyTree:
    """`dt`, with leaves that are longer than `dt["image"]` cut to its length."""
    if not (isinstance(dt, Mapping) and "image" in dt):
        return dt
    n = count_examples(Dataset(dt["image"], "dt['image']", numeric=False).size)

    def cut(path: Any, leaf: Any) -> Any:
        name = f"dt{jax.tree_util.keystr(path)}"
        source = as_source(leaf, name)
        if len(source) <= n:
            return leaf
        warnings.warn(
            f"{name} has {len(source)} rows, but dt['image'] has {n}. Only the first {n} are used.",
            stacklevel=7,
        )
        if isinstance(leaf, np.ndarray | jax.Array):
            return leaf[:n]
        return select_rows(source, consecutive(0, n), n, may_copy=False)

    return jax.tree.map_with_path(cut, dt, is_leaf=lambda x: isinstance(x, Source))
