"""The decoded chunks that a loader keeps, so that it need not decode one for every batch."""

import collections
import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._reading.spec import Chunking
from jaxbatch._running.machine import available_memory
from jaxbatch._running.threads import ThreadPool, check_stopped, fulfil

READS_IN_FLIGHT = 16
DECODED_BYTES = 2**30
"""How much may be held decoded, where holding more would save little."""


def room_for_whole_leaves(processes: int = 1) -> int:
    """Return how many bytes may stay decoded for a whole epoch, to spare a shuffle rereading them.

    That is a quarter of the memory that is available, shared among the `processes` of a job. One
    machine is taken to run at most eight of those.
    """
    memory = available_memory()
    share = memory // (4 * min(processes, 8))
    return max(share, min(DECODED_BYTES, memory // 2))


@dataclasses.dataclass
class _Entry:
    decoded: Future[Any]
    used_at: int
    unserved: dict[Hashable, float] = dataclasses.field(default_factory=dict)
    """For each source that reads the chunk, how many of its rows have not been asked for yet."""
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
        self.streams: dict[Hashable, Any] = {}
        """For each source of compressed files, how far this reader has decoded them."""
        self.pool = ThreadPool(READS_IN_FLIGHT)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, self._limits

    def forget(self) -> None:
        with self._lock:
            self._passing.clear()
            self._kept.clear()
            self.streams.clear()

    def close(self) -> None:
        """Give up the loads that are under way too. It can still be used afterwards."""
        pool, self.pool = self.pool, ThreadPool(READS_IN_FLIGHT)
        pool.close()
        self.forget()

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

    def claim(
        self, key: Hashable, keep: bool, source: Hashable, size: float, served: int
    ) -> tuple[Future[Any], bool]:
        """A chunk's values, and whether the caller has to load them.

        `source` has `size` rows in the chunk, and wants `served` of them now.
        """
        with self._lock:
            entry = self._kept.pop(key, None) or self._passing.pop(key, None)
            is_new = entry is None or (entry.decoded.done() and bool(entry.decoded.exception()))
            if entry is None or is_new:
                entry = _Entry(Future(), self._clock)
            entry.unserved[source] = entry.unserved.get(source, size) - served
            entry.used_at = self._clock
            (self._kept if keep else self._passing)[key] = entry
            return entry.decoded, is_new

    def _evict(self, now: int) -> None:
        lanes, lifetime, room = self._limits
        for key, entry in reversed(list(self._passing.items())):
            is_served = max(entry.unserved.values()) <= 0
            if now - entry.used_at <= (2 * lanes if is_served else lifetime):
                if not entry.nbytes and entry.decoded.done() and not entry.decoded.exception():
                    entry.nbytes = entry.decoded.result().nbytes
                if (room := room - entry.nbytes) >= 0:
                    continue
            del self._passing[key]


class Extents(NamedTuple):
    """Ranges of a remote store's rows, each of which is fetched as one. They may overlap."""

    store: Hashable
    starts: np.ndarray
    stops: np.ndarray
    nbytes: np.ndarray

    @classmethod
    def merged(cls, some: Sequence["Extents"]) -> "Extents":
        """Those of one store, in order."""
        starts, stops, nbytes = map(np.concatenate, zip(*(x[1:] for x in some), strict=True))
        order = np.lexsort((stops, starts))
        return cls(some[0].store, starts[order], stops[order], nbytes[order])

    def holding(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The range that holds each span of rows whole, or -1."""
        found = np.searchsorted(self.starts, starts, side="right") - 1
        return np.where(stops <= self.stops[found], found, -1)


class LeafCache(NamedTuple):
    """The cache, as one leaf of a dataset uses it."""

    chunks: ChunkCache
    keep: bool = False
    """Whether the leaf's chunks stay for the whole epoch."""
    is_shared: bool = False
    """If so, values are asked for again, and counting them cannot tell when a chunk is done."""
    columns: Mapping[Hashable, frozenset[str]] = {}
    """For each table, the columns to fetch together."""
    is_in_order: bool = False
    """Whether rows are read in rising order, so that a file can be decoded as they come."""
    extents: Mapping[Hashable, Extents] = {}
    """For each remote store that has no chunks of its own, where the sampler's lie."""

    def start(
        self,
        key: Hashable,
        source: Hashable,
        size: float,
        served: int,
        load: Callable[[], Any],
        *,
        here: bool = False,
    ) -> Future[Any]:
        """A chunk's values. If it is not cached, `load` is called: in a thread, unless `here`."""
        check_stopped()
        future, is_mine = self.chunks.claim(key, self.keep, source, size, served)
        if is_mine:
            (fulfil if here else self.chunks.pool.submit_to)(future, load)
        return future


def by_table(chunkings: Iterable[Chunking]) -> dict[Hashable, frozenset[str]]:
    names = collections.defaultdict(set)
    for table, name in (column for chunks in chunkings for column in chunks.columns):
        names[table].add(name)
    return {table: frozenset(each) for table, each in names.items()}
