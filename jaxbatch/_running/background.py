"""An ordered `map` whose threads work ahead of the caller. All prefetching goes through it."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from jaxbatch._running import settings
from jaxbatch._running.threads import ThreadPool, check_stopped, result_of
from jaxbatch._running.turns import giving_up_turn, taking_turns

Item = TypeVar("Item")
Result = TypeVar("Result")

_END: Any = object()
_HEAD_START = 0.0002  # seconds


def in_background(
    items: Iterator[Item],
    work: Callable[[Item], Result],
    depth: int,
    threads: int = 1,
    timeout: float | None = None,
) -> Generator[Result, None, None]:
    """Yield `work(item)` for each item, with up to `depth` results prepared ahead.

    Results and errors arrive in order. The threads advance `items` too, and they have the caller's
    JAX settings. Closing or dropping the generator stops them. With `depth=0` there is no thread.
    """
    if not depth:
        for item in items:  # `map` would take a StopIteration from `work` for the end.
            with taking_turns():
                result = work(item)
            yield result
        return

    work_ahead = _WorkAhead(items, work)
    pool = ThreadPool(threads, takes_turns=threads == 1)
    try:
        work_ahead.allow(depth)
        for _ in range(threads):
            pool.submit(work_ahead.run, settings.of_this_thread())
        while True:
            result = work_ahead.next_result(timeout)
            if result is _END:
                return
            work_ahead.allow(1)
            yield result
    finally:
        work_ahead.end(threads)
        pool.close()


class _WorkAhead(Generic[Item, Result]):
    """What the threads of one `in_background` share. It has no reference to the caller."""

    def __init__(self, items: Iterator[Item], work: Callable[[Item], Result]) -> None:
        self._items = items
        self._work = work
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._taking = threading.Lock()
        self._has_ended = False

    def allow(self, count: int) -> None:
        """Let the threads take so many more items."""
        for _ in range(count):
            self._permits.put(None)

    def end(self, threads: int) -> None:
        self._has_ended = True
        self.allow(threads)  # It wakes those that wait.

    def next_result(self, timeout: float | None) -> Any:
        result = self._results.get()
        if result.done():
            return result.result()
        with giving_up_turn():
            return result_of(result, timeout)

    def run(self, callers_settings: settings.Settings) -> None:
        """Work on items until the end. The thread stays, since a handle may be tied to it."""
        with settings.applied(callers_settings):
            while self._wait_for_permit():
                self._work_on_next_item()

    def _wait_for_permit(self) -> bool:
        had_to_wait = self._permits.empty()
        while True:
            try:
                self._permits.get(timeout=0.2)
                break
            except queue.Empty:
                check_stopped()  # The program may be exiting.
        if had_to_wait and not self._has_ended:
            # The caller has just woken this thread, and is about to launch its step. It would
            # have to wait for the GIL if this thread began at once.
            time.sleep(_HEAD_START)
        return not self._has_ended

    def _work_on_next_item(self) -> None:
        result: Future[Any] = Future()
        try:
            with self._taking:  # So the results are in the order of the items.
                self._results.put(result)
                item: Any = next(self._items, _END)
            if item is _END:
                self._has_ended = True
            result.set_result(_END if item is _END else self._work(item))
        except BaseException as error:
            self._has_ended = True
            result.set_exception(error)


def one_behind(results: Iterator[Result]) -> Iterator[Result]:
    """Yield each result only once the next one is there too. The first does not wait.

    A transfer to an accelerator waits for the steps that were launched before it. So the transfer
    of a batch has to begin before the caller gets the batch ahead of it, and launches that step.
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
