"""Threads take turns in user code and user handles, unless the user asked for several workers.

There is one turn for the whole process, since two datasets may wrap one file or one tokenizer
without showing it, as the parts of PyTorch's `random_split` do.
"""

import contextlib
import os
import threading
from collections.abc import Iterator


class Stopped(BaseException):
    """Unwinds a worker whose results nobody wants any more."""


class Worker(threading.Thread):
    """A thread that reads ahead."""

    takes_turns = True
    stopped = False
    abandoned = False
    """It did not stop in time. Others then wait for it only to enter the very same handle."""


_inside: dict[threading.Thread, object] = {}
_changed = threading.Condition()


@contextlib.contextmanager
def turn(handle: object) -> Iterator[None]:
    """Wait until no other thread is in user code, and keep the others out meanwhile."""
    check_stopped()
    me = threading.current_thread()
    if me in _inside or not getattr(me, "takes_turns", True):
        yield
        return
    try:
        _enter(me, handle)
        yield
    finally:
        _leave(me)


@contextlib.contextmanager
def stepping_out() -> Iterator[None]:
    """For waiting on a worker from inside user code, as a dataset with a loader of its own does."""
    me = threading.current_thread()
    handle = _leave(me)
    try:
        yield
    finally:
        if handle is not None:
            _enter(me, handle)


def check_stopped() -> None:
    if getattr(threading.current_thread(), "stopped", False):
        raise Stopped


def wake_waiters() -> None:
    """Call this after stopping or abandoning a worker."""
    with _changed:
        _changed.notify_all()


def _enter(me: threading.Thread, handle: object) -> None:
    with _changed:
        while any(
            held is handle or not getattr(thread, "abandoned", False)
            for thread, held in _inside.items()
        ):
            _changed.wait()
            check_stopped()
        _inside[me] = handle


def _leave(me: threading.Thread) -> object:
    with _changed:
        _changed.notify_all()
        return _inside.pop(me, None)


def _forget_other_threads() -> None:
    global _changed
    _changed = threading.Condition()
    _inside.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
