"""Computes rows again, and refuses the folder if the results differ from those that it holds.

The *spot check* does that for a few calls of `f`, the witnesses. The full check does it for whole
pieces. Both go through `Checker.compare`. Integers and text have to be equal. Floats get room for
the rounding of another device, which `rounding.py` measures for each column.
"""

import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import first_difference, locate, offsets_of
from jaxbatch._precompute.inputs import Given, Inputs
from jaxbatch._precompute.pieces import Span
from jaxbatch._precompute.results import Block, Column, Results
from jaxbatch._precompute.rounding import Scale
from jaxbatch._precompute.schema import Seen, field_named, names_in, outline, rows_named
from jaxbatch._precompute.stored import Stored
from jaxbatch._sources.texts import ENCODING

MOST_WITNESSES = 24
_FEWEST_WITNESSES = 3
_CALLS_FOR_A_WITNESS = 200
_MOST_CHUNK_BYTES = 2**30  # A spot check decodes no more, unless the fewest witnesses need it.


def stale(folder: Path, difference: str, changes: Sequence[str] = ()) -> ValueError:
    """Return the refusal. `changes` names the parts of `f` or of the data that have changed."""
    cause = "If nothing has changed, f is not deterministic: seed its randomness from the record."
    if changes:
        cause = f"What has changed since they were made: {listed(changes)}."
    return ValueError(
        f"The results in {folder} are stale: {difference}. {cause} Pass a new folder, or delete "
        "this one. To use finished results as they are, call jaxbatch.datasets.load_precomputed."
    )


def listed(changes: Sequence[str], most: int = 5) -> str:
    text = "; ".join(changes[:most])
    if len(changes) > most:
        text += f"; and {len(changes) - most} more"
    return text


def check_settings(folder: Path, stored: dict[str, Any], given: dict[str, Any]) -> None:
    for name, now in given.items():
        was = stored[name]
        if was == now:
            continue
        if name == "input_rows":
            raise stale(folder, f"they were made from {was} rows, and the data has {now} rows")
        raise stale(folder, f"they were made with {name}={was}, and this call has {name}={now}")


def witnesses_of(results: Results) -> list[Span]:
    """Choose a piece's witnesses: its ends, some calls that gave records and one that gave none.

    They lie at scrambled places, so that a change to every second row is not missed every time.
    """
    counts = results.counts
    is_kept = np.array(counts) > 0
    chosen = {0, len(counts) - 1}
    for salt, is_candidate in enumerate([is_kept, is_kept, is_kept, ~is_kept]):
        candidates = np.flatnonzero(is_candidate)
        if len(candidates):
            scrambled = zlib.crc32(f"{results.rows_of_call(0).start} {salt}".encode())
            chosen.add(int(candidates[scrambled % len(candidates)]))
    firsts = offsets_of(counts)
    witnesses = []
    for call in sorted(chosen):
        rows = results.rows_of_call(call)
        witnesses.append(Span(rows.start, rows.stop, int(firsts[call]), counts[call]))
    return witnesses


