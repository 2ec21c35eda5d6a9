"""The decoded chunks that a run keeps, so that it need not decode a chunk for every batch.

A run has one `ChunkCache`. Each leaf gets a `LeafCache` of it in its requests, and asks that for
its chunks. `_feed/caching.py` decides which leaves a loader caches, and for how long.
"""

import collections
import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from jaxbatch._reading.spans import Extents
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


class Eviction(NamedTuple):
    """When a chunk leaves the cache. Time is counted in the rows that have been read.

    `Chunks` reads several chunks side by side, one in each *lane*. A lane has its next row every
    `lanes` rows, and is through with a chunk after `lifetime` rows. So a chunk whose rows have all
    been served goes soon, and any other goes once it has lain idle for `lifetime`. Beyond
    `most_bytes`, the chunks that were used longest ago go first.

    By default a chunk stays only until a block is read that does not use it.
    """

    lanes: float = 0
    lifetime: float = 0
    most_bytes: float = math.inf


@dataclasses.dataclass
class _Entry:
    decoded: Future[Any]
    used_at: int = 0
    unserved: dict[Hashable, float] = dataclasses.field(default_factory=dict)
    """For each source that reads the chunk, how many of its rows have not been asked for yet."""
    nbytes: int = 0

    def has_failed(self) -> bool:
        return self.decoded.done() and self.decoded.exception() is not None


class ChunkCache:
    """The chunks of the leaves of one dataset. Several threads may use it at once.

    Args:
        leaves: The chunks of each leaf that is cached, by the leaf's position in the dataset.
        kept_whole: The leaves whose chunks are never evicted.
        eviction: When the chunks of the other leaves are.
        is_in_order: Whether rows are read in rising order.
        extents: For each leaf, the ranges of its remote sources that count as their chunks.
    """

    def __init__(
        self,
        leaves: Mapping[int, Chunking],
        kept_whole: Collection[int] = (),
        eviction: Eviction | None = None,
        is_in_order: bool = False,
        extents: Mapping[int, Mapping[Hashable, Extents]] | None = None,
    ) -> None:
        self.leaves = leaves
        self.is_in_order = is_in_order
        self.scratch: dict[Hashable, Any] = {}
        """Sources may keep other things here between reads, such as an open stream."""
        self._kept_whole = kept_whole
        self._eviction = eviction or Eviction()
        self._extents = extents or {}
        # Columns that are fetched together are also evicted together, so the two kinds stay apart.
        self._kept_columns = _columns_by_table(leaves[i] for i in kept_whole)
        self._passing_columns = _columns_by_table(leaves[i] for i in leaves if i not in kept_whole)

        self._lock = threading.Lock()
        self._kept: dict[Hashable, _Entry] = {}
        self._passing: dict[Hashable, _Entry] = {}  # The one that was used last comes last.
        self._clock = 0
        self._blocks_began_at: list[int] = []
        self._pool = ThreadPool(READS_IN_FLIGHT)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process gets an empty cache with the same rules."""
        rules = (self.leaves, self._kept_whole, self._eviction, self.is_in_order, self._extents)
        return ChunkCache, rules

    def for_leaf(self, leaf: int) -> "LeafCache | None":
        """Return what a leaf's requests carry, which is `None` if it is not cached."""
        if leaf not in self.leaves:
            return None
        is_kept_whole = leaf in self._kept_whole
        columns = self._kept_columns if is_kept_whole else self._passing_columns
        is_shared = self.leaves[leaf].is_shared
        return LeafCache(self, is_kept_whole, is_shared, columns, self._extents.get(leaf, {}))

    @contextlib.contextmanager
    def reading_block(self, rows: int) -> Iterator[None]:
        """Surround the reading of a block of `rows` rows. This is how time passes for the cache."""
        with self._lock:
            began_at = self._clock
            self._blocks_began_at.append(began_at)
            self._clock += rows
            # An earlier block that another thread is still reading may yet need its chunks.
            self._evict(now=min(self._blocks_began_at))
        try:
            yield
        finally:
            with self._lock:
                self._blocks_began_at.remove(began_at)

    def forget(self) -> None:
        """Drop all the chunks."""
        with self._lock:
            self._passing.clear()
            self._kept.clear()
            self.scratch.clear()

    def close(self) -> None:
        """Drop all the chunks, and give up the loads under way. The cache can be used again."""
        pool = self._pool
        self._pool = ThreadPool(READS_IN_FLIGHT)
        pool.close()
        self.forget()

    def _claim(
        self, key: Hashable, is_kept: bool, source: Hashable, size: float, served: int
    ) -> tuple[Future[Any], bool]:
        """Note a use of a chunk. Return its values, and whether the caller has to load them."""
        with self._lock:
            entry = self._kept.pop(key, None) or self._passing.pop(key, None)
            must_load = False
            if entry is None or entry.has_failed():
                entry = _Entry(Future())
                must_load = True
            entry.unserved[source] = entry.unserved.get(source, size) - served
            entry.used_at = self._clock
            if is_kept:
                self._kept[key] = entry
            else:
                self._passing[key] = entry
            return entry.decoded, must_load

    def _evict(self, now: int) -> None:
        lanes, lifetime, room = self._eviction
        for key, entry in reversed(list(self._passing.items())):
            is_served = max(entry.unserved.values()) <= 0
            longest_idle = 2 * lanes if is_served else lifetime
            if now - entry.used_at > longest_idle:
                del self._passing[key]
                continue
            if not entry.nbytes and entry.decoded.done() and not entry.has_failed():
                entry.nbytes = entry.decoded.result().nbytes
            room -= entry.nbytes
            if room < 0:
                del self._passing[key]


class LeafCache(NamedTuple):
    """The cache of a run, as one leaf uses it."""

    of_run: ChunkCache
    is_kept_whole: bool
    is_shared: bool
    """Whether values are asked for again, so that no count can tell when a chunk is done."""
    columns: Mapping[Hashable, frozenset[str]]
    """For each table, the columns to fetch together."""
    extents: Mapping[Hashable, Extents]
    """For each remote source that has no chunks of its own, the ranges to fetch in their place."""

    def get(
        self,
        key: Hashable,
        load: Callable[[], Any],
        *,
        source: Hashable,
        size: float,
        served: int,
        in_thread: bool = True,
    ) -> Future[Any]:
        """Return the values of a chunk, and start loading them if they are not cached.

        Args:
            key: The name of the chunk. Sources that use the same name share the values.
            load: Returns the values, as something with `nbytes`.
            source: The source that asks.
            size: How many rows that source has in the chunk. Infinity means that nobody can tell.
            served: How many of those it wants now.
            in_thread: Whether another thread may call `load`.
        """
        check_stopped()
        future, must_load = self.of_run._claim(key, self.is_kept_whole, source, size, served)
        if must_load and in_thread:
            self.of_run._pool.submit_to(future, load)
        elif must_load:
            fulfil(future, load)
        return future


def _columns_by_table(chunkings: Iterable[Chunking]) -> dict[Hashable, frozenset[str]]:
    names = collections.defaultdict(set)
    for chunks in chunkings:
        for table, name in chunks.columns:
            names[table].add(name)
    return {table: frozenset(columns) for table, columns in names.items()}
