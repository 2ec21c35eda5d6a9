"""A pool of worker processes, seen from the training process. `worker.py` is the other side.

Workers start afresh, open no accelerator, and last until the pool is closed or dropped. Each has a
connection of its own, so one that dies takes no other's batch with it.
"""

import collections
import functools
import hashlib
import os
import pickle
import threading
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from jaxbatch._core.extras import require
from jaxbatch._running import settings
from jaxbatch._running.pickling import pickled
from jaxbatch._running.shared_memory import Borrower
from jaxbatch._running.threads import TimedOut, check_stopped, fulfil, result_of
from jaxbatch._running.worker import Outcome, serve

_NO_ACCELERATOR = {
    "JAX_PLATFORMS": "cpu",
    "JAX_PLATFORM_NAME": "cpu",
    "JAX_DEFAULT_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
}


class ProcessPool:
    """`count` workers, which each hold a copy of one object, and call its methods when asked."""

    def __init__(self, count: int) -> None:
        _extra("loky")
        self.count = count
        self._workers: list[_Worker] = []
        self._lock = threading.Lock()
        weakref.finalize(self, _kill, self._workers).atexit = False

    def start(self, target: Any) -> None:
        """Bring the workers up to date with `target` and with this thread's JAX settings.

        A worker that is missing or dead is started. One that already has an equal `target` keeps
        its own, with whatever that has opened or cached.
        """
        self._start_missing()  # They import JAX while `target` is pickled.
        payload = pickled(target)
        digest = hashlib.sha256(payload).digest()
        for worker in list(self._workers):
            worker.submit("apply_settings", settings.for_worker_process())
            if worker.digest != digest:
                worker.submit("load", payload)
                worker.digest = digest

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the target in the worker that has the least to do."""
        with self._lock:
            self._require_started()
            worker = min(self._workers, key=_Worker.backlog)
            future = worker.submit("call", method, *arguments)
        return self._result(future)

    def submit(self, number: int, method: str, *arguments: Any) -> Callable[..., Any]:
        """Have worker `number` call a method. Return `wait(timeout=None)`, for the result."""
        with self._lock:
            self._require_started()
            future = self._workers[number].submit("call", method, *arguments)
        return functools.partial(self._result, future)

    def tell_all(self, method: str) -> None:
        """Have each worker that is running call a method, before any later work."""
        for worker in list(self._workers):
            worker.submit("call", method)

    def close(self) -> None:
        """End the workers. `start` starts others."""
        _kill(self._workers)

    def _start_missing(self) -> None:
        with self._lock:
            for number, worker in enumerate(self._workers):
                if not worker.is_alive():
                    worker.kill()
                    self._workers[number] = _Worker()
            while len(self._workers) < self.count:
                self._workers.append(_Worker())

    def _require_started(self) -> None:
        check_stopped()
        if len(self._workers) < self.count:
            raise RuntimeError("The worker processes have been stopped. Begin a new loop.")

    def _result(self, future: Future[Outcome], timeout: float | None = None) -> Any:
        try:
            outcome = result_of(future, timeout)
        except TimedOut:
            self.close()
            raise
        for message, category in outcome.warnings:
            warnings.warn(message, category, stacklevel=1)
        if outcome.trace:
            raise outcome.result from _InWorker(outcome.trace)
        return outcome.result


class _Worker:
    """One process, and the thread that receives its replies in the order of the jobs."""

    def __init__(self) -> None:
        context = _extra("loky.backend").get_context("loky")
        self._connection, theirs = context.Pipe()
        arguments = (theirs, os.getpid())
        # At exit, `multiprocessing` ends its daemons, and would wait for any other process.
        self._process = context.Process(
            target=serve, args=arguments, env=_NO_ACCELERATOR, daemon=True
        )
        with theirs:
            self._process.start()
        self.digest = b""
        """The digest of the target that it has."""
        self._memory = Borrower(self._connection)
        self._unanswered: collections.deque[Future[Outcome]] = collections.deque()
        self._jobs_sent = 0
        self._has_ended = False
        self._sending = threading.Lock()
        self._receiver = threading.Thread(target=self._receive_all, name="jaxbatch", daemon=True)
        self._receiver.start()

    def is_alive(self) -> bool:
        return not self._has_ended and self._process.is_alive()

    def backlog(self) -> tuple[bool, int, int]:
        """Return a key that sorts idle workers first, and dead ones last."""
        return self._has_ended, len(self._unanswered), self._jobs_sent

    def submit(self, name: str, *arguments: Any) -> Future[Outcome]:
        """Ask for a method of `worker.Jobs`."""
        job = _extra("cloudpickle").dumps((name, arguments))
        future: Future[Outcome] = Future()
        with self._sending:
            if self._has_ended:
                future.set_exception(_died())
                return future
            returned = self._memory.returned
            loans = [returned.popleft() for _ in range(len(returned))]
            self._jobs_sent += 1
            try:
                self._unanswered.append(future)
                self._connection.send_bytes(pickle.dumps((loans, job)))
            except OSError:  # The worker has died, and the receiver is about to say so.
                pass
            except BaseException:  # After half a message, the connection is of no more use.
                self.kill()
                raise
        return future

    def kill(self) -> None:
        if self._process.is_alive():
            _extra("loky.backend.utils").kill_process_tree(self._process)

    def join(self) -> None:
        # The garbage collector can run this on the receiver itself.
        if self._receiver is not threading.current_thread():
            self._receiver.join(2.0)

    def _receive_all(self) -> None:
        try:
            while True:
                if self._connection.poll(1.0):
                    self._receive_one()
                elif not self._process.is_alive():  # A child of its own holds the connection open.
                    raise EOFError
                elif self._memory.returned and not self._unanswered:
                    self.submit("free_memory")  # No loop is running, or a slow one.
        except Exception as error:
            self._end(error)

    def _receive_one(self) -> None:
        unpickler = self._memory.receive()
        fulfil(self._unanswered.popleft(), unpickler.load)

    def _end(self, cause: Exception) -> None:
        with self._sending:
            self._has_ended = True
            self._connection.close()
        self._memory.close()
        while self._unanswered:
            error = _died()
            error.__cause__ = cause
            self._unanswered.popleft().set_exception(error)


class _InWorker(Exception):
    """Carries a worker's traceback."""


def _died() -> RuntimeError:
    return RuntimeError(
        "A worker process died. It may have run out of memory, or crashed in a library. "
        "Leave out processes=True to see the failure in this process."
    )


def _extra(module: str) -> Any:
    return require(module, "processes=True", "processes")


def _kill(workers: list[_Worker]) -> None:
    while workers:
        worker = workers.pop()
        worker.kill()
        worker.join()
