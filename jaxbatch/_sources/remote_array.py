"""A vector in a remote file. Under `Chunks`, each chunk is fetched as one range."""

import functools
import math
from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import bytes_of
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._files.file import File
from jaxbatch._reading.cache import Extents, LeafCache
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Spans, group_by, spans_of
from jaxbatch._reading.spec import RowType, Spec
from jaxbatch._running.threads import Pending, result_of, wait_for


class RemoteArray(Source):
    def __init__(self, file: File, offset: int, size: int, dtype: np.dtype) -> None:
        self._file, self._offset, self._size, self._stored = file, offset, size, dtype

    def __len__(self) -> int:
        return self._size

    def describe(self) -> Spec:
        row = RowType((), dtypes.native(self._stored))
        return Spec(row, "storage", listing=self._file.listing, is_remote=True)

    def read(self, request: Request) -> np.ndarray:
        out = aligned_empty((len(request.rows),), self.dtype)
        wait_for(
            self.copy_spans(spans_of(request.rows, 1, np.arange(len(out))), out, request.cache)
        )
        return out

    def extents(self, spans: Spans) -> Iterator[Extents]:
        starts, counts, _ = spans.T
        yield Extents(self, starts, starts + counts, counts * self._stored.itemsize)

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        if not (cache and (extents := cache.extents.get(self))):
            return self._fetch_spans(spans, out)
        order, groups = group_by(extents.holding(spans[:, 0], spans[:, 0] + spans[:, 1]))
        pending: Pending = []
        for number, where in groups:
            if number < 0:
                pending += self._fetch_spans(spans[order[where]], out)
                continue
            start, stop = int(extents.starts[number]), int(extents.stops[number])
            load = functools.partial(self._load, start, stop)
            # Windows may overlap, so counting the values served cannot tell when it is done.
            chunk = cache.start((self, start, stop), self, math.inf, 0, load)
            pending.append(
                functools.partial(_copy, chunk, spans[order[where]] - [start, 0, 0], out)
            )
        return pending

    def _load(self, start: int, stop: int) -> np.ndarray:
        first, end = (self._offset + row * self._stored.itemsize for row in (start, stop))
        return np.frombuffer(self._file.whole(first, end), self._stored)

    def _fetch_spans(self, spans: Spans, out: np.ndarray) -> Pending:
        ranges = (spans * self._stored.itemsize + [self._offset, 0, 0]).tolist()
        pending = self._file.read(ranges, bytes_of(out))

        def swap_bytes() -> None:
            for _, count, at in spans.tolist():
                out[at : at + count].byteswap(inplace=True)

        return pending if self._stored.isnative else [*pending, swap_bytes]


def _copy(chunk: Future[np.ndarray], spans: Spans, out: np.ndarray) -> None:
    values = result_of(chunk)
    for start, count, at in spans.tolist():
        out[at : at + count] = values[start : start + count]
