"""Several datasets in fixed proportions."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, last_where, locate, namespace, offsets_of, uint32
from jaxbatch._core.rng import Rng, unpermute
from jaxbatch._core.wide import Wide
from jaxbatch._data.dataset import count_examples
from jaxbatch._sources.interface import Source
from jaxbatch.samplers import _stages
from jaxbatch.samplers._chunks import Chunks
from jaxbatch.samplers._epochs import Epochs
from jaxbatch.samplers._lanes import Lanes
from jaxbatch.samplers._protocol import Sampler, Selection, Shape, Stream, epoch_count, slots
from jaxbatch.samplers._stages import Staged

_SLOTS = 2**32 - 1  # folded into the key to shuffle a batch; it is no part's number


class Mixture(Sampler):
    """Interleaves datasets that `concat` laid end to end, in proportion to `weights`.

    After every step, each part's count is within `ceil(log2(parts))` examples of its share. Each
    part goes through its own shuffled epochs, without replacement. An epoch of the mixture ends
    with the first step that brings it to `sum(sizes)` examples.

    `weights` and `batch_size` may have stages, as a dict from the first step to the value. Each
    part then goes on from where it stood, and counts follow the weights from their stage on.

    Args:
        sizes: The number of examples in each part; or the part's `Epochs` or `Chunks`, whose order
            it then follows, whatever that one's batch size and remainder.
        weights: Each part's share of the examples drawn. They need not sum to 1.
        batch_size: The size over all devices and hosts.
        shuffle: Shuffle each batch's slots. Otherwise the parts come in a regular pattern, and a
            microbatch or a device may get only one of them.

    Examples:
        >>> sampler = jb.Mixture([100, 2], [3, 1], 8)
        >>> jb.indices_at(None, 102, sampler, step=0).tolist()
        [0, 1, 100, 2, 3, 4, 101, 5]
    """

    tables = ("_left_shares", "_drawn", "_starts", "_sizes", "_order", "_is_laned")

    def __init__(
        self,
        sizes: Sequence[int | Epochs | Chunks],
        weights: Staged[Sequence[float]],
        batch_size: Staged[int],
        *,
        shuffle: bool = False,
    ) -> None:
        counts, laned = _read_sizes(sizes)
        self.num_examples = n = count_examples(int(counts.sum()))
        self._starts, self._sizes = offsets_of(counts).astype(np.int32), counts.astype(np.uint32)
        self._counts, self.shuffle = tuple(counts.tolist()), bool(shuffle)

        # The parts that follow `Chunks`. In their tables, any other part is a single chunk.
        self._laned = tuple((i, part._stream) for i, part in laned.items())
        orders = {i: part._order.part(0) for i, part in laned.items()}
        tables = [orders.get(i, (1, counts[i : i + 1])) for i in range(len(counts))]
        self._order = Lanes.of(tables) if laned else None
        self._is_laned = np.isin(np.arange(len(counts)), list(laned)) if laned else None

        self._batch_sizes = _stages.read_batch_sizes(batch_size)
        self.batch_size = _stages.before(self._batch_sizes, _stages.NEVER)
        self.shapes = tuple(dict.fromkeys(Shape(size) for _, size in self._batch_sizes))
        self._stages = _stages.lay_out(n, self._batch_sizes, "wrap")
        self._epoch_stages = _stages.lay_out(n, self._batch_sizes, "pad")  # epochs end with a step
        if len(self._stages) == 1:
            self.steps_per_epoch = -(-n // self.batch_size)

        self._depth = (len(counts) - 1).bit_length()
        trees = _stages.read_stages("weights", weights, functools.partial(_dealing_tree, counts))
        self._firsts = tuple(step for step, _ in trees)
        self._changes = tuple(sorted({*self._firsts, *dict(self._batch_sizes)} - {0}))
        self._left_shares = Wide.of([share for _, tree in trees for share in tree])
        firsts = _stages.examples_before(np.array(self._firsts, np.uint32), n, self._stages)[0]
        self._origins = tuple(firsts.numpy().tolist())  # the examples before each stage of weights
        drawn, parts = [np.zeros(len(counts), np.uint64)], np.arange(len(counts), dtype=np.uint32)
        for stage, examples in enumerate(np.diff(self._origins).tolist()):
            drawn.append(drawn[-1] + self._dealt(uint32(stage), Wide.of([examples]), parts).numpy())
        self._drawn = Wide.of(np.concatenate(drawn))  # from each part, before each stage

    def num_steps(self, epochs: int = 1) -> int:
        """The number of steps in the first `epochs` epochs."""
        epoch, n = epoch_count(epochs), self.num_examples
        return _stages.first_step_of(epoch, n, self._epoch_stages, wraps=False)

    def select(self, rng: Rng, steps: Array) -> Selection:
        start, size, stage = self._since_weights(steps)
        slot = slots(steps, max(shape.size for shape in self.shapes))
        if self.shuffle:
            slot = uint32(rng.fold(_SLOTS).fold(steps).permute(size, slot % size))
        # How many examples reached this node before each slot's own.
        count = start.plus(slot)
        node = count.low * 0 + 1
        for _ in range(self._depth):
            went_left, goes_left = self._deal(stage, node, count)
            count = went_left.where(goes_left, count.minus(went_left))
            node = 2 * node + uint32(~goes_left)
        part = node - uint32(2**self._depth)
        if len(self._firsts) > 1:
            count = count.plus(self._drawn.at(stage * uint32(len(self._counts)) + part))
        epochs, positions = count.divmod(self._sizes[part])
        rows = self._starts[part] + rng.fold(part).fold(epochs).permute(
            self._sizes[part], positions
        )
        if self._order and self._is_laned is not None and rng.keyed:
            xp, here = namespace(steps), self._is_laned[part]
            rngs = rng.fold(xp.arange(len(self._counts), dtype=np.uint32))
            rows = xp.where(here, self._order.rows(rngs, part, epochs, positions, here), rows)
        return Selection(rows, None, _stages.shape_numbers(self.shapes, size))

    def fingerprint(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"sizes": self._sizes} | self._staged(_stages.NEVER)
        if self._order:
            settings["orders"] = [(i, *self._order.part(i)) for i, _ in self._laned]
        return settings | ({"shuffle": 1} if self.shuffle else {})

    def _staged(self, step: int) -> dict[str, Any]:
        trees = zip(*(x.reshape(len(self._firsts), -1) for x in self._left_shares), strict=True)
        weights = tuple(zip(self._firsts, trees, strict=True))
        return {
            "weights": _stages.before(weights, step),
            "batch_size": _stages.before(self._batch_sizes, step),
        }

    def _streams(self, keyed: bool) -> list[Stream]:
        parts, stages = (np.arange(len(x), dtype=np.uint32) for x in (self._counts, self._firsts))
        shares = self._dealt(stages[:, None], Wide.of([2**40]), parts[None]).numpy() / 2**40
        rarest = np.where(shares > 0, shares, np.inf).min(0) * np.ones(len(parts))
        streams, laned = [], dict(self._laned)
        for i in np.flatnonzero(rarest < np.inf).tolist():
            own = laned.get(i, Stream(0, self._counts[i]))
            if not keyed:
                own = own._replace(lanes=1)
            elif self._order and i in laned:
                own = own._replace(chunks=self._order.part(i)[1])
            streams.append(own._replace(start=int(self._starts[i]), share=float(rarest[i])))
        return streams

    def _check_parts(self, sizes: tuple[int, ...]) -> None:
        ours, theirs = ([size for size in each if size] for each in (self._counts, sizes))
        if ours != theirs and sorted(ours) == sorted(theirs):
            warnings.warn(
                f"The Mixture has sizes {ours}, but the data is a concat of {theirs} rows, so the "
                "weights fall on other datasets. List sizes and weights in the order of the "
                "concat.",
                stacklevel=4,
            )

    def _steps_of(self, rng: Rng, epoch: int, rows: np.ndarray) -> np.ndarray:
        parts = locate(self._starts, rows).astype(np.uint32)
        within, sizes = rows - self._starts[parts], self._sizes[parts]
        positions = unpermute(rng.fold(parts).fold(epoch), sizes, within).astype(np.uint64)
        for number, _ in self._laned:
            if self._order and rng.keyed and (here := parts == number).any():
                order = Lanes.of([self._order.part(number)])
                positions[here] = order.positions(rng.fold(number), epoch, within[here])
        turn = positions + sizes.astype(np.uint64) * np.uint64(epoch)

        def is_still_to_come(steps: Array) -> np.ndarray:
            count, _, stage = self._since_weights(steps.astype(np.uint32))
            before = self._drawn.at(stage * uint32(len(self._counts)) + parts)
            return before.plus(self._dealt(stage, count, parts)).numpy() <= turn

        steps = last_where(is_still_to_come, 2**31, np.zeros(rows.shape, np.int64), unroll=True)
        return np.where(is_still_to_come(steps + 1), -1, steps)

    def _since_weights(self, steps: Array) -> tuple[Wide, Array, Array]:
        """The examples before each step under its weights, its size, and the weights' stage."""
        start, size = _stages.examples_before(steps, self.num_examples, self._stages)
        if len(self._firsts) == 1:
            return start, size, uint32(0)
        stage = uint32(_stages.in_force(list(self._firsts), steps))
        return start.minus(Wide.of(self._origins).at(stage)), size, stage

    def _deal(self, stage: Array, node: Array, count: Wide) -> tuple[Wide, Array]:
        """Of `count` examples at a node, how many went left; and whether the next one does."""
        # The left child has had round(count * share), and gets the next one if that number rises.
        share = self._left_shares.at(stage * uint32(2**self._depth) + node)
        whole, fraction = count.times(share)
        went_left = whole.plus(fraction.high >> 31)
        fraction = Wide(fraction.high ^ np.uint32(2**31), fraction.low)
        return went_left, fraction.plus(share).below(fraction)

    def _dealt(self, stage: Array, count: Wide, parts: Array) -> Wide:
        """How many of a stage's first `count` examples went to each of `parts`."""
        leaves = parts + uint32(2**self._depth)
        for level in reversed(range(self._depth)):
            went_left, _ = self._deal(stage, leaves >> (level + 1), count)
            count = count.minus(went_left).where((leaves >> level) % 2 == 1, went_left)
        return count


