"""`precompute`, and the outline of one call: check what is there, compute the rest, and join it."""

import contextlib
import hashlib
import itertools
import json
import logging
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any

from jaxbatch._core import checks
from jaxbatch._core.arrays import PyTree
from jaxbatch._drivers.progress import bar_class
from jaxbatch._files.paths import PathLike, local_folder
from jaxbatch._precompute import check, joining
from jaxbatch._precompute.fingerprints import Fingerprints, read_notes, write_note
from jaxbatch._precompute.folder import Folder, missing_error
from jaxbatch._precompute.inputs import Inputs
from jaxbatch._precompute.job import Job, Task
from jaxbatch._precompute.pieces import Summary
from jaxbatch._precompute.stored import stored_in_parts, stored_in_pieces
from jaxbatch._precompute.workers import Workers
from jaxbatch._running.turns import taking_turns
from jaxbatch.datasets._precomputed import FORMAT, VERSION, Parts, blaming, read_manifest

_logger = logging.getLogger("jaxbatch")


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
    results, a few rows are computed again. If `f` or `data` has changed, all of them are. It raises
    if one differs.

    A change is noticed by a fingerprint. It covers the code of `f` and the values that it reaches,
    data in memory by its contents, files by their names, sizes and times or ETags, and a view by
    its rows. Hosts whose functions differ, as by their rank, have to check each other's rows. Every
    call also computes one row or batch in 200 again, at least 3 and at most 32.

    Integers and text have to be equal. Floats get room for another device's rounding: about 0.2% of
    the usual size in their column, 3% in bfloat16, and 1e-12 in float64. A column that varies
    little beside its size, as times do, gets less.

    Unfinished work is saved in pieces of at most 16,384 input rows, or of one batch. At the end
    those are joined into parts of about 4 GiB, or a 64th of a larger result, for which each caller
    needs room for one more part. No lock is taken and no folder is renamed, so it suits NFS and
    mounted buckets.

    Args:
        f: `f(record)` returns a record; or `None`, to drop it; or yields any number of records. A
            record is a value, or nested dicts and tuples of values. A value is a number, a string,
            bytes, or a list or an array of those. `f` has to be deterministic. `None` copies.
        data: Any dataset. A list is always a list of records, and columns are a dict or a tuple.
            Sequences are not padded.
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
    if batch_size is not None:
        batch_size = checks.integer("batch_size", batch_size)
    count = checks.workers(workers, processes)
    if executor is not None:
        _check_executor(executor, workers, processes)
    if progress:
        bar_class()  # It raises now if the extra is missing.
    path = local_folder("folder", folder)
    inputs = Inputs(data, batch_size, is_copy=f is None)
    job = Job(f, inputs, Folder(path), _ragged_names(ragged))
    pool = Workers(job, count, processes, executor, progress)

    with contextlib.closing(inputs), contextlib.closing(pool):
        call = _Call(job, pool)
        job.folder.retrying(call.fill_folder)
        parts = Parts(path, read_manifest(path))
        result = parts.dataset()
        call.check_result(parts)
    job.folder.tidy()
    return result


