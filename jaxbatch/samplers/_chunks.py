"""`Chunks` shuffles in a way that suits storage: it keeps only a few chunks open at a time.

It is `Epochs` with another order. Here is one epoch of eight rows, in chunks of two, with two lanes
and batches of four:

    as stored                           a b | c d | e f | g h
    1. shuffle chunks, and their rows   f e | a b | h g | c d
    2. cut that into lanes              f e a b     h g c d
    3. take a row from each lane        f h e g a c b d
    4. sort each batch by lane          f e h g     a b c d

A lane reads one chunk to its end before it opens the next. The sorting gives each host, which holds
a slice of the batch, about the same few lanes at every step.

`LaneOrder` does steps 1 to 3, and a `Mixture` uses it too. `_feed/caching.py` keeps the open chunks
in memory. Saved states depend on every detail of the order.
"""

import dataclasses
import itertools
import warnings
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import (
    Array,
    PyTree,
    locate,
    namespace,
    offsets_of,
    pick,
    ragged_arange,
    repeat_while,
    uint32,
    varying_like,
)
from jaxbatch._core.rng import Rng, bits, unpermute
from jaxbatch._data.dataset import Dataset, count_examples, is_count
from jaxbatch._reading.spec import Chunking
from jaxbatch.samplers._epochs import Epochs, Remainder
from jaxbatch.samplers._protocol import Stream, slot_numbers
from jaxbatch.samplers._stages import Staged

_NO_EPOCH = np.uint32(2**32 - 1)
"""The epoch of a part from which no row is needed. It sorts after the real epochs."""


