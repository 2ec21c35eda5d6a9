"""Our threads, which can be told to stop and never hold up the program's exit."""

import atexit
import collections
import concurrent.futures
import contextlib
import contextvars
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

from jaxbatch._running.stacks import may_be_in_hdf5

Result = TypeVar("Result")
Pending: TypeAlias = list[Callable[[], None]]
"""Reads that storage has been asked for. Calling one waits for it."""

# A thread inside a read that never returns cannot be stopped, so after these seconds it is left.
_PATIENCE = 2.0
# HDF5 cannot shut down if a thread is cut off inside it, so then exit waits for longer.
_PATIENCE_WITH_HDF5 = 120.0
_IDLE_SECONDS = 0.1  # A thread of a pool ends when it has had no work for this long.


class Stopped(BaseException):
    """Unwinds a thread whose results nobody wants any more."""


class TimedOut(RuntimeError):
    """The `timeout` of a PyTorch-style loader has passed."""


class Worker(threading.Thread):
    """A thread of a `ThreadPool`. It is a daemon, so that a stuck read cannot delay exit."""

    def __init__(self, target: Callable[[], None], takes_turns: bool) -> None:
        super().__init__(target=target, name="jaxbatch", daemon=True)
        self.takes_turns = takes_turns
        self.client = client_of(threading.current_thread())
        self.stopped = False
        self.told_to_stop: Future[None] = Future()
        """It is done once the thread is `stopped`, for a wait to end on."""
        self.is_abandoned = False
        """Whether it was left behind, because it did not stop in time."""


class ThreadPool(concurrent.futures.Executor):
    """Runs up to `most` calls at once. `submit` waits until there is room for another.

    With `takes_turns`, the threads take turns in user code, as `turns.py` describes.
    """

    def __init__(self, most: int, *, takes_turns: bool = False) -> None:
        self._takes_turns = takes_turns
        self._room = threading.Semaphore(most)
        self._changed = threading.Condition()
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()
        self._threads: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._idle_threads = 0
        self._is_closed = False

    def submit(self, function: Any, /, *arguments: Any, **options: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self.submit_to(future, functools.partial(function, *arguments, **options))
        return future

    def submit_to(self, future: Future[Any], function: Callable[[], Any]) -> None:
        """Have a thread put the result of `function()` in `future`."""
        try:
            while not self._room.acquire(timeout=_IDLE_SECONDS):
                check_stopped()
            with self._changed:
                if len(self._jobs) >= self._idle_threads:
                    self._start_thread()
                self._jobs.append(functools.partial(fulfil, future, function))
                self._changed.notify()
        except BaseException as error:
            future.set_exception(error)
            raise

    def run_together(self, tasks: Sequence[Callable[[], None]], threads: int) -> None:
        """Run all the tasks, on this thread and on `threads - 1` of the pool's."""
        remaining = iter(tasks)

        def run_remaining() -> None:
            for task in remaining:
                task()

        helpers = []
        for _ in range(threads - 1):
            context = contextvars.copy_context()  # It holds the pool of buffers that is in use.
            helpers.append(self.submit(context.run, run_remaining))
        run_remaining()
        for helper in helpers:
            result_of(helper)

    def close(self) -> None:
        """Tell the threads to stop, and wait a little for them to do so."""
        _join(self._tell_to_stop(), lambda _: _PATIENCE)

    def _start_thread(self) -> None:
        thread = Worker(self._run_jobs, self._takes_turns)
        _pools.add(self)
        self._threads.add(thread)
        thread.start()

    def _run_jobs(self) -> None:
        while True:
            with self._changed:
                self._idle_threads += 1
                self._changed.wait_for(lambda: self._jobs or self._is_closed, _IDLE_SECONDS)
                self._idle_threads -= 1
                if not self._jobs:
                    return
                job = self._jobs.popleft()
            with contextlib.suppress(BaseException):  # The job's future has it.
                job()
            del job
            self._room.release()

    def _tell_to_stop(self) -> list[Worker]:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            threads = list(self._threads)
            for thread in threads:
                if not thread.stopped:
                    thread.stopped = True
                    thread.told_to_stop.set_result(None)
        return threads


def client_of(thread: threading.Thread) -> threading.Thread:
    """Return the user's thread that `thread` works for."""
    if isinstance(thread, Worker):
        return thread.client
    return thread


def check_stopped() -> None:
    """Raise `Stopped` if this thread has been told to stop. Long work calls it now and then."""
    thread = threading.current_thread()
    if isinstance(thread, Worker) and thread.stopped:
        raise Stopped


def result_of(
    future: Future[Result], timeout: float | None = None, thread: threading.Thread | None = None
) -> Result:
    """Return `future.result()`, but give up when this thread, or `thread`, is told to stop."""
    if not wait_until_done([future], timeout or math.inf, thread):
        raise TimedOut(f"Reading a batch timed out after {timeout} seconds. Raise timeout.")
    return future.result()


def wait_until_done(
    futures: list[Future[Any]], seconds: float, thread: threading.Thread | None = None
) -> bool:
    """Wait up to `seconds` for one of the futures, and return whether one is done."""
    deadline = time.monotonic() + seconds
    thread = thread or threading.current_thread()
    signals = [thread.told_to_stop] if isinstance(thread, Worker) else []
    while not any(future.done() for future in futures):
        left = deadline - time.monotonic()
        if left <= 0:
            return False
        # If another thread receives a Ctrl-C, Python acts on it only once the main thread wakes.
        concurrent.futures.wait(futures + signals, min(left, 0.5), "FIRST_COMPLETED")
        if signals and signals[0].done():
            raise Stopped
    return True


def wait_for(pending: Pending) -> None:
    for wait in pending:
        wait()


def fulfil(future: Future[Any], function: Callable[[], Any]) -> None:
    """Put the result or the error of `function()` in `future`."""
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)
        if not isinstance(error, Exception):
            raise


def _join(threads: list[Worker], patience: Callable[[Worker], float]) -> None:
    began = time.monotonic()
    for thread in threads:
        # The garbage collector can run this on one of the threads themselves.
        while thread.is_alive() and thread is not threading.current_thread():
            left = began + patience(thread) - time.monotonic()
            if left <= 0:
                thread.is_abandoned = True
                break
            thread.join(min(left, _PATIENCE))


_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    def patience(thread: Worker) -> float:
        return _PATIENCE_WITH_HDF5 if may_be_in_hdf5(thread) else _PATIENCE

    threads = []
    for pool in list(_pools):
        threads += pool._tell_to_stop()
    _join(threads, patience)
