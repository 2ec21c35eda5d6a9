"""Where a job runs: in the caller's thread, in our threads or processes, or on the user's executor.

Each worker gets the whole job about once, and then only the numbers of pieces. It reads their rows
and writes their results itself, so no rows pass through the caller. The exception is an input of
few chunks, which the caller reads for the workers.
"""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import pickle
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

import jax

from jaxbatch._drivers.progress import bar_class
from jaxbatch._precompute.folder import claim, names_in_folder
from jaxbatch._precompute.job import Job, ShowProgress, Task
from jaxbatch._running.background import in_background
from jaxbatch._running.pickling import pickled
from jaxbatch._running.processes import ProcessPool
from jaxbatch._running.threads import ThreadPool

_INTERVAL = 0.05  # The caller looks at its workers once in so many seconds.
_FEWEST_EXECUTOR_STRETCHES = 8
_MOST_CHECKING_TASKS = 64  # Each task takes a copy of the job to its worker.
_MOST_SUBMITTED_BYTES = 2**32


class Workers:
    """The workers that the user asked for. No process is started until there is work for it."""

    def __init__(
        self, job: Job, count: int, processes: bool, executor: Executor | None, progress: bool
    ) -> None:
        self._job = job
        self._count = count
        self._executor = executor
        self._shows_progress = progress
        self._processes = ProcessPool(count) if processes else None
        self._parcel = _Parcel(job)
        self._show: ShowProgress | None = None

    def close(self) -> None:
        if self._processes:
            self._processes.close()

    @contextlib.contextmanager
    def showing(self, title: str, checked: Collection[int] | None = None) -> Iterator[None]:
        """Show a bar if one was asked for: over the pieces to be `checked`, or else over all."""
        self._job.rows_done = {}
        if not self._shows_progress:
            yield
            return
        with contextlib.closing(_Bar(self._job, title, checked)) as bar:
            self._show = bar.update
            try:
                yield
                bar.fill()
            finally:
                self._show = None

    def run(self, task: Task, numbers: Collection[int]) -> None:
        """Have the workers do a task for these pieces, and wait until they have."""
        job = self._job
        fewest = _FEWEST_EXECUTOR_STRETCHES if self._executor else 1
        stretches = []
        for stretch in job.inputs.stretches(job.edges, fewest):
            wanted = [number for number in stretch if number in numbers]
            if wanted:
                stretches.append(wanted)

        if task in (Task.CHECK, Task.COMPUTE_UNCLAIMED_STRETCHES):
            # These begin a phase, for which the caller has changed the job.
            self._parcel = _Parcel(job)
            if self._processes:
                self._processes.start(job)
        if self._executor and task is Task.CHECK:
            self._check_on_executor(self._executor, stretches)
        elif self._executor:
            self._compute_on_executor(self._executor, task, stretches)
        elif self._processes or self._count > 1:
            self._run_on_pool(task, stretches)
        else:
            job.work(task, stretches, self._show)

    # Our own threads and processes

    def _run_on_pool(self, task: Task, stretches: list[list[int]]) -> None:
        """Each of our threads does the work itself, or waits for a process that does it."""
        remaining = iter(stretches)

        def take_stretches() -> None:
            for stretch in remaining:
                self._call("work", task, [stretch])
                self._note_checked(task, stretch)

        def do_piece(piece: tuple[int, list[Any]]) -> None:
            number, given = piece
            self._call("do_piece", task, number, given)
            self._note_checked(task, [number])

        def read_for_all() -> None:
            to_do = self._job.pieces_to_do(task, stretches)
            pieces = ((number, list(given)) for number, given in to_do)
            for _ in in_background(pieces, do_piece, 4 * self._count, self._count):
                pass

        sizes = [len(stretch) for stretch in stretches]
        would_leave_workers_idle = max(sizes) > max(1, 1.25 * sum(sizes) / self._count)
        with contextlib.closing(ThreadPool(self._count)) as threads:
            if would_leave_workers_idle:
                futures = [threads.submit(read_for_all)]
            else:
                futures = [threads.submit(take_stretches) for _ in stretches[: self._count]]
            while self._wait(futures):
                pass

    def _call(self, method: str, *arguments: Any) -> None:
        if self._processes:
            self._processes.call(method, *arguments)
        else:
            getattr(self._job, method)(*arguments)

    # The user's executor

    def _compute_on_executor(
        self, executor: Executor, task: Task, stretches: list[list[int]]
    ) -> None:
        """Give every task all the stretches, of which it claims one after another.

        An executor does not say how many workers it has. So each task leaves a mark when it begins,
        and more are submitted for as long as they get begun. A worker that is lost leaves some
        pieces undone, and the caller's next round finds those.
        """
        folder = self._job.folder
        marks = folder.own / f"round-{uuid.uuid4().hex}"
        marks.mkdir()
        futures: list[Future[bool]] = []
        running: set[Future[bool]] = set()
        while True:
            names = names_in_folder(marks)
            begun = {int(name.removeprefix("task-")) for name in names if name.startswith("task-")}
            if len(running) < len(futures):  # One has found no more to claim.
                is_unseen = any(future.done() and not future.result() for future in futures)
                if is_unseen and not folder.has_left():
                    raise _unseen_error(folder.path)
                if not any(futures[number] in running for number in begun):
                    return
            elif not any(future.done() for future in futures):  # None ended during the listing.
                wanted = min(max(2, (3 * len(begun) + 1) // 2), len(stretches))
                for number in range(len(futures), wanted):
                    arguments = (self._parcel, (task, stretches), marks, number)
                    futures.append(executor.submit(_compute_in_worker, *arguments))
            running = self._wait(futures)

    def _check_on_executor(self, executor: Executor, stretches: list[list[int]]) -> None:
        """Give each task its own stretches. A check cannot claim any, since it writes nothing."""
        count = min(len(stretches), _MOST_CHECKING_TASKS)
        edges = [number * len(stretches) // count for number in range(count + 1)]
        waiting = collections.deque(stretches[a:b] for a, b in itertools.pairwise(edges))
        submitted: dict[Future[None], list[list[int]]] = {}
        try:
            while waiting or submitted:
                while waiting and self._has_room_for_task(len(submitted)):
                    share = waiting.popleft()
                    submitted[executor.submit(_check_in_worker, self._parcel, share)] = share
                running = self._wait(list(submitted))
                for future in submitted.keys() - running:
                    for stretch in submitted.pop(future):
                        self._note_checked(Task.CHECK, stretch)
        finally:
            for future in submitted:
                future.cancel()

    def _has_room_for_task(self, submitted: int) -> bool:
        """Dask keeps a copy of the job for each task that waits, and a job may hold a model."""
        return submitted < 2 or submitted * self._parcel.sent_bytes < _MOST_SUBMITTED_BYTES

    # Waiting

    def _wait(self, futures: list[Future[Any]]) -> set[Future[Any]]:
        """Wait a moment, and raise any worker's error. Return the futures that are not done."""
        pending = [future for future in futures if not future.done()]
        concurrent.futures.wait(pending, _INTERVAL, "FIRST_COMPLETED")
        if self._show:
            self._show()
        running = {future for future in pending if not future.done()}
        for future in futures:
            if future not in running:
                future.result()
        return running

    def _note_checked(self, task: Task, numbers: Sequence[int]) -> None:
        """Tell the bar of a check in another process. It sees computed pieces in the folder."""
        if task is Task.CHECK:
            for number in numbers:
                self._job.rows_done[number] = len(self._job.rows(number))


class _Parcel:
    """The job, pickled only if the executor needs that, and unpickled only where it is run."""

    def __init__(self, job: Job | bytes) -> None:
        self._job = job
        self.sent_bytes = 0
        """The size of one copy, once the executor has asked for any."""

    @functools.cached_property
    def _pickled(self) -> bytes:
        if isinstance(self._job, bytes):
            return self._job
        return pickled(self._job, "executor=")

    def __reduce__(self) -> tuple[Any, ...]:
        self.sent_bytes = len(self._pickled)
        return _Parcel, (self._pickled,)

    def opened(self) -> Job:
        if isinstance(self._job, bytes):
            return pickle.loads(self._job)
        return self._job


def _compute_in_worker(
    parcel: _Parcel, work: tuple[Task, list[list[int]]], marks: Path, number: int
) -> bool:
    """Return whether the caller's folder was there. It is not for a task that begins too late."""
    try:
        claim(marks / f"task-{number}")
    except FileNotFoundError:
        return False
    task, stretches = work
    job = parcel.opened()
    try:
        job.work(task, (each for each in stretches if claim(marks / f"stretch-{each[0]}")))
    except FileNotFoundError:
        if job.is_needed(task):
            raise
    return True


def _check_in_worker(parcel: _Parcel, stretches: list[list[int]]) -> None:
    job = parcel.opened()
    if not names_in_folder(job.folder.path):
        raise _unseen_error(job.folder.path)
    job.work(Task.CHECK, stretches)


def _unseen_error(folder: Path) -> RuntimeError:
    return RuntimeError(
        f"A worker of the executor cannot see {folder}. Pass a folder that all its workers have "
        "under the same path."
    )


class _Bar:
    """A bar over input rows. While they are computed, it counts the pieces of other callers too."""

    def __init__(self, job: Job, title: str, checked: Collection[int] | None) -> None:
        self._job = job
        self._counts_folder = checked is None
        self._due = 0.0
        total = job.inputs.size
        if checked is not None:
            total = sum(len(job.rows(number)) for number in checked)
        is_other_host = jax.distributed.is_initialized() and jax.process_index() > 0
        self._bar = bar_class()(
            desc=title,
            total=total,
            initial=self._rows_done(),
            unit="row",
            miniters=1,
            disable=is_other_host,
        )

    def update(self) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        self._bar.update(max(self._rows_done() - self._bar.n, 0))
        self._due = now + max(0.1, 100 * (time.monotonic() - now))  # Listing may be slow.

    def fill(self) -> None:
        self._bar.update(self._bar.total - self._bar.n)

    def close(self) -> None:
        self._bar.close()

    def _rows_done(self) -> int:
        job = self._job
        done = dict(job.rows_done)
        if self._counts_folder:
            for number in job.folder.pieces():
                if number + 1 < len(job.edges):
                    done[number] = len(job.rows(number))
        return sum(done.values())