class Chunks(Epochs):
    """Shuffles data that is read a chunk at a time, such as Parquet, Zarr and HDF5.

    Each epoch shuffles the chunks, and the rows within each, lays them end to end, and cuts that
    into `lanes` lanes. The order takes one row from each lane, in a fixed, evenly spread cycle. A
    batch is the next rows of that order, sorted by lane. So about `lanes` chunks are open at once,
    a host reads about its share of them, and the batches are still the same on any topology.
    `key=None` gives the rows in order.

    Chunks carry through `Records`, `Windows`, `concat` and any view whose rows rise. The lanes and
    the sizes of the chunks are part of a saved state. Lanes that need over 4 GiB get a warning. Up
    to 16 chunks of Parquet or Zarr are fetched at once, and other stores are read by one thread
    unless `workers` is given. With `processes=True`, one worker decodes and keeps each chunk,
    unless that would leave most workers idle.

    Any other sampler keeps all the chunks decoded if they fit in a quarter of the available memory,
    or in 1 GiB if that is more and leaves half free. The quarter is divided among the processes of
    a job, up to eight. Beyond that, a full shuffle is slow, and warns.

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
        super().__init__(n, batch_size, remainder=remainder)
        self.lanes = min(checks.integer("lanes", lanes, high=2**16), n)

        stored = {}
        if not is_count(data):
            stored = Dataset(data, numeric=False).chunked()
        edges = _stored_edges(stored) if chunk is None else _given_edges(chunk, n)
        chunk_sizes = np.diff(np.unique(edges))  # `unique` removes empty chunks.
        self._order = LaneOrder.of([(self.lanes, chunk_sizes)])

        # If the sizes in bytes are not known here, the driver warns when it sees the data.
        self._is_memory_checked = bool(stored)
        warn_of_heavy_lanes(self._order.stream(0, keyed=True), list(stored.values()), n)

    def fingerprint(self) -> dict[str, Any]:
        _, chunk_sizes = self._order.layout(0)
        return super().fingerprint() | {"lanes": self.lanes, "chunks": chunk_sizes}

    def _streams(self, keyed: bool) -> list[Stream]:
        stream = self._order.stream(0, keyed)
        return [stream._replace(is_memory_checked=self._is_memory_checked)]

    def _batch_rows(self, rng: Rng, epochs: Array, positions: Array, counts: Array) -> Array:
        xp = namespace(positions)
        slots = slot_numbers(positions, positions.shape[1])
        rows: Array
        if rng.keyed:
            part_rngs = jax.tree.map(lambda word: word[None], rng)  # There is only one part.
            rows = self._order.rows(part_rngs, uint32(0), epochs, positions, is_needed=True)
            lanes = pick(self._order.lane_cycle, positions % uint32(self.lanes))
        else:
            rows = positions.astype(np.int32)
            lanes = positions * uint32(0)

        # Sort the real slots by lane, and put the empty ones last.
        sort_keys = xp.where(slots < counts, lanes, uint32(self.lanes))
        order = xp.argsort(sort_keys, axis=1, stable=True)
        # The empty slots repeat the real ones, so that they open no other chunk.
        real_slots = varying_like(slots % counts, positions)
        order = xp.take_along_axis(order, real_slots, axis=1)
        return xp.take_along_axis(rows, order, axis=1)

    def _positions_of(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        if not rng.keyed:
            return rows
        return self._order.positions(rng, epoch, rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LaneOrder:
    """The order of `Chunks`, for one or more datasets, which are called parts.

    A `Chunks` has one part. A `Mixture` puts all its parts in one `LaneOrder`, so that its program
    needs no loop over them. Rows, chunks and lanes are numbered across all the parts.

    A *place* is an index into the shuffled chunks laid end to end, as step 1 at the top of this
    file leaves them. A lane is a range of places, and is the same range in every epoch.

    Attributes:
        first_chunks: Each part's first chunk, and then the number of chunks.
        first_lanes: Each part's first lane, and then the number of lanes.
        chunk_starts: Each chunk's first row, and then the number of rows.
        lane_starts: Each lane's first place, and then the number of places.
        lane_cycle: For each part, the order in which its lanes are visited, counted within it.
    """

    first_chunks: Array
    first_lanes: Array
    chunk_starts: Array
    lane_starts: Array
    lane_cycle: Array

    @classmethod
    def of(cls, layouts: Sequence[tuple[int, np.ndarray]]) -> Self:
        """Return the order, given each part's number of lanes and the sizes of its chunks."""
        cycles = []
        lane_sizes = []
        for num_lanes, chunk_sizes in layouts:
            cycle = _lane_cycle(num_lanes)
            cycles.append(cycle)
            # The last cycle of an epoch may be cut short. The lanes that it visits have a row more.
            whole_cycles, extra_rows = divmod(int(chunk_sizes.sum()), num_lanes)
            has_extra_row = np.argsort(cycle) < extra_rows
            lane_sizes.append(whole_cycles + has_extra_row)

        all_chunk_sizes = [chunk_sizes for _, chunk_sizes in layouts]
        return cls(
            first_chunks=uint32(offsets_of([len(sizes) for sizes in all_chunk_sizes])),
            first_lanes=uint32(offsets_of([len(cycle) for cycle in cycles])),
            chunk_starts=uint32(offsets_of(np.concatenate(all_chunk_sizes))),
            lane_starts=uint32(offsets_of(np.concatenate(lane_sizes))),
            lane_cycle=uint32(np.concatenate(cycles)),
        )

    def layout(self, part: int) -> tuple[int, np.ndarray]:
        """Return a part's number of lanes and the sizes of its chunks, as `of` was given them."""
        num_lanes = self.first_lanes[part + 1] - self.first_lanes[part]
        first_chunk, stop_chunk = self.first_chunks[part : part + 2]
        return int(num_lanes), np.diff(self.chunk_starts[first_chunk : stop_chunk + 1])

    def stream(self, part: int, keyed: bool) -> Stream:
        """Return how a part is read, with its rows counted from 0."""
        num_lanes, chunk_sizes = self.layout(part)
        size = int(chunk_sizes.sum())
        largest_chunk = int(chunk_sizes.max())
        if keyed:
            return Stream(0, size, lanes=num_lanes, chunk_rows=largest_chunk, chunks=chunk_sizes)
        return Stream(0, size, lanes=1, chunk_rows=largest_chunk)

    def rows(
        self, part_rngs: Rng, parts: Array, epochs: Array, positions: Array, is_needed: Array | bool
    ) -> Array:
        """Return the row at each position, by undoing steps 3 to 1 at the top of this file.

        In that example, position 3 is the second visit to lane 1. That lane begins at place 4, so
        the place is 5. It is at offset 1 of the third shuffled chunk, which is the stored chunk
        `g h`. The chunk's own shuffle then puts `g` at that offset.

        Args:
            part_rngs: A key for each part.
            parts: The part of each slot.
            epochs: The epoch of its part that each slot is in.
            positions: Each slot's position in that epoch.
            is_needed: Which slots to work out. The others get rows that mean nothing.
        """
        first_lanes = pick(self.first_lanes, parts)
        num_lanes = pick(self.first_lanes, parts + 1) - first_lanes
        offsets_in_lane, index_in_cycle = divmod(positions, num_lanes)
        lanes = first_lanes + pick(self.lane_cycle, first_lanes + index_in_cycle)
        places = pick(self.lane_starts, lanes) + offsets_in_lane

        epochs = varying_like(epochs, places)
        chunks, offsets = self._find_chunks(part_rngs, parts, epochs, places, is_needed)

        # An epoch's key gives key 0 to the shuffle of the chunks, and key i + 1 to chunk i.
        epoch_rngs = _pick_keys(part_rngs, parts).fold(epochs)
        chunks_in_part = chunks - pick(self.first_chunks, parts)
        chunk_rngs = epoch_rngs.fold(chunks_in_part + 1)
        rows_in_chunk = chunk_rngs.permute(self._chunk_sizes(chunks), offsets)
        return pick(self.chunk_starts, chunks).astype(np.int32) + rows_in_chunk

    def positions(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        """Return the position of each row in `epoch`. It is for an order of one part, in NumPy."""
        chunks = locate(self.chunk_starts, rows)
        rows_in_chunk = rows - self.chunk_starts[chunks]
        chunk_rngs = rng.fold(epoch).fold(chunks + 1)
        offsets = unpermute(chunk_rngs, self._chunk_sizes(chunks), rows_in_chunk)

        shuffled_chunks, first_places = self._shuffle_chunks(rng, np.array([epoch], np.uint32))
        index_in_shuffle = np.argsort(shuffled_chunks)[chunks]
        places = np.asarray(first_places)[index_in_shuffle] + offsets

        lanes = locate(self.lane_starts, places)
        offsets_in_lane = places - self.lane_starts[lanes]
        index_in_cycle = np.argsort(self.lane_cycle)[lanes]
        return offsets_in_lane * len(self.lane_cycle) + index_in_cycle

    def _find_chunks(
        self, part_rngs: Rng, parts: Array, epochs: Array, places: Array, is_needed: Array | bool
    ) -> tuple[Array, Array]:
        """Return the chunk that covers each place in its epoch, and the place's offset in it.

        Chunks differ in size, so finding one takes the epoch's whole shuffle of the chunks. That is
        too much work to do for each slot, but the slots span only a few epochs. So each round of a
        loop shuffles one epoch of every part, the earliest that still has pending slots, and serves
        all the slots of that epoch. One or two rounds are usual.
        """
        xp = namespace(places)

        def is_unfinished(state: tuple[Array, Array, Array]) -> Array | np.bool_:
            _, _, is_pending = state
            return is_pending.any()

        def serve_one_epoch(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            chunks, offsets, is_pending = state
            pending_epochs = xp.where(is_pending, epochs, _NO_EPOCH)
            part_epochs = self._earliest_by_part(parts, pending_epochs)
            shuffled_chunks, first_places = self._shuffle_chunks(part_rngs, part_epochs)

            index = locate(first_places, places)
            is_served = is_pending & (epochs == pick(part_epochs, parts))
            chunks = xp.where(is_served, pick(shuffled_chunks, index), chunks)
            offsets = xp.where(is_served, places - pick(first_places, index), offsets)
            return chunks, offsets, is_pending & ~is_served

        # Under `shard_map`, the state of a loop has to vary over the axes that its inputs do.
        key_words = [words[0] for words in bits(part_rngs)]
        zeros = varying_like(epochs * uint32(0), *key_words, self.lane_cycle[0])
        is_pending = (zeros == 0) & is_needed
        start = (zeros, zeros, is_pending)
        chunks, offsets, _ = repeat_while(is_unfinished, serve_one_epoch, start)
        return chunks, offsets

    def _earliest_by_part(self, parts: Array, epochs: Array) -> Array:
        """Return the earliest epoch among each part's slots, or `_NO_EPOCH` if it has none."""
        num_parts = len(self.first_chunks) - 1
        if num_parts == 1:
            return epochs.min()[None]
        if isinstance(epochs, jax.Array):
            return jnp.full(num_parts, _NO_EPOCH).at[parts].min(epochs)
        earliest = np.full(num_parts, _NO_EPOCH)
        np.minimum.at(earliest, parts, epochs)
        return earliest

    def _shuffle_chunks(self, part_rngs: Rng, part_epochs: Array) -> tuple[Array, Array]:
        """Return the chunks as each part's epoch shuffles them, and the first place of each.

        The places have one more entry at the end, which `locate` expects but never reads.
        """
        xp = namespace(part_epochs)
        shuffle_rngs = part_rngs.fold(part_epochs).fold(0)
        indices = xp.arange(len(self.chunk_starts) - 1, dtype=np.uint32)

        if len(part_epochs) == 1:
            # The size of this permutation is static, which an accelerator runs more quickly.
            chunks = uint32(shuffle_rngs.permute(len(indices), indices))
            ends = xp.cumsum(self._chunk_sizes(chunks), dtype=np.uint32)
            zero = ends[:1] * uint32(0)
            return chunks, xp.concatenate([zero, ends])

        # Give each entry of the result its part, and its index within that part.
        num_chunks = self.first_chunks[1:] - self.first_chunks[:-1]
        if xp is np:
            # NumPy needs no static shapes, so it leaves out the parts that have no pending slot.
            pending_parts = np.flatnonzero(part_epochs != _NO_EPOCH)
            pending_counts = np.take(num_chunks, pending_parts)
            parts = np.repeat(pending_parts, pending_counts)
            index_in_part = uint32(ragged_arange(pending_counts))
        else:
            parts = locate(self.first_chunks, indices, unroll=False)
            index_in_part = indices - pick(self.first_chunks, parts)

        first_chunks = pick(self.first_chunks, parts)
        rngs = _pick_keys(shuffle_rngs, parts)
        chunks = first_chunks + uint32(rngs.permute(pick(num_chunks, parts), index_in_part))

        # One running sum serves all parts. Each part subtracts its value at the part's first entry.
        sizes = self._chunk_sizes(chunks)
        rows_before = xp.cumsum(sizes, dtype=np.uint32) - sizes
        first_entries = indices[: len(chunks)] - index_in_part
        places_in_part = rows_before - pick(rows_before, first_entries)
        first_places = pick(self.chunk_starts, first_chunks) + places_in_part
        return chunks, xp.concatenate([first_places, first_places[:1]])

    def _chunk_sizes(self, chunks: Array) -> Array:
        return pick(self.chunk_starts, chunks + 1) - pick(self.chunk_starts, chunks)


def _lane_cycle(num_lanes: int) -> np.ndarray:
    """Return the order in which lanes are visited: 0 4 2 6 1 5 3 7, for eight lanes.

    It is the bit-reversed order, in which any run of visits is spread evenly over all the lanes. So
    in a batch with fewer slots than there are lanes, each host still gets lanes of its own.
    """
    visits = np.arange(num_lanes)
    reversed_bits = np.zeros_like(visits)
    for bit in range(num_lanes.bit_length()):
        reversed_bits = 2 * reversed_bits + (visits >> bit) % 2
    # Their ranks close the gaps, if the number of lanes is not a power of two.
    return np.argsort(np.argsort(reversed_bits))


def _pick_keys(part_rngs: Rng, parts: Array) -> Rng:
    """Return the key of each of `parts`."""
    return jax.tree.map(lambda words: pick(words, parts), part_rngs)


def _stored_edges(stored: dict[str, Chunking]) -> np.ndarray:
    """Return the edges of the chunks in which the largest leaf is stored."""
    if not stored:
        raise ValueError(
            "The data is not stored in chunks, so Chunks needs chunk=, a number of rows. Data in "
            "memory or in a .npy file needs no Chunks: pass the batch size."
        )
    name = max(stored, key=lambda name: stored[name].total_bytes)
    chunking = stored[name]
    if chunking.edges is None or chunking.default_edges is None:
        raise ValueError(
            f"{name} is a view whose rows no longer follow its chunks. Choose its rows in rising "
            "order: split(..., sort=True), or subset(data, np.sort(rows))."
        )
    if not np.isin(chunking.default_edges, chunking.edges).all():
        warnings.warn(
            f"{name} is a slice that does not begin at the edge of a stored chunk, so the default "
            f"chunk= of Chunks has to read most of them twice. {_fix_for_slice(chunking.edges)}, "
            "to read each once. That changes the order, so do it only for a new run.",
            stacklevel=3,
        )
    return chunking.default_edges


def _fix_for_slice(edges: np.ndarray) -> str:
    """Return advice such as `Pass chunk=[3] + [10] * 39`, or other advice if that is too long."""
    terms = []
    for size, run in itertools.groupby(np.diff(edges)):
        count = len(list(run))
        if count == 1:
            terms.append(f"[{size}]")
        else:
            terms.append(f"[{size}] * {count}")
    if len(terms) >= 50:
        return "Cut it with subset and not with a slice"
    return f"Pass chunk={' + '.join(terms)}"


def _given_edges(chunk: Any, n: int) -> np.ndarray:
    """Return the edges of the chunks that the argument `chunk` describes."""
    if np.ndim(chunk) == 0:
        starts = np.arange(0, n, checks.integer("chunk", chunk))
        return np.append(starts, n)
    edges = offsets_of(checks.counts("chunk", chunk))
    if edges[-1] != n:
        raise ValueError(f"chunk lists {edges[-1]} rows, but the data has {n}. List every chunk.")
    return edges


def lane_bytes(stream: Stream, stored: list[Chunking], n: int) -> int:
    """Return the memory that one open chunk for each lane takes, over all leaves of `n` rows."""
    if stream.lanes is None:
        return 0
    total = 0
    for chunking in stored:
        leaf = chunking.with_all_columns()
        # A lane holds one chunk of the storage or one of the sampler, whichever is larger.
        bytes_per_lane = max(leaf.chunk_bytes, leaf.total_bytes * stream.chunk_rows // n)
        total += min(stream.lanes * bytes_per_lane, leaf.total_bytes)
    return total


def warn_of_heavy_lanes(stream: Stream, stored: list[Chunking], n: int) -> None:
    """Warn if the open chunks take more than 4 GiB, and suggest a power of two that fits."""
    max_bytes = 4 * 2**30
    needed_bytes = lane_bytes(stream, stored, n)
    if needed_bytes <= max_bytes:
        return
    bytes_per_lane = lane_bytes(stream._replace(lanes=1), stored, n)
    lanes_that_fit = max(1, max_bytes // bytes_per_lane)
    suggestion = 2 ** (lanes_that_fit.bit_length() - 1)
    warnings.warn(
        f"{stream.lanes} lanes need {needed_bytes / 2**30:,.1f} GiB for their open chunks. Pass "
        f"lanes={suggestion}, or store the data in smaller chunks.",
        stacklevel=3,
    )
