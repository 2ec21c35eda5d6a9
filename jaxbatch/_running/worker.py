"""What runs inside a worker process. `processes.py` starts it and sends it jobs.

A worker holds one object, its *target*, and a job calls a method of that.
"""

import multiprocessing
import os
import pickle
import queue
import signal
import threading
import traceback
import warnings
from typing import Any, NamedTuple

from jaxbatch._core.extras import require
from jaxbatch._running import settings
from jaxbatch._running.shared_memory import Lender


class Outcome(NamedTuple):
    """What became of a job."""

    result: Any
    """It is the error, if there is a `trace`."""
    trace: str
    warnings: list[tuple[str, type[Warning]]]


class Jobs:
    """Each method is a job that the training process can ask for."""

    def __init__(self, memory: Lender) -> None:
        self._memory = memory
        self._target: Any = None
        self._error: Exception | None = None

    def apply_settings(self, values: settings.Settings) -> None:
        settings.apply_in_worker_process(values)

    def load(self, payload: bytes) -> None:
        """Take another target. If it cannot be unpickled, every call raises that error."""
        self._target = None
        self._error = None
        try:
            self._target = pickle.loads(payload)
        except Exception as error:
            self._error = error

    def call(self, method: str, *arguments: Any) -> Any:
        if self._error is not None:
            raise self._error
        return getattr(self._target, method)(*arguments)

    def free_memory(self) -> None:
        self._memory.free_unused()


def serve(connection: Any, parent: int) -> None:
    """Run the jobs that come through `connection`, in order, and reply to each."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the training process.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    multiprocessing.current_process().daemon = False  # A daemon could start no process of its own.
    # loky has made itself the default method, and a spawned child would not know that name.
    multiprocessing.set_start_method(None, force=True)
    messages: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, parent, messages), daemon=True).start()
    memory = Lender(connection)
    jobs = Jobs(memory)
    with memory.in_use():
        while True:
            _answer(memory, jobs, messages.get())


def _listen(connection: Any, parent: int, messages: queue.SimpleQueue[bytes]) -> None:
    """Receive jobs while others run, and end this process when the training process has gone."""
    try:
        # The connection outlives the parent if a fork of that has a copy, so ask the system too.
        while os.name == "nt" or os.getppid() == parent:
            if connection.poll(1.0):
                messages.put(connection.recv_bytes())
    finally:
        os._exit(1)


def _answer(memory: Lender, jobs: Jobs, message: bytes) -> None:
    with warnings.catch_warnings(record=True, action="default") as caught:
        try:
            returned_loans, job = pickle.loads(message)
            memory.take_back(returned_loans)
            name, arguments = pickle.loads(job)
            result = getattr(jobs, name)(*arguments)
            memory.send(Outcome(result, "", _plain(caught)))
        except Exception as error:
            trace = "\n" + traceback.format_exc()
            memory.send(Outcome(_sendable(error), trace, _plain(caught)))


def _plain(caught: list[warnings.WarningMessage]) -> list[tuple[str, type[Warning]]]:
    return [(str(warning.message), warning.category) for warning in caught]


def _sendable(error: Exception) -> Exception:
    try:
        pickle.loads(require("cloudpickle", "processes=True", "processes").dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
