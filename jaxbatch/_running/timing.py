"""The times behind `Loader.stats()`. A `jax.profiler` trace shows them by name too."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator, Mapping

import jax

_adding = threading.Lock()


class Stopwatch:
    """The time spent reading each leaf. The times of several threads are summed."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)

    def __reduce__(self) -> tuple[object, ...]:
        return Stopwatch, ()  # A worker process counts its own time, from 0.

    def shown(self, name: str) -> contextlib.AbstractContextManager[object]:
        """Mark a stretch in a trace, without counting its time."""
        return jax.profiler.TraceAnnotation(f"jaxbatch reading {name}")

    @contextlib.contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            with self.shown(name):
                yield
        finally:
            with _adding:
                self.seconds[name] += time.perf_counter() - began

    def add(self, seconds: Mapping[str, float]) -> None:
        with _adding:
            for name, more in seconds.items():
                self.seconds[name] += more

    def reset(self) -> dict[str, float]:
        """Start again from 0, and return the times so far."""
        seconds = self.seconds
        self.seconds = collections.defaultdict(float)
        return seconds


class LoopStats:
    """A loop counts up to the last time that it asked for a batch, or until it is left.

    So an iterator that is kept after training adds no time, however long it lies unused.
    """

    def __init__(self) -> None:
        self.batches = 0
        self.seconds = 0.0
        self.waiting_seconds = 0.0
        self._counted_until = 0.0

    def waiting_share(self) -> float:
        if not self.seconds:
            return 0.0
        return min(1.0, self.waiting_seconds / self.seconds)

    def count_until_now(self) -> None:
        now = time.perf_counter()
        self.seconds += now - self._counted_until
        self._counted_until = now

    def begin_loop(self) -> None:
        self._counted_until = time.perf_counter()

    def count_batch(self) -> None:
        self.batches += 1
        self.count_until_now()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Surround the time that a loop spends inside the loader."""
        began = time.perf_counter()
        try:
            with jax.profiler.TraceAnnotation("jaxbatch waiting for batches"):
                yield
        finally:
            self.count_until_now()
            self.waiting_seconds += self._counted_until - began
