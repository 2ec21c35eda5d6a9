"""One fair lock for the whole process, around the user's code and the user's handles.

Those need not be safe for threads. There is only one turn, since two datasets may wrap one file or
one tokenizer without showing it, as the parts of PyTorch's `random_split` do. Threads get it in the
order in which they asked, and it changes hands between records. One call of `collate` or
`__getitems__`, one read of an HDF5 array, and the batch of a PyTorch-style loader with
`num_workers` are never interrupted.

The main thread takes turns, and so does whichever thread reads for a loader with one worker.
Several workers take none, since the user asked for them. Nor does a thread that the user started
and that only indexes data: it is the user's to order.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from jaxbatch._running.stacks import waits_for
from jaxbatch._running.threads import Worker, check_stopped, client_of

Item = TypeVar("Item")
Result = TypeVar("Result")

_SHORTEST_TURN = 0.005  # Switching threads after every quick record would be slow.

_changed = threading.Condition()
# Both map a thread to the dataset that it enters. The waiting ones are in the order of the line.
_holding: dict[threading.Thread, object] = {}
_waiting: dict[threading.Thread, object] = {}
_local = threading.local()


@contextlib.contextmanager
def turn(handle: object) -> Iterator[bool]:
    """Keep other threads out of user code. It gives whether a new turn was taken for that."""
    check_stopped()
    thread = threading.current_thread()
    if thread in _holding or not _takes_turns(thread):
        yield False
        return
    try:
        _acquire(thread, handle)
        yield True
    finally:
        _release(thread)


def in_turns(handle: object, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return `work(item)` for each item. Threads that wait may have a turn between two items."""
    thread = threading.current_thread()
    results = []
    with turn(handle) as is_new:
        began = time.monotonic()
        for item in items:
            check_stopped()
            if is_new and _waiting and time.monotonic() > began + _SHORTEST_TURN:
                _release(thread)
                _acquire(thread, handle)
                began = time.monotonic()
            results.append(work(item))
    return results


@contextlib.contextmanager
def taking_turns() -> Iterator[None]:
    """Have a thread of the user's take turns while it reads for a loader."""
    before = getattr(_local, "is_loading", False)
    _local.is_loading = True
    try:
        yield
    finally:
        _local.is_loading = before


@contextlib.contextmanager
def giving_up_turn() -> Iterator[None]:
    """Let others in while this thread waits for a loader, which user code may have of its own."""
    thread = threading.current_thread()
    if thread not in _holding:
        yield
        return
    handle = _holding[thread]
    _release(thread)
    try:
        yield
    finally:
        _acquire(thread, handle)


def _takes_turns(thread: threading.Thread) -> bool:
    if isinstance(thread, Worker):
        return thread.takes_turns
    return thread is threading.main_thread() or getattr(_local, "is_loading", False)


def _acquire(thread: threading.Thread, handle: object) -> None:
    with _changed:
        _waiting[thread] = handle
        try:
            while _next_in_line() is not thread:
                # Nothing signals a stop, or that the holder has begun to wait, so look again.
                _changed.wait(0.02)
                check_stopped()
        finally:
            del _waiting[thread]
        _holding[thread] = handle


def _release(thread: threading.Thread) -> None:
    with _changed:
        _holding.pop(thread, None)
        _changed.notify_all()


def _next_in_line() -> threading.Thread | None:
    holders = list(_holding)
    for waiter in list(_waiting):
        if not any(_must_wait_for(holder, waiter) for holder in holders):
            return waiter
    return None


def _must_wait_for(holder: threading.Thread, waiter: threading.Thread) -> bool:
    """Return whether `waiter` stays out while `holder` is inside. It does, but for two cases."""
    if isinstance(holder, Worker) and holder.is_abandoned:
        # Its read may never return. That must not block the loaders of other datasets for ever.
        return _holding.get(holder) is _waiting[waiter]
    # User code may start a thread that runs a loader, and wait for it. Both would wait for ever.
    helper = client_of(waiter)
    return helper is threading.main_thread() or not waits_for(holder, helper)


def _forget_other_threads() -> None:
    global _changed
    _changed = threading.Condition()
    _holding.clear()
    _waiting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
