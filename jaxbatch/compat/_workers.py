"""The workers of `NumpyLoader`, which each have global random states of their own.

A PyTorch dataset draws from the global generators of `random`, NumPy and PyTorch, and relies on
each worker being a process with its own seeds. `Workers` keeps a copy of those generators' states
for each worker, and swaps it in while that worker reads. So the batches are the same whether the
workers take turns in the main process, or run in processes of their own.
"""

import collections
import contextlib
import hashlib
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbatch._core.arrays import PyTree
from jaxbatch._running.background import in_background
from jaxbatch._running.processes import ProcessPool
from jaxbatch._running.turns import turn
from jaxbatch.compat._batch_reader import BatchReader


class Seeds(NamedTuple):
    """The seeds of one epoch. Each worker combines them with its own number."""

    numpy: int
    python: int


class Job(NamedTuple):
    """One batch for one worker to read."""

    worker: int
    seeds: Seeds
    indices: Sequence[Any]


def epoch_seeds(epoch: int) -> Seeds:
    """Return seeds that depend on `epoch`, and on the global generators of NumPy and Python.

    The generators' states are hashed, and nothing is drawn from them. So the shuffle and the
    user's own draws are the same with workers and without.
    """
    numpy_state = np.random.get_state(legacy=False)["state"]
    numpy_words = [np.asarray(value).tolist() for value in numpy_state.values()]
    return Seeds(numpy=_hash(numpy_words, epoch), python=_hash(random.getstate(), epoch))


def _hash(state: object, epoch: int) -> int:
    """Return a seed of 56 bits, which leaves room to add a worker's number to it."""
    text = repr((state, epoch))
    digest = hashlib.sha256(text.encode()).digest()
    return int.from_bytes(digest[:7], "big")


class Workers:
    """Reads each batch under the random states of the worker that it belongs to.

    In the main process, one of these acts for all the workers. With `processes=True`, each process
    has a copy, which gets the jobs of only one worker.
    """

    def __init__(self, reader: BatchReader, worker_init_fn: Callable[[int], None] | None) -> None:
        self._reader = reader
        self._worker_init_fn = worker_init_fn
        # Both of these are keyed by the number of the worker.
        self._seeds: dict[int, Seeds] = {}
        self._states: dict[int, _RandomStates] = {}

    def named_parts(self) -> list[tuple[str, Any]]:
        """Return the user's objects, so that an error can name one that cannot be pickled."""
        return [("worker_init_fn", self._worker_init_fn), ("dataset", self._reader)]

    def begin_epoch(self, worker: int, seeds: Seeds) -> None:
        """Seed a worker as PyTorch does, and run `worker_init_fn`."""
        self._seeds[worker] = seeds
        with self._random_states_of(worker):
            random.seed(seeds.python + worker)
            numpy_seed = np.random.SeedSequence([seeds.numpy, worker])
            np.random.seed(numpy_seed.generate_state(4))
            torch = sys.modules.get("torch")
            if torch is not None:
                torch.default_generator.manual_seed(seeds.numpy + worker)
            if self._worker_init_fn is not None:
                self._worker_init_fn(worker)

    def read(self, job: Job) -> PyTree:
        """Return the batch of a job. A process learns of a new epoch from the job's seeds."""
        if self._seeds.get(job.worker) != job.seeds:
            self.begin_epoch(job.worker, job.seeds)
        with self._random_states_of(job.worker):
            return self._reader.read_batch(job.indices)

    @contextlib.contextmanager
    def _random_states_of(self, worker: int) -> Iterator[None]:
        """Give the global generators the states of `worker`, and restore the caller's after."""
        with turn(self):
            callers_states = _get_states()
            if worker in self._states:
                _set_states(self._states[worker])
            try:
                yield
            finally:
                self._states[worker] = _get_states()
                _set_states(callers_states)


def read_in_main_process(
    workers: Workers, jobs: Iterator[Job], timeout: float | None
) -> Iterator[PyTree]:
    """Yield the batch of each job, which is read only while the caller waits for it.

    Nothing is read ahead, since the caller would then draw from the generators of a worker.
    """
    if timeout is None:
        depth = 0
    else:
        depth = 1  # The caller can give up on a read only if another thread is doing it.
    for job in jobs:
        yield from in_background(iter([job]), workers.read, depth, timeout=timeout)


def read_in_processes(
    pool: ProcessPool, jobs: Iterator[Job], depth: int, timeout: float | None
) -> Iterator[PyTree]:
    """Yield the batch of each job, with `depth` more jobs submitted ahead of it.

    Each worker gets its own jobs in order, since its draws depend on those that it made before.
    """
    pending: collections.deque[Callable[..., PyTree]] = collections.deque()

    def submit_next(count: int) -> None:
        for job in itertools.islice(jobs, count):
            pending.append(pool.submit(job.worker, "read", job))

    submit_next(depth)
    while pending:
        wait_for_batch = pending.popleft()
        submit_next(1)
        yield wait_for_batch(timeout)


class _RandomStates(NamedTuple):
    """The states of the global generators. `torch` is `None` until PyTorch has been imported."""

    python: tuple[Any, ...]
    numpy: Any
    torch: Any


def _get_states() -> _RandomStates:
    torch_state = None
    torch = sys.modules.get("torch")
    if torch is not None:
        torch_state = torch.get_rng_state()
    return _RandomStates(random.getstate(), np.random.get_state(legacy=False), torch_state)


def _set_states(states: _RandomStates) -> None:
    random.setstate(states.python)
    np.random.set_state(states.numpy)
    if states.torch is not None:
        sys.modules["torch"].set_rng_state(states.torch)
