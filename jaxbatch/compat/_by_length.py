"""A PyTorch-style batch sampler for sequences of similar length."""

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
        self.data_source, self.bucket_boundaries = data_source, bucket_boundaries
        self.batch_size, self.drop_last = checks.integer("batch_size", batch_size), drop_last
        with turn(data_source):
            items = by_position(data_source)
            lengths = [_length(items[i], i) for i in range(len(items))]
        self.ind_n_len = list(enumerate(lengths))
        self.boundaries = checks.counts("bucket_boundaries", bucket_boundaries).tolist()
        self.buckets_min = np.array([np.iinfo(np.int32).min, *self.boundaries])
        self.buckets_max = np.array([*self.boundaries, np.iinfo(np.int32).max])
        self._sampler = Buckets(lengths, batch_size, boundaries=self.boundaries, remainder="keep")
        self._counts = np.bincount([self.element_to_bucket_id(None, length) for length in lengths])
        if drop_last and (never := self._counts[self._counts < batch_size].sum()):
            logging.getLogger("jaxbatch").info(
                "%d examples are in buckets smaller than a batch, and are always dropped.", never
            )

    def element_to_bucket_id(self, x: Any, seq_length: int) -> int:
        """The number of the bucket for `seq_length`. `x` is ignored."""
        return bisect.bisect_right(self.boundaries, seq_length)

    def __len__(self) -> int:
        if self.drop_last:
            return int((self._counts // self.batch_size).sum())
        return self._sampler.num_steps()

    def __iter__(self) -> Iterator[list[int]]:
        key = np.random.randint(2**32, size=2, dtype=np.uint32)
        plan = Plan(key, len(self.ind_n_len), self._sampler, None)
        batches = (b.rows[0].tolist() for b in plan.blocks(0, self._sampler.num_steps(), 1))
        return (batch for batch in batches if len(batch) == self.batch_size or not self.drop_last)


def _length(item: Any, index: int) -> int:
    has_fields = isinstance(item, tuple) and any(np.ndim(field) for field in item)
    if has_fields or isinstance(item, Mapping) or not hasattr(item, "__len__"):
        raise TypeError(
            f"data_source[{index}] is a {type(item).__name__}, not a sequence. Pass the sequences "
            "alone; the indices then serve for the whole dataset."
        )
    return len(item)
