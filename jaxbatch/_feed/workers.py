"""Reading in worker processes, so that each chunk is decoded in only one of them.

Every chunk has an owner. A block is read in two rounds. First each worker reads its own chunks'
rows of the leaves that are cached. Then any idle worker reads the other leaves, and maps and
collates the records of the first round, so that a batch is still collated once.
"""

import dataclasses
import pickle
import sys
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree, aligned_empty, locate
from jaxbatch._pipeline.block import Block
from jaxbatch._pipeline.read import Reader, Slots, narrow
from jaxbatch._running.processes import ProcessPool
from jaxbatch._sources.interface import RecordSource, Source, naming

Share: TypeAlias = tuple[np.ndarray, dict[int, Any]]
"""Which of a block's rows one worker has read, and what it read of each leaf."""


class WorkerProcesses:
    """Stands in for a `Reader`."""

    def __init__(self, reader: Reader, count: int) -> None:
        self._pool, self._count = ProcessPool(_InWorker(reader), count), count
        cached = {i: reader.sources[i] for i in (reader.caching.leaves if reader.caching else ())}
        self._arrays = [i for i, x in cached.items() if not isinstance(x, RecordSource)]
        self._runs_user_code = any(
            isinstance(x, RecordSource) and x.fetch_runs_user_code() for x in cached.values()
        )
        self._has_second_round = len(self._arrays) < len(reader.sources)
        self._largest = max(cached.values(), key=_stored_bytes, default=None)

    def read(self, block: Block, slots: Slots, x64: bool) -> Block:
        job, rows = (block, slots, x64), np.asarray(block.rows)[..., slots]
        if (owners := self._owners(rows.ravel())) is None:
            return self._pool.call("read", *job)
        asked = {number: np.flatnonzero(owners == number) for number in np.unique(owners).tolist()}
        if self._runs_user_code and 2 * len(asked) <= self._count:  # the others would stand idle
            return self._pool.call("read", *job)
        waits = [(x, self._pool.submit(number, "fetch", *job, x)) for number, x in asked.items()]
        shares = [(where, wait(None)) for where, wait in waits]
        if any(share is None for _, share in shares):  # records that cannot leave their process
            self._largest = None
            return self._pool.call("read", *job)

        def assemble(*parts: np.ndarray) -> np.ndarray:
            out = aligned_empty((rows.size, *parts[0].shape[1:]), parts[0].dtype)
            for where, part in zip(asked.values(), parts, strict=True):
                out[where] = part
            return out.reshape(rows.shape + out.shape[1:])

        leaves = {i: jax.tree.map(assemble, *(x.pop(i) for _, x in shares)) for i in self._arrays}
        if self._has_second_round:
            leaves |= self._pool.call("finish", *job, shares, self._arrays)
        return dataclasses.replace(block, leaves=leaves)

    def forget_chunks(self) -> None:
        self._pool.tell_all("forget_chunks")

    def close(self) -> None:
        self._pool.close()

    def _owners(self, rows: np.ndarray) -> np.ndarray | None:
        """The worker for each row, which goes by the chunks of the largest leaf."""
        if (source := self._largest) is None or self._count == 1:
            return None
        if source.spec.chunks and source.spec.chunks.edges is None:  # a view has mixed them
            source, resolved = source.resolve(rows)
            rows = np.asarray(resolved)
        if not (chunks := source.spec.chunks) or chunks.edges is None:
            return None
        # Rows that reach into the next chunk should mostly find it with the same worker.
        together = len(chunks.edges) // (2 * self._count) + 1 if chunks.is_shared else 1
        return locate(chunks.edges, rows) // together % self._count


class _InWorker:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.read, self.forget_chunks = reader.read, reader.forget_chunks
        self.named_parts = reader.named_parts

    def fetch(self, block: Block, slots: Slots, x64: bool, where: np.ndarray) -> Any:
        """The first round. Records are pickled here, so that the parent only passes them on."""
        reader, share = self._reader, {}
        assert reader.caching
        with reader.counting(block):
            for i in reader.caching.leaves:
                request = reader.request(i, block, slots, x64).flat().only(where)
                if not isinstance(source := reader.sources[i], RecordSource):
                    share[i] = reader.read_leaf(i, request)
                    continue
                with naming(reader.names[i]):
                    fetched = source.fetch(request)
                try:
                    share[i] = sys.modules["cloudpickle"].dumps(fetched)
                except Exception:
                    return None
        return share

    def finish(
        self, block: Block, slots: Slots, x64: bool, shares: list[Share], done: list[int]
    ) -> dict[int, PyTree]:
        """The second round. A block with records in it is one step."""
        reader, records = self._reader, shares[0][1]
        requests = {
            i: reader.request(i, block, slots, x64) for i in reader.sources if i not in done
        }
        leaves = reader.read_leaves({i: x for i, x in requests.items() if i not in records})
        order = np.argsort(np.concatenate([where for where, _ in shares])).tolist()
        for i in records:
            request, source, name = requests[i], reader.sources[i], reader.names[i]
            assert isinstance(source, RecordSource)
            fetched = [item for _, share in shares for item in pickle.loads(share[i])]
            with naming(name):
                batch = source.combine([fetched[slot] for slot in order], request.flat())
            leaves[i] = narrow(jax.tree.map(lambda x: x[None], batch), name, x64, request.rows)
        return leaves


def _stored_bytes(source: Source) -> int:
    return source.spec.chunks.total_bytes if source.spec.chunks else 0
