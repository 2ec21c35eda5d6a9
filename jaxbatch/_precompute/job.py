"""What a worker does: it goes through stretches of pieces, and computes or checks each piece."""

import bisect
import contextlib
import enum
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from jaxbatch._precompute import check
from jaxbatch._precompute.folder import Folder, publish, writing
from jaxbatch._precompute.inputs import Given, Inputs
from jaxbatch._precompute.pieces import PieceWriter, Summary, read_summary
from jaxbatch._precompute.results import Results
from jaxbatch._precompute.schema import Schema
from jaxbatch._precompute.stored import stored_in_pieces
from jaxbatch._running import settings as jax_settings
from jaxbatch._running.threads import check_stopped
from jaxbatch._running.turns import taking_turns
from jaxbatch.datasets._precomputed import FORMAT, VERSION, blaming

Stretches: TypeAlias = Iterable[Sequence[int]]
ShowProgress: TypeAlias = Callable[[], None]

_INTERVAL = 0.05  # A worker looks up from its piece at most once in so many seconds.


class Task(enum.Enum):
    """What to do with each piece. The last three differ for one that another caller has claimed.

    A caller takes those three in turn. So callers share the work, and none waits for a dead one.
    """

    CHECK = enum.auto()
    COMPUTE_UNCLAIMED_STRETCHES = enum.auto()
    COMPUTE_UNCLAIMED_PIECES = enum.auto()
    COMPUTE_ALL = enum.auto()


class _NotNeeded(Exception):
    """Ends the work on a piece that nobody needs any more."""


