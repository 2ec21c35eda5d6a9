"""One pass over a dataset, whose results are kept on disk."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Any

from jaxbatch._core import checks
from jaxbatch._core.arrays import PyTree
from jaxbatch._drivers.progress import bar_class
from jaxbatch._files.paths import PathLike, local_folder
from jaxbatch._precompute import check
from jaxbatch._precompute.crew import hired
from jaxbatch._precompute.cuts import stretches
from jaxbatch._precompute.folder import Folder, Overtaken
from jaxbatch._precompute.inputs import Inputs
from jaxbatch._precompute.job import Job, Manner, Round
from jaxbatch._precompute.join import join, manifest_of
from jaxbatch._precompute.piece import Witness
from jaxbatch._precompute.progress import Progress
from jaxbatch._precompute.schema import Schema
from jaxbatch._running.turns import taking_turns
from jaxbatch.datasets._precomputed import assemble, blaming, open_fields, read_manifest

_FEWEST_TASKS = 8


@taking_turns()
def precompute(
    f: Callable[[Any], Any] | None,
    data: PyTree,
    folder: PathLike,
    *,
    batch_size: int | None = None,
    ragged: Iterable[str] = (),
    workers: int | None = None,
    processes: bool = False,
    executor: Executor | None = None,
    progress: bool = False,
) -> PyTree:
    """Go through `data` in order, store what `f` gives, and return that as a dataset on disk.

    A run that was stopped goes on from the pieces that it saved. Several programs may call this on
    one folder at once: they share the work, and each gets the whole result. Where the folder holds
    results, a few rows are computed again, and it raises if they differ.

    Args:
        f: `f(record)` returns a record; or `None`, to drop it; or yields any number of records. A
            record is a value, or nested dicts and tuples of values. A value is a number, a string,
            bytes, or a list or an array of those. `f` has to be deterministic. `None` copies.
        data: Any dataset, or a list of strings, numbers or records. Sequences are not padded.
        folder: A path that is new, empty, or was filled by an earlier call.
        batch_size: With it, `f` gets that many rows as `sharding="host"` gives them, and fewer at
            the end. It returns columns of any one length, as arrays or as lists.
        ragged: Fields that are to be a `Ragged` even if their rows have one length. A nested one is
            named like `"a/b"`.
        workers: How many threads call `f` at once.
        processes: Make those workers processes, which needs the `processes` extra.
        executor: A `concurrent.futures.Executor` to do the work, whose workers see `folder`.
        progress: Show the rows done, their rate and the time left. It needs the `progress` extra.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     codes = jb.precompute(lambda s: list(s.encode()) or None, ["hi", "", "a"], folder)
        ...     codes.lengths, codes[0]
        (array([2, 1]), array([104, 105]))
    """
    if f is not None:
        checks.function("f", f, "record" if batch_size is None else "batch")
    batch_size = None if batch_size is None else checks.integer("batch_size", batch_size)
    count = checks.workers(workers, processes)
    if executor is not None:
        _check_executor(executor, workers, processes)
    if progress:
        bar_class()
    place = Folder(local_folder("folder", folder))
    job = Job(f, Inputs(data, batch_size, is_copy=f is None), place, _names(ragged))

    is_checked = False
    if not place.is_finished():
        with place.entered():
            with place.unless(place.is_computed):
                is_checked = _compute(job, count, processes, executor, progress)
            with place.unless(place.is_finished):
                join(place)
    manifest = read_manifest(place.path)
    place.tidy()
    with blaming(place.path):
        leaves = open_fields(place.path, manifest)
        result = assemble(manifest["structure"], iter(leaves))
        settings = {name: manifest["made_with"][name] for name in job.settings}
        schema = Schema.from_json(manifest["check"]["schema"])
        witnesses = [Witness(*x) for x in manifest["check"]["witnesses"]]
    if not is_checked:
        check.check_settings(place.path, settings, job.settings)
        few = check.few_of(witnesses, check.how_many(job.inputs, job.inputs.size))
        stored = ((x, schema, check.stored_in_result(leaves, x)) for x in few)
        check.check_results(place.path, f, job.inputs, stored)
    return result


def _compute(
    job: Job, workers: int, processes: bool, executor: Executor | None, progress: bool
) -> bool:
    """See that all the pieces are made. Gives whether this caller has checked the others' ones."""
    folder = job.folder
    if folder.is_computed():
        return False
    job.examine(has_begun=False)
    job.reports = progress
    runs = stretches(job.inputs, job.edges, 1 if executor is None else _FEWEST_TASKS)
    with contextlib.ExitStack() as stack:
        look = stack.enter_context(contextlib.closing(Progress(job))).look if progress else None
        crew = stack.enter_context(hired(job, workers, processes, executor, look))
        for number, manner in enumerate(
            itertools.chain(Manner, itertools.repeat(Manner.DO_IT_TOO))
        ):
            done = folder.pieces()
            missing = [some for run in runs if (some := [i for i in run if i not in done])]
            if not missing or folder.is_computed():
                break
            crew(Round(number, manner, missing))
        if len(summaries := job.examine(has_begun=True)) != len(job.edges) - 1:
            raise Overtaken  # another caller has begun to join the pieces, which deletes them
        if (manifest := manifest_of(job, summaries)) is None:
            folder.tidy()
            raise ValueError(
                f"f dropped every row of the {job.inputs.size:,}, so there is no dataset. Check "
                "that it returns its record."
            )
        return folder.close(manifest)


def _check_executor(executor: Executor, workers: int | None, processes: bool) -> None:
    if not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, got a {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    if workers is not None or processes:
        raise ValueError("An executor has workers of its own. Leave out workers= and processes=.")


def _names(ragged: Iterable[str]) -> list[str]:
    names = (
        [ragged] if isinstance(ragged, str) or not isinstance(ragged, Iterable) else list(ragged)
    )
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'ragged must be the names of fields, such as ["tokens"]; got {ragged!r}.')
    return sorted(set(names))
