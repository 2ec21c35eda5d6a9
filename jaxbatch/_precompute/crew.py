"""Who does a round of work: the caller's thread, threads, processes, or the user's executor.

Every worker gets the whole job once, and finds its pieces through the folder. So there is nothing
to schedule, and a worker that dies holds up no other.
"""

import concurrent.futures
import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any, TypeAlias

from jaxbatch._precompute.job import Job, Round
from jaxbatch._running.background import in_background
from jaxbatch._running.pickling import pickled
from jaxbatch._running.processes import ProcessPool
from jaxbatch._running.threads import ThreadPool

Look: TypeAlias = Callable[[], None] | None
Crew: TypeAlias = Callable[[Round], None]

_INTERVAL = 0.05  # seconds between looks at the workers


@contextlib.contextmanager
def hired(
    job: Job, workers: int, processes: bool, executor: Executor | None, look: Look
) -> Iterator[Crew]:
    """`look` is called now and then, on this thread, while a round is under way."""
    if executor is not None:
        yield functools.partial(_on_executor, executor, _Parcel(job), job.folder.own, look)
        return
    if workers == 1 and not processes:
        yield functools.partial(job.work, look=look)
        return
    with contextlib.ExitStack() as stack:
        threads = stack.enter_context(contextlib.closing(ThreadPool(workers)))
        work, compute = job.work, job.compute
        if processes:
            pool = stack.enter_context(contextlib.closing(ProcessPool(workers)))
            work, compute = (functools.partial(pool.call, name) for name in ("work", "compute"))

        def read_for_all(this: Round) -> None:
            pieces = ((number, list(inputs)) for number, inputs in job.claimed(this))
            for _ in in_background(pieces, lambda piece: compute(*piece), 4 * workers, workers):
                pass

        def run(this: Round) -> None:
            if processes and this.number == 0:
                pool.start(job)
            # A chunk is one worker's. If that would leave others idle, it is read here for them.
            sizes = list(map(len, this.stretches))
            if max(sizes) > max(1, 1.25 * sum(sizes) / workers):
                futures = [threads.submit(read_for_all, this)]
            else:
                futures = [threads.submit(work, this) for _ in this.stretches[:workers]]
            while _wait(futures, look):
                pass

        yield run


def _wait(futures: list[Future[Any]], look: Look) -> set[Future[Any]]:
    """Wait a moment, and raise any worker's error. Gives those that have not ended."""
    pending = [future for future in futures if not future.done()]
    concurrent.futures.wait(pending, _INTERVAL, "FIRST_COMPLETED")
    if look:
        look()
    running = {future for future in pending if not future.done()}
    for future in futures:
        if future not in running:
            future.result()
    return running


def _on_executor(executor: Executor, parcel: "_Parcel", own: Path, look: Look, this: Round) -> None:
    """An executor does not say how many workers it has. So tasks are added while they get begun."""
    futures: list[Future[bool]] = []
    running: set[Future[Any]] = set()
    while True:
        begun = {int(path.suffix[1:]) for path in own.glob(f"task-{this.number}.*")}
        if len(running) < len(futures):  # one has found no more to claim
            if any(future.done() and not future.result() for future in futures) and own.exists():
                raise RuntimeError(
                    f"A worker of the executor cannot see {own.parents[2]}. Pass a folder that "
                    "all its workers have under the same path."
                )
            if not any(futures[i] in running for i in begun):
                return
        elif not any(future.done() for future in futures):  # none ended during the listing
            while len(futures) < min(max(2, (3 * len(begun) + 1) // 2), len(this.stretches)):
                futures.append(executor.submit(_task, parcel, this, own, len(futures)))
        running = _wait(futures, look)


def _task(parcel: "_Parcel", this: Round, own: Path, number: int) -> bool:
    """Whether it found the caller's folder. A task that begins after the end does not."""
    try:
        (own / f"task-{this.number}.{number}").touch()
    except FileNotFoundError:
        return False
    job = parcel.opened()
    with job.folder.unless(job.folder.needs_no_worker):
        job.work(this)
    return True


class _Parcel:
    """The job, pickled only if the executor needs that, and unpickled only where it is run."""

    def __init__(self, job: Job | bytes) -> None:
        self._job = job

    @functools.cached_property
    def _pickled(self) -> bytes:
        return self._job if isinstance(self._job, bytes) else pickled(self._job, "executor=")

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parcel, (self._pickled,)

    def opened(self) -> Job:
        return pickle.loads(self._job) if isinstance(self._job, bytes) else self._job
