"""Worker processes, which run the reading phase. They start afresh, and open no accelerator."""

import contextlib
import functools
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from jaxbatch._core.dtypes import x64_enabled
from jaxbatch._core.extras import require
from jaxbatch._running.closures import parts_of
from jaxbatch._running.threads import TimedOut, result_of
from jaxbatch._running.turns import check_stopped, turn

_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    # loky would take a worker's chunks for a leak, and start another that has no reader.
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e30",
}
_given: Any = None  # in a worker: its copy of the reader, or the error of unpickling that


class CannotSend(ValueError):
    """Raised while a file's handle is pickled, if a worker could not read the same data."""


class ProcessPool:
    """Workers that each get `reader` once. They start when first needed, and last until closed."""

    def __init__(self, reader: Any, workers: int) -> None:
        self._loky = require("loky", "processes=True", "processes")
        self._reader, self._count = reader, workers
        self._payload: bytes | None = pickled(reader)  # now, so that a failure is at the call
        self._workers: dict[int, Any] = {}
        self._idle: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in range(workers):
            self._idle.put(number)
        self._lock, self._has_ended = threading.Lock(), False
        self._environment = _ENVIRONMENT | {"JAX_ENABLE_X64": str(x64_enabled())}
        weakref.finalize(self, _shut_down, self._workers)
        _pools.add(self)
        _end_all_at_exit(is_loky_running=False)

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `reader` in whichever worker is idle."""
        number = self._idle.get()
        try:
            return self.submit(number, method, *arguments)(None)
        finally:
            self._idle.put(number)

    def submit(self, number: int, method: str, *arguments: Any) -> Any:
        """Call a method of worker `number`'s `reader`. Gives `wait(timeout)` for the result."""
        worker = self._start()[number]
        try:
            future = worker.submit(_call, method, arguments)
        except self._loky.BrokenProcessPool as error:
            (future := Future()).set_exception(error)
        return functools.partial(self._result, number, worker, future)

    def _result(self, number: int, worker: Any, future: Any, timeout: float | None) -> Any:
        try:
            result, trace, warned = result_of(future, timeout)
        except TimedOut:
            self.close()
            raise
        except self._loky.BrokenProcessPool as error:
            if self._workers.get(number) is worker:
                del self._workers[number]  # another takes its place, if the loop goes on
            raise RuntimeError(
                "A worker process died. It may have run out of memory, or crashed in a library. "
                "Leave out processes=True to see the failure in this process."
            ) from error
        for message, category in warned:
            warnings.warn(message, category, stacklevel=1)
        if trace:
            raise result from _InWorker(trace)
        return result

    def replace(self, reader: Any) -> None:
        """Give the workers another `reader`, without starting them again."""
        self._reader, self._payload = reader, pickled(reader)
        self._to_all(_receive, self._payload)

    def tell_all(self, method: str) -> None:
        """Have each worker that is running call a method of its `reader`, before any later work."""
        self._to_all(_call, method, ())

    def _to_all(self, *job: Any) -> None:
        for worker in list(self._workers.values()):
            with contextlib.suppress(self._loky.BrokenProcessPool):
                worker.submit(*job)

    def close(self) -> None:
        with self._lock:
            _shut_down(self._workers)

    def _start(self) -> dict[int, Any]:
        with self._lock:
            check_stopped()
            if self._has_ended:
                raise RuntimeError("Worker processes cannot run after the main thread has ended.")
            if missing := [n for n in range(self._count) if n not in self._workers]:
                payload, self._payload = self._payload or pickled(self._reader), None
                # An executor to each, so that a worker which dies takes no other's batch with it.
                for number in missing:
                    self._workers[number] = self._loky.ProcessPoolExecutor(1, env=self._environment)
                    self._workers[number].submit(_begin, payload, os.getpid())
                _end_all_at_exit(is_loky_running=True)
            return dict(self._workers)


_pools: weakref.WeakSet[ProcessPool] = weakref.WeakSet()


@functools.cache
def _end_all_at_exit(is_loky_running: bool) -> None:
    """At exit loky waits for its workers' jobs, before `atexit` runs, so they have to end earlier.

    This is the hook that loky itself uses. The last one registered runs first, so it is registered
    again once loky is running.
    """

    def end_all() -> None:
        for pool in list(_pools):
            pool._has_ended = True
            pool.close()

    threading._register_atexit(end_all)  # type: ignore[attr-defined]


class _InWorker(Exception):
    """Carries a worker's traceback."""


def _shut_down(workers: dict[int, Any]) -> None:
    while workers:
        # Waiting fails where the garbage collector runs this on the executor's own thread.
        with contextlib.suppress(RuntimeError):
            workers.popitem()[1].shutdown(kill_workers=True)


def pickled(reader: Any, argument: str = "processes=True") -> bytes:
    """`reader` as a worker gets it. `argument` is how the user asked for workers."""
    dumps = require("cloudpickle", argument, "processes").dumps
    with turn(reader):
        try:
            return dumps(reader)
        except CannotSend:
            raise
        except Exception as error:
            name, value = _culprit(dumps, dict(reader.named_parts())) or ("data", reader)
            raise TypeError(
                f"{argument} sends the data to each worker, but {name}, a "
                f"{type(value).__name__}, cannot be pickled ({error}). Create it on first use, in "
                f"the worker; or leave out {argument}."
            ) from error


def _culprit(dumps: Any, parts: Mapping[str, Any], depth: int = 8) -> tuple[str, Any] | None:
    """The innermost thing in `parts` that cannot be pickled, and its name."""
    for name, value in parts.items() if depth else ():
        try:
            dumps(value)
        except Exception:
            inner = dict(parts_of(value, None))
            inner |= {f".{key}": x for key, x in getattr(value, "__dict__", {}).items()}
            named = {
                f"{k!r} in {name}" if k.isidentifier() else name + k: x for k, x in inner.items()
            }
            return _culprit(dumps, named, depth - 1) or (name, value)
    return None


def _begin(payload: bytes, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    _receive(payload)


def _receive(payload: bytes) -> None:
    global _given
    try:
        _given = pickle.loads(payload)
    except Exception as error:
        _given = error


def _end_with(parent: int) -> None:
    psutil = require("psutil", "processes=True", "processes")
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


def _call(method: str, arguments: Any) -> tuple[Any, str, list[Any]]:
    """The result or the error, the error's traceback, and the warnings."""
    with warnings.catch_warnings(record=True, action="default") as caught:
        try:
            if isinstance(_given, Exception):
                raise _given
            result, trace = getattr(_given, method)(*arguments), ""
        except Exception as error:
            result, trace = error, "\n" + traceback.format_exc()
            try:
                pickle.loads(sys.modules["cloudpickle"].dumps(error))
            except Exception:
                result = RuntimeError(f"{type(error).__name__}: {error}")
    return result, trace, [(str(warning.message), warning.category) for warning in caught]
