"""Where the time of the loops over a `Loader` goes."""

import time
from collections.abc import Generator, Iterator

import jax

from jaxbatch._core.arrays import PyTree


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

    def hand_out(self, blocks: Iterator[list[PyTree]]) -> Generator[PyTree, None, None]:
        """Yield each batch of each block. Getting a block is all the work, and all the waiting."""
        self._counted_until = time.perf_counter()
        while True:
            batches = self._wait_for(blocks)
            if not batches:
                return
            for batch in batches:
                self.batches += 1
                self.count_until_now()
                yield batch
            del batches, batch  # The next block can then have their memory.

    def _wait_for(self, blocks: Iterator[list[PyTree]]) -> list[PyTree]:
        began = time.perf_counter()
        try:
            with jax.profiler.TraceAnnotation("jaxbatch waiting for batches"):
                return next(blocks, [])
        finally:
            self.count_until_now()
            self.waiting_seconds += self._counted_until - began
