"""`NumpyLoader` has the arguments of PyTorch's `DataLoader`, and gives NumPy.

This module chooses the indices of each batch, and says how its records are collated. A
`BatchReader` reads them: directly, or through the workers of `_workers.py` if there are any.
"""

import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, cast

import jax
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import PyTree, ceil_div
from jaxbatch._reading.stack import stack
from jaxbatch._running.background import in_background
from jaxbatch._running.processes import ProcessPool
from jaxbatch._sources.map_style import require_map_style
from jaxbatch._sources.records import call_collate
from jaxbatch.compat._batch_reader import BatchReader, MakeBatch
from jaxbatch.compat._workers import (
    Job,
    Workers,
    epoch_seeds,
    read_in_main_process,
    read_in_processes,
)

_log = logging.getLogger("jaxbatch")
# Without a handler, `logging` would print a warning itself.
_log.addHandler(logging.NullHandler())


class NumpyLoader:
    """PyTorch's `DataLoader` with `numpy_collate`, over any map-style dataset.

    `np.random.seed` sets the shuffle, and `pin_memory` has no effect. Workers take turns in this
    process, one batch at a time. Each has its own state of `random`, NumPy and PyTorch, derived
    from the global state and the epoch, and `worker_init_fn` runs under that. With
    `processes=True` they are real processes, which give the same batches, and last across epochs.

    Examples:
        >>> [y.tolist() for x, y in jb.compat.NumpyLoader([(0.5, i) for i in range(3)], 2)]
        [[0, 1], [2]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        *,
        processes: bool = False,
    ) -> None:
        require_map_style(dataset)
        if sampler is not None and shuffle:
            raise ValueError("sampler decides the order, so leave out shuffle=True.")
        if batch_sampler is not None:
            if batch_size != 1 or shuffle or sampler is not None or drop_last:
                raise ValueError(
                    "batch_sampler decides the batches, so leave out batch_size, shuffle, sampler "
                    "and drop_last."
                )
            batch_size = None
        elif batch_size is not None:
            batch_size = checks.integer("batch_size", batch_size)
        elif drop_last:
            raise ValueError("batch_size=None turns batching off, so leave out drop_last=True.")
        if timeout < 0:
            raise ValueError(f"timeout must not be negative, got {timeout}. 0 means no limit.")
        self.num_workers = checks.integer("num_workers", num_workers, low=0, high=1024)
        if processes and self.num_workers == 0:
            raise ValueError("processes=True needs workers to run. Pass num_workers=1 or more.")
        if self.num_workers > 1 and not processes:
            _log.warning("Workers take turns in this process. processes=True runs them at once.")

        self.dataset = dataset
        self.batch_size = batch_size
        self.shuffle = bool(shuffle)
        self.sampler = sampler
        self.batch_sampler = batch_sampler
        self.pin_memory = pin_memory
        self.drop_last = drop_last
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self._uses_processes = bool(processes)
        self._pool: ProcessPool | None = None
        self._epochs_begun = 0

        # `InfiniteDataLoader` has arguments that replace these three.
        self.collate_fn: Callable[[Any], PyTree] | None = None
        self._shuffle_rng: Any = np.random
        self._prefetch_factor = 2

    def __len__(self) -> int:
        # As in PyTorch, this raises a TypeError for a sampler that has no length.
        if self.batch_sampler is not None:
            return len(cast(Sized, self.batch_sampler))
        if self.sampler is not None:
            num_examples = len(cast(Sized, self.sampler))
        else:
            num_examples = len(self.dataset)

        if self.batch_size is None:
            return num_examples
        if self.drop_last:
            return num_examples // self.batch_size
        return ceil_div(num_examples, self.batch_size)

    def __iter__(self) -> Iterator[PyTree]:
        # The seeds come first, since the shuffle advances the generator that they are made from.
        seeds = epoch_seeds(self._epochs_begun)
        self._epochs_begun += 1
        index_batches = self._index_batches()
        reader = BatchReader(self.dataset, self._batch_maker())
        if self.num_workers == 0:
            return in_background(index_batches, reader.read_batch, depth=0)

        workers = Workers(reader, self.worker_init_fn)
        worker_numbers = itertools.cycle(range(self.num_workers))
        jobs = (Job(next(worker_numbers), seeds, indices) for indices in index_batches)
        timeout = None
        if self.timeout:
            timeout = self.timeout

        if self._uses_processes:
            pool = self._start_pool(workers)
            depth = self.num_workers * self._prefetch_factor
            return read_in_processes(pool, jobs, depth, timeout)
        for worker in range(self.num_workers):
            workers.begin_epoch(worker, seeds)
        return read_in_main_process(workers, jobs, timeout)

    def _index_batches(self) -> Iterator[list[Any]]:
        """Return the indices of each batch of a new epoch. Any shuffle is drawn at once."""
        if self.batch_sampler is not None:
            return map(list, self.batch_sampler)

        order: Iterable[Any]
        if self.sampler is not None:
            order = self.sampler
        elif self.shuffle:
            permutation = self._shuffle_rng.permutation(len(self.dataset))
            order = map(int, permutation)
        else:
            order = range(len(self.dataset))

        if self.batch_size is None:
            return ([index] for index in order)
        return _in_batches(iter(order), self.batch_size, self.drop_last)

    def _batch_maker(self) -> MakeBatch:
        """Return the function that turns records into a batch.

        It is sent to worker processes, so it must not refer to the loader and its pool.
        """
        if self.batch_size is None and self.batch_sampler is None:
            return functools.partial(_convert_one_record, self.collate_fn)
        if self.collate_fn is None:
            return functools.partial(stack, like_torch=True)
        return functools.partial(_collate_to_numpy, self.collate_fn)

    def _start_pool(self, workers: Workers) -> ProcessPool:
        """Return the worker processes, which last from one epoch to the next."""
        if self._pool is None or self._pool.count != self.num_workers:
            self._pool = ProcessPool(self.num_workers)
        # The dataset is sent in every epoch, so that the workers see its changes, as in PyTorch.
        self._pool.start(workers)
        return self._pool


def _in_batches(indices: Iterator[Any], batch_size: int, drop_last: bool) -> Iterator[list[Any]]:
    """Yield lists of `batch_size` indices. The last may be short, unless `drop_last` is set."""
    while True:
        batch = list(itertools.islice(indices, batch_size))
        if not batch:
            return
        if len(batch) == batch_size or not drop_last:
            yield batch


def _convert_one_record(
    collate_fn: Callable[[Any], PyTree] | None, records: Any, indices: list[Any], x64: bool
) -> PyTree:
    """Return the only record, without a batch axis. PyTorch does this for `batch_size=None`."""
    record = records[0]
    if collate_fn is not None:
        record = call_collate(collate_fn, record, indices)
    return jax.tree.map(_array_to_numpy, record)


def _collate_to_numpy(
    collate_fn: Callable[[Any], PyTree], records: Any, indices: list[Any], x64: bool
) -> PyTree:
    """Return what the user's `collate_fn` makes of the records, with its arrays in NumPy."""
    batch = call_collate(collate_fn, records, indices)
    return jax.tree.map(_array_to_numpy, batch)


def _array_to_numpy(leaf: Any) -> Any:
    """Return a tensor or an image as a NumPy array, and any other leaf as it is."""
    if hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__"):
        return dtypes.to_numpy(leaf, "A leaf of the batch")
    return leaf
