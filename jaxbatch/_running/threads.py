"""Work done ahead of use: on the host in threads, and on devices by launching early."""

import atexit
import collections
import concurrent.futures
import contextlib
import functools
import itertools
import math
import queue
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeAlias, TypeVar

from jaxbatch._running.stacks import may_be_in_hdf5
from jaxbatch._running.turns import Stopped, Worker, check_stopped, stepping_out

Item = TypeVar("Item")
Result = TypeVar("Result")
Pending: TypeAlias = list[Callable[[], None]]
"""Reads that storage has been asked for. Calling one waits for it."""

# A thread inside a read that never returns cannot be stopped. It is left to end by itself.
_PATIENCE = 2.0
# HDF5 cannot shut down if a thread is cut off inside it, so then exit waits for longer.
_PATIENCE_WITH_HDF5 = 120.0
_IDLE = 0.1  # seconds after which a thread of a pool ends, if it has had no work
_END: Any = object()


def in_background(
    items: Iterator[Item],
    work: Callable[[Item], Result],
    depth: int,
    threads: int = 1,
    timeout: float | None = None,
    *,
    items_here: bool = False,
) -> Generator[Result, None, None]:
    """`map(work, items)`, with up to `depth` results prepared ahead. `depth=0` starts no thread.

    Results and exceptions arrive in order. Closing or dropping the generator stops the threads.
    With `items_here`, `items` is advanced by the caller's thread, and not by those that work.
    """
    if not depth:
        for item in items:  # `map` would take a StopIteration from `work` for the end
            yield work(item)
        return
    made: collections.deque[Future[Item]] = collections.deque()
    crew = _Crew(iter(lambda: made.popleft().result(), _END) if items_here else items, work)

    def allow_one_more() -> None:
        if items_here:
            made.append(future := Future[Item]())
            fulfil(future, next, items, _END)
        crew.room.release()

    try:
        crew.start(threads)
        for _ in range(max(depth, threads)):
            allow_one_more()
        while (result := crew.next_result(timeout)) is not _END:
            allow_one_more()
            yield result
    finally:
        crew.close()


class TimedOut(RuntimeError):
    """The `timeout` of a PyTorch-style loader has passed."""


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


def result_of(
    future: Future[Result], timeout: float | None = None, thread: threading.Thread | None = None
) -> Result:
    """`future.result`, which gives up when this thread, or `thread`, is told to stop."""
    thread, began = thread or threading.current_thread(), time.monotonic()
    signals: list[Future[Any]] = [thread.told_to_stop] if isinstance(thread, Worker) else []
    while not future.done():
        if (left := (timeout or math.inf) - (time.monotonic() - began)) <= 0:
            raise TimedOut(f"Reading a batch timed out after {timeout} seconds. Raise timeout.")
        # If another thread receives a Ctrl-C, Python acts on it only once the main thread wakes.
        concurrent.futures.wait([future, *signals], min(left, 0.5), "FIRST_COMPLETED")
        if signals and signals[0].done():
            raise Stopped
    return future.result()


def wait_for(pending: Pending) -> None:
    for wait in pending:
        wait()


def fulfil(future: Future[Any], function: Callable[..., Any], *arguments: Any) -> None:
    try:
        future.set_result(function(*arguments))
    except BaseException as error:
        future.set_exception(error)
        if not isinstance(error, Exception):
            raise


class _Group:
    """Threads that stop together, at exit if not before."""

    def __init__(self) -> None:
        self._threads: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._finished = False

    def _start(self, target: Callable[[], None], *, takes_turns: bool) -> None:
        with self._lock:
            _groups.add(self)
            self._threads.add(thread := Worker(target, takes_turns=takes_turns))
            thread.start()

    def close(self, patience: float = _PATIENCE) -> None:
        _join(self._tell_to_stop(), lambda _: patience)

    def _tell_to_stop(self) -> list[Worker]:
        with self._lock:
            self._finished, threads = True, list(self._threads)
            for thread in threads:
                with contextlib.suppress(concurrent.futures.InvalidStateError):  # told before
                    thread.told_to_stop.set_result(None)
        return threads


class ThreadPool(_Group, concurrent.futures.Executor):
    """Runs up to `most` calls at once. Unlike Python's own pool, it never holds up exit."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._room, self._has_jobs = threading.Semaphore(most), threading.Condition(self._lock)
        self._jobs: collections.deque[tuple[Any, ...]] = collections.deque()
        self._idle = 0

    def submit(self, function: Any, /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self.submit_to(future, functools.partial(function, *arguments, **options))
        return future

    def submit_to(self, future: Future[Any], function: Callable[..., Any], *arguments: Any) -> None:
        """Wait for room, and then have a thread put the call's result in `future`."""
        try:
            while not self._room.acquire(timeout=_IDLE):
                check_stopped()
            with self._lock:
                if len(self._jobs) >= self._idle:
                    self._start(self._run, takes_turns=False)
                self._jobs.append((future, function, *arguments))
                self._has_jobs.notify()
        except BaseException as error:
            future.set_exception(error)
            raise

    def _run(self) -> None:
        while True:
            with self._lock:
                self._idle += 1
                self._has_jobs.wait_for(lambda: self._jobs or self._finished, _IDLE)
                self._idle -= 1
                if not self._jobs:
                    return
                job = self._jobs.popleft()
            with contextlib.suppress(BaseException):  # the future has it
                fulfil(*job)
            del job
            self._room.release()

    def _tell_to_stop(self) -> list[Worker]:
        with self._lock:
            self._has_jobs.notify_all()
            return super()._tell_to_stop()


class _Crew(_Group, Generic[Item, Result]):
    """The threads of one `in_background`. They hold no reference to whoever takes the results."""

    def __init__(self, items: Iterator[Item], work: Callable[[Item], Result]) -> None:
        super().__init__()
        self._results: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
        self.room = threading.Semaphore(0)
        """A thread takes an item each time that this is released."""
        self._items, self._work = items, work
        self._taking = threading.Lock()

    def start(self, threads: int) -> None:
        for _ in range(threads):
            self._start(self._run, takes_turns=threads == 1)

    def _run(self) -> None:
        while self.room.acquire() and not self._finished:
            future: Future[Result] = Future()
            try:
                with self._taking:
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
            return result_of(self._results.get(), timeout)

    def _tell_to_stop(self) -> list[Worker]:
        threads = super()._tell_to_stop()
        self.room.release(len(threads) + 1)
        return threads


_groups: weakref.WeakSet[_Group] = weakref.WeakSet()


def _join(threads: list[Worker], patience: Callable[[Worker], float]) -> None:
    began = time.monotonic()
    for thread in threads:
        # The garbage collector can run this on one of the threads themselves.
        while thread.is_alive() and thread is not threading.current_thread():
            if (left := began + patience(thread) - time.monotonic()) <= 0:
                thread.abandoned = True
                break
            thread.join(min(left, _PATIENCE))


@atexit.register
def _stop_all() -> None:
    threads = [thread for group in list(_groups) for thread in group._tell_to_stop()]
    _join(threads, lambda thread: _PATIENCE_WITH_HDF5 if may_be_in_hdf5(thread) else _PATIENCE)
