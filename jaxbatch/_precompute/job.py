"""What a worker does: it claims pieces, computes them and publishes them."""

import contextlib
import enum
import functools
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxbatch._precompute import check, piece
from jaxbatch._precompute.cuts import piece_edges
from jaxbatch._precompute.folder import Folder, Overtaken, writing
from jaxbatch._precompute.gather import Gatherer
from jaxbatch._precompute.inputs import Given, Inputs, Reading
from jaxbatch._precompute.results import results
from jaxbatch._precompute.schema import Schema
from jaxbatch._running import settings as jax_settings
from jaxbatch._running.threads import check_stopped
from jaxbatch._running.turns import taking_turns
from jaxbatch.datasets._precomputed import FORMAT, VERSION, blaming

_BLOCK_BYTES = 2**23
_INTERVAL = 0.05  # seconds between a worker's looks at the folder


class Manner(enum.Enum):
    """How a worker treats a piece that another has claimed. That other may be dead."""

    LEAVE_ITS_STRETCH = enum.auto()
    LEAVE_THE_PIECE = enum.auto()
    DO_IT_TOO = enum.auto()


class Round(NamedTuple):
    """One pass of a caller's workers over the pieces that are missing."""

    number: int
    manner: Manner
    stretches: Sequence[Sequence[int]]


class Job:
    """One call of `precompute`. Each worker gets it once, and threads share it."""

    def __init__(
        self, f: Callable[[Any], Any] | None, inputs: Inputs, folder: Folder, ragged: list[str]
    ) -> None:
        self.f, self.inputs, self.folder, self.ragged = f, inputs, folder, ragged
        self.settings = {
            "input_rows": inputs.size,
            "batch_size": inputs.batch_size,
            "ragged": ragged,
        }
        self.reports = False
        """Whether workers note in the folder how far they are."""
        self._jax_settings = jax_settings.of_this_thread()
        del self._jax_settings["jax_default_device"]  # A device cannot be pickled.
        self._schema = Schema()  # as far as this worker knows it, so that errors come early
        self._checked: set[int] | None = None  # the pieces held against `f`, once there is a plan

    @functools.cached_property
    def edges(self) -> list[int]:
        """Those of the folder's plan take their place, if it has one."""
        return piece_edges(self.inputs)

    def named_parts(self) -> list[tuple[str, Any]]:
        return [("f", self.f), *zip(self.inputs.names, self.inputs.sources, strict=True)]

    def rows(self, number: int) -> range:
        return range(self.edges[number], self.edges[number + 1])

    def examine(self, *, has_begun: bool) -> list[piece.Summary]:
        """Check the pieces that others have made since the last look, and raise if they differ.

        It gives the summaries of all the pieces that are there, in order.
        """
        folder = self.folder
        if (plan := folder.plan()) is None:
            return []
        with blaming(folder.path, "Its plan"):
            settings, edges = {name: plan[name] for name in self.settings}, plan["edges"]
        check.check_settings(folder.path, settings, self.settings)
        if has_begun and edges != self.edges:
            raise ValueError(
                f"Another program is filling {folder.path} from data that is stored in other "
                "chunks. Call precompute again, which then follows its pieces."
            )
        self.edges, checked = edges, self._checked or set()
        summaries = {i: piece.read_summary(folder.piece(i)) for i in sorted(folder.pieces())}
        new = {i: summary for i, summary in summaries.items() if i not in checked}
        others = {x: i for i in new if new[i].caller != folder.caller for x in new[i].witnesses}
        count = check.how_many(self.inputs, sum(len(self.rows(i)) for i in set(others.values())))
        witnesses = (
            (x, new[others[x]].schema, check.stored_in_piece(folder.piece(others[x]), x))
            for x in check.few_of(list(others), count)
        )
        check.check_results(folder.path, self.f, self.inputs, witnesses)
        for summary in new.values():
            self._schema = self._schema.beside(summary.schema)
        self._checked = checked | set(new)
        return list(summaries.values())

    def work(self, this: Round, look: Callable[[], None] | None = None) -> None:
        with taking_turns():  # This may be a thread of the user's executor.
            for number, inputs in self.claimed(this):
                self.compute(number, inputs, look)

    def claimed(self, this: Round) -> Iterator[tuple[int, Iterator[Given]]]:
        """Each piece that this worker is to compute, and its inputs, which are not yet read."""
        folder = self.folder
        with contextlib.closing(Reading(self.inputs)) as reading:
            for stretch in this.stretches:
                if not folder.claim(f"round-{this.number}-{stretch[0]}", shared=False):
                    continue
                for number in stretch:
                    self._stop_if_not_needed()
                    if folder.has_piece(number):
                        continue
                    if folder.claim(str(number)) or this.manner is Manner.DO_IT_TOO:
                        yield number, reading.given(self.rows(number))
                    elif this.manner is Manner.LEAVE_ITS_STRETCH:
                        break

    def compute(
        self, number: int, inputs: Iterable[Given], look: Callable[[], None] | None = None
    ) -> None:
        """Make one piece, unless another worker is quicker. `look` is called now and then."""
        draft = self.folder.draft()
        try:
            with jax_settings.applied(self._jax_settings):
                with writing(draft / piece.FILE) as file:
                    watched = self._watched(number, inputs, look)
                    self._write(number, watched, piece.PieceWriter(file))
                self._publish(number, draft)
        except Overtaken:
            self._stop_if_not_needed()
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        if look:
            look()

    def _write(self, number: int, inputs: Iterable[Given], writer: piece.PieceWriter) -> None:
        whole, unit, gatherer = self.rows(number), self.inputs.batch_size or 1, Gatherer()
        counts = [0] * len(whole[::unit])  # of the records that each row or batch gives

        def save() -> None:
            known = self._schema.beside(schema := gatherer.schema())
            known.fields(self.ragged)  # which raises if the types do not go together
            self._schema = known
            writer.add(schema, gatherer.columns(), gatherer.count)

        for rows, result in results(self.f, inputs):
            at = (rows.start - whole.start) // unit
            if not self.inputs.are_batches:
                gatherer.add_record(result, rows)
                counts[at] += 1
            elif self.inputs.batch_size:
                counts[at] += gatherer.add_batch(result, rows)
            else:
                counts[at : at + len(rows)] = [1] * gatherer.add_batch(result, rows)
            if gatherer.nbytes >= _BLOCK_BYTES:
                save()
                gatherer = Gatherer()
        if gatherer.count:
            save()
        writer.end(self.folder.caller, check.witnesses_of(whole, unit, counts))

    def _publish(self, number: int, draft: Path) -> None:
        self._stop_if_not_needed()
        if self._checked is None:
            plan = {"format": FORMAT, "version": VERSION, **self.settings, "edges": self.edges}
            if self.folder.found(plan, number, draft):
                self._checked = set()
                return
            self.examine(has_begun=True)
        self.folder.publish(draft, self.folder.piece(number))

    def _watched(
        self, number: int, inputs: Iterable[Given], look: Callable[[], None] | None
    ) -> Iterator[Given]:
        folder, due = self.folder, time.monotonic() + _INTERVAL
        for given in inputs:
            yield given
            if time.monotonic() > due:
                self._stop_if_not_needed()
                if folder.has_piece(number):
                    raise Overtaken
                if self.reports:
                    done = given[0].start - self.edges[number]
                    (folder.own / f"progress-{number}").write_text(str(done))
                if look:
                    look()
                due = time.monotonic() + _INTERVAL

    def _stop_if_not_needed(self) -> None:
        check_stopped()
        if self.folder.needs_no_worker():
            raise Overtaken
