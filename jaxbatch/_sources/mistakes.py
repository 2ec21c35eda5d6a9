"""Checks for three mistakes with views, which would give wrong batches and no error.

They are a `Mixture` whose parts are not in the order of the `concat`, a split of windows that
overlap, and leaves whose rows do not belong together. Reading needs none of this, so it is no part
of a source's interface. Each function looks through the few kinds of view that matter to it.
"""

import warnings
from collections.abc import Mapping

import numpy as np

from jaxbatch._core.arrays import first_difference
from jaxbatch._reading.source import Source
from jaxbatch._sources.gathered import Gathered
from jaxbatch._sources.lazy_array import LazyArray
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.uncounted_ragged import UncountedRagged
from jaxbatch._sources.view import View
from jaxbatch._sources.windows import JoinedWindows, Windows


def concat_sizes(source: Source) -> tuple[int, ...]:
    """Return the sizes of the datasets in a lazy `concat`, which a `Mixture` has to agree with."""
    if isinstance(source, JoinedWindows):
        return source.concat_sizes
    if isinstance(source, View) and source.index is None:
        return source.lengths
    if isinstance(source, UncountedRagged):
        return concat_sizes(source.padded_rows)
    if isinstance(source, Ragged):
        return source._concat_sizes
    return ()


def rows_overlap(source: Source) -> bool:
    """Return whether different rows share values, so that a split would leak its test set."""
    if isinstance(source, JoinedWindows):
        return source.overlaps
    if isinstance(source, Windows) and source._overlaps:
        return True
    if isinstance(source, Gathered) and source.neighbours.overlaps:
        return True
    return any(map(rows_overlap, source.inner()))


def check_rows_pair_up(leaves: Mapping[str, Source]) -> None:
    """Check that row `i` of each leaf is the same example, which equal lengths do not prove."""
    if len(leaves) > 1:
        _check_same_windows(leaves)
        _warn_of_other_dimensions(leaves)


def _check_same_windows(leaves: Mapping[str, Source]) -> None:
    counts = {}
    for name, source in leaves.items():
        own = _windows_per_sequence(source)
        if own is not None:
            counts[name] = own
    names = list(counts)
    for name in names[1:]:
        series = first_difference(counts[name], counts[names[0]])
        if series is not None:
            raise ValueError(
                f"{name} and {names[0]} differ in the number of windows of series {series}, so "
                "windows of different series would be paired. Give each series the same length in "
                "both, or lengths that differ as those of the windows do."
            )


def _windows_per_sequence(source: Source) -> np.ndarray | None:
    if isinstance(source, Windows):
        return source._windows_per_sequence
    if not isinstance(source, View) or source.index is not None:
        return None
    of_parts = []
    for part in source.parts:
        counts = _windows_per_sequence(part)
        if counts is None:
            return None
        of_parts.append(counts)
    return np.concatenate(of_parts)


def _warn_of_other_dimensions(leaves: Mapping[str, Source]) -> None:
    leaf_with = {_first_dimension(source): name for name, source in leaves.items()}
    dimensions = [dimension for dimension in leaf_with if dimension]
    if len(dimensions) > 1:
        one, other = dimensions[:2]
        warnings.warn(
            f"{leaf_with[one]} begins with the dimension {one!r}, but {leaf_with[other]} with "
            f"{other!r}, and a row pairs the two by position. Put the same one first in each, as "
            f"with dataset.transpose({one!r}, ...), and leave out the variables that lack it.",
            stacklevel=5,
        )


def _first_dimension(source: Source) -> str | None:
    while isinstance(source, View | Windows | Gathered):
        source = source.inner()[0]
    if isinstance(source, LazyArray):
        return source.first_dimension
    return None
