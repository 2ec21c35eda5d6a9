"""Strings, bytes and lists of them, which are stored end to end."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from jaxbatch._core.arrays import as_objects, offsets_of
from jaxbatch._reading.source import LeafError, Request, Source
from jaxbatch._reading.spans import spans_of
from jaxbatch._reading.spec import Spec
from jaxbatch._running.threads import wait_for
from jaxbatch._sources.arrow import OBJECTS

ENCODING = "utf-8", "surrogatepass"
"""JSON can hold half of a surrogate pair, and plain UTF-8 would refuse that."""


class Texts(Source):
    """Row `i` is `items[offsets[i]:offsets[i + 1]]`, as a Python object.

    The items of a string are bytes, and those of a list are the rows of another `Texts`.
    """

    def __init__(
        self, items: Source, offsets: Source, kind: Literal["str", "bytes", "list"]
    ) -> None:
        self._items, self._offsets, self._kind = items, offsets, kind

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def describe(self) -> Spec:
        return Spec(OBJECTS, "storage")

    def inner(self) -> Sequence[Source]:
        return [self._items, self._offsets]

    def read(self, request: Request) -> np.ndarray:
        rows = np.asarray(request.rows, np.int64)
        starts, stops = np.split(self._offsets.read(Request(np.r_[rows, rows + 1])), 2)
        if (wrong := (starts < 0) | (stops < starts) | (stops > len(self._items))).any():
            raise LeafError(f"has damaged offsets in row {rows[wrong][0]}. Copy its files again.")
        edges = offsets_of(stops - starts)
        items = np.empty(edges[-1], self._items.dtype)
        spans = spans_of(starts, stops - starts, edges[:-1])[stops > starts]
        wait_for(self._items.copy_spans(spans, items, None))
        whole = items.tolist() if self._kind == "list" else items.tobytes()
        parts = [whole[a:b] for a, b in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True)]
        return as_objects([x.decode(*ENCODING) for x in parts] if self._kind == "str" else parts)
