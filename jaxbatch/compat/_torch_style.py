"""Loaders with the arguments of PyTorch's `DataLoader`, which give NumPy."""

import collections
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import PyTree, ceil_div
from jaxbatch._reading.stack import stack
from jaxbatch._running.background import in_background
from jaxbatch._running.processes import ProcessPool
from jaxbatch._sources.map_style import require_map_style
from jaxbatch._sources.records import call_collate
from jaxbatch.compat._reading import AnyBatches
from jaxbatch.compat._workers import Workers, epoch_seeds

_log = logging.getLogger("jaxbatch")
_log.addHandler(logging.NullHandler())


def numpy_collate(examples: Sequence[Any]) -> PyTree:
    """Stack examples into NumPy arrays.

    Tuples and lists become a list of stacked fields. Dicts and named tuples keep their structure.

    Examples:
        >>> jb.compat.numpy_collate([(np.zeros(2), 1), (np.ones(2), 0)])[1]
        array([1, 0])
    """
    if not len(examples):
        raise ValueError("examples is empty. There must be at least one to collate.")
    return stack(examples, range(len(examples)), dtypes.x64_enabled(), like_torch=True)


class FlattenAndCast:
    """A transform that turns an image into a flat float32 array.

    Examples:
        >>> jb.compat.FlattenAndCast()([[1, 2], [3, 4]])
        array([1., 2., 3., 4.], dtype=float32)
    """

    def __call__(self, pic: Any) -> np.ndarray:
        return dtypes.to_numpy(pic, "pic").astype(np.float32).ravel()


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
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.shuffle, self.sampler, self.batch_sampler = bool(shuffle), sampler, batch_sampler
        self.num_workers = checks.integer("num_workers", num_workers, 0, 1024)
        self.pin_memory, self.timeout, self.worker_init_fn = pin_memory, timeout, worker_init_fn
        self.collate_fn: Callable[[Any], PyTree] | None = None
        self._random: Any = np.random
        self._batches_per_worker = 2
        self._processes, self._epochs = bool(processes), 0
        self._pool: ProcessPool | None = None
        if processes and not self.num_workers:
            raise ValueError("processes=True needs workers to run. Pass num_workers=1 or more.")
        if self.num_workers > 1 and not processes:
            _log.warning("Workers take turns in this process. processes=True runs them at once.")

    def __len__(self) -> int:
        if self.batch_sampler is not None:
            return len(self.batch_sampler)  # type: ignore[arg-type]
        count = len(self.dataset if self.sampler is None else self.sampler)  # type: ignore[arg-type]
        size = self.batch_size or 1
        return count // size if self.drop_last else ceil_div(count, size)

    def __iter__(self) -> Iterator[PyTree]:
        seeds, count, timeout = epoch_seeds(self._epochs), self.num_workers, self.timeout or None
        self._epochs += 1
        groups = self._groups()
        # What reads must not refer to the loader, which would then be pickled with it.
        batched = self.batch_size is not None or self.batch_sampler is not None
        batches = AnyBatches(self.dataset, functools.partial(_combine, self.collate_fn, batched))
        if not count:
            return in_background(groups, batches.batch, 0)
        workers = Workers(batches, self.worker_init_fn)
        jobs = ((i % count, seeds, group) for i, group in enumerate(groups))
        if self._processes:
            if self._pool is None or self._pool.count != count:
                self._pool = ProcessPool(count)
            self._pool.start(workers)  # As in PyTorch, they see what has changed in the dataset.
            return _in_processes(self._pool, jobs, count * self._batches_per_worker, timeout)
        for worker in range(count):
            workers.begin(worker, seeds)
        # The generators are global, so a batch is read only while the caller waits for it.
        read_job, depth = lambda job: workers.read(*job), int(timeout is not None)
        return (x for job in jobs for x in in_background(iter([job]), read_job, depth, 1, timeout))

    def _groups(self) -> Iterator[list[Any]]:
        if self.batch_sampler is not None:
            return map(list, self.batch_sampler)
        order = self.sampler
        if order is None:
            n = len(self.dataset)
            order = map(int, self._random.permutation(n)) if self.shuffle else range(n)
        indices, size, drop_last = iter(order), self.batch_size or 1, self.drop_last
        groups = iter(lambda: list(itertools.islice(indices, size)), [])
        return (group for group in groups if len(group) == size or not drop_last)


class InfiniteDataLoader(NumpyLoader):
    """A `NumpyLoader` that is its own iterator, and starts a new epoch when one ends.

    It takes all the arguments of PyTorch's `DataLoader`. Tensors from `collate_fn` become NumPy.
    The seed of a `generator` sets the shuffle. Its options for processes and pins have no effect;
    `processes=True` is as for `NumpyLoader`.

    Examples:
        >>> loader = jb.compat.InfiniteDataLoader([0, 1, 2], batch_size=2)
        >>> [next(loader).tolist() for _ in range(3)]
        [[0, 1], [2], [0, 1]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], PyTree] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        processes: bool = False,
    ) -> None:
        order = batch_size, shuffle, sampler, batch_sampler
        super().__init__(
            dataset,
            *order,
            num_workers,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            processes=processes,
        )
        self.collate_fn = collate_fn
        if generator is not None:
            seed = generator.initial_seed() if hasattr(generator, "initial_seed") else generator
            self._random = np.random.default_rng(seed)
        if prefetch_factor is not None:
            self._batches_per_worker = checks.integer("prefetch_factor", prefetch_factor)
        if not len(dataset) or (sampler is None and batch_sampler is None and not len(self)):
            raise self._no_batches()
        self._epoch: Iterator[PyTree] = iter(())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> PyTree:
        for batch in self._epoch:
            return batch
        self._epoch = super().__iter__()
        for batch in self._epoch:
            return batch
        raise self._no_batches()

    def _no_batches(self) -> ValueError:
        return ValueError(
            f"An epoch is empty: the dataset has {len(self.dataset)} examples, with "
            f"batch_size={self.batch_size} and drop_last={self.drop_last}. It needs one batch."
        )


def _combine(collate: Any, batched: bool, records: Any, indices: list[Any], x64: bool) -> PyTree:
    if batched and collate is None:
        return stack(records, indices, x64, like_torch=True)
    result = records if batched else records[0]
    return jax.tree.map(
        _array_to_numpy, call_collate(collate, result, indices) if collate else result
    )


def _in_processes(
    pool: ProcessPool, jobs: Iterator[Any], depth: int, timeout: float | None
) -> Iterator[PyTree]:
    """Each worker gets its jobs in order, since its draws depend on those before."""
    submitted = (pool.submit(job[0], "read", *job) for job in jobs)
    queued = collections.deque(itertools.islice(submitted, depth))
    while queued:
        wait = queued.popleft()
        queued.extend(itertools.islice(submitted, 1))
        yield wait(timeout)


def _array_to_numpy(leaf: Any) -> Any:
    is_array = hasattr(leaf, "__array__") or hasattr(leaf, "__array_interface__")
    return dtypes.to_numpy(leaf, "A leaf of the batch") if is_array else leaf
