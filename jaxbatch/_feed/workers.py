"""Reading in worker processes, so that each chunk is decoded in only one of them.

Every chunk has an owner. A block is read in two rounds. First each worker reads its own chunks'
rows of the leaves that are cached. Then any idle worker reads the other leaves, and maps and
collates the records of the first round, so that a batch is still collated once.
"""

import collections
import dataclasses
import functools
import pickle
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree, aligned_empty, locate
from jaxbatch._feed.block import Block
from jaxbatch._feed.read import Reader, Slots
from jaxbatch._running.processes import ProcessPool
from jaxbatch._sources.interface import Chunking, RecordSource, naming

Share: TypeAlias = dict[int, tuple[np.ndarray, Any]]
"""For each leaf, which of its rows in a block one worker has read, and what it read."""


class WorkerProcesses:
    """Stands in for a `Reader`."""

    def __init__(self, reader: Reader, count: int) -> None:
        self._pool, self._count = ProcessPool(_InWorker(reader), count), count
        cached = {i: reader.sources[i] for i in (reader.caching.leaves if reader.caching else ())}
        self._reader, self._cached = reader, list(cached)
        self._arrays = [i for i, x in cached.items() if not isinstance(x, RecordSource)]
        self._runs_user_code = any(
            isinstance(x, RecordSource) and x.fetch_runs_user_code() for x in cached.values()
        )
        self._has_second_round = len(self._arrays) < len(reader.sources)
        self._chunks = reader.caching.chunks if reader.caching else {}
        self._largest = max(cached, key=lambda i: self._chunks[i].total_bytes, default=None)

    def read(self, block: Block, slots: Slots, x64: bool) -> Block:
        with self._reader.stopwatch.shown("in a worker process"):  # a trace cannot look inside
            return self._read(block, slots, x64)

    def _read(self, block: Block, slots: Slots, x64: bool) -> Block:
        job, rows = (block, slots, x64), np.asarray(block.rows)
        if (asked := self._divide(rows, slots)) is None:
            return self._call("read", *job)
        if self._runs_user_code and 2 * len(asked) <= self._count:  # the others would stand idle
            return self._call("read", *job)
        waits = [
            self._pool.submit(number, "timed", "fetch", *job, x) for number, x in asked.items()
        ]
        shares = [self._counted(*wait(None)) for wait in waits]
        if any(share is None for share in shares):  # records that cannot leave their process
            self._largest = None
            return self._call("read", *job)

        leaves = {}
        for i in self._arrays:
            places, parts = zip(*(share.pop(i) for share in shares if i in share), strict=True)
            leaves[i] = jax.tree.map(functools.partial(_assemble, len(rows), places), *parts)
        if self._has_second_round:
            leaves |= self._call("finish", *job, shares, self._arrays)
        return dataclasses.replace(block, leaves=leaves)

    def forget_chunks(self) -> None:
        self._pool.tell_all("forget_chunks")

    def close(self) -> None:
        self._pool.close()

    def _call(self, *job: Any) -> Any:
        return self._counted(*self._pool.call("timed", *job))

    def _counted(self, result: Any, seconds: dict[str, float]) -> Any:
        self._reader.stopwatch.add(seconds)
        return result

    def _divide(self, rows: np.ndarray, slots: Slots) -> dict[int, dict[int, np.ndarray]] | None:
        """For each worker, which rows of each cached leaf are its own."""
        asked: dict[int, dict[int, np.ndarray]] = collections.defaultdict(dict)
        for stays in {i in self._reader.staying for i in self._cached}:
            leaves = [i for i in self._cached if (i in self._reader.staying) == stays]
            if (owners := self._owners((rows if stays else rows[:, slots]).ravel())) is None:
                return None
            for number in np.unique(owners).tolist():
                asked[number] |= dict.fromkeys(leaves, np.flatnonzero(owners == number))
        return asked or None

    def _owners(self, rows: np.ndarray) -> np.ndarray | None:
        """The worker for each row, which goes by the chunks of the largest leaf."""
        if self._largest is None or self._count == 1:
            return None
        chunks: Chunking | None = self._chunks[self._largest]
        if chunks and chunks.edges is None:  # a view has mixed them
            source, resolved = self._reader.sources[self._largest].resolve(rows)
            chunks, rows = source.spec.chunks, np.asarray(resolved)
        if not chunks or chunks.edges is None:
            return None
        # Rows that reach into the next chunk should mostly find it with the same worker.
        together = len(chunks.edges) // (2 * self._count) + 1 if chunks.is_shared else 1
        return locate(chunks.edges, rows) // together % self._count


class _InWorker:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.read, self.forget_chunks = reader.read, reader.forget_chunks
        self.named_parts = reader.named_parts

    def timed(self, method: str, *arguments: Any) -> tuple[Any, dict[str, float]]:
        """The result of one of the other methods, and how long it read each leaf."""
        self._reader.stopwatch.reset()
        return getattr(self, method)(*arguments), self._reader.stopwatch.reset()

    def fetch(
        self, block: Block, slots: Slots, x64: bool, asked: dict[int, np.ndarray]
    ) -> Share | None:
        """The first round. Records are pickled here, so that the parent only passes them on."""
        reader, share = self._reader, {}
        with reader.counting(block):
            for i, where in asked.items():
                request = reader.request(i, block, slots, x64).flat().only(where)
                if not isinstance(source := reader.sources[i], RecordSource):
                    share[i] = where, reader.read_leaf(i, request)
                    continue
                with naming(reader.names[i]), reader.timing(i):
                    fetched = source.fetch(request)
                try:
                    share[i] = where, sys.modules["cloudpickle"].dumps(fetched)
                except Exception:
                    return None
        return share

    def finish(
        self, block: Block, slots: Slots, x64: bool, shares: list[Share], done: list[int]
    ) -> dict[int, PyTree]:
        """The second round. A block with records in it is one step."""
        reader, records = self._reader, {i for share in shares for i in share}
        requests = {
            i: reader.request(i, block, slots, x64) for i in reader.sources if i not in done
        }
        leaves = reader.read_leaves({i: x for i, x in requests.items() if i not in records})
        for i in sorted(records):
            request, source = requests[i], reader.sources[i]
            assert isinstance(source, RecordSource)
            places, parts = zip(*(share[i] for share in shares if i in share), strict=True)
            fetched = [item for part in parts for item in pickle.loads(part)]
            in_order = [fetched[slot] for slot in np.argsort(np.concatenate(places)).tolist()]
            with naming(reader.names[i]), reader.timing(i):
                batch = source.combine(in_order, request.flat())
            leaves[i] = reader.converted(i, jax.tree.map(lambda x: x[None], batch), request)
        return leaves


def _assemble(steps: int, places: Sequence[np.ndarray], *parts: np.ndarray) -> np.ndarray:
    out = aligned_empty((sum(map(len, places)), *parts[0].shape[1:]), parts[0].dtype)
    for where, part in zip(places, parts, strict=True):
        out[where] = part
    return out.reshape(steps, len(out) // steps, *out.shape[1:])
