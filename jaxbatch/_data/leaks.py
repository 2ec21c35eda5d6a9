"""Whether the parts of a `split` would share values, as overlapping windows do.

Each part's rows are followed down through the views, as spans, to the `Windows` or the `around`
that they come from. There a span of rows covers one stretch of steps, and the stretches of
different parts must not meet. Consecutive rows stay one span, however many they are.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxbatch._core.arrays import Array, is_traced
from jaxbatch._reading.source import Source
from jaxbatch._reading.spans import Spans, group_spans, spans_of
from jaxbatch._sources.gathered import Gathered
from jaxbatch._sources.index import Index, spans_behind
from jaxbatch._sources.neighbours import Offsets
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.uncounted_ragged import UncountedRagged
from jaxbatch._sources.view import View, wrapped_by
from jaxbatch._sources.windows import JoinedWindows, Windows

_FIRST_SAMPLE = 2**12


def rows_overlap(source: Source) -> bool:
    """Return whether the source is made of windows, of which some two may share values."""
    if isinstance(source, JoinedWindows):
        return source.overlaps
    return _has_own_overlap(source) or any(map(rows_overlap, source.inner()))


def has_traced_rows(source: Source) -> bool:
    """Return whether a table that says which values are in the source's rows is traced."""
    if isinstance(source, View | Windows | Gathered | Ragged) and source.spec.place == "device":
        is_own_traced = is_traced(getattr(source, source.table_field))
        return is_own_traced or any(map(has_traced_rows, source.inner()))
    return False


def parts_share_values(source: Source, parts: Sequence[tuple[Index, int]]) -> bool:
    """Return whether two of the parts, each an index and its size, share values of the source."""
    # A shuffle of billions of windows shows its leak in the first few, so the sample grows.
    most = _FIRST_SAMPLE
    while True:
        samples = []
        for index, size in parts:
            if size:
                samples.append(spans_behind(index, spans_of([0], min(size, most), 0)))
        if _share_values(source, samples):
            return True
        if all(size <= most for _, size in parts):
            return False
        most *= 8


def _has_own_overlap(source: Source) -> bool:
    if isinstance(source, Gathered):
        return source.neighbours.overlaps
    if isinstance(source, Windows):
        longest = source.tokens.longest if source._count else len(source.store)
        return source.stride + 1 < source.length <= longest - source.stride
    return False


def _share_values(source: Source, rows_of_parts: list[Spans]) -> bool:
    by_series = collections.defaultdict(list)
    for part, rows in enumerate(rows_of_parts):
        for series, starts, stops in _stretches(source, rows):
            by_series[id(series)].append(np.stack([starts, stops, np.full_like(starts, part)]))

    for stretches in by_series.values():
        table = np.concatenate(stretches, axis=1)
        starts, stops, parts = table[:, np.argsort(table[0])]
        # Sorted stretches that meet form a chain. If a chain holds two parts, some of theirs meet.
        is_chained = starts[1:] < np.maximum.accumulate(stops)[:-1]
        if (is_chained & (parts[1:] != parts[:-1])).any():
            return True
    return False


def _stretches(source: Source, rows: Spans) -> Iterator[tuple[Source, np.ndarray, np.ndarray]]:
    """Yield each series that has overlapping windows, with the starts and stops that rows cover."""
    if not len(rows):
        return
    for inner, spans in _inner_spans(source, rows):
        if _has_own_overlap(source):
            starts, counts, _ = spans.T
            stops = starts + counts
            if isinstance(source, Windows):
                stops -= 1  # One window's last target may be another's first input.
            yield inner, starts, stops
        yield from _stretches(inner, spans)


def _inner_spans(source: Source, rows: Spans) -> Iterator[tuple[Source, Spans]]:
    """Yield the sources that some rows are read from, each with the spans that those lie in."""
    first_rows, counts, _ = rows.T
    last_rows = first_rows + counts - 1
    if isinstance(source, View):
        for number, spans in group_spans(spans_behind(source.index, rows), source.edges):
            yield source.parts[number], spans
    elif isinstance(source, Windows):
        stops = source._starts(last_rows) + source.length
        yield source.store, _between(source._starts(first_rows), stops)
    elif isinstance(source, Gathered) and isinstance(source.neighbours, Offsets):
        # The leaves beside this one have other offsets, and often the same values.
        ends = dataclasses.replace(source.neighbours, offsets=source.neighbours.reach)
        ends = jax.device_get(ends)
        of_first, _ = ends(first_rows)
        of_last, _ = ends(last_rows)
        yield source.source, _between(of_first[:, 0], of_last[:, 1] + 1)
    elif isinstance(source, Ragged) and not isinstance(source, UncountedRagged):
        offsets = np.asarray(source.offsets)
        yield source.store, _between(offsets[first_rows], offsets[last_rows + 1])
    elif wrapped_by(source):
        for inner in wrapped_by(source):
            yield inner, rows
    else:
        for inner in source.inner():  # A row of `pack` may hold any of its examples.
            yield inner, spans_of([0], len(inner), 0)


def _between(starts: Array, stops: Array) -> Spans:
    return spans_of(starts, stops - starts, 0)[np.asarray(stops > starts)]
