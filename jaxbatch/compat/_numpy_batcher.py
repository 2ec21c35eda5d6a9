"""An endless stream over two NumPy arrays."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, ceil_div
from jaxbatch._data.dataset import Dataset, count_examples
from jaxbatch._drivers.functions import take_from


class NumpyBatcher:
    """Batches of NumPy `(x, y)`, for ever. Each epoch keeps its short last batch.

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
        self.X, self.y, self.shuffle = X, y, shuffle
        self.batch_size = checks.integer("batch_size", batch_size)
        arrays = (np.asarray(a) if isinstance(a, list | jax.Array) else a for a in (X, y))
        dataset = Dataset(tuple(arrays), "(X, y)", numeric=False)
        self.num_data = count_examples(dataset.size)
        self.num_batches = ceil_div(self.num_data, self.batch_size)
        self.generator = self._stream(dataset)

    def _stream(self, dataset: Dataset) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        while True:
            order = (np.random.permutation if self.shuffle else np.arange)(self.num_data)
            for start in range(0, self.num_data, self.batch_size):
                yield take_from(dataset, order[start : start + self.batch_size])
