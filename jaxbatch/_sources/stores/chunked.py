"""Storage that is decoded a chunk at a time, and the cache of a run's decoded chunks."""

import abc
import collections
import contextlib
import contextvars
import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from jaxbatch._core.arrays import aligned_empty
from jaxbatch._running.turns import check_stopped
from jaxbatch._sources.interface.source import Pending, Request, Source, Span
from jaxbatch._sources.interface.spans import by_piece, group_rows

READS_IN_FLIGHT = 16


@dataclasses.dataclass
class _Entry:
    decoded: Future[Any]
    unserved: int
    used_at: int
    nbytes: int = 0


class ChunkCache:
    """Keeps a chunk for as long as its lane may come back to it. Time is counted in rows read.

    A lane comes round every `lanes` rows, and is through with a chunk after `lifetime` rows. So a
    chunk whose rows have all been served goes soon, and any other once it has lain idle that long.
    Beyond `most_bytes`, those that were used longest ago go first. A chunk of a leaf that is kept
    whole never goes.
    """

    def __init__(self, lanes: float = 0, lifetime: float = 0, most_bytes: float = math.inf) -> None:
        self._limits = lanes, lifetime, most_bytes
        self._passing: collections.OrderedDict[Hashable, _Entry] = collections.OrderedDict()
        self._kept: dict[Hashable, _Entry] = {}
        self._lock = threading.Lock()
        self._clock = 0
        self._open: list[int] = []  # when each block that is being read began
        self.last_grouping: Any = None
        self.in_flight = threading.Semaphore(READS_IN_FLIGHT)
        self.columns: dict[Hashable, dict[str, tuple[Any, bool]]] = {}
        """For tables, the columns that this run has read, which are then fetched together."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, self._limits

    def emptied(self) -> "ChunkCache":
        return ChunkCache(*self._limits)

    @contextlib.contextmanager
    def block(self, rows: int) -> Iterator[None]:
        """Around the reading of a block of `rows` rows."""
        with self._lock:
            self._open.append(began := self._clock)
            self._clock += rows
            self._evict(min(self._open))
        try:
            yield
        finally:
            with self._lock:
                self._open.remove(began)

    @contextlib.contextmanager
    def leaf(self, keep: bool) -> Iterator[None]:
        """Serve this thread's reads of one leaf, through whatever views it has."""
        token = _current.set((self, keep))
        try:
            yield
        finally:
            _current.reset(token)

    def claim(self, key: Hashable, size: int, served: int, keep: bool) -> tuple[Future[Any], bool]:
        """A chunk's values, and whether they are the caller's to load."""
        with self._lock:
            entry = self._kept.pop(key, None) or self._passing.pop(key, None)
            is_new = entry is None or (entry.decoded.done() and bool(entry.decoded.exception()))
            if entry is None or is_new:
                entry = _Entry(Future(), size, self._clock)
            entry.unserved, entry.used_at = entry.unserved - served, self._clock
            (self._kept if keep else self._passing)[key] = entry
            return entry.decoded, is_new

    def _evict(self, now: int) -> None:
        lanes, lifetime, room = self._limits
        for key, entry in reversed(list(self._passing.items())):
            if now - entry.used_at <= (lifetime if entry.unserved > 0 else 2 * lanes):
                if not entry.nbytes and entry.decoded.done() and not entry.decoded.exception():
                    entry.nbytes = entry.decoded.result().nbytes
                if (room := room - entry.nbytes) >= 0:
                    continue
            del self._passing[key]


_current = contextvars.ContextVar[tuple[ChunkCache, bool] | None]("cache", default=None)


def is_cached() -> bool:
    return _current.get() is not None


class Chunked(Source):
    """An array whose `spec.chunks` are loaded whole. Subclasses say how."""

    is_thread_safe = False
    """Whether several chunks may be loaded at once, which is never so for a user's handle."""

    @abc.abstractmethod
    def load(self, chunk: int, cache: ChunkCache) -> Any:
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
        for chunk, decoded, slots, within in self.visit(np.asarray(request.rows)):
            out[slots] = self.values(decoded, chunk, within)
        return out

    def visit(self, rows: np.ndarray) -> Iterator[tuple[int, Any, np.ndarray, np.ndarray]]:
        """Each chunk that `rows` touch, its values, which of them lie in it, and where."""
        order, groups, within = _by_chunk(self.edges, rows)
        served = [(chunk, where.stop - where.start) for chunk, where in groups]
        for (chunk, where), decoded in zip(groups, self.decoded(served), strict=True):
            yield chunk, decoded, order[where], within[where]

    def copy_spans(self, spans: Sequence[Span], out: np.ndarray) -> Pending:
        pieces = list(by_piece(spans, self.edges))
        chunks = self.decoded([(chunk, sum(span[1] for span in some)) for chunk, some in pieces])

        def copy() -> None:
            for (chunk, some), decoded in zip(pieces, chunks, strict=True):
                for start, count, at in some:
                    out[at : at + count] = self.values(decoded, chunk, slice(start, start + count))

        return [copy]

    def decoded(self, served: Sequence[tuple[int, int]]) -> Iterator[Any]:
        """The values of each chunk, given how many of its rows are wanted. Loading starts now."""
        if (current := _current.get()) is None:
            return self._uncached(served)
        return (future.result() for future in self.start(served, *current))

    def claim(
        self, chunk: int, served: int, cache: ChunkCache, keep: bool
    ) -> tuple[Future[Any], bool]:
        return cache.claim((self, chunk), self.edges[chunk + 1] - self.edges[chunk], served, keep)

    def start(
        self, served: Sequence[tuple[int, int]], cache: ChunkCache, keep: bool
    ) -> list[Future[Any]]:
        def load_beside(*arguments: Any) -> None:
            try:
                fulfil(*arguments)
            finally:
                cache.in_flight.release()

        futures = []
        for chunk, count in served:
            check_stopped()
            future, is_mine = self.claim(chunk, count, cache, keep)
            futures.append(future)
            if is_mine and self.is_thread_safe:
                cache.in_flight.acquire()
                job = future, self.load, chunk, cache
                threading.Thread(
                    target=load_beside, args=job, name="jaxbatch", daemon=False
                ).start()
            elif is_mine:
                fulfil(future, self.load, chunk, cache)
        return futures

    def _uncached(self, served: Sequence[tuple[int, int]]) -> Iterator[Any]:
        at_once = READS_IN_FLIGHT if self.is_thread_safe else 1
        for first in range(0, len(served), at_once):
            futures = self.start(served[first : first + at_once], ChunkCache(), False)
            yield from (future.result() for future in futures)


def _by_chunk(
    edges: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, list[tuple[int, slice]], np.ndarray]:
    """A table's columns ask this of the same rows in turn, so the cache keeps the last answer."""
    if (current := _current.get()) is None:
        return group_rows(rows, edges)
    cache, _ = current
    if not ((last := cache.last_grouping) and last[0] is edges and np.array_equal(last[1], rows)):
        last = cache.last_grouping = edges, rows, group_rows(rows, edges)
    return last[2]


def fulfil(future: Future[Any], function: Callable[..., Any], *arguments: Any) -> None:
    try:
        future.set_result(function(*arguments))
    except BaseException as error:
        future.set_exception(error)
        if not isinstance(error, Exception):
            raise
