"""Work done ahead of use: on the host in threads, and on devices by launching early."""

import atexit
import concurrent.futures
import itertools
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from jaxbatch._running.turns import Worker, stepping_out, wake_waiters

Item = TypeVar("Item")
Result = TypeVar("Result")

# A thread inside a read that never returns cannot be stopped. It is left to end by itself.
_PATIENCE = 2.0
# HDF5 cannot shut down if a thread is cut off inside it, so then exit waits for longer.
_PATIENCE_WITH_HDF5 = 120.0
_END: Any = object()


def in_background(
    items: Iterator[Item],
    work: Callable[[Item], Result],
    depth: int,
    threads: int = 1,
    timeout: float | None = None,
) -> Generator[Result, None, None]:
    """`map(work, items)`, with up to `depth` results prepared ahead. `depth=0` starts no thread.

    Results and exceptions arrive in order. Closing or dropping the generator stops the threads.
    """
    if not depth:
        for item in items:  # `map` would take a StopIteration from `work` for the end
            yield work(item)
        return
    crew = _Crew(items, work, max(depth, threads))
    try:
        crew.start(threads)
        while (result := crew.next_result(timeout)) is not _END:
            yield result
    finally:
        crew.stop()


def timed_out(seconds: float | None) -> RuntimeError:
    return RuntimeError(f"Reading a batch timed out after {seconds} seconds. Raise timeout.")


def one_ahead(results: Iterator[Result]) -> Iterator[Result]:
    """Hand out each result only after computing the next. The first does not wait.

    The order of this work never depends on timing, since processes have to launch programs that
    communicate in the same order.
    """
    yield from itertools.islice(results, 1)
    held = next(results, _END)
    while held is not _END:
        try:
            upcoming = next(results, _END)
        except Exception:
            yield held
            raise
        yield held
        held = upcoming


class _Crew(Generic[Item, Result]):
    """The threads of one `in_background`. They hold no reference to whoever takes the results."""

    def __init__(self, items: Iterator[Item], work: Callable[[Item], Result], room: int) -> None:
        self._results: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
        self._room = threading.Semaphore(room)
        self._items, self._work = items, work
        self._turn = threading.Lock()
        self._threads: list[Worker] = []
        self._finished = False

    def start(self, threads: int) -> None:
        _crews.add(self)
        for _ in range(threads):
            self._threads.append(thread := Worker(target=self._run, name="jaxbatch", daemon=True))
            thread.takes_turns = threads == 1
            thread.start()

    def _run(self) -> None:
        while self._room.acquire() and not self._finished:
            future: Future[Result] = Future()
            try:
                with self._turn:
                    self._results.put(future)
                    item: Any = next(self._items, _END)
                if item is _END:
                    self._finished = True
                future.set_result(_END if item is _END else self._work(item))
            except BaseException as error:
                self._finished = True
                future.set_exception(error)

    def next_result(self, timeout: float | None) -> Result:
        with stepping_out():
            future = self._results.get()
            if timeout and not concurrent.futures.wait([future], timeout).done:
                raise timed_out(timeout)
            result = future.result()
        self._room.release()
        return result

    def stop(self, patience: float = _PATIENCE) -> None:
        self._finished = True
        self._room.release(len(self._threads) + 1)
        for thread in self._threads:
            thread.stopped = True
        wake_waiters()
        deadline = time.monotonic() + patience
        for thread in self._threads:
            # The garbage collector can run this on one of the threads themselves.
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))
                thread.abandoned = True
        wake_waiters()
        self._threads = [thread for thread in self._threads if thread.is_alive()]


_crews: weakref.WeakSet[_Crew[Any, Any]] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    uses_hdf5 = {"h5py", "netCDF4", "tables"} & set(sys.modules)
    for crew in list(_crews):
        crew.stop(_PATIENCE_WITH_HDF5 if uses_hdf5 else _PATIENCE)
