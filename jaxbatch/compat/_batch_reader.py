"""`BatchReader` reads one batch from a map-style dataset, for the loaders in PyTorch's style.

It is a `Records`, so it shares the core's locks, copies and error messages. `NumpyLoader` and
`BatchSizeVaryingDataLoader` choose the indices, and say how the records become a batch.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree, as_objects
from jaxbatch._reading.collate import read_records, records_in
from jaxbatch._reading.source import Fetched, Request, naming
from jaxbatch._running.turns import turn
from jaxbatch._sources.map_style import MapStyle, UsersDataset, by_position
from jaxbatch._sources.records import Records

MakeBatch: TypeAlias = Callable[[Any, list[Any], bool], PyTree]
"""A function that makes a batch from the records, their indices and the x64 setting."""


class BatchReader(Records):
    """A `Records` without two of its rules, which PyTorch does not have.

    An index may be anything that the dataset takes, such as a key of a dict. And a batch is
    whatever `make_batch` returns, so its leaves need not have one row for each record.
    """

    def __init__(self, dataset: Any, make_batch: MakeBatch) -> None:
        self._make_batch = make_batch
        self._x64 = dtypes.x64_enabled()
        super().__init__(dataset)

    def read_batch(self, indices: Sequence[Any]) -> PyTree:
        """Return the batch of the records at `indices`."""
        request = Request(as_objects(indices), x64=self._x64)
        with naming("dataset"):
            return read_records(self, request)

    @functools.cached_property
    def _records(self) -> MapStyle:
        if isinstance(self.dataset, Mapping):
            # The sampler gives the dict's keys. `by_position` would take its values for columns.
            return UsersDataset(self.dataset)
        return by_position(self.dataset)

    def collate_records(self, items: list[Fetched], request: Request) -> PyTree:
        indices = [item.number for item in items]
        with turn(self.dataset):
            return self._make_batch(records_in(items), indices, request.x64)

    def _batch_arrays(self, request: Request) -> None:
        # `Records` would copy large records into the rows of one array, ready to be stacked. But
        # `make_batch` may do anything with them, so each gets memory of its own.
        return None