def _read_sizes(sizes: Any) -> tuple[np.ndarray, dict[int, Chunks]]:
    if not isinstance(sizes, list | tuple):
        return checks.counts("sizes", sizes), {}
    for i, part in enumerate(sizes):
        is_data = isinstance(part, Source | dict)
        if is_data or (isinstance(part, Sampler) and type(part) not in (Epochs, Chunks)):
            raise TypeError(
                f"sizes[{i}] must be a number of examples, an Epochs or a Chunks; got a "
                f"{type(part).__name__}. Pass each part's length, and give the driver their concat."
            )
    counts = checks.counts("sizes", [getattr(part, "num_examples", part) for part in sizes])
    return counts, {i: part for i, part in enumerate(sizes) if isinstance(part, Chunks)}


def _dealing_tree(counts: np.ndarray, weights: Any) -> list[int]:
    """A binary tree as a heap, with the parts as its leaves. Each node deals the examples that
    reach it to its two children; it stores the left one's share, in units of 2**-64."""
    shares = checks.weights(weights)
    if len(counts) != len(shares):
        raise ValueError(
            f"sizes has {len(counts)} entries and weights has {len(shares)}. Their lengths "
            "must match: give one weight per part."
        )
    if (empty := (counts == 0) & (shares > 0)).any():
        raise ValueError(f"Part {empty.argmax()} is empty, so its weight must be 0.")
    leaves = 2 ** (len(counts) - 1).bit_length()
    tree = [0] * leaves + [checks.exact("weights", share) for share in shares.tolist()]
    tree += [0] * (2 * leaves - len(tree))
    left_shares = [0] * leaves
    for node in range(leaves - 1, 0, -1):
        tree[node] = tree[2 * node] + tree[2 * node + 1]
        if tree[node]:
            left_shares[node] = min(math.ceil(tree[2 * node] * 2**64 / tree[node]), 2**64 - 1)
    return left_shares
