"""Checks for two mistakes with views, which would give wrong batches and no error.

They are a `Mixture` whose parts are not those of the `concat`, and leaves whose rows do not belong
together. Reading needs none of this, so it is no part of a source's interface. Each function looks
through the few kinds of view that matter to it. `gaps.py` and `_data/leaks.py` do the same.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxbatch._core.arrays import first_difference, is_traced, offsets_of
from jaxbatch._reading.source import Source
from jaxbatch._reading.spans import Spans, cut_at_edges, group_spans, spans_of
from jaxbatch._sources.gathered import Gathered
from jaxbatch._sources.index import Listed, Shuffled, spans_behind
from jaxbatch._sources.lazy_array import LazyArray
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.view import Concat, View, wrapped_by
from jaxbatch._sources.windows import JoinedWindows, Windows


class Joined(NamedTuple):
    """What is known of the datasets in a lazy `concat`."""

    sizes: tuple[int, ...]
    parts: Sequence[Source] = ()
    """Their sources, if those are still apart."""


def concats_in(source: Source) -> list[Joined]:
    """Return each lazy `concat` whose rows are those of `source`. A `Mixture` has to agree."""
    if isinstance(source, JoinedWindows):
        return [Joined(source.concat_sizes)]
    if isinstance(source, Concat) and len(source.parts) > 1:
        return [Joined(source.lengths, source.parts)]
    if isinstance(source, Ragged) and source._concat_sizes:
        return [Joined(source._concat_sizes)]
    if isinstance(source, View) and (source.index is not None or len(source.parts) > 1):
        return []
    return [joined for inner in wrapped_by(source) for joined in concats_in(inner)]


def check_rows_pair_up(leaves: Mapping[str, Source]) -> None:
    """Check that row `i` of each leaf is the same example, which equal lengths do not prove."""
    if len(leaves) > 1:
        _check_same_series(leaves)
        _check_same_dimension(leaves)


def _check_same_series(leaves: Mapping[str, Source]) -> None:
    in_all = {}
    for name, source in leaves.items():
        counts = windows_per_series(source)
        if counts is not None:
            in_all[name] = counts
    names = list(in_all)
    for name in names[1:]:
        if np.array_equal(in_all[name], in_all[names[0]]):
            continue
        # A `subset` of each may have left out the windows that the other lacks.
        chosen = []
        for source in leaves[name], leaves[names[0]]:
            counts = windows_per_series(source, spans_of([0], len(source), 0))
            assert counts is not None
            chosen.append(np.trim_zeros(counts, "b"))
        series = first_difference(*chosen)
        if series is not None:
            raise ValueError(
                f"{name} and {names[0]} differ in the number of windows of series {series}, so "
                "windows of different series would be paired. Give each series the same length in "
                "both, or lengths that differ as those of the windows do."
            )


def windows_per_series(source: Source, rows: Spans | None = None) -> np.ndarray | None:
    """For the `Windows` of a `Ragged`, return how many of some rows lie in each series.

    Without `rows`, it counts all the windows behind the source, even those that a view leaves out.
    """
    if isinstance(source, Windows | JoinedWindows):
        counts = source._windows_per_series
        if counts is None or rows is None:
            return counts
        series, cut = cut_at_edges(rows, offsets_of(counts))
        return np.bincount(series, cut[:, 1], len(counts)).astype(np.int64)

    if not isinstance(source, View):
        of_wrapped = (windows_per_series(inner, rows) for inner in wrapped_by(source))
        return next((counts for counts in of_wrapped if counts is not None), None)

    if isinstance(source.index, Shuffled) or is_traced(source.index):
        rows = None  # Nobody chose these rows to make two leaves agree.
    by_part = {}
    if rows is not None:
        by_part = dict(group_spans(spans_behind(source.index, rows), source.edges))
    of_parts = []
    for number, part in enumerate(source.parts):
        own = None if rows is None else by_part.get(number, rows[:0])
        counts = windows_per_series(part, own)
        if counts is None:
            return None
        of_parts.append(counts)
    return np.concatenate(of_parts)


def _check_same_dimension(leaves: Mapping[str, Source]) -> None:
    first_with: dict[Hashable, tuple[str, str]] = {}
    for name, source in leaves.items():
        dimension, choice = _first_dimension(source)
        if dimension is None or re.fullmatch(r"(phony_)?dim_\d+", dimension):
            continue  # Those are the names that libraries give to a dimension that has none.
        other_name, other = first_with.setdefault(choice, (name, dimension))
        if other != dimension:
            raise ValueError(
                f"{other_name} begins with the dimension {other!r}, but {name} with {dimension!r}, "
                "and a row would pair the two by position. Put the same one first in each, as with "
                f"dataset.transpose({other!r}, ...), and leave out the variables that lack it. If "
                f"they are one dimension, give them one name: rename({{{dimension!r}: {other!r}}})."
            )


def _first_dimension(source: Source) -> tuple[str | None, Hashable]:
    """Return the name of the dimension behind a source's rows, and how those were chosen from it.

    Only leaves whose rows were chosen alike have to agree. With rows of its own, a leaf may look up
    each example's site, or label each window of another leaf.
    """
    choices: list[Hashable] = []
    while isinstance(source, View | Windows | Gathered) or wrapped_by(source):
        if isinstance(source, View) and isinstance(source.index, Listed):
            choices.append(source._checksum.value)
        if isinstance(source, Windows):
            choices.append("windows")
        source = source.inner()[0]
    if isinstance(source, LazyArray):
        return source.first_dimension, tuple(choices)
    return None, None
