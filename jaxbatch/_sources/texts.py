"""Strings, bytes and lists of them that are stored end to end, as `precompute` writes them."""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from jaxbatch._core.arrays import as_objects, offsets_of
from jaxbatch._reading.padding import read_spans
from jaxbatch._reading.source import LeafError, Request, Source
from jaxbatch._reading.spans import spans_of
from jaxbatch._reading.spec import OBJECTS, Spec

ENCODING = ("utf-8", "surrogatepass")
"""JSON can hold half of a surrogate pair, and plain UTF-8 would refuse that."""


class Texts(Source):
    """Row `i` is `items[offsets[i]:offsets[i + 1]]`, as a Python object of the given `kind`.

    The items of a string are bytes, and those of a list are the rows of another `Texts`.
    """

    def __init__(
        self, items: Source, offsets: Source, kind: Literal["str", "bytes", "list"]
    ) -> None:
        self._items = items
        self._offsets = offsets
        self._kind = kind

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def describe(self) -> Spec:
        return Spec(OBJECTS, "storage")

    def inner(self) -> Sequence[Source]:
        return [self._items, self._offsets]

    def read(self, request: Request) -> np.ndarray:
        rows = np.asarray(request.rows, np.int64)
        both_ends = self._offsets.read(Request(np.concatenate([rows, rows + 1])))
        starts, stops = both_ends.reshape(2, len(rows))
        is_damaged = (starts < 0) | (stops < starts) | (stops > len(self._items))
        if is_damaged.any():
            row = rows[is_damaged.argmax()]
            raise LeafError(f"has damaged offsets in row {row}. Copy its files again.")

        edges = offsets_of(stops - starts)
        spans = spans_of(starts, stops - starts, edges[:-1])
        items = read_spans(self._items, spans, edges[-1], cache=None)
        joined = items.tolist() if self._kind == "list" else items.tobytes()
        values = [joined[start:stop] for start, stop in itertools.pairwise(edges.tolist())]
        if self._kind == "str":
            return as_objects([value.decode(*ENCODING) for value in values])
        return as_objects(values)
