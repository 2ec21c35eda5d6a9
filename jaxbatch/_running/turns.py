"""Threads take turns in user code and user handles, unless the user asked for several workers.

There is one turn for the whole process, since two datasets may wrap one file or one tokenizer
without showing it, as the parts of PyTorch's `random_split` do. It goes to threads in the order in
which they asked, and changes hands between records. One call of `collate` or `__getitems__`, one
read of an HDF5 array, and the batch of a PyTorch-style loader with `num_workers` are never
interrupted.

User code may wait for a thread of its own that needs a turn too. A wait in `join` or on a future is
seen at once. One on a queue, an event or a lock is seen after two seconds the first time, and only
if it has no timeout and the thread reads another dataset. Any other, such as polling, is not seen.
"""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from jaxbatch._running import stacks

Item = TypeVar("Item")
Result = TypeVar("Result")

_SHORTEST_TURN = 0.005  # seconds; switching threads after every quick record would be slow
_LONGEST_LEASE = 0.05
_STALLED = 2.0


class Stopped(BaseException):
    """Unwinds a worker whose results nobody wants any more."""


class Worker(threading.Thread):
    """One of our threads. It is a daemon, so that a read which never returns cannot delay exit."""

    abandoned = False
    """It did not stop in time. Others then wait for it only to enter the very same handle."""

    def __init__(self, target: Callable[[], None], *, takes_turns: bool) -> None:
        super().__init__(target=target, name="jaxbatch", daemon=True)
        self.takes_turns, self.client = takes_turns, _client(threading.current_thread())
        self.told_to_stop: Future[None] = Future()

    @property
    def stopped(self) -> bool:
        return self.told_to_stop.done()


@dataclasses.dataclass
class _Turn:
    handle: object
    since: float
    place: Hashable | None = None
    """Where its thread was last seen waiting for another."""
    seen: float = 0.0


_inside: dict[threading.Thread, _Turn] = {}
_waiting: dict[threading.Thread, object] = {}
_lease: tuple[threading.Thread | None, float] = None, 0.0
"""A thread that had to wait may leave and come back until this time, without waiting again."""
_waits_for_helpers: set[Hashable] = set()
_changed = threading.Condition()


@contextlib.contextmanager
def turn(handle: object) -> Iterator[bool]:
    """Keep other threads out of user code. It gives whether a new turn was taken for that."""
    check_stopped()
    me = threading.current_thread()
    if me in _inside or not getattr(me, "takes_turns", True):
        yield False
        return
    try:
        _enter(me, handle)
        yield True
    finally:
        _leave(me)


def in_turns(handle: object, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`work` on each item, in a turn that waiting threads may take over between items."""
    me, results = threading.current_thread(), []
    with turn(handle) as is_new:
        for item in items:
            check_stopped()
            if is_new and _waiting and time.monotonic() > _inside[me].since + _SHORTEST_TURN:
                _leave(me)
                _enter(me, handle)
            results.append(work(item))
    return results


@contextlib.contextmanager
def stepping_out() -> Iterator[None]:
    """For waiting on a worker from inside user code, as a dataset with a loader of its own does."""
    me = threading.current_thread()
    left = _leave(me)
    try:
        yield
    finally:
        if left is not None:
            _enter(me, left.handle)


def check_stopped() -> None:
    if isinstance(me := threading.current_thread(), Worker) and me.stopped:
        raise Stopped


def _enter(me: threading.Thread, handle: object) -> None:
    global _lease
    with _changed:
        asked = now = time.monotonic()
        _waiting[me] = handle
        try:
            while not _is_next(me, now):
                # Nothing signals that a lease has ended or a thread has stalled, so look again.
                _changed.wait(min(0.0005 + (now - asked) / 4, 0.05))
                check_stopped()
                now = time.monotonic()
        finally:
            del _waiting[me]
        if now > asked:
            _lease = me, now + min((now - asked) / 2, _LONGEST_LEASE)
        _inside[me] = _Turn(handle, now)


def _leave(me: threading.Thread) -> _Turn | None:
    with _changed:
        _changed.notify_all()
        return _inside.pop(me, None)


def _is_next(me: threading.Thread, now: float) -> bool:
    tenant, until = _lease
    for thread, handle in list(_waiting.items()):
        if now < until and thread is not tenant:
            continue
        if not any(_keeps_out(*held, thread, handle, now) for held in list(_inside.items())):
            return thread is me
    return False


def _keeps_out(
    holder: threading.Thread, held: _Turn, waiter: threading.Thread, handle: object, now: float
) -> bool:
    """Whether `waiter` has to wait for `holder`.

    User code may hand work to a helper thread and wait for it. If the helper reads records too, it
    has to be let in, or both would wait for ever. A wait for a thread or a future says who the
    helper is. A wait on a queue, an event or a lock does not, so after a while it is taken to be
    for any thread but the main one. Sleeping, computing and reading never let anyone in.
    """
    helper = _client(waiter)
    may_help = helper is not threading.main_thread()
    if may_help and stacks.waits_for(holder, helper):
        return False
    if held.handle is handle:
        return True
    if getattr(holder, "abandoned", False):
        return False
    if not may_help:
        return True
    if (place := stacks.endless_wait(holder)) != held.place:
        held.place, held.seen = place, now
    if place and now > held.seen + _STALLED:
        _waits_for_helpers.add(place)  # so that only the first record is delayed
    return place not in _waits_for_helpers


def _client(thread: threading.Thread) -> threading.Thread:
    """The user's thread that `thread` works for."""
    return thread.client if isinstance(thread, Worker) else thread


def _forget_other_threads() -> None:
    global _changed
    _changed = threading.Condition()
    _inside.clear()
    _waiting.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
