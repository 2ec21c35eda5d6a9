"""`NumpyBatcher` is an endless stream over two NumPy arrays.

`np.random.seed` has to reproduce its order, so it shuffles with NumPy's global generator, and not
with one of our samplers. The core's `take_from` reads the rows.
"""

from collections.abc import Iterator

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, ceil_div
from jaxbatch._data.dataset import Dataset
from jaxbatch._drivers.functions import take_from


class NumpyBatcher:
    """Gives batches of NumPy `(x, y)`, for ever. Each epoch keeps its short last batch.

    With `shuffle`, each epoch's order is `np.random.permutation(num_data)`.

    Attributes:
        num_data: The number of examples.
        num_batches: The number of batches in an epoch.
        generator: The stream.

    Examples:
        >>> next(jb.compat.NumpyBatcher(np.arange(5), np.arange(5) % 2, 3).generator)
        (array([0, 1, 2]), array([0, 1, 0]))
    """

    def __init__(self, X: Array, y: Array, batch_size: int, shuffle: bool = False) -> None:
        self.X = X
        self.y = y
        self.shuffle = shuffle
        self.batch_size = checks.integer("batch_size", batch_size)
        dataset = Dataset((_on_host(X), _on_host(y)), "(X, y)", numeric=False)
        self.num_data = dataset.count()
        self.num_batches = ceil_div(self.num_data, self.batch_size)
        self.generator = self._endless_batches(dataset)

    def _endless_batches(self, dataset: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        while True:
            if self.shuffle:
                order = np.random.permutation(self.num_data)
            else:
                order = np.arange(self.num_data)
            for start in range(0, self.num_data, self.batch_size):
                rows = order[start : start + self.batch_size]
                yield take_from(dataset, rows)


def _on_host(array: Array) -> np.ndarray:
    """Return `array` in a form whose batches are NumPy arrays.

    A JAX array would give JAX batches, and `Dataset` would take a list for a pytree of many leaves.
    Anything else is left as it is, since it may be a large array on disk.
    """
    if isinstance(array, list | jax.Array):
        return np.asarray(array)
    return array
