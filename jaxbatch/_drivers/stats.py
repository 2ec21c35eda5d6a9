"""Where the time of the loops over a `Loader` goes."""

import time
from collections.abc import Generator, Iterator

from jaxbatch._core.arrays import PyTree
from jaxbatch._running.stopwatch import Stopwatch

_WAITING = "for batches"


class LoopStats:
    """A loop counts up to the last time that it asked for a batch, or until it is left.

    So an iterator that is kept after training adds no time, however long it lies unused.
    """

    def __init__(self) -> None:
        self.batches, self.seconds = 0, 0.0
        self._stopwatch, self._counted_until = Stopwatch("waiting"), 0.0

    @property
    def waiting_seconds(self) -> float:
        return self._stopwatch.seconds[_WAITING]

    def waiting_share(self) -> float:
        return min(1.0, self.waiting_seconds / self.seconds) if self.seconds else 0.0

    def count_until_now(self) -> None:
        now = time.perf_counter()
        self.seconds += now - self._counted_until
        self._counted_until = now

    def hand_out(self, blocks: Iterator[list[PyTree]]) -> Generator[PyTree, None, None]:
        """Each batch of each block. All the work is in getting a block, so that is the waiting."""
        self._counted_until = time.perf_counter()
        while batches := self._wait_for(blocks):
            for batch in batches:
                self.batches += 1
                self.count_until_now()
                yield batch
            del batches, batch  # so that the next block can have their memory

    def _wait_for(self, blocks: Iterator[list[PyTree]]) -> list[PyTree]:
        try:
            with self._stopwatch.timing(_WAITING):
                return next(blocks, [])
        finally:
            self.count_until_now()