def few_of(witnesses: list[Span], count: int) -> list[Span]:
    """Return the first, the last, about `count` that gave records and a few that gave none."""
    kept = [witness for witness in witnesses if witness.records]
    dropped = [witness for witness in witnesses if not witness.records]
    chosen = {*witnesses[:1], *witnesses[-1:]}
    for some, wanted in (kept, count), (dropped, count // 4):
        for i in np.linspace(0, len(some) - 1, min(wanted, len(some)), dtype=int):
            chosen.add(some[i])
    return sorted(chosen)


class Checker:
    """Compares what `f` gives now with what is `stored`. Worker processes get a copy of it."""

    def __init__(
        self,
        folder: Path,
        f: Callable[[Any], Any] | None,
        inputs: Inputs,
        stored: Stored,
        changes: Sequence[str] = (),
    ) -> None:
        self.stored = stored
        self.changes = changes
        self._folder = folder
        self._f = f
        self._inputs = inputs
        self._scales: dict[int, Scale] = {}

    def spot_check(self, witnesses: list[Span], rows: int) -> None:
        """Compare a few of the witnesses, which stand for so many input rows."""
        calls = rows // (self._inputs.batch_size or 1)
        count = min(calls // _CALLS_FOR_A_WITNESS, MOST_WITNESSES)
        if self._inputs.chunks:
            count = min(count, _MOST_CHUNK_BYTES // (self._inputs.chunks.chunk_bytes + 1))
        with self._inputs.reading() as read:
            for witness in few_of(witnesses, max(count, _FEWEST_WITNESSES)):
                self.compare(witness, read(witness.rows))

    def compare(self, span: Span, given: Given) -> None:
        """Raise unless `f` gives the stored records for a span. `given` has its input rows."""
        results = Results(self._f, self._inputs, span.rows)
        done = 0
        for block in results.blocks(given):
            count = min(block.records, span.records - done)
            if count:
                first = span.first + done
                difference = self._first_difference(block, range(first, first + count))
                if difference:
                    rows = _rows_of_record(results, done + difference.record)
                    raise self._stale(rows, difference.text)
            done += block.records
        if done != span.records:
            text = f"the number of records that f gives is now {done}, but was {span.records}"
            raise self._stale(span.rows, text)

    def _stale(self, rows: range, difference: str) -> ValueError:
        return stale(self._folder, f"for {rows_named(rows)}, {difference}", self.changes)

    def _first_difference(self, block: Block, records: range) -> "_Difference | None":
        """Compare the first records of a block with the stored `records`."""
        now = block.schema()
        was = self.stored.schema
        if now.structure != was.structure:
            text = f"f now gives {outline(now.structure)}, but gave {outline(was.structure)}"
            return _Difference(0, text)
        names = [field_named(name) for name in names_in(was.structure)]
        for name, new_seen, old_seen in zip(names, now.seen, was.seen, strict=True):
            in_type = _difference_in_type(new_seen, old_seen)
            if in_type:
                return _Difference(0, f"{name} {in_type}")

        differences = []
        pairs = zip(block.columns(), self.stored.read(records), strict=True)
        for field, (new, old) in enumerate(pairs):
            found = self._difference_in_column(field, new, old)
            if found:
                differences.append(_Difference(found.record, f"{names[field]} {found.text}"))
        return min(differences, key=lambda difference: difference.record, default=None)

    def _difference_in_column(self, field: int, new: Column, old: Column) -> "_Difference | None":
        """`new` may have more records than `old`, and those are not looked at."""
        record = first_difference(new.lengths[: len(old.lengths)], old.lengths)
        if record is not None:
            text = f"now has length {new.lengths[record]}, but had {old.lengths[record]}"
            return _Difference(record, text)
        if len(old.sizes):
            return _difference_in_texts(new, old)
        if not old.values.size:
            return None

        was = old.values.ravel()
        now = new.values.ravel()[: len(was)]
        differs = now != was
        if differs.any() and jnp.issubdtype(now.dtype, jnp.inexact):
            differs = self._scale(field).is_beyond_rounding(now, was)
        if not differs.any():
            return None
        at = int(differs.argmax())
        entry = at // old.values[0].size
        return _Difference(_record_of(old, entry), f"now holds {now[at]!s} in place of {was[at]!s}")

    def _scale(self, field: int) -> Scale:
        if field not in self._scales:
            self._scales[field] = Scale(self.stored, field)
        return self._scales[field]


class _Difference(NamedTuple):
    record: int
    """Its position among the records that were compared."""
    text: str


def _difference_in_type(now: Seen, was: Seen) -> str | None:
    stored = max(was.forms, key=lambda form: form.kind != "empty")
    for form in now.forms:
        fits = form in was.forms or (form.kind == "empty" and stored.is_sequence)
        if not fits:
            return f"is now {form}, but was {stored}"
    return None


def _difference_in_texts(new: Column, old: Column) -> _Difference | None:
    entry = first_difference(new.sizes[: len(old.sizes)], old.sizes)
    if entry is None:
        at = first_difference(new.values[: len(old.values)], old.values)
        if at is None:
            return None
        entry = int(locate(offsets_of(old.sizes), np.array(at)))
    text = f"is now {_shown_text(new, entry)}, but was {_shown_text(old, entry)}"
    return _Difference(_record_of(old, entry), text)


def _shown_text(column: Column, entry: int) -> str:
    start, stop = offsets_of(column.sizes)[entry : entry + 2]
    text = column.values[start:stop][:60].tobytes().decode(ENCODING[0], "replace")
    if stop - start > 60:
        text += "..."
    return repr(text)


def _record_of(column: Column, entry: int) -> int:
    if not len(column.lengths):
        return entry
    return int(locate(offsets_of(column.lengths), np.array(entry)))


def _rows_of_record(results: Results, record: int) -> range:
    """Return the input row that gave a record, or the batch if that is all that is known."""
    firsts = offsets_of(results.counts)
    call = int(locate(firsts, np.array(record)))
    rows = results.rows_of_call(call)
    if results.counts[call] != len(rows):
        return rows
    within = record - int(firsts[call])
    return rows[within : within + 1]
