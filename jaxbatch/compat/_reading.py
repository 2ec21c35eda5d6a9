"""Map-style datasets with collation of their own, read through the shared phase."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from jaxbatch._core.arrays import PyTree, as_objects
from jaxbatch._data.dataset import Dataset
from jaxbatch._pipeline.block import Block
from jaxbatch._pipeline.read import Reader
from jaxbatch._running.turns import turn
from jaxbatch._sources.records.batch import Fetched
from jaxbatch._sources.records.map_style import by_position
from jaxbatch._sources.records.records import Records, records_of
from jaxbatch.samplers import Shape

Combine: TypeAlias = Callable[[Any, list[Any]], PyTree]
"""A function of the records and their indices. It may return anything."""


class _Unchecked(Records):
    """As in PyTorch, a sampler may give any index that the dataset takes, such as a dict's keys."""

    def __init__(self, dataset: Any, combine: Combine) -> None:
        self._combine = combine
        super().__init__(dataset)

    @functools.cached_property
    def _records(self) -> Any:
        return self.dataset if isinstance(self.dataset, Mapping) else by_position(self.dataset)

    def combine(self, fetched: list[Fetched], lengths: Mapping[str, int]) -> PyTree:
        with turn(self.dataset):
            return self._combine(records_of(fetched), [item.number for item in fetched])


def reading(dataset: Any, combine: Combine) -> Callable[[Sequence[Any]], PyTree]:
    """A function from indices to their batch, which can be pickled."""
    return functools.partial(_read, Reader(Dataset(_Unchecked(dataset, combine), "dataset")))


def _read(reader: Reader, indices: Sequence[Any]) -> PyTree:
    rows = as_objects(indices)
    return reader.read(Block(Shape(len(rows)), None, rows, None)).leaves[0]