class _Call:
    """What the caller's own thread does. Other callers may overtake it at any point."""

    def __init__(self, job: Job, workers: Workers) -> None:
        self._job = job
        self._folder = job.folder
        self._workers = workers
        self._fingerprints = Fingerprints(job.f, job.inputs)
        self._checked: dict[str, str] = {}
        """The other callers' pieces that have passed the full check, each with its caller."""
        self._has_checked_all = False

    def fill_folder(self) -> None:
        folder = self._folder
        if folder.is_finished():
            return
        folder.refuse_others_files()
        if not folder.is_computed():
            self._check_pieces(has_begun=False)  # Nothing is written until they have passed.
        with folder.entered():
            if not folder.is_computed():
                with self._noting_fingerprints():
                    self._compute_pieces()
                    self._end_computing()
            if not folder.is_finished():
                joining.join(folder)

    def check_result(self, parts: Parts) -> None:
        """Raise unless the finished folder holds what `f` gives."""
        job = self._job
        path = self._folder.path
        manifest = parts.manifest
        with blaming(path):
            settings = {name: manifest["made_with"][name] for name in job.settings}
            stored = stored_in_parts(parts)
            changes = self._changes_since_result(manifest)
        check.check_settings(path, settings, job.settings)
        if not self._has_checked_all:
            checker = check.Checker(path, job.f, job.inputs, stored, changes)
            checker.spot_check(stored.witnesses, job.inputs.size)
            if changes:
                job.edges = [span.start for span in stored.spans.values()] + [job.inputs.size]
                self._check_fully(checker, stored.spans.keys())
        if changes:
            self._note_on_result(manifest, changes)

    def _changes_since_result(self, manifest: dict[str, Any]) -> list[str]:
        if manifest["version"] == 1:
            return []  # It has no fingerprints, and gets only the spot check.
        known = [manifest["fingerprints"]]
        digest = _digest(manifest)
        for note in read_notes(self._folder.notes_on_result):
            if note.get("manifest") == digest:
                known.append(note["fingerprints"])
        return self._fingerprints.changes_since(known)

    def _note_on_result(self, manifest: dict[str, Any], changes: list[str]) -> None:
        fingerprints = self._fingerprints.after_calls()
        try:
            write_note(self._folder.notes_on_result, fingerprints, manifest=_digest(manifest))
        except OSError as error:
            warnings.warn(
                f"The results in {self._folder.path} are still right, but that cannot be noted "
                f"there ({error}). So every call will compute all the rows again, because of a "
                f"change in {check.listed(changes)}. To open the folder with no check, call "
                "jaxbatch.datasets.load_precomputed.",
                stacklevel=5,
            )

    def _check_pieces(self, *, has_begun: bool) -> dict[int, Summary]:
        """Raise unless the pieces of other callers hold what `f` gives. Return all the pieces."""
        summaries = self._job.saved_pieces(has_begun=has_begun)
        doubted, changes = self._doubted_pieces(summaries)
        checker = self._job.spot_check_pieces(summaries, changes)
        if doubted:
            self._check_fully(checker, doubted)
            self._checked |= {str(number): summaries[number].caller for number in doubted}
        return summaries

    def _doubted_pieces(self, summaries: dict[int, Summary]) -> tuple[set[int], list[str]]:
        """Return the pieces that are not known to agree with our fingerprints, and what differs."""
        trusted_callers = {self._folder.caller}
        checked = set(self._checked.items())
        notes = read_notes(self._folder.notes_on_pieces)
        for note in notes:
            if not self._fingerprints.changes_since([note["fingerprints"]]):
                trusted_callers.add(note["caller"])
                checked |= note["checked"].items()
        plan = self._folder.plan()
        if plan and plan["version"] == 1:
            # The callers of version 1 took no fingerprints, so their pieces get the spot check.
            callers = {summary.caller for summary in summaries.values()}
            trusted_callers |= callers - {note["caller"] for note in notes}

        doubted = set()
        for number, summary in summaries.items():
            is_checked = (str(number), summary.caller) in checked
            if not is_checked and summary.caller not in trusted_callers:
                doubted.add(number)
        if not doubted:
            return doubted, []
        makers = {summaries[number].caller for number in doubted}
        theirs = [note["fingerprints"] for note in notes if note["caller"] in makers]
        return doubted, self._fingerprints.changes_since(theirs)

    def _check_fully(self, checker: check.Checker, numbers: Collection[int]) -> None:
        job = self._job
        _logger.warning(
            "precompute is computing %s rows again, to compare them with those in %s, because of a "
            "change in %s.",
            f"{sum(len(job.rows(number)) for number in numbers):,}",
            self._folder.path,
            check.listed(checker.changes),
        )
        job.checker = checker
        try:
            with self._workers.showing(f"checking {check.listed(checker.changes, 1)}", numbers):
                self._workers.run(Task.CHECK, numbers)
        finally:
            job.checker = None

    @contextlib.contextmanager
    def _noting_fingerprints(self) -> Iterator[None]:
        """Note our fingerprints before the first piece, since the program may be killed.

        After an error they are noted again, now that it is known what `f` itself changes.
        """
        notes = self._folder.notes_on_pieces
        about = {"caller": self._folder.caller, "checked": self._checked}
        write_note(notes, self._fingerprints.before_calls(), **about)
        try:
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                write_note(notes, self._fingerprints.after_calls(), **about)
            raise

    def _compute_pieces(self) -> None:
        folder = self._folder
        tasks = itertools.chain(
            [Task.COMPUTE_UNCLAIMED_STRETCHES, Task.COMPUTE_UNCLAIMED_PIECES],
            itertools.repeat(Task.COMPUTE_ALL),
        )
        with self._workers.showing("precompute"):
            for task in tasks:
                missing = set(range(len(self._job.edges) - 1)) - folder.pieces()
                if not missing or folder.is_computed():
                    return
                if folder.has_left():  # Its own folder was deleted, and then no worker would work.
                    raise missing_error(folder.own)
                self._workers.run(task, missing)

    def _end_computing(self) -> None:
        """Check the pieces that others have added meanwhile, and say how all are to be joined."""
        folder = self._folder
        if folder.is_computed():
            return
        summaries = self._check_pieces(has_begun=True)
        for number in range(len(self._job.edges) - 1):
            if number not in summaries:  # Another caller may be joining, which deletes pieces.
                raise missing_error(folder.piece(number))
        if not any(summary.records for summary in summaries.values()):
            folder.tidy()
            raise ValueError(
                f"f dropped every row of the {self._job.inputs.size:,}, so there is no dataset. "
                "Check that it returns its record."
            )
        folder.end_computing(self._manifest(summaries))
        self._has_checked_all = True

    def _manifest(self, summaries: dict[int, Summary]) -> dict[str, Any]:
        job = self._job
        stored = stored_in_pieces(self._folder, summaries, job.edges)
        try:
            fields = stored.schema.fields(job.ragged)
        except ValueError as error:
            raise ValueError(
                f"{error} Both are saved in {self._folder.path}: then pass a new folder."
            ) from None
        part_edges = joining.part_edges([summaries[number] for number in sorted(summaries)])
        parts = []
        for start, stop in itertools.pairwise(part_edges):
            parts.append(stored.edges[stop] - stored.edges[start])
        return {
            "format": FORMAT,
            "version": VERSION,
            "rows": sum(parts),
            "parts": parts,
            "structure": stored.schema.structure,
            "fields": [field.to_json() for field in fields],
            "made_with": job.settings,
            "check": {
                "schema": stored.schema.to_json(),
                "witnesses": check.few_of(stored.witnesses, check.MOST_WITNESSES),
                "pieces": list(stored.spans.values()),
            },
            "fingerprints": self._fingerprints.after_calls(),
            "pieces": part_edges,  # Joining takes this out.
        }


def _digest(manifest: dict[str, Any]) -> str:
    """Return what a note names its results by, in case others are copied over them."""
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def _check_executor(executor: Executor, workers: int | None, processes: bool) -> None:
    if not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, got a {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    if workers is not None or processes:
        raise ValueError("An executor has workers of its own. Leave out workers= and processes=.")


def _ragged_names(ragged: Iterable[str]) -> list[str]:
    if isinstance(ragged, str) or not isinstance(ragged, Iterable):
        names = [ragged]
    else:
        names = list(ragged)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f'ragged must be the names of fields, such as ["tokens"]; got {ragged!r}.')
    return sorted(set(names))
