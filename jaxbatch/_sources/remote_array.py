"""A vector in a file on a server, such as a shard of tokens.

The file has no chunks of its own. But under `Chunks`, the feed asks for the `extents` of the
sampler's chunks, and each of those is then fetched with one request and cached.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import bytes_of
from jaxbatch._files.file import File
from jaxbatch._reading.cache import LeafCache
from jaxbatch._reading.padding import read_spans
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Extents, Spans, group_by, spans_of
from jaxbatch._reading.spec import RowType, Spec
from jaxbatch._running.threads import Pending, result_of


class RemoteArray(Source):
    """The `size` numbers that begin at byte `offset` of a file."""

    def __init__(self, file: File, offset: int, size: int, dtype: np.dtype) -> None:
        self._file = file
        self._offset = offset
        self._size = size
        self._stored_dtype = dtype

    def __len__(self) -> int:
        return self._size

    def describe(self) -> Spec:
        row = RowType((), dtypes.native(self._stored_dtype))
        return Spec(row, "remote", files_checksum=self._file.listing)

    def read(self, request: Request) -> np.ndarray:
        spans = spans_of(request.rows, 1, np.arange(len(request.rows)))
        return read_spans(self, spans, len(spans), request.cache)

    def extents(self, spans: Spans) -> Iterator[Extents]:
        starts, counts, _ = spans.T
        yield Extents(self, starts, starts + counts, counts * self._stored_dtype.itemsize)

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        if cache is None or self not in cache.extents:
            return self._fetch_spans(spans, out)
        extents = cache.extents[self]
        starts, counts, _ = spans.T
        order, groups = group_by(extents.holding(starts, starts + counts))
        pending: Pending = []
        for extent, where in groups:
            own = spans[order[where]]
            if extent < 0:
                pending += self._fetch_spans(own, out)
            else:
                rows = range(int(extents.starts[extent]), int(extents.stops[extent]))
                pending += self._copy_from_extent(rows, own, out, cache)
        return pending

    def _fetch_spans(self, spans: Spans, out: np.ndarray) -> Pending:
        ranges = spans * self._stored_dtype.itemsize
        ranges[:, 0] += self._offset
        pending = self._file.read(ranges.tolist(), bytes_of(out))

        def swap_bytes() -> None:
            for _, count, at in spans.tolist():
                out[at : at + count].byteswap(inplace=True)

        if not self._stored_dtype.isnative:
            pending.append(swap_bytes)
        return pending

    def _copy_from_extent(
        self, rows: range, spans: Spans, out: np.ndarray, cache: LeafCache
    ) -> Pending:
        # Windows may overlap, so counting the values that are served cannot tell when it is done.
        load = functools.partial(self._load, rows)
        future = cache.get((self, rows), load, source=self, size=math.inf, served=0)

        def copy() -> None:
            values = result_of(future)
            for start, count, at in spans.tolist():
                first = start - rows.start
                out[at : at + count] = values[first : first + count]

        return [copy]

    def _load(self, rows: range) -> np.ndarray:
        itemsize = self._stored_dtype.itemsize
        start = self._offset + rows.start * itemsize
        content = self._file.whole(start, start + len(rows) * itemsize)
        return np.frombuffer(content, self._stored_dtype)
