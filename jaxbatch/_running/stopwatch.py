"""The time spent reading each leaf, which a `jax.profiler` trace shows by name too."""

import collections
import contextlib
import threading
import time
from collections.abc import Iterator, Mapping

import jax

_adding = threading.Lock()


class Stopwatch:
    """Several threads may use one at once. Their times are then summed."""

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
