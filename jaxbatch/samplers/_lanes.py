"""The order of `Chunks`, for any number of datasets at once, so that a `Mixture` needs no loop.

Saved states depend on every step here.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import (
    Array,
    counting_within,
    locate,
    namespace,
    offsets_of,
    pick,
    repeat_while,
    uint32,
    varying_like,
)
from jaxbatch._core.rng import Rng, bits, unpermute

_NO_EPOCH = np.uint32(2**32 - 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Lanes:
    """The chunks and the lanes of some parts. Rows, chunks and lanes are counted over all parts."""

    first_chunks: Array
    """Each part's first chunk, and the end."""
    first_lanes: Array
    chunk_starts: Array
    """Each chunk's first row, and the end."""
    lane_starts: Array
    """Where each lane begins, when the shuffled chunks are laid end to end."""
    cycle: Array
    """The lane that each turn goes to, counted within its part."""

    @classmethod
    def of(cls, parts: Sequence[tuple[int, np.ndarray]]) -> Self:
        """From each part's number of lanes and the rows in its chunks."""
        cycles, lane_sizes = [], []
        for lanes, counts in parts:
            # Turns come in bit-reversed order, so that any run of them is spread over all lanes.
            turns, (each, left) = np.arange(lanes), divmod(int(counts.sum()), lanes)
            mirrored = sum((turns >> bit & 1) << (16 - bit) for bit in range(lanes.bit_length()))
            cycles.append(np.argsort(np.argsort(mirrored)))
            lane_sizes.append(each + (np.argsort(cycles[-1]) < left))
        tables = (
            offsets_of([len(counts) for _, counts in parts]),
            offsets_of([lanes for lanes, _ in parts]),
            offsets_of(np.concatenate([counts for _, counts in parts])),
            offsets_of(np.concatenate(lane_sizes)),
            np.concatenate(cycles),
        )
        return cls(*(table.astype(np.uint32) for table in tables))

    def part(self, number: int) -> tuple[int, np.ndarray]:
        """What `of` was given for one part."""
        first, stop = self.first_chunks[number : number + 2]
        lanes = self.first_lanes[number + 1] - self.first_lanes[number]
        return int(lanes), np.diff(self.chunk_starts[first : stop + 1])

    def rows(
        self, rngs: Rng, part: Array, epochs: Array, positions: Array, wanted: Array | bool
    ) -> Array:
        """The row at each position of an epoch of its `part`. Only those `wanted` are right.

        `rngs` has a key for each part. An epoch's shuffle of the chunks has to be worked out whole,
        so each round of the loop serves one epoch of every part: the earliest that is still wanted.
        """
        xp, first_lane = namespace(positions), pick(self.first_lanes, part)
        rounds, turns = divmod(positions, pick(self.first_lanes, part + 1) - first_lane)
        places = pick(self.lane_starts, first_lane + pick(self.cycle, first_lane + turns)) + rounds
        epochs = varying_like(epochs, places)

        def one_epoch(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            chunks, within, left = state
            earliest = self._least(part, xp.where(left, epochs, _NO_EPOCH))
            order, edges = self._shuffled(rngs, earliest)
            piece, here = locate(edges, places), left & (epochs == pick(earliest, part))
            chunks = xp.where(here, pick(order, piece), chunks)
            return chunks, xp.where(here, places - pick(edges, piece), within), left & ~here

        zeros = varying_like(epochs * uint32(0), *(x[0] for x in bits(rngs)), self.cycle[0])
        start = zeros, zeros, (zeros == 0) & wanted
        chunks, within, _ = repeat_while(lambda state: state[2].any(), one_epoch, start)
        rng = _each(rngs, part).fold(epochs).fold(chunks - pick(self.first_chunks, part) + 1)
        rows = rng.permute(self._sizes(chunks), within)
        return pick(self.chunk_starts, chunks).astype(np.int32) + rows

    def positions(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        """The inverse of `rows` for a single part, in NumPy."""
        chunks = locate(self.chunk_starts, rows)
        order, edges = self._shuffled(rng, np.array([epoch], np.uint32))
        within = rows - self.chunk_starts[chunks]
        within = unpermute(rng.fold(epoch).fold(chunks + 1), self._sizes(chunks), within)
        places = np.asarray(edges)[np.argsort(order)[chunks]] + within
        lanes = locate(self.lane_starts, places)
        return (places - self.lane_starts[lanes]) * len(self.cycle) + np.argsort(self.cycle)[lanes]

    def _sizes(self, chunks: Array) -> Array:
        return pick(self.chunk_starts, chunks + 1) - pick(self.chunk_starts, chunks)

    def _least(self, part: Array, values: Array) -> Array:
        """For each part, the least of the values that belong to it."""
        if (parts := len(self.first_chunks) - 1) == 1:
            return values.min()[None]
        if isinstance(values, jax.Array):
            return jnp.full(parts, _NO_EPOCH).at[part].min(values)
        np.minimum.at(least := np.full(parts, _NO_EPOCH), part, values)
        return least

    def _shuffled(self, rngs: Rng, epochs: Array) -> tuple[Array, Array]:
        """Each part's chunks in the order of its epoch, and the place at which each then begins."""
        xp, rngs = namespace(epochs), rngs.fold(epochs).fold(0)
        chunks = xp.arange(len(self.chunk_starts) - 1, dtype=np.uint32)
        if len(epochs) == 1:  # its size is static, which an accelerator runs more quickly
            order = uint32(rngs.permute(len(chunks), chunks))
            ends = xp.cumsum(self._sizes(order), dtype=np.uint32)
            return order, xp.concatenate([ends[:1] * uint32(0), ends])
        counts = self.first_chunks[1:] - self.first_chunks[:-1]
        if xp is np:  # NumPy can leave out the parts that are not asked for
            asked = np.flatnonzero(epochs != _NO_EPOCH)
            theirs = np.take(counts, asked)
            part, within = np.repeat(asked, theirs), uint32(counting_within(theirs))
        else:
            part = locate(self.first_chunks, chunks, unroll=False)
            within = chunks - pick(self.first_chunks, part)
        first = pick(self.first_chunks, part)
        order = first + uint32(_each(rngs, part).permute(pick(counts, part), within))
        before = xp.cumsum(sizes := self._sizes(order), dtype=np.uint32) - sizes
        before_part = pick(before, chunks[: len(order)] - within)
        places = pick(self.chunk_starts, first) + before - before_part
        return order, xp.concatenate([places, places[:1]])  # `locate` does not read the end


def _each(rngs: Rng, part: Array) -> Rng:
    return jax.tree.map(lambda words: pick(words, part), rngs)
