"""Map-style datasets with a collation of their own, read as `Records` are."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree, as_objects
from jaxbatch._reading.collate import read_records, records_in
from jaxbatch._reading.snapshot import snapshot
from jaxbatch._reading.source import Fetched, Request, naming
from jaxbatch._running.turns import turn
from jaxbatch._sources.map_style import MapStyle, UsersDataset, by_position
from jaxbatch._sources.records import Records

Combine: TypeAlias = Callable[[Any, list[Any], bool], PyTree]
"""A function of the records, their indices and the x64 setting. It may return anything."""


class AnyBatches(Records):
    """As in PyTorch, a sampler may give any index that the dataset takes, such as a dict's keys."""

    def __init__(self, dataset: Any, combine: Combine) -> None:
        self._combine = combine
        self._x64 = dtypes.x64_enabled()
        super().__init__(dataset)

    @functools.cached_property
    def _records(self) -> MapStyle:
        if isinstance(self.dataset, Mapping):
            return UsersDataset(self.dataset)
        return by_position(self.dataset)

    def collate_records(self, items: list[Fetched], request: Request) -> PyTree:
        numbers = [item.number for item in items]
        with turn(self.dataset):
            return self._combine(records_in(items), numbers, request.x64)

    def _snapshot(self, record: Any, request: Request) -> Any:
        return snapshot(record)  # `combine` may do anything with the records.

    def batch(self, indices: Sequence[Any]) -> PyTree:
        with naming("dataset"):
            return read_records(self, Request(as_objects(indices), x64=self._x64))
