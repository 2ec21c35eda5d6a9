"""Storage that is decoded a chunk at a time."""

import abc
import contextlib
import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from jaxbatch._core.buffers import aligned_empty
from jaxbatch._reading.cache import READS_IN_FLIGHT, ChunkCache, LeafCache
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Spans, by_piece, group_rows
from jaxbatch._running.threads import Pending, result_of


class Chunked(Source):
    """An array whose `spec.chunks` are loaded whole. Subclasses say how."""

    is_thread_safe = False
    """Whether several chunks may be loaded at once, which is never so for a user's handle."""

    @abc.abstractmethod
    def load(self, chunk: int, cache: LeafCache) -> Any:
        """A chunk's decoded values, as an array or as something else with `nbytes`."""

    def values(self, decoded: Any, chunk: int, rows: Any) -> np.ndarray:
        """Some rows of a chunk, given as an array or a slice."""
        return decoded[rows]

    @property
    def edges(self) -> np.ndarray:
        assert self.spec.chunks and self.spec.chunks.edges is not None
        return self.spec.chunks.edges

    def read(self, request: Request) -> np.ndarray:
        out = aligned_empty((len(request.rows), *self.spec.row.shape), self.dtype)
        for chunk, decoded, slots, within in self.visit(request):
            out[slots] = self.values(decoded, chunk, within)
        return out

    def visit(self, request: Request) -> Iterator[tuple[int, Any, np.ndarray, np.ndarray]]:
        """Each chunk that the rows touch, its values, which of them lie in it, and where."""
        order, groups, within = _by_chunk(self.edges, np.asarray(request.rows), request.cache)
        served = [(chunk, where.stop - where.start) for chunk, where in groups]
        for (chunk, where), decoded in zip(
            groups, self.decoded(served, request.cache), strict=True
        ):
            yield chunk, decoded, order[where], within[where]

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        pieces = [(chunk, some.tolist()) for chunk, some in by_piece(spans, self.edges)]
        chunks = self.decoded([(i, sum(span[1] for span in some)) for i, some in pieces], cache)

        def copy() -> None:
            for (chunk, some), decoded in zip(pieces, chunks, strict=True):
                for start, count, at in some:
                    out[at : at + count] = self.values(decoded, chunk, slice(start, start + count))

        return [copy]

    def decoded(self, served: Sequence[tuple[int, int]], cache: LeafCache | None) -> Iterator[Any]:
        """The values of each chunk, given how many of its rows are wanted. Loading starts now."""
        if cache is None:
            return self._uncached(served)
        return map(result_of, self.start(served, cache))

    def name_in(self, cache: LeafCache) -> Hashable:
        """Sources of the same name share what `load` gives."""
        return self

    def start(self, served: Sequence[tuple[int, int]], cache: LeafCache) -> list[Future[Any]]:
        futures, name, edges = [], self.name_in(cache), self.edges
        for chunk, count in served:
            size = math.inf if cache.is_shared else int(edges[chunk + 1] - edges[chunk])
            load, here = functools.partial(self.load, chunk, cache), not self.is_thread_safe
            futures.append(cache.start((name, chunk), self, size, count, load, here=here))
        return futures

    def _uncached(self, served: Sequence[tuple[int, int]]) -> Iterator[Any]:
        at_once = READS_IN_FLIGHT if self.is_thread_safe else 1
        with contextlib.closing(ChunkCache()) as cache:
            for first in range(0, len(served), at_once):
                yield from self.decoded(served[first : first + at_once], LeafCache(cache))
                cache.forget()


def _by_chunk(
    edges: np.ndarray, rows: np.ndarray, cache: LeafCache | None
) -> tuple[np.ndarray, list[tuple[int, slice]], np.ndarray]:
    """A table's columns ask this of the same rows in turn, so the cache keeps the last answer."""
    if cache is None:
        return group_rows(rows, edges)
    last = cache.chunks.last_grouping
    if not (last and last[0] is edges and np.array_equal(last[1], rows)):
        last = cache.chunks.last_grouping = edges, rows, group_rows(rows, edges)
    return last[2]
