"""The first phase: from a key and steps to row numbers."""

import bisect
import functools
import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, is_traced, run_edges, short_name, uint32
from jaxbatch._core.rng import SAMPLING, from_key
from jaxbatch._data.dataset import Dataset, count_examples, is_count
from jaxbatch._feed.block import BatchShape, Block
from jaxbatch._placement.shard import our_launches
from jaxbatch.samplers import Epochs, Mixture, Rng, Sampler, Selection, Shape
from jaxbatch.samplers._mixture import check_parts, count_select_calls
from jaxbatch.samplers._protocol import length_in, name_for, select, select_on_host

# Rows are chosen this many at a time: enough to share a call's cost, and few enough to stay cached.
ROWS_AT_ONCE = 2**15


class Plan:
    """A key and a sampler, checked against the data (or its size) that they are for."""

    def __init__(self, key: Any, data: Dataset | PyTree, sampler: Any, remainder: Any) -> None:
        self.key = from_key(key)
        self.rng = self.key.fold(SAMPLING)
        if isinstance(data, Dataset):
            dataset = data
            leaves = _padded_leaves(dataset)
            sampler = _as_sampler(sampler, dataset.count(), remainder)
            sampler.check(self.key.keyed, dataset.ragged())
        else:
            leaves = ()
            sampler = _as_sampler(sampler, count_examples(data), remainder)
            sampler.check(self.key.keyed, {})
        if isinstance(sampler, Mixture) and not is_count(data):
            if not isinstance(data, Dataset):
                data = Dataset(data, numeric=False)
            check_parts(sampler, data.sources)

        tables = [x for x in jax.tree.leaves(sampler) if not isinstance(x, np.ndarray)]
        self.is_traced = is_traced(self.rng, tables)
        if tables and not is_traced(tables):
            sampler = jax.tree.map(jax.device_get, sampler)
        self.sampler: Sampler = sampler
        self.shapes, self.shape_numbers, self.width = _batch_shapes(tuple(sampler.shapes), leaves)

    def require_one_shape(self, what: str) -> None:
        if len(self.shapes) > 1:
            raise ValueError(
                f"{what} needs batches of one shape, but {self.sampler!r} gives {len(self.shapes)} "
                "shapes. Use scan or Loader, or batch_at with a concrete step. Or ask for one "
                'shape, with remainder="pad", Buckets(boundaries=1) or Ramp(shapes=1). In a '
                "Mixture, all the parts need the same one."
            )

    def epoch_range(self, epoch: Any, epochs: int = 1) -> tuple[Array | int, int]:
        """Return the first step of `epoch`, and the number of steps in `epochs` from there."""
        epoch = checks.counter("epoch", epoch)
        if not is_traced(epoch):
            first = self.sampler.num_steps(epoch)
            return first, self.sampler.num_steps(epoch + epochs) - first
        per_epoch = self.sampler.steps_per_epoch
        if per_epoch is None:
            raise ValueError(
                f"The epochs of {self.sampler!r} differ in length, so epoch cannot be traced. "
                "Pass a Python int, or count steps: scan(start=, steps=) or batch_at."
            )
        return epoch * uint32(per_epoch), epochs * per_epoch

    def block(self, first: Array | int, count: int) -> Block:
        """Return `count` steps from `first` on, which must have one shape."""
        check_steps(first, count)
        if self.is_traced or is_traced(first):
            steps, selection = _select_in_jax(self.sampler, self.rng, uint32(first), count)
            return Block(self.shapes[0], steps, selection.rows, selection.mask)
        if not count:
            return self.block(0, 1)[:0]
        first = int(first)
        if count == 1:
            return self._select(first, 1)[0]
        blocks = list(self.blocks(first, first + count, max(1, ROWS_AT_ONCE // self.width)))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)

    def blocks(self, start: int, stop: int, length: int, longest: int = 0) -> Iterator[Block]:
        """Yield the steps from `start` to `stop` in NumPy, in blocks of at most `length` steps.

        With `longest`, which is a multiple of `length`, the blocks grow to that.
        """
        longest = max(length, longest)
        for run in self._runs(start, stop, length, self._steps_at_once(longest)):
            done = 0
            while done < len(run):
                yield run[done : done + length]
                done += length
                length = min(2 * length, longest)

    def can_compile(self) -> bool:
        """Only `Epochs` is known to have no tables to transfer, and no rows that need checking."""
        return type(self.sampler) is Epochs and len(self.shapes) == 1

    def compiled_blocks(
        self, start: int, stop: int, length: int, *, fetch: bool
    ) -> Iterator[Block]:
        """Yield what `blocks` does, with the rows chosen by a program on the default device.

        With `fetch` they come back as NumPy. Otherwise they stay there, and are always those of
        `length` steps, even in a last block that has fewer.
        """
        count = self._steps_at_once(length) if fetch else length
        with our_launches():
            rng = jax.device_put(self.rng)
            _, upcoming = _select_in_jax(self.sampler, rng, uint32(start), count)
        while start < stop and start + count <= checks.LIMIT:
            steps = np.arange(start, min(start + count, stop), dtype=np.uint32)
            block = Block(self.shapes[0], steps, upcoming.rows, upcoming.mask)
            start += count
            with our_launches():
                # It is launched early, since a program waits for the steps that were before it.
                _, upcoming = _select_in_jax(self.sampler, rng, uint32(start), count)
                if fetch:
                    block = jax.tree.map(np.asarray, block)
            if not fetch:
                yield block
                continue
            for first in range(0, len(block), length):
                yield block[first : min(first + length, len(block))]
        yield from self.blocks(start, stop, length)

    def _steps_at_once(self, length: int) -> int:
        """Return how many steps have their rows chosen together: a multiple of `length`."""
        # A mixture of batches makes a call for each part, so its steps have more calls to share.
        times_more = min(max(1, count_select_calls(self.sampler) // 3), 64)
        return max(1, ROWS_AT_ONCE * times_more // (self.width * length)) * length

    def _runs(self, start: int, stop: int, count: int, most: int) -> Iterator[Block]:
        """Yield runs of steps of one shape. They are short at first, for a quick first batch."""
        while start < stop:
            check_steps(start, 1)
            count = min(count, stop - start, checks.LIMIT + 1 - start)
            try:
                runs = self._select(start, count)
            except Exception:
                if count == 1:
                    raise
                # Go on step by step, to deliver the steps before the one at fault.
                count = most = 1
                continue
            yield from runs
            start += count
            count = min(8 * count, most)

    def _select(self, first: int, count: int) -> list[Block]:
        """Choose the rows of some steps. A new block begins wherever the shape changes."""
        steps = np.arange(first, first + count, dtype=np.uint32)
        rows, mask, shapes = select_on_host(self.sampler, self.rng, steps)
        if shapes is None:
            return [Block(self.shapes[0], steps, rows, mask)]
        numbers = np.take(self.shape_numbers, shapes)
        runs = []
        for start, stop in itertools.pairwise(run_edges(numbers).tolist()):
            shape = self.shapes[numbers[start]]
            real = None if mask is None else mask[start:stop, : shape.size]
            runs.append(Block(shape, steps[start:stop], rows[start:stop, : shape.size], real))
        return runs


@functools.partial(jax.jit, static_argnums=3)
def _select_in_jax(sampler: Sampler, rng: Rng, first: Array, count: int) -> tuple[Array, Selection]:
    steps = first + jnp.arange(count, dtype=np.uint32)
    return steps, select(sampler, rng, steps)


def check_steps(first: Array | int, count: int) -> None:
    if not is_traced(first) and first + count - 1 > checks.LIMIT:
        raise ValueError(
            f"This reaches step {first + count - 1:,}, but the last step is {checks.LIMIT:,}. "
            "Go on from step 0 with a new key."
        )


def epoch_of(sampler: Sampler, step: int) -> int:
    """Return the epoch that `step` belongs to."""
    if sampler.steps_per_epoch is not None:
        return step // sampler.steps_per_epoch
    bound = 1
    while sampler.num_steps(bound) <= step:
        bound *= 2
    return bisect.bisect_right(range(bound), step, key=sampler.num_steps) - 1


def _as_sampler(sampler: Any, size: int, remainder: Any) -> Sampler:
    if isinstance(sampler, np.ndarray | jax.Array) and sampler.ndim:
        raise TypeError(
            f"sampler must be a batch size or a sampler, got an array of shape {sampler.shape}. "
            "Pass all the data as one pytree, such as (x, y), and then the batch size."
        )
    is_stages = isinstance(sampler, Mapping) and all(isinstance(step, int) for step in sampler)
    if is_stages or isinstance(sampler, numbers.Number | np.ndarray | jax.Array):
        return Epochs(size, sampler, remainder=remainder)
    if not isinstance(sampler, Sampler):
        raise TypeError(
            "sampler must be a batch size or a jaxbatch sampler, such as Epochs(data, 128); "
            f"got {sampler!r}."
        )
    if remainder is not None:
        raise ValueError(
            f"remainder={remainder!r} only goes with a plain batch size. Leave it out, and pass it "
            "to the sampler if that takes one."
        )
    if sampler.num_examples != size:
        raise ValueError(
            f"The sampler was built for {sampler.num_examples} examples, but the data has {size}. "
            "Build it from this data. The data of a Mixture is the concat of its parts, and each "
            "sampler in it is built from its own part."
        )
    return sampler


# What a sampler's shapes mean for the leaves of one dataset

_Leaves: TypeAlias = tuple[tuple[str, tuple[tuple[str, int], ...]], ...]
"""The name of each leaf, with the name and the greatest length of each field that it pads."""


def _padded_leaves(dataset: Dataset) -> _Leaves:
    if not any(source.spec.padded for source in dataset.sources):
        return ()
    pairs = zip(dataset.paths, dataset.sources, strict=True)
    return tuple((short_name(path), tuple(source.spec.padded.items())) for path, source in pairs)


@functools.lru_cache(maxsize=64)  # A mixture may have hundreds, and `batch_at` asks at every call.
def _batch_shapes(
    shapes: tuple[Shape, ...], leaves: _Leaves
) -> tuple[tuple[BatchShape, ...], tuple[int, ...], int]:
    """Return the shapes that differ on these leaves, the number of each, and the largest size."""
    number_of: dict[BatchShape, int] = {}
    numbers = []
    for shape in shapes:
        numbers.append(number_of.setdefault(_batch_shape(shape, leaves), len(number_of)))
    return tuple(number_of), tuple(numbers), max(shape.size for shape in number_of)


def _batch_shape(shape: Shape, leaves: _Leaves) -> BatchShape:
    if isinstance(shape.length, tuple):
        _refuse_misspelling([name for name, _ in shape.length], leaves)
    lengths = []
    for leaf, fields in leaves:
        padded_to = []
        for field, longest in fields:
            length = length_in(shape, _joined(leaf, field))
            padded_to.append((field, longest if length is None else int(length)))
        lengths.append(tuple(padded_to))
    return BatchShape(int(shape.size), tuple(lengths))


def _refuse_misspelling(names: list[str], leaves: _Leaves) -> None:
    """A leaf may be left out of the lengths, but not beside a name that was likely meant for it."""
    padded = [_joined(leaf, field) for leaf, fields in leaves for field, _ in fields]
    others = [leaf for leaf, fields in leaves if not fields]
    left_out = [leaf for leaf in padded if name_for(leaf, names) is None]
    unused = [x for x in names if all(name_for(leaf, [x]) is None for leaf in padded + others)]
    if left_out and unused:
        raise ValueError(
            f"The sampler has lengths for {unused}, which name no leaf, and none for the ragged "
            f"leaf {left_out[0]!r}. Name them like the leaves, which are {padded}, or pass one "
            "array of lengths for all."
        )


def _joined(leaf: str, field: str) -> str:
    return "/".join(filter(None, [leaf, field]))
