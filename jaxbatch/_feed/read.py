"""The second phase: from row numbers to host arrays. It starts no backend, and can be pickled."""

import contextlib
import copy
import functools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import Array, PyTree, short_name
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._core.rng import MAP, Rng, bits
from jaxbatch._data.dataset import Dataset
from jaxbatch._feed.block import Block
from jaxbatch._reading.cache import DECODED_BYTES, ChunkCache
from jaxbatch._reading.source import Request, Source, naming, read_shaped
from jaxbatch._reading.spans import Spans, spans_of
from jaxbatch._reading.spec import Chunking
from jaxbatch._running.threads import ThreadPool, wait_for
from jaxbatch._running.timing import Stopwatch

Slots: TypeAlias = slice | np.ndarray
"""The places in a batch that this process reads."""


class Helpers(NamedTuple):
    """Threads that share the copying of a block. `threads` includes the one that asks them."""

    pool: ThreadPool
    threads: int


class Reader:
    """Reads the leaves of a dataset that are not on a device. A leaf is known by its position.

    `on_host` has the leaves that will stay on the host, and says whether all their fields will.
    Those keep their dtypes. Of the leaves in `unshared`, every process reads the whole batch.
    """

    def __init__(
        self,
        dataset: Dataset,
        key: Rng | None = None,
        on_host: Mapping[int, bool] | None = None,
        unshared: Collection[int] = (),
    ) -> None:
        self.sources: dict[int, Source] = {}
        for i, source in enumerate(dataset.sources):
            if source.spec.place != "device":
                self.sources[i] = source
        self.names = dataset.names
        self.short_names = [short_name(path) or "data" for path in dataset.paths]
        self.unshared = frozenset(unshared)
        self.stopwatch = Stopwatch()
        self.cache: ChunkCache | None = None
        self._on_host = on_host or {}
        self._rngs: dict[int, Rng] = {}
        for i, source in self.sources.items():
            if key and key.keyed and source.spec.needs_keys:
                # It follows the leaf's path and not its place, so adding a leaf changes no draws.
                self._rngs[i] = key.fold(MAP).fold(zlib.crc32(self.names[i].encode()))
        self._tables: dict[int, Chunking] = {}
        for i, source in self.sources.items():
            if source.spec.chunks and source.spec.chunks.columns:
                self._tables[i] = source.spec.chunks.with_all_columns()

    def only(self, leaves: Collection[int]) -> "Reader":
        """Return a reader of some of the leaves, with the same stopwatch, and cache if any."""
        reader = copy.copy(self)
        reader.sources = {i: source for i, source in self.sources.items() if i in leaves}
        if self.cache and self.cache.leaves.keys().isdisjoint(leaves):
            reader.cache = None
        return reader

    def read(
        self, block: Block, slots: Slots, helpers: Helpers | None = None, *, narrows: bool = True
    ) -> dict[int, PyTree]:
        """Return the values in a block's `slots`. With `narrows`, they have a device's dtypes."""
        with self.counting(block), self.requests(block, slots, self.sources) as requests:
            leaves = self._copy_in_threads(requests, helpers) if helpers else {}
            for i, request in requests.items():
                if i not in leaves:
                    leaves[i] = self.read_leaf(i, request, narrows)
        return leaves

    @contextlib.contextmanager
    def requests(
        self, block: Block, slots: Slots, leaves: Iterable[int]
    ) -> Iterator[dict[int, Request]]:
        """Give the requests for some leaves.

        Columns of a table that the run does not cache share a cache for this one block, if that
        fits in memory. So they open each row group only once.
        """
        requests = {i: self.request(i, block, slots) for i in leaves}
        columns = {}
        opened_bytes = 0
        for i, chunks in self._tables.items():
            if i in requests and not requests[i].cache:
                columns[i] = chunks
                opened_bytes += min(chunks.total_bytes, chunks.chunk_bytes * requests[i].rows.size)
        if not columns or opened_bytes > DECODED_BYTES:
            yield requests
            return
        with contextlib.closing(ChunkCache(columns)) as cache:
            for i in columns:
                requests[i] = requests[i]._replace(cache=cache.for_leaf(i))
            yield requests

    def request(self, leaf: int, block: Block, slots: Slots) -> Request:
        if leaf in self.unshared:
            slots = slice(None)
        rows = np.asarray(block.rows)
        if rows.ndim:
            rows = rows[..., slots]
        keys = self._keys(block, slots, leaf)
        cache = self.cache.for_leaf(leaf) if self.cache else None
        x64 = self._on_host.get(leaf, False) or dtypes.x64_enabled()
        return Request(rows, keys, block.lengths(leaf), cache, x64, leaf in self._on_host)

    def read_leaf(self, leaf: int, request: Request, narrows: bool = True) -> PyTree:
        with self.reading(leaf):
            values = read_shaped(self.sources[leaf], request)
            return self.narrowed(leaf, values, request) if narrows else values

    @contextlib.contextmanager
    def reading(self, leaf: int) -> Iterator[None]:
        """Count the time for a leaf, and put its name in errors."""
        with naming(self.names[leaf]), self.stopwatch.timing(self.short_names[leaf]):
            yield

    def narrowed(self, leaf: int, values: PyTree, request: Request) -> PyTree:
        """Return a leaf's values in the dtypes for where they are going."""
        if request.stays_on_host:
            return values
        return narrow(values, self.names[leaf], request.x64, request.rows)

    def counting(self, block: Block) -> contextlib.AbstractContextManager[None]:
        """Tell the cache that a block is being read, which is how time passes for it."""
        if self.cache:
            return self.cache.reading_block(block.rows.size)
        return contextlib.nullcontext()

    def forget_chunks(self) -> None:
        if self.cache:
            self.cache.forget()

    @functools.cached_property
    def copying_costs(self) -> dict[int, int]:
        """The leaves that are only copied, with the bytes that a row costs to copy."""
        costs = {}
        for i, source in self.sources.items():
            if _is_only_copied(source):
                # However small a row is, it costs a line of the CPU's cache.
                costs[i] = max(source.spec.row_bytes, 64)
        return costs

    def _copy_in_threads(self, requests: dict[int, Request], helpers: Helpers) -> dict[int, PyTree]:
        """Read the leaves that are only copied. A task is a whole leaf, or rows of a large one."""
        costs = self.copying_costs
        share = sum(costs.values()) / helpers.threads
        leaves: dict[int, PyTree] = {}
        divided: dict[int, np.ndarray] = {}
        tasks: list[Callable[[], None]] = []

        def read_whole(leaf: int) -> None:
            leaves[leaf] = self.read_leaf(leaf, requests[leaf])

        def copy_rows(leaf: int, spans: Spans) -> None:
            with self.reading(leaf):
                wait_for(self.sources[leaf].copy_spans(spans, divided[leaf], None))

        for i, cost in costs.items():
            source = self.sources[i]
            rows = requests[i].rows.ravel()
            pieces = min(round(cost / share), len(rows))
            if pieces < 2 or not _can_divide(source):
                tasks.append(functools.partial(read_whole, i))
                continue
            divided[i] = aligned_empty((len(rows), *source.spec.row.shape), source.dtype)
            for spans in np.array_split(spans_of(rows, 1, np.arange(len(rows))), pieces):
                tasks.append(functools.partial(copy_rows, i, spans))
        helpers.pool.run_together(tasks, min(helpers.threads, len(tasks)))

        for i, flat in divided.items():
            values = flat.reshape(requests[i].rows.shape + flat.shape[1:])
            leaves[i] = self.narrowed(i, values, requests[i])
        return leaves

    def _keys(self, block: Block, slots: Slots, leaf: int) -> np.ndarray | None:
        if leaf not in self._rngs or block.steps is None:
            return None
        steps = np.asarray(block.steps)
        slot_numbers = np.arange(block.shape.size)[slots]
        rng = self._rngs[leaf].fold(steps[..., None]).fold(slot_numbers)
        return np.stack(bits(rng), axis=-1)


def narrow(values: PyTree, name: str, x64: bool, rows: Array | None = None) -> PyTree:
    """Return a pytree in the dtypes that a device gives it, or raise if values would change."""
    if isinstance(values, np.ndarray):
        return dtypes.narrow(values, name, x64, rows)
    return jax.tree.map_with_path(
        lambda path, x: dtypes.narrow(x, name + jax.tree_util.keystr(path), x64, rows), values
    )


def _is_only_copied(source: Source) -> bool:
    """Return whether reading it is copying from memory or a disk, which needs no GIL."""
    spec = source.spec
    if not spec.is_typed or spec.chunks or spec.runs_user_code or spec.place == "remote":
        return False
    return not any(row.dtype.hasobject for row in jax.tree.leaves(spec.row))


def _can_divide(source: Source) -> bool:
    """Small rows of a file stay together, since one read can then fetch several neighbours."""
    spec = source.spec
    return spec.is_array and (spec.place == "memory" or spec.row_bytes >= 4096)
