"""An order that is friendly to storage: lanes that each read one chunk at a time."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, namespace, offsets_of, pick, uint32, varying_like
from jaxbatch._core.rng import Rng
from jaxbatch._data.dataset import Dataset, count_examples, is_count
from jaxbatch._reading.spec import Chunking
from jaxbatch.samplers._lanes import Lanes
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

    tables = ("_order",)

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
        stored = {} if is_count(data) else Dataset(data, numeric=False).chunked()
        edges = np.unique(_own_edges(stored) if chunk is None else _given_edges(chunk, n))
        self._order = Lanes.of([(self.lanes, np.diff(edges))])
        self._stream = Stream(0, n, self.lanes, int(np.diff(edges).max()), was_weighed=bool(stored))
        warn_of_heavy_lanes(self._stream, list(stored.values()), n)

    def _rows(self, rng: Rng, epochs: Array, positions: Array) -> Array:
        if not rng.keyed:
            return positions.astype(np.int32)
        rngs = jax.tree.map(lambda word: word[None], rng)
        return self._order.rows(rngs, uint32(0), epochs, positions, True)

    def _positions(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        return self._order.positions(rng, epoch, rows) if rng.keyed else rows

    def _arrange(self, rng: Rng, rows: Array, positions: Array, count: Array) -> Array:
        xp, slot = namespace(positions), slots(positions, positions.shape[1])
        lanes = pick(self._order.cycle, positions % uint32(self.lanes)) * uint32(rng.keyed)
        order = xp.argsort(xp.where(slot < count, lanes, uint32(self.lanes)), axis=1, stable=True)
        order = xp.take_along_axis(order, varying_like(slot % count, positions), axis=1)
        return xp.take_along_axis(rows, order, axis=1)

    def _streams(self, keyed: bool) -> list[Stream]:
        if not keyed:
            return [self._stream._replace(lanes=1)]
        return [self._stream._replace(chunks=self._order.part(0)[1])]

    def fingerprint(self) -> dict[str, Any]:
        return super().fingerprint() | {"lanes": self.lanes, "chunks": self._order.part(0)[1]}


def lane_bytes(stream: Stream, stored: list[Chunking], n: int) -> int:
    """What one open chunk for each lane takes, over all the leaves."""
    stored = [chunks.with_all_columns() for chunks in stored]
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
    if chunks.edges is None or chunks.default_edges is None:
        raise ValueError(
            f"{name} is a view whose rows no longer follow its chunks. Choose its rows in rising "
            "order: split(..., sort=True), or subset(data, np.sort(rows))."
        )
    if not np.isin(chunks.default_edges, chunks.edges).all():
        runs = [(size, len(list(run))) for size, run in itertools.groupby(np.diff(chunks.edges))]
        sizes = " + ".join(f"[{size}]" + f" * {count}" * (count > 1) for size, count in runs)
        fix = f"Pass chunk={sizes}" if len(runs) < 50 else "Cut it with subset and not with a slice"
        warnings.warn(
            f"{name} is a slice that does not begin at the edge of a stored chunk, so the default "
            f"chunk= of Chunks has to read most of them twice. {fix}, to read each once. That "
            "changes the order, so do it only for a new run.",
            stacklevel=3,
        )
    return chunks.default_edges


def _given_edges(chunk: Any, n: int) -> np.ndarray:
    if np.ndim(chunk) == 0:
        return np.r_[0 : n : checks.integer("chunk", chunk), n]
    if (edges := offsets_of(checks.counts("chunk", chunk)))[-1] != n:
        raise ValueError(f"chunk lists {edges[-1]} rows, but the data has {n}. List every chunk.")
    return edges
