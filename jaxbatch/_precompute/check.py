"""The spot check: a few rows are computed again, and held against what was stored for them."""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import offsets_of
from jaxbatch._precompute import piece
from jaxbatch._precompute.gather import Column
from jaxbatch._precompute.inputs import Given, Inputs, Reading
from jaxbatch._precompute.piece import Witness
from jaxbatch._precompute.results import results
from jaxbatch._precompute.schema import Schema
from jaxbatch._precompute.values import (
    Value,
    as_value,
    columns_of,
    field_named,
    names_in,
    outline,
    records_in,
    rows_named,
    take_apart,
    values_of,
)
from jaxbatch._reading.source import Source
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.texts import ENCODING

Item = TypeVar("Item")
Stored: TypeAlias = Iterator[list[tuple[np.ndarray, tuple[int, ...]]]]
"""For each stored record, the `flat` and the `sizes` of each value."""

FEWEST, MOST = 3, 24
_ONE_IN = 200
_CHUNK_BYTES = 2**30  # of chunks that a check may decode, for more than the fewest witnesses
_ROUNDING = 2e-3  # a GPU multiplies float32 with ten bits of precision by default


def witnesses_of(rows: range, unit: int, counts: list[int]) -> list[Witness]:
    """A few of a piece's rows or batches, given how many records each one gave.

    Beside its ends, they are some that were kept and one that was dropped. They lie at scrambled
    places, so that a change to every second row is not missed every time.
    """
    firsts, kept = offsets_of(counts).tolist(), np.array(counts) > 0
    chosen = {0, len(counts) - 1}
    for salt, among in enumerate(map(np.flatnonzero, (kept, kept, kept, ~kept))):
        if len(among):
            chosen.add(int(among[zlib.crc32(f"{rows.start} {salt}".encode()) % len(among)]))
    spans = {i: rows[i * unit : (i + 1) * unit] for i in sorted(chosen)}
    return [Witness(x.start, x.stop, firsts[i], counts[i]) for i, x in spans.items()]


