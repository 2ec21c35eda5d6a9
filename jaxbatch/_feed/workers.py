"""Reading in worker processes. The leaves that are arrays in memory are read here, beside them.

Usually one worker reads a whole block. Data in chunks is different, since each chunk should be
decoded and kept by only one worker, its *owner*. Such a block is read in two rounds. First each
owner fetches the rows of its chunks. Then one worker collates those, so that a batch is still
collated once, and reads the other leaves. Rows of a known type skip that: owners return arrays.
"""

import collections
import functools
import pickle
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree, locate
from jaxbatch._core.buffers import aligned_empty
from jaxbatch._core.extras import require
from jaxbatch._feed.block import Block
from jaxbatch._feed.read import Reader, Slots
from jaxbatch._reading.collate import collate_fetched
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spec import Chunking
from jaxbatch._running.pickling import pickled
from jaxbatch._running.processes import ProcessPool

Places: TypeAlias = dict[int, np.ndarray]
"""For each leaf, some places among its rows in a block."""


class _Part(NamedTuple):
    """The rows of one leaf that one owner has read."""

    places: np.ndarray
    values: Any


Share: TypeAlias = dict[int, _Part]
"""All that one owner has read, by leaf."""


class WorkerProcesses:
    """Reads what a `Reader` does, with the leaves in `stored` read by `count` processes."""

    def __init__(self, reader: Reader, stored: Collection[int], count: int) -> None:
        self._pool = ProcessPool(count)
        self._here = reader.only(reader.sources.keys() - stored)
        self._there = reader.only(stored)
        self._in_worker = _InWorker(self._there)
        pickled(self._in_worker)  # What cannot be sent is refused now, and not at the first batch.

        self._chunks = reader.cache.leaves if reader.cache else {}
        # Rows of a known type can be put in their places at once, and need no second round.
        self._assembled_here = [i for i in self._chunks if reader.sources[i].spec.is_typed]
        self._has_owners = bool(self._chunks) and count > 1

    def start(self) -> None:
        """Give the workers the data as it is now. It is called when a loop begins."""
        self._pool.start(self._in_worker)

    def read(self, block: Block, slots: Slots) -> dict[int, PyTree]:
        # A profiler's trace cannot look inside the workers.
        with self._here.stopwatch.shown("in a worker process"):
            leaves = self._read_from_owners(block, slots) or self._call("read", block, slots)
        return leaves | self._here.read(block, slots)

    def forget_chunks(self) -> None:
        self._pool.tell_all("forget_chunks")

    def close(self) -> None:
        self._pool.close()

    def _read_from_owners(self, block: Block, slots: Slots) -> dict[int, PyTree] | None:
        """Read a block in two rounds, or return `None` if one worker had better read it all."""
        places = self._places_by_owner(block, slots) if self._has_owners else None
        if not places:
            return None
        has_other_work = any(chunks.has_user_dataset for chunks in self._chunks.values())
        if has_other_work and 2 * len(places) <= self._pool.count:
            return None  # Most workers would stand idle.

        waits = []
        for owner, own in places.items():
            waits.append(self._pool.submit(owner, "timed", "fetch", block, slots, own))
        shares = [self._counted(*wait()) for wait in waits]
        if any(share is None for share in shares):
            self._has_owners = False  # These records cannot leave their process.
            return None

        leaves = {}
        for i in self._assembled_here:
            parts = [share.pop(i) for share in shares if i in share]
            assemble = functools.partial(_assemble, len(block), [part.places for part in parts])
            leaves[i] = jax.tree.map(assemble, *(part.values for part in parts))
        if len(leaves) < len(self._there.sources):
            leaves |= self._call("finish", block, slots, shares, self._assembled_here)
        return leaves

    def _places_by_owner(self, block: Block, slots: Slots) -> dict[int, Places] | None:
        places: dict[int, Places] = collections.defaultdict(dict)
        unshared = self._there.unshared & self._chunks.keys()
        groups = [(unshared, block.rows), (self._chunks.keys() - unshared, block.rows[:, slots])]
        for leaves, rows in groups:
            if not leaves:
                continue
            owners = self._owners(rows.ravel())
            if owners is None:
                return None
            for owner in np.unique(owners).tolist():
                places[owner] |= dict.fromkeys(sorted(leaves), np.flatnonzero(owners == owner))
        return places

    def _owners(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the worker for each row, which goes by the chunks of the largest leaf."""
        largest = max(self._chunks, key=lambda i: self._chunks[i].total_bytes)
        chunks: Chunking | None = self._chunks[largest]
        if chunks and chunks.edges is None:  # A view has mixed the chunks, so look behind it.
            source, resolved = self._there.sources[largest].resolve(rows)
            chunks = source.spec.chunks
            rows = np.asarray(resolved)
        if not chunks or chunks.edges is None:
            return None
        together = 1
        if chunks.is_shared:
            # Rows that reach into the next chunk should mostly find it with the same worker.
            together = len(chunks.edges) // (2 * self._pool.count) + 1
        return locate(chunks.edges, rows) // together % self._pool.count

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._counted(*self._pool.call("timed", method, *arguments))

    def _counted(self, result: Any, seconds: dict[str, float]) -> Any:
        self._here.stopwatch.add(seconds)
        return result


class _InWorker:
    """The object that each worker process holds."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def named_parts(self) -> list[tuple[str, Source]]:
        return [(self._reader.names[i], source) for i, source in self._reader.sources.items()]

    def forget_chunks(self) -> None:
        self._reader.forget_chunks()

    def timed(self, method: str, *arguments: Any) -> tuple[Any, dict[str, float]]:
        """Return the result of one of the methods below, and how long it read each leaf."""
        self._reader.stopwatch.reset()
        result = getattr(self, method)(*arguments)
        return result, self._reader.stopwatch.reset()

    def read(self, block: Block, slots: Slots) -> dict[int, PyTree]:
        return self._reader.read(block, slots)

    def fetch(self, block: Block, slots: Slots, places: Places) -> Share | None:
        """Do the first round. Records are pickled here, so that the parent only passes them on."""
        reader = self._reader
        dumps = require("cloudpickle", "processes=True", "processes").dumps
        share = {}
        with reader.counting(block):
            for i, own in places.items():
                source = reader.sources[i]
                request = reader.request(i, block, slots).flat().only(own)
                if source.spec.is_typed:
                    share[i] = _Part(own, reader.read_leaf(i, request))
                    continue
                with reader.reading(i):
                    fetched = source.fetch(request)
                try:
                    share[i] = _Part(own, dumps(fetched))
                except Exception:
                    return None
        return share

    def finish(
        self, block: Block, slots: Slots, shares: list[Share], done: list[int]
    ) -> dict[int, PyTree]:
        """Do the second round, for all the leaves that are not `done`."""
        reader = self._reader
        leaves = {}
        with reader.requests(block, slots, sorted(reader.sources.keys() - done)) as requests:
            for i, request in requests.items():
                parts = [share[i] for share in shares if i in share]
                if parts:
                    leaves[i] = self._collate(i, parts, request)
                else:
                    leaves[i] = reader.read_leaf(i, request)
        return leaves

    def _collate(self, leaf: int, parts: list[_Part], request: Request) -> PyTree:
        fetched = [item for part in parts for item in pickle.loads(part.values)]
        order = np.argsort(np.concatenate([part.places for part in parts]))
        items = [fetched[i] for i in order.tolist()]
        with self._reader.reading(leaf):
            batch = collate_fetched(self._reader.sources[leaf], items, request.flat())
        block = jax.tree.map(lambda array: array[None], batch)  # Such a block is always one step.
        return self._reader.narrowed(leaf, block, request)


def _assemble(steps: int, places: Sequence[np.ndarray], *parts: np.ndarray) -> np.ndarray:
    """Put the owners' rows of one array in their places."""
    rows = sum(map(len, places))
    row_shape = parts[0].shape[1:]
    out = aligned_empty((rows, *row_shape), parts[0].dtype)
    for own, part in zip(places, parts, strict=True):
        out[own] = part
    return out.reshape(steps, rows // steps, *row_shape)
