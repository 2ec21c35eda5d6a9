"""The workers of the PyTorch-style loaders, each with global random states of its own."""

import contextlib
import hashlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxbatch._core.arrays import PyTree
from jaxbatch._running.turns import turn
from jaxbatch.compat._reading import AnyBatches

Seeds: TypeAlias = tuple[int, int]


def epoch_seeds(epoch: int) -> Seeds:
    """Seeds that follow NumPy's global generator and Python's, without drawing from either."""

    def digest(state: Any) -> int:
        return int.from_bytes(hashlib.sha256(repr((state, epoch)).encode()).digest()[:7], "big")

    words = np.random.get_state(legacy=False)["state"].values()
    return digest([np.asarray(x).tolist() for x in words]), digest(random.getstate())


class Workers:
    """In the main process, one of these takes the turns of all the workers."""

    def __init__(self, batches: AnyBatches, init: Callable[[int], None] | None) -> None:
        self._batches, self._init = batches, init
        self._states: dict[int, tuple[Seeds, Any]] = {}

    def named_parts(self) -> list[tuple[str, Any]]:
        return [("worker_init_fn", self._init), ("dataset", self._batches)]

    def begin(self, worker: int, seeds: Seeds) -> None:
        """Seed a worker as PyTorch does, and run `worker_init_fn`."""
        with self._as_worker(worker, seeds):
            random.seed(seeds[1] + worker)
            np.random.seed(np.random.SeedSequence([seeds[0], worker]).generate_state(4))
            if torch := sys.modules.get("torch"):
                torch.default_generator.manual_seed(seeds[0] + worker)
            if self._init is not None:
                self._init(worker)

    def read(self, worker: int, seeds: Seeds, indices: Sequence[Any]) -> PyTree:
        if self._states.get(worker, [None])[0] != seeds:
            self.begin(worker, seeds)
        with self._as_worker(worker, seeds):
            return self._batches.batch(indices)

    @contextlib.contextmanager
    def _as_worker(self, worker: int, seeds: Seeds) -> Iterator[None]:
        with turn(self):
            outside = _get_states()
            if worker in self._states:
                _set_states(self._states[worker][1])
            try:
                yield
            finally:
                self._states[worker] = seeds, _get_states()
                _set_states(outside)


def _get_states() -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    return random.getstate(), np.random.get_state(legacy=False), torch and torch.get_rng_state()


def _set_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    if states[2] is not None:
        sys.modules["torch"].set_rng_state(states[2])
