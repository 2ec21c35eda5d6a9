"""The base of sources that are decoded a chunk at a time, such as Parquet's columns and Zarr."""

import abc
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxbatch._core.buffers import aligned_empty
from jaxbatch._files.places import in_threads
from jaxbatch._reading.cache import READS_IN_FLIGHT, LeafCache
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Groups, Spans, group_rows, group_spans
from jaxbatch._running.threads import Pending, result_of


class Chunked(Source):
    """An array whose `spec.chunks` are loaded whole, through the run's cache if it has one.

    A subclass defines `__len__`, `describe` and `load`. Several chunks are loaded at once, unless
    its spec says that it `runs_user_code`.
    """

    @abc.abstractmethod
    def load(self, chunk: int, cache: LeafCache | None) -> Any:
        """Return the decoded values of a chunk, as an array or as something else with `nbytes`."""

    def rows_of(self, decoded: Any, chunk: int, rows: np.ndarray | slice) -> np.ndarray:
        """Return some rows of what `load` gave. They are counted from the start of the chunk."""
        return decoded[rows]

    def cache_name(self, cache: LeafCache) -> Hashable:
        """Return the name of its chunks in the cache. Sources of one name share their chunks."""
        return self

    @property
    def edges(self) -> np.ndarray:
        assert self.spec.chunks and self.spec.chunks.edges is not None
        return self.spec.chunks.edges

    def read(self, request: Request) -> np.ndarray:
        out = aligned_empty((len(request.rows), *self.spec.row.shape), self.dtype)
        for chunk, decoded, slots, rows in self._touched_chunks(request):
            out[slots] = self.rows_of(decoded, chunk, rows)
        return out

    def copy_spans(self, spans: Spans, out: np.ndarray, cache: LeafCache | None) -> Pending:
        groups = [(chunk, own.tolist()) for chunk, own in group_spans(spans, self.edges)]
        wanted = [(chunk, sum(count for _, count, _ in own)) for chunk, own in groups]
        decoded_chunks = self._decoded(wanted, cache)

        def copy() -> None:
            for (chunk, own), decoded in zip(groups, decoded_chunks, strict=True):
                for start, count, at in own:
                    out[at : at + count] = self.rows_of(decoded, chunk, slice(start, start + count))

        return [copy]

    def _touched_chunks(
        self, request: Request
    ) -> Iterator[tuple[int, Any, np.ndarray, np.ndarray]]:
        """Yield each chunk's number, its values, its slots in the batch, and its rows for those."""
        order, groups, within = _group_rows(np.asarray(request.rows), self.edges, request.cache)
        wanted = [(chunk, where.stop - where.start) for chunk, where in groups]
        decoded_chunks = self._decoded(wanted, request.cache)
        for (chunk, where), decoded in zip(groups, decoded_chunks, strict=True):
            yield chunk, decoded, order[where], within[where]

    def _decoded(self, wanted: Sequence[tuple[int, int]], cache: LeafCache | None) -> Iterator[Any]:
        """Return the values of some chunks, each given with how many of its rows are wanted.

        With a cache, all begin to load now, and the iterator waits for each in turn.
        """
        if cache is None:
            chunks = [chunk for chunk, _ in wanted]
            at_once = 1 if self.spec.runs_user_code else READS_IN_FLIGHT
            return load_in_groups(lambda chunk: self.load(chunk, None), chunks, at_once)
        name = self.cache_name(cache)
        edges = self.edges
        in_thread = not self.spec.runs_user_code
        futures = []
        for chunk, count in wanted:
            size = math.inf if cache.is_shared else int(edges[chunk + 1] - edges[chunk])
            load = functools.partial(self.load, chunk, cache)
            futures.append(
                cache.get(
                    (name, chunk), load, source=self, size=size, served=count, in_thread=in_thread
                )
            )
        return map(result_of, futures)


def load_in_groups(
    load: Callable[[int], Any], chunks: Sequence[int], at_once: int = READS_IN_FLIGHT
) -> Iterator[Any]:
    """Yield `load(chunk)` for each chunk. Only `at_once` are loaded, side by side, at a time."""
    for first in range(0, len(chunks), at_once):
        yield from in_threads(load, chunks[first : first + at_once])


def _group_rows(
    rows: np.ndarray, edges: np.ndarray, cache: LeafCache | None
) -> tuple[np.ndarray, Groups, np.ndarray]:
    """Call `group_rows`. A table's columns all ask the same in turn, so the last answer is kept."""
    if cache is None:
        return group_rows(rows, edges)
    scratch = cache.of_run.scratch
    last_rows, last_edges, grouped = scratch.get("grouped rows", (None, None, None))
    if last_edges is not edges or not np.array_equal(last_rows, rows):
        grouped = group_rows(rows, edges)
        scratch["grouped rows"] = (rows, edges, grouped)
    return grouped
