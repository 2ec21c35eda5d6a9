"""What the loaders for differentially private training have in common.

`_imdb.py`, `_stackoverflow.py` and `_movielens.py` each open their files as a `Pairs`, and pass it
to `make_loader`. That sets the public rows aside, and returns a `PairLoader` over the others. The
core's `Plan` chooses the rows of each batch, and `take_from` reads them.
"""

import logging
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from jaxbatch._core import checks
from jaxbatch._data.dataset import Dataset
from jaxbatch._drivers.functions import take_from
from jaxbatch._feed.plan import Plan
from jaxbatch._running.background import in_background

_log = logging.getLogger("jaxbatch")

Pair: TypeAlias = tuple[np.ndarray, np.ndarray]


class Pairs:
    """The examples of two arrays `(x, y)` that are in use: those at `rows`, or else all of them.

    Only the row numbers are kept, so that leaving some rows out copies no data.
    """

    def __init__(self, arrays: Pair, rows: np.ndarray | None = None) -> None:
        self._dataset = Dataset(arrays, "(x, y)")
        if rows is None:
            rows = np.arange(self._dataset.size)
        self._rows = rows
        self.is_on_disk = isinstance(arrays[0], np.memmap)

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, positions: np.ndarray) -> Pair:
        """Return the examples at `positions`, which count only the rows that are in use."""
        return take_from(self._dataset, self._rows[positions])

    def remove(self, positions: np.ndarray) -> None:
        """Stop using the examples at `positions`. The others keep their order."""
        self._rows = np.delete(self._rows, positions)


class PairLoader:
    """Gives one epoch of NumPy `(x, y)` for each `for` or `as_numpy_iterator()`."""

    def __init__(self, pairs: Pairs, plan: Plan, num_batches: int) -> None:
        self._pairs = pairs
        self._plan = plan
        self._num_batches = num_batches
        self._epochs_begun = 0

    def __len__(self) -> int:
        return self._num_batches

    def __iter__(self) -> Iterator[Pair]:
        first_step = self._epochs_begun * len(self)
        self._epochs_begun += 1
        blocks = self._plan.blocks(first_step, first_step + len(self), length=1)
        positions = (block.rows[0] for block in blocks)

        if self._pairs.is_on_disk:
            depth = 2
        else:
            depth = 0  # Rows in memory are read without a thread.
        return in_background(positions, self._pairs.read, depth)

    def as_numpy_iterator(self) -> Iterator[Pair]:
        """Return the batches of the next epoch, as this method of `tf.data.Dataset` does."""
        return iter(self)


LoaderResult: TypeAlias = tuple[PairLoader, int] | tuple[PairLoader, int, Pair]
"""A loader and its number of examples, and then the public examples if any were asked for."""


def check_split(split: str | None) -> None:
    """Raise unless `split` names one of the two splits that every one of these datasets has."""
    checks.choice("split", split, ("train", "test"))


def make_loader(
    pairs: Pairs,
    batch_size: int,
    is_eval: bool,
    seed: int | None,
    drop_remainder: bool,
    public_split: float,
) -> LoaderResult:
    """Return what `imdb_loader` and the others return. The public rows are removed from `pairs`."""
    if not 0 <= public_split < 1:
        raise ValueError(f"public_split must be at least 0 and below 1, got {public_split}.")
    public = None
    if public_split > 0:
        num_public = int(public_split * len(pairs))
        order = np.random.default_rng(seed).permutation(len(pairs))
        public_positions = order[:num_public]
        public = pairs.read(public_positions)
        pairs.remove(public_positions)

    loader = _loader_over(pairs, batch_size, is_eval, seed, drop_remainder)
    if public is None:
        return loader, len(pairs)
    return loader, len(pairs), public


def _loader_over(
    pairs: Pairs, batch_size: int, is_eval: bool, seed: int | None, drop_remainder: bool
) -> PairLoader:
    """Return a loader of all of `pairs`. Evaluation is in order, and keeps its short last batch."""
    num_examples = len(pairs)
    if batch_size == -1:
        batch_size = num_examples
    else:
        batch_size = checks.integer("batch_size", batch_size)
    if is_eval:
        key = None
    else:
        key = np.random.SeedSequence(seed).generate_state(2)

    if is_eval or not drop_remainder:
        plan = Plan(key, num_examples, batch_size, "keep")
        return PairLoader(pairs, plan, plan.sampler.num_steps())
    if batch_size <= num_examples:
        plan = Plan(key, num_examples, batch_size, "drop")
        return PairLoader(pairs, plan, plan.sampler.num_steps())

    # The core refuses to drop an epoch's only batch, but these loaders then give an empty epoch.
    plan = Plan(key, num_examples, batch_size, "keep")
    _log.warning(
        "batch_size=%d is larger than the %d examples, so drop_remainder=True leaves no batch.",
        batch_size,
        num_examples,
    )
    return PairLoader(pairs, plan, num_batches=0)
