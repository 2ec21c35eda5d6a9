"""Where the rows of a view do not follow one another in the data behind it.

`Windows` and `around` take neighbouring rows for neighbouring steps, so they refuse such a view.
A copy in memory has no trace of where its rows came from, and neither has a traced table.
"""

from collections.abc import Hashable

import jax
import numpy as np

from jaxbatch._core.arrays import is_traced
from jaxbatch._reading.source import Source
from jaxbatch._sources.index import Index, Listed, Shuffled
from jaxbatch._sources.lazy_array import LazyArray
from jaxbatch._sources.mapped import MappedArray
from jaxbatch._sources.view import View, wrapped_by

_NONE = np.zeros(0, np.int64)


def is_shuffled(source: Source) -> bool:
    """Return whether a key chose the rows or their order, so that there are gaps everywhere."""
    if len(source) < 2:
        return False
    if not isinstance(source, View):
        return any(map(is_shuffled, wrapped_by(source)))
    index = source.index
    if isinstance(index, Shuffled) or (isinstance(index, Listed) and index.is_random):
        return True
    if not any(map(is_shuffled, source.parts)):
        return False
    if isinstance(index, Listed) and not is_traced(index):
        # Rows that both rise and fall may be those that put the steps back in order.
        steps = np.diff(jax.device_get(index.rows))
        return bool((steps >= 0).all() or (steps <= 0).all())
    return True


def gaps_in(source: Source) -> np.ndarray:
    """Return the rows before which a view leaves out some of its data. Ask `is_shuffled` first."""
    if not isinstance(source, View):
        return np.unique(np.concatenate([_NONE, *map(gaps_in, wrapped_by(source))]))
    if is_traced(source.index):
        return _NONE

    found = []
    for number, part in enumerate(source.parts):
        start = source.edges[number]
        if number and _skips_between(source.parts[number - 1], part):
            found.append(np.array([start]))
        found.append(start + gaps_in(part))
    gaps = np.concatenate(found)
    if source.index is not None:
        gaps = _gaps_through(jax.device_get(source.index), gaps)
    return gaps[(gaps > 0) & (gaps < len(source))]


def _gaps_through(index: Index, in_parts: np.ndarray) -> np.ndarray:
    """Return the gaps of a view, given those of the data behind it."""
    if not isinstance(index, Listed):
        # `Runs` add none. If there are several, they are the sequences of a `Ragged`.
        inherited = index.count_below(in_parts)
        return _NONE if inherited is None else np.unique(inherited)

    steps = np.diff(index.rows)
    moves = steps[steps != 0]
    if not len(moves):
        return _NONE
    # Taking every sixth row leaves no gap, so a gap is any step but the smallest.
    is_gap = steps != moves[abs(moves).argmin()]
    if len(in_parts):
        stretches = np.searchsorted(in_parts, index.rows, side="right")
        is_gap |= np.diff(stretches) != 0
    return np.flatnonzero(is_gap) + 1


def _skips_between(before: Source, after: Source) -> bool:
    """Return whether two parts of a `concat` are pieces of the same data that do not meet."""
    if not len(before) or not len(after):
        return False
    last = len(before) - 1
    data, rows = _behind(before, np.array([0, max(last - 1, 0), last]))
    other_data, other_rows = _behind(after, np.array([0]))
    if data != other_data:
        return False
    first_row, last_but_one, last_row = rows.tolist()
    stride = (last_row - last_but_one) or 1
    goes_on = other_rows[0] == last_row + stride
    begins_again = other_rows[0] == first_row
    return not goes_on and not begins_again


def _behind(source: Source, rows: np.ndarray) -> tuple[Hashable, np.ndarray]:
    """Return the identity of the data that some rows come from, and their numbers in it."""
    if isinstance(source, View) and len(source.parts) == 1 and not is_traced(source.index):
        if source.index is not None:
            rows = jax.device_get(source.index)(rows)
        return _behind(source.parts[0], rows)
    if not isinstance(source, View) and wrapped_by(source):
        return _behind(wrapped_by(source)[0], rows)
    # Each `subset` of the user's array has wrapped it in a source of its own.
    if isinstance(source, LazyArray):
        return id(source.array), rows
    if isinstance(source, MappedArray) and source._users_map is not None:
        array = source._users_map.array
        return (array.ctypes.data, array.shape, array.strides), rows
    return id(source), rows
