"""The interface of sources whose rows are records: they are fetched, and then combined."""

import abc
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree
from jaxbatch._reading.batch_arrays import BatchArrays
from jaxbatch._reading.source import Request, Source


class Fetched(NamedTuple):
    """One record, with its index in its own dataset. With `errors="mask"` it may be an error."""

    number: Any
    record: Any
    error: Exception | None = None
    whole: Any = None
    """What `__getitems__` gave for all its dataset's rows, if that was a batch and not records."""
    is_mapped: bool = False
    """Whether `map` has been applied already."""
    part: tuple[int, ...] = ()
    """The part that it came from, in each view from the outermost in."""


class RecordSource(Source):
    """The user's code makes its batches, one at a time, so their shapes are not known ahead."""

    @abc.abstractmethod
    def fetch(self, request: Request) -> list[Fetched]:
        """Each row's record, as it is stored."""

    @abc.abstractmethod
    def combine(self, fetched: list[Fetched], request: Request) -> PyTree:
        """The batch of the records that were fetched for `request`."""

    @abc.abstractmethod
    def fetch_runs_user_code(self) -> bool:
        """If so, fetching may be the slow part, whatever chunks it reads besides."""

    def is_in_memory(self) -> bool:
        return False

    def read(self, request: Request) -> PyTree:
        request = request._replace(batch_arrays=BatchArrays(len(request.rows)))
        return self.combine(self.fetch(request), request)

    def read_shaped(self, request: Request) -> PyTree:
        if math.prod(request.rows.shape[:-1]) <= 1:
            return super().read_shaped(request)
        batches = [self.read_shaped(request.only(i)) for i in range(len(request.rows))]
        return jax.tree.map(lambda *xs: np.stack(xs), *batches)

    def __getitem__(self, index: Any) -> PyTree:
        if self.spec.is_verbatim and hasattr(index, "__index__") and not np.ndim(index):
            row = range(len(self))[index]
            return self.examples(Request(np.array([row]), x64=dtypes.x64_enabled()))[0]
        return super().__getitem__(index)

    def examples(self, request: Request) -> list[Any]:
        return [self.read_shaped(request.only((i, ...))) for i in range(len(request.rows))]
