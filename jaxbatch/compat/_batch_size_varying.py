"""`BatchSizeVaryingDataLoader` gives batches in order, with a size that grows or shrinks.

The sizes are those of the core's `Ramp`, and come from its functions. Unlike that sampler, this
loader pads nothing, and stops at the end of the ramp. A `BatchReader` reads the examples.
"""

from typing import Any, Self

import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._data.dataset import count_examples
from jaxbatch._reading.stack import as_array, stack
from jaxbatch._sources.map_style import require_map_style
from jaxbatch.compat._batch_reader import BatchReader
from jaxbatch.samplers._ramp import plateaus_of, ramp_size, steps_before


class BatchSizeVaryingDataLoader:
    """Gives NumPy `(points, labels)` in order, in batches whose size moves linearly.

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
        count_examples(len(dataset))  # This refuses an empty dataset.
        self.dataset = dataset
        self.start_batch_size = checks.integer("start_batch_size", start_batch_size)
        self.end_batch_size = checks.integer("end_batch_size", end_batch_size)
        self.epochs = checks.integer("epochs", epochs)
        self.last_iter: VaryingIterator | None = None

    def __len__(self) -> int:
        return len(self.dry_iter())

    def __iter__(self) -> "VaryingIterator":
        self.last_iter = VaryingIterator(self, is_dry=False)
        return self.last_iter

    def dry_iter(self) -> "VaryingIterator":
        """Step through the same sizes without reading, and yield `([0], [0])` as arrays."""
        return VaryingIterator(self, is_dry=True)


class VaryingIterator:
    """One pass of a `BatchSizeVaryingDataLoader`. A dry one never reads the dataset.

    Attributes:
        position: The number of examples in the batches so far.
        last_batch_size: The size of the latest batch, or `None` before the first.
    """

    def __init__(self, loader: BatchSizeVaryingDataLoader, is_dry: bool) -> None:
        self._is_dry = is_dry
        self._num_examples = len(loader.dataset)
        self._reader = BatchReader(loader.dataset, _collate_pairs)
        self._start_size = loader.start_batch_size
        self._end_size = loader.end_batch_size
        self._num_positions = self._num_examples * loader.epochs
        self.position = 0
        self.last_batch_size: int | None = None

    def __len__(self) -> int:
        plateaus = plateaus_of(self._start_size, self._end_size, self._num_positions)
        # The last batch that begins within the pass also reaches its end, and so is left out.
        return steps_before(plateaus, self._num_positions) - 1

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[np.ndarray, np.ndarray]:
        size = ramp_size(self._start_size, self._end_size, self._num_positions, self.position)
        next_position = self.position + size
        if next_position >= self._num_positions:
            raise StopIteration

        if self._is_dry:
            batch = (np.array([0]), np.array([0]))
        else:
            positions = range(self.position, next_position)
            indices = [position % self._num_examples for position in positions]
            batch = self._reader.read_batch(indices)
        self.position = next_position
        self.last_batch_size = size
        return batch


def _collate_pairs(
    records: list[Any], indices: list[int], x64: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return an array of the records' points, and one of their labels."""
    for index, record in zip(indices, records, strict=True):
        is_pair = isinstance(record, tuple | list) and len(record) == 2
        if not is_pair:
            raise TypeError(f"dataset[{index}] must be a (point, label) pair, got {record!r:.80}.")
    points = [point for point, _ in records]
    labels = [label for _, label in records]
    return _stack_field(points, indices, x64), _stack_field(labels, indices, x64)


def _stack_field(values: list[Any], indices: list[int], x64: bool) -> np.ndarray:
    """Return the points or the labels as one array.

    Python's floats become float32, as they do in `torch.tensor`, even if x64 is enabled. Arrays
    keep their own dtype.
    """
    are_python_values = all(type(value) in (int, float, list, tuple) for value in values)
    if are_python_values:
        x64 = False
    arrays = [as_array(value, "A record", x64) for value in values]
    stacked = stack(arrays, indices, x64)
    if are_python_values and stacked.dtype == np.float64:
        return dtypes.narrow(stacked, "A record", x64=False)
    return stacked
