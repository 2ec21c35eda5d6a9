"""An order that is friendly to storage: lanes that each read one chunk at a time.

Saved states depend on every step here.
"""

import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import (
    Array,
    PyTree,
    locate,
    namespace,
    offsets_of,
    pick,
    repeat_while,
    uint32,
    varying_like,
)
from jaxbatch._core.rng import Rng, bits, unpermute
from jaxbatch._data.dataset import Dataset, count_examples
from jaxbatch._sources.interface import Chunking
from jaxbatch.samplers._passes import Passes, Remainder
from jaxbatch.samplers._protocol import Stream, slots
from jaxbatch.samplers._stages import Staged

MOST_LANES = 2**16
_HEAVY_LANES = 4 * 2**30


class Chunks(Passes):
    """Shuffles data that is read a chunk at a time, such as Parquet, Zarr and HDF5.

    Each epoch shuffles the chunks, and the rows within each, lays them end to end, and cuts that
    into `lanes` lanes. Positions are dealt to the lanes in a fixed, evenly spread cycle. A batch is
    the next positions, sorted by lane. So about `lanes` chunks are open at once, a host reads about
    its share of them, and the batches are still the same on any topology. `key=None` gives the
    rows in order.

    Args:
        data: The dataset, whose leaf with the most bytes decides the chunks. With `chunk`, it may
            be the number of examples.
        batch_size: As for `Epochs`.
        lanes: How many chunks a batch draws from. More mix better, and need more memory.
        chunk: The rows in a chunk, or a list with those of each, in place of the storage's own.
        remainder: As for `Epochs`. Padding repeats rows of its own batch.

    Examples:
        >>> sampler = jb.Chunks(1000, 4, lanes=2, chunk=100)
        >>> chunks = jb.permutation_table(jax.random.key(0), 1000, sampler)[:50] // 100
        >>> len(np.unique(chunks))
        2
    """

    tables = ("_starts", "_counts", "_cycle", "_lane_starts")

    def __init__(
        self,
        data: PyTree | int,
        batch_size: Staged[int],
        *,
        lanes: int = 64,
        chunk: int | Sequence[int] | None = None,
        remainder: Remainder | None = None,
    ) -> None:
        n = count_examples(data)
        self._cut(n, batch_size, remainder)
        self.lanes = min(checks.integer("lanes", lanes, high=MOST_LANES), n)
        stored = {} if isinstance(data, numbers.Number) else Dataset(data, numeric=False).chunked()
        edges = np.unique(_own_edges(stored) if chunk is None else _given_edges(chunk, n))
        self._starts, self._counts = edges.astype(np.uint32), np.diff(edges).astype(np.uint32)

        # Turns come in bit-reversed order, so that any run of them is spread over all the lanes.
        turns = np.arange(self.lanes)
        mirrored = sum((turns >> bit & 1) << (16 - bit) for bit in range(17))
        self._cycle = np.argsort(np.argsort(mirrored)).astype(np.uint32)
        sizes = n // self.lanes + np.isin(turns, self._cycle[: n % self.lanes])
        self._lane_starts = offsets_of(sizes).astype(np.uint32)

        self._was_weighed = bool(stored)
        warn_of_heavy_lanes(self._streams(True)[0], list(stored.values()), n)

    def _rows(
        self, rng: Rng, epochs: Array, positions: Array, wanted: Array | None = None
    ) -> Array:
        if not rng.keyed:
            return positions.astype(np.int32)
        xp, (rounds, turns) = namespace(positions), divmod(positions, uint32(self.lanes))
        places = pick(self._lane_starts, pick(self._cycle, turns)) + rounds
        epochs = varying_like(epochs, places)

        def one_epoch(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            chunks, within, left = state
            epoch = xp.where(left, epochs, np.uint32(2**32 - 1)).min()
            order, edges = self._chunk_order(rng, epoch)
            piece, here = locate(edges, places), epochs == epoch
            chunks = xp.where(here, uint32(pick(order, piece)), chunks)
            return chunks, xp.where(here, places - pick(edges, piece), within), left & ~here

        zeros = varying_like(epochs * uint32(0), *bits(rng), self._counts[0])
        start = zeros, zeros, (zeros == 0) if wanted is None else wanted & (zeros == 0)
        chunks, within, _ = repeat_while(lambda state: state[2].any(), one_epoch, start)
        rows = rng.fold(epochs).fold(chunks + 1).permute(pick(self._counts, chunks), within)
        return pick(self._starts, chunks).astype(np.int32) + rows

    def _chunk_order(self, rng: Rng, epoch: Array | int) -> tuple[Array, Array]:
        """An epoch's chunks, and where each begins when they are laid end to end."""
        xp, count = namespace(rng, epoch, self._counts), len(self._counts)
        order = rng.fold(epoch).fold(0).permute(count, xp.arange(count, dtype=np.uint32))
        ends = xp.cumsum(pick(self._counts, order), dtype=np.uint32)
        return order, xp.concatenate([ends[:1] * uint32(0), ends])

    def _positions(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        if not rng.keyed:
            return rows
        chunks, (order, edges) = locate(self._starts, rows), self._chunk_order(rng, epoch)
        within = unpermute(
            rng.fold(epoch).fold(chunks + 1), self._counts[chunks], rows - self._starts[chunks]
        )
        places = np.asarray(edges)[np.argsort(order)[chunks]] + within
        lanes = locate(self._lane_starts, places)
        return (places - self._lane_starts[lanes]) * self.lanes + np.argsort(self._cycle)[lanes]

    def _arrange(self, rng: Rng, rows: Array, positions: Array, count: Array) -> Array:
        xp, slot = namespace(positions), slots(positions, positions.shape[1])
        lanes = pick(self._cycle, positions % uint32(self.lanes)) * uint32(rng.keyed)
        order = xp.argsort(xp.where(slot < count, lanes, uint32(self.lanes)), axis=1, stable=True)
        order = xp.take_along_axis(order, varying_like(slot % count, positions), axis=1)
        return xp.take_along_axis(rows, order, axis=1)

    def _streams(self, keyed: bool) -> list[Stream]:
        lanes = self.lanes if keyed else 1
        return [
            Stream(0, self.num_examples, lanes, int(self._counts.max()), 1.0, self._was_weighed)
        ]

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | self._order_fingerprint()

    def _order_fingerprint(self) -> dict[str, Any]:
        return {"lanes": self.lanes, "chunks": self._counts}


def lane_bytes(stream: Stream, stored: list[Chunking], n: int) -> int:
    """What one open chunk for each lane takes, over all the leaves."""
    per_lane = (max(c.chunk_bytes, c.total_bytes * stream.chunk_rows // n) for c in stored)
    return sum(
        min((stream.lanes or 0) * each, c.total_bytes)
        for each, c in zip(per_lane, stored, strict=True)
    )


def warn_of_heavy_lanes(stream: Stream, stored: list[Chunking], n: int) -> None:
    if stream.lanes and (need := lane_bytes(stream, stored, n)) > _HEAVY_LANES:
        fewer = max(1, _HEAVY_LANES // lane_bytes(stream._replace(lanes=1), stored, n))
        warnings.warn(
            f"{stream.lanes} lanes need {need / 2**30:,.1f} GiB for their open chunks. Pass "
            f"lanes={2 ** (fewer.bit_length() - 1)}, or store the data in smaller chunks.",
            stacklevel=3,
        )


def _own_edges(stored: dict[str, Chunking]) -> np.ndarray:
    if not stored:
        raise ValueError(
            "The data is not stored in chunks, so Chunks needs chunk=, a number of rows. Data in "
            "memory or in a .npy file needs no Chunks: pass the batch size."
        )
    name, chunks = max(stored.items(), key=lambda item: item[1].total_bytes)
    if chunks.edges is None:
        raise ValueError(
            f"{name} is a view whose rows no longer follow its chunks. Choose its rows in rising "
            "order: split(None, ...), or subset(data, np.sort(rows)) with rows from "
            "split(key, np.arange(n), ...)."
        )
    return chunks.edges


def _given_edges(chunk: Any, n: int) -> np.ndarray:
    if np.ndim(chunk) == 0:
        return np.r_[0 : n : checks.integer("chunk", chunk), n]
    if (edges := offsets_of(checks.counts("chunk", chunk)))[-1] != n:
        raise ValueError(f"chunk lists {edges[-1]} rows, but the data has {n}. List every chunk.")
    return edges
