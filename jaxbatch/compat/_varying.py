"""A loader whose batch size grows or shrinks."""

from typing import Any, Self

import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._data.dataset import count_examples
from jaxbatch._reading.stack import as_array, stack
from jaxbatch._sources.map_style import require_map_style
from jaxbatch.compat._reading import AnyBatches
from jaxbatch.samplers._ramp import plateaus_of, ramp_size, steps_before


class BatchSizeVaryingDataLoader:
    """NumPy `(points, labels)` in order, in batches whose size moves linearly.

    One pass covers `T = len(dataset) * epochs` positions. The batch at position `p` has
    `floor(start + (end - start) * p / (T - 1))` examples. The pass ends before the first batch for
    which `p + size >= T`.

    Attributes:
        last_iter: The latest iterator that reads the dataset. It has `position` and
            `last_batch_size`.

    Examples:
        >>> loader = jb.compat.BatchSizeVaryingDataLoader([(0.5, 1)] * 10, 1, 8, epochs=2)
        >>> [len(labels) for _, labels in loader]
        [1, 1, 1, 2, 2, 3, 4]
    """

    def __init__(
        self, dataset: Any, start_batch_size: int, end_batch_size: int, epochs: int
    ) -> None:
        require_map_style(dataset)
        count_examples(len(dataset))
        self.dataset = dataset
        self.start_batch_size = checks.integer("start_batch_size", start_batch_size)
        self.end_batch_size = checks.integer("end_batch_size", end_batch_size)
        self.epochs = checks.integer("epochs", epochs)
        self.last_iter: Pass | None = None

    def __len__(self) -> int:
        return len(self.dry_iter())

    def __iter__(self) -> "Pass":
        self.last_iter = Pass(self, dry=False)
        return self.last_iter

    def dry_iter(self) -> "Pass":
        """Step through the same sizes without reading, and yield `([0], [0])` as arrays."""
        return Pass(self, dry=True)


class Pass:
    def __init__(self, loader: BatchSizeVaryingDataLoader, dry: bool) -> None:
        self._size, self._dry = len(loader.dataset), dry
        self._read = AnyBatches(loader.dataset, _collate_pairs).batch
        self._total = self._size * loader.epochs
        self._ramp = loader.start_batch_size, loader.end_batch_size, self._total
        self.position = 0
        self.last_batch_size: int | None = None

    def __len__(self) -> int:
        return steps_before(plateaus_of(*self._ramp), self._total) - 1

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[np.ndarray, np.ndarray]:
        start, size = self.position, ramp_size(*self._ramp, self.position)
        if start + size >= self._total:
            raise StopIteration
        indices = [] if self._dry else [p % self._size for p in range(start, start + size)]
        batch = (np.array([0]), np.array([0])) if self._dry else self._read(indices)
        self.position, self.last_batch_size = start + size, size
        return batch


def _collate_pairs(records: list[Any], indices: list[int], x64: bool) -> tuple[np.ndarray, ...]:
    for index, record in zip(indices, records, strict=True):
        if not isinstance(record, tuple | list) or len(record) != 2:
            raise TypeError(f"dataset[{index}] must be a (point, label) pair, got {record!r:.80}.")
    return tuple(_column(values, indices, x64) for values in zip(*records, strict=True))


def _column(values: tuple[Any, ...], indices: list[int], x64: bool) -> np.ndarray:
    from_python = all(type(value) in (int, float, list, tuple) for value in values)
    x64 = x64 and not from_python  # Python's floats become float32
    array = stack([as_array(value, "A record", x64) for value in values], indices, x64)
    if from_python and array.dtype == np.float64:
        return dtypes.narrow(array, "A record", x64=False)
    return array
