"""`BySequenceLengthSampler` is a PyTorch-style batch sampler for sequences of similar length.

The core's `Buckets` chooses the batches. This module measures the sequences, draws each pass's key
from NumPy's global generator, and gives the rows as lists.
"""

import bisect
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbatch._core import checks
from jaxbatch._feed.plan import Plan
from jaxbatch._running.turns import turn
from jaxbatch._sources.map_style import by_position
from jaxbatch.samplers import Buckets

_log = logging.getLogger("jaxbatch")


class BySequenceLengthSampler:
    """Yields lists of indices of similar length, for a `DataLoader`'s `batch_sampler`.

    Each pass shuffles within the buckets and then the batches; `np.random.seed` reproduces it.

    Args:
        data_source: The sequences. An item's length is its first dimension.
        bucket_boundaries: Rising lengths. A bucket includes its lower boundary and excludes its
            upper, and there is one more at each end.
        batch_size: The size of a batch.
        drop_last: Whether to drop each bucket's last batch if it is short.

    Examples:
        >>> sampler = jb.compat.BySequenceLengthSampler([np.ones(n) for n in (1, 9, 2, 8)], [5], 2)
        >>> sorted(map(sorted, sampler))
        [[0, 2], [1, 3]]
    """

    def __init__(
        self,
        data_source: Any,
        bucket_boundaries: Sequence[int],
        batch_size: int = 64,
        drop_last: bool = True,
    ) -> None:
        self.data_source = data_source
        self.bucket_boundaries = bucket_boundaries
        self.batch_size = checks.integer("batch_size", batch_size)
        self.drop_last = drop_last

        lengths = _measure_lengths(data_source)
        self.ind_n_len = list(enumerate(lengths))
        self.boundaries = checks.counts("bucket_boundaries", bucket_boundaries).tolist()
        int32_limits = np.iinfo(np.int32)
        self.buckets_min = np.array([int32_limits.min, *self.boundaries])
        self.buckets_max = np.array([*self.boundaries, int32_limits.max])

        # `Buckets` keeps the short batches, and `__iter__` drops them. With `remainder="drop"` it
        # would refuse data that has no full batch, for which this sampler is merely empty.
        self._buckets = Buckets(lengths, batch_size, boundaries=self.boundaries, remainder="keep")
        bucket_ids = [self.element_to_bucket_id(None, length) for length in lengths]
        self._bucket_sizes = np.bincount(bucket_ids)
        if drop_last:
            self._log_examples_never_used()

    def element_to_bucket_id(self, x: Any, seq_length: int) -> int:
        """Return the number of the bucket for `seq_length`. `x` is ignored."""
        return bisect.bisect_right(self.boundaries, seq_length)

    def __len__(self) -> int:
        if self.drop_last:
            full_batches = self._bucket_sizes // self.batch_size
            return int(full_batches.sum())
        return self._buckets.num_steps()

    def __iter__(self) -> Iterator[list[int]]:
        # The key is drawn here, and not in the generator, so a pass is fixed once it has begun.
        key = np.random.randint(2**32, size=2, dtype=np.uint32)
        plan = Plan(key, len(self.ind_n_len), self._buckets, remainder=None)
        return self._batches(plan)

    def _batches(self, plan: Plan) -> Iterator[list[int]]:
        for block in plan.blocks(0, self._buckets.num_steps(), length=1):
            batch = block.rows[0].tolist()
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def _log_examples_never_used(self) -> None:
        is_too_small = self._bucket_sizes < self.batch_size
        num_never_used = self._bucket_sizes[is_too_small].sum()
        if num_never_used > 0:
            _log.info(
                "%d examples are in buckets smaller than a batch, and are always dropped.",
                num_never_used,
            )


def _measure_lengths(data_source: Any) -> list[int]:
    """Read every item of `data_source`, and return their lengths."""
    lengths = []
    with turn(data_source):
        items = by_position(data_source)
        for index in range(len(items)):
            item = items[index]
            if not _is_sequence(item):
                raise TypeError(
                    f"data_source[{index}] is a {type(item).__name__}, not a sequence. Pass the "
                    "sequences alone; the indices then serve for the whole dataset."
                )
            lengths.append(len(item))
    return lengths


def _is_sequence(item: object) -> bool:
    """Return whether `len(item)` is a length. For a dict or an `(x, y)`, it counts the fields."""
    if isinstance(item, Mapping):
        return False
    if isinstance(item, tuple):
        return all(np.ndim(element) == 0 for element in item)
    return hasattr(item, "__len__")
