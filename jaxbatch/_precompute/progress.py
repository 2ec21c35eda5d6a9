"""A bar over the input rows. It goes by the folder, so it counts the work of other callers too."""

import contextlib
import time

import jax

from jaxbatch._drivers.progress import bar_class
from jaxbatch._precompute.job import Job


class Progress:
    def __init__(self, job: Job) -> None:
        self._job, self._due = job, 0.0
        is_other_host = jax.distributed.is_initialized() and jax.process_index() > 0
        self._bar = bar_class()(
            desc="precompute",
            total=job.inputs.size,
            initial=self._rows_done(),
            unit="row",
            miniters=1,
            disable=is_other_host,
        )

    def look(self) -> None:
        if (began := time.monotonic()) > self._due:
            self._bar.update(max(self._rows_done() - self._bar.n, 0))
            self._due = began + max(0.1, 100 * (time.monotonic() - began))  # listing may be slow

    def close(self) -> None:
        if self._job.folder.is_computed():
            self._bar.update(self._bar.total - self._bar.n)
        self._bar.close()

    def _rows_done(self) -> int:
        job = self._job
        done = {i: len(job.rows(i)) for i in job.folder.pieces() if i + 1 < len(job.edges)}
        for path in job.folder.own.glob("progress-*"):
            with contextlib.suppress(OSError, ValueError):  # it is being written, or has gone
                if (number := int(path.name.removeprefix("progress-"))) in done:
                    path.unlink()
                else:
                    done[number] = int(path.read_text())
        return sum(done.values())
