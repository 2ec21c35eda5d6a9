"""Map-style datasets with a collation of their own, read as `Records` are."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree, as_objects
from jaxbatch._reading.snapshot import snapshot
from jaxbatch._reading.source import Request, naming
from jaxbatch._running.turns import turn
from jaxbatch._sources.collate import Slot
from jaxbatch._sources.map_style import by_position
from jaxbatch._sources.records import Records, records_of

Combine: TypeAlias = Callable[[Any, list[Any], bool], PyTree]
"""A function of the records, their indices and the x64 setting. It may return anything."""


class AnyBatches(Records):
    """As in PyTorch, a sampler may give any index that the dataset takes, such as a dict's keys."""

    def __init__(self, dataset: Any, combine: Combine) -> None:
        self._combine, self._x64 = combine, dtypes.x64_enabled()
        super().__init__(dataset)

    @functools.cached_property
    def _records(self) -> Any:
        return self.dataset if isinstance(self.dataset, Mapping) else by_position(self.dataset)

    def collated(self, slots: list[Slot], request: Request) -> PyTree:
        with turn(self.dataset):
            return self._combine(records_of(slots), [x.item.number for x in slots], request.x64)

    def _snapshot(self, record: Any, request: Request) -> Any:
        return snapshot(record)  # `combine` may do anything with the records.

    def batch(self, indices: Sequence[Any]) -> PyTree:
        with naming("dataset"):
            return self.read(Request(as_objects(indices), x64=self._x64))