def few_of(witnesses: Sequence[Witness], count: int) -> list[Witness]:
    """The first, the last, about `count` that were kept and a few that were dropped, in order."""
    kept = [x for x in witnesses if x.records]
    dropped = [x for x in witnesses if not x.records]
    ends = *witnesses[:1], *witnesses[-1:]
    return sorted({*ends, *_spread(kept, count), *_spread(dropped, count // 4)})


def how_many(inputs: Inputs, rows: int) -> int:
    """The number of witnesses for results of so many input rows."""
    count = min(rows // (inputs.batch_size or 1) // _ONE_IN, MOST)
    if inputs.chunks:
        count = min(count, _CHUNK_BYTES // (inputs.chunks.chunk_bytes + 1))
    return max(count, FEWEST)


def _spread(items: Sequence[Item], count: int) -> list[Item]:
    return [items[i] for i in np.linspace(0, len(items) - 1, min(count, len(items)), dtype=int)]


def stale(folder: Path, difference: str) -> ValueError:
    return ValueError(
        f"The results in {folder} are stale: {difference}. Pass a new folder, or delete this one. "
        "To use finished results as they are, call jaxbatch.datasets.load_precomputed. If nothing "
        "has changed, f is not deterministic: seed its randomness from the record."
    )


def check_settings(folder: Path, stored: dict[str, Any], given: dict[str, Any]) -> None:
    for name, now in given.items():
        if (was := stored[name]) == now:
            continue
        if name == "input_rows":
            raise stale(folder, f"they were made from {was} rows, and the data has {now} rows")
        raise stale(folder, f"they were made with {name}={was}, and this call has {name}={now}")


def check_results(
    folder: Path,
    f: Callable[[Any], Any] | None,
    inputs: Inputs,
    witnesses: Iterable[tuple[Witness, Schema, Stored]],
) -> None:
    """Raise unless `f` gives for each witness what was stored."""
    floats = _Floats()
    with contextlib.closing(Reading(inputs)) as reading:
        for witness, schema, stored in witnesses:
            rows, count = range(witness.start, witness.stop), 0
            fresh = _records(results(f, reading.given(rows)), inputs.are_batches)
            for record, own in fresh:
                old, count = next(stored, None), count + 1
                if old is not None and (difference := _compare(record, own, schema, old, floats)):
                    raise stale(folder, f"for {rows_named(own)}, {difference}")
            if count != witness.records:
                raise stale(
                    folder,
                    f"for {rows_named(rows)}, the number of records that f gives is now {count}, "
                    f"but was {witness.records}",
                )
    if difference := floats.difference():
        raise stale(folder, difference)


def _records(given: Iterable[Given], are_batches: bool) -> Iterator[tuple[Any, range]]:
    for rows, result in given:
        if are_batches:
            yield from records_in(*columns_of(result, rows)[:2], rows)
        else:
            yield result, rows


def _compare(
    record: Any, rows: range, schema: Schema, stored: Any, floats: "_Floats"
) -> str | None:
    fields: list[Any] = []
    if (structure := take_apart(record, fields)) != schema.structure:
        return f"f now gives {outline(structure)}, but gave {outline(schema.structure)}"
    names, values = map(field_named, names_in(structure)), values_of(structure, fields, rows)
    for name, seen, new, (flat, sizes) in zip(names, schema.seen, values, stored, strict=True):
        if new.form.kind != "empty" and new.form not in seen.forms:
            return f"{name} is now {new.form}, but was {seen.common(name)}"
        if new.form.kind in ("str", "bytes"):
            if (new.sizes, new.flat.tobytes()) != (sizes, flat.tobytes()):
                return f"{name} is now {_text(new.flat)}, but was {_text(flat)}"
        elif len(new.flat) != len(sizes or flat):
            return f"{name} now has length {len(new.flat)}, but had {len(sizes or flat)}"
        elif not flat.size:
            continue
        elif jnp.issubdtype(new.form.dtype, jnp.inexact):
            floats.add(name, rows, new, flat)
        elif (differs := new.flat != flat).any():
            return f"{name} now holds {new.flat[differs][0]} in place of {flat[differs][0]}"
    return None


def _text(flat: np.ndarray) -> str:
    return repr(flat[:60].tobytes().decode(ENCODING[0], "replace") + "..." * (len(flat) > 60))


class _Floats:
    """Floats may differ by a small share of themselves, or of what is usual for their field.

    The second matters for a value that is near zero only because larger terms cancel.
    """

    def __init__(self) -> None:
        self._usual: dict[str, list[float]] = {}
        self._worst: dict[str, tuple[float, str]] = {}

    def add(self, name: str, rows: range, new: Value, stored: np.ndarray) -> None:
        room = max(_ROUNDING, 4 * float(jnp.finfo(new.form.dtype).eps))
        wide = complex if stored.dtype.kind == "c" else float
        now, was = new.flat.astype(wide).ravel(), stored.astype(wide).ravel()
        if len(sizes := abs(was[np.isfinite(was) & (was != 0)])):
            self._usual.setdefault(name, []).append(
                float(np.median(sizes[:: len(sizes) // 64 + 1]))
            )
        if not (differs := ~np.isclose(now, was, room, 0, equal_nan=True)).any():
            return
        now, was = now[differs], was[differs]
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(abs(now - was) / room, nan=np.inf)
        if errors[at := errors.argmax()] > self._worst.get(name, (0, ""))[0]:
            change = f"{name} now holds {now[at]:.6g} in place of {was[at]:.6g}"
            self._worst[name] = errors[at], f"for {rows_named(rows)}, {change}"

    def difference(self) -> str | None:
        usual = {name: np.median(sizes) for name, sizes in self._usual.items()}
        return next(
            (x for name, (error, x) in self._worst.items() if error > usual.get(name, 0)), None
        )


def stored_in_piece(path: Path, witness: Witness) -> Stored:
    wanted = range(witness.first, witness.first + witness.records)
    for held, columns in piece.read_blocks(path, wanted.start) if wanted else ():
        rows = range(max(held.start, wanted.start), min(held.stop, wanted.stop))
        within = range(rows.start - held.start, rows.stop - held.start)
        yield from map(list, zip(*(_values_in(x, within) for x in columns), strict=True))
        if held.stop >= wanted.stop:
            return


def _values_in(column: Column, rows: range) -> Iterator[tuple[np.ndarray, tuple[int, ...]]]:
    values, lengths, sizes = column
    offsets, text_offsets = offsets_of(lengths), offsets_of(sizes)
    for row in rows:
        start, stop = offsets[row : row + 2] if len(lengths) else (row, row + 1)
        first, last = text_offsets[[start, stop]] if len(sizes) else (start, stop)
        yield values[first:last], tuple(sizes[start:stop].tolist())


def stored_in_result(leaves: Sequence[Source], witness: Witness) -> Stored:
    def value(leaf: Source, row: int) -> Any:
        if isinstance(leaf, Ragged):  # whose own indexing would pad the row first
            return leaf.store[slice(*leaf.offsets[row : row + 2].tolist())]
        return leaf[row : row + 1][0]

    for row in range(witness.first, witness.first + witness.records):
        yield [as_value(value(leaf, row))[1:] for leaf in leaves]