class Job:
    """One call of `precompute`. Each worker process gets a copy, and threads share it."""

    def __init__(
        self, f: Callable[[Any], Any] | None, inputs: Inputs, folder: Folder, ragged: list[str]
    ) -> None:
        self.f = f
        self.inputs = inputs
        self.folder = folder
        self.ragged = ragged
        self.settings = {
            "input_rows": inputs.size,
            "batch_size": inputs.batch_size,
            "ragged": ragged,
        }
        self.checker: check.Checker | None = None
        """What `Task.CHECK` compares with."""
        self.rows_done: dict[int, int] = {}
        """How far the work on each piece is, as far as this process knows."""
        self._jax_settings = jax_settings.of_this_thread()
        del self._jax_settings["jax_default_device"]  # A device cannot be pickled.
        self._schema = Schema()  # It has all that this worker knows, so that errors come early.
        self._has_seen_pieces = False
        self._spot_checked: set[int] = set()

    @functools.cached_property
    def edges(self) -> list[int]:
        """The first row of each piece. The edges in the folder take their place, if it has any."""
        return self.inputs.piece_edges()

    def rows(self, number: int) -> range:
        return range(self.edges[number], self.edges[number + 1])

    def named_parts(self) -> list[tuple[str, Any]]:
        """Return the user's objects, so that `pickled` can name one that cannot be sent."""
        return [("f", self.f), *zip(self.inputs.names, self.inputs.sources, strict=True)]

    # The pieces of others

    def saved_pieces(self, *, has_begun: bool) -> dict[int, Summary]:
        """Return the summaries of the pieces in the folder. Raise if their settings are not ours.

        Until this job `has_begun` a piece of its own, it can follow the folder's edges.
        """
        folder = self.folder
        plan = folder.plan()
        if plan is None:
            return {}
        with blaming(folder.path, "Its plan"):
            settings = {name: plan[name] for name in self.settings}
            edges = plan["edges"]
        check.check_settings(folder.path, settings, self.settings)
        if has_begun and edges != self.edges:
            raise ValueError(
                f"Another program is filling {folder.path} from data that is stored in other "
                "chunks. Call precompute again, which then follows its pieces."
            )
        self.edges = edges
        return {number: read_summary(folder.piece(number)) for number in folder.pieces()}

    def spot_check_pieces(
        self, summaries: dict[int, Summary], changes: Sequence[str] = ()
    ) -> check.Checker:
        """Spot-check the pieces that other callers have added. Return the checker that did it."""
        stored = stored_in_pieces(self.folder, summaries, self.edges)
        new = summaries.keys() - self._spot_checked
        new = {number for number in new if summaries[number].caller != self.folder.caller}
        witnesses = [x for x in stored.witnesses if bisect.bisect(self.edges, x.start) - 1 in new]
        rows = sum(len(self.rows(number)) for number in new)
        checker = check.Checker(self.folder.path, self.f, self.inputs, stored, changes)
        checker.spot_check(witnesses, rows)
        self._spot_checked = set(summaries)
        self._schema = self._schema.merged(stored.schema)
        self._has_seen_pieces = bool(summaries)
        return checker

    # A worker's loop

    def work(self, task: Task, stretches: Stretches, show: ShowProgress | None = None) -> None:
        with taking_turns():  # This may be a thread of the user's executor.
            for number, given in self.pieces_to_do(task, stretches):
                self.do_piece(task, number, given, show)

    def pieces_to_do(self, task: Task, stretches: Stretches) -> Iterator[tuple[int, Given]]:
        """Yield the number of each piece that falls to this worker, and its unread inputs."""
        with self.inputs.reading() as read:
            for stretch in stretches:
                for number in stretch:
                    if not self.is_needed(task):
                        return
                    if task is Task.CHECK or self.folder.claim_piece(number):
                        yield number, read(self.rows(number))
                    elif self.folder.has_piece(number):
                        continue
                    elif task is Task.COMPUTE_ALL:
                        yield number, read(self.rows(number))
                    elif task is Task.COMPUTE_UNCLAIMED_STRETCHES:
                        break

    def do_piece(
        self, task: Task, number: int, given: Iterable[Any], show: ShowProgress | None = None
    ) -> None:
        watched = self._watched(task, number, given, show)
        with jax_settings.applied(self._jax_settings), contextlib.suppress(_NotNeeded):
            if task is Task.CHECK:
                assert self.checker
                self.checker.compare(self.checker.stored.spans[number], watched)
            else:
                self._compute(number, watched)
            self.rows_done[number] = len(self.rows(number))
        if show:
            show()

    def is_needed(self, task: Task) -> bool:
        check_stopped()
        if task is Task.CHECK:
            return True
        return not self.folder.has_left() and not self.folder.is_computed()

    def _watched(
        self, task: Task, number: int, given: Iterable[Any], show: ShowProgress | None
    ) -> Given:
        """Pass on a piece's inputs. Now and then, note the progress and see whether to go on."""
        due = time.monotonic() + _INTERVAL
        for rows, argument in given:
            yield rows, argument
            now = time.monotonic()
            if now < due:
                continue
            if not self.is_needed(task):
                raise _NotNeeded
            if task is not Task.CHECK and self.folder.has_piece(number):
                raise _NotNeeded
            self.rows_done[number] = rows.start - self.edges[number]
            # On a bucket each look is a request, so the looks keep to a small share of the time.
            due = now + max(_INTERVAL, 20 * (time.monotonic() - now))
            if show:
                show()

    def _compute(self, number: int, given: Given) -> None:
        draft = self.folder.new_draft()
        results = Results(self.f, self.inputs, self.rows(number))
        try:
            with writing(draft) as file:
                writer = PieceWriter(file)
                for block in results.blocks(given):
                    schema = block.schema()
                    known = self._schema.merged(schema)
                    known.fields(self.ragged)  # It raises if the types do not go together.
                    self._schema = known
                    writer.add(block, schema)
                    del block  # Or it would stay in memory while the next one is gathered.
                writer.end(self.folder.caller, check.witnesses_of(results))
            self._publish(number, draft)
        finally:
            draft.unlink(missing_ok=True)

    def _publish(self, number: int, draft: Path) -> None:
        if not self.is_needed(Task.COMPUTE_ALL):
            raise _NotNeeded
        if not self._has_seen_pieces:
            # Another caller may have begun since ours looked. If its function is plainly another,
            # this adds nothing to its pieces, and so that caller can still finish.
            plan = {"format": FORMAT, "version": VERSION, **self.settings, "edges": self.edges}
            self.folder.publish_plan(plan, number, draft)
            self.spot_check_pieces(self.saved_pieces(has_begun=True))
        if not self.folder.has_piece(number):
            publish(draft, self.folder.piece(number))
