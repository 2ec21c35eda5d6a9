"""A `Ragged` whose lengths nobody has counted, since reading its rows does not need them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxbatch._core.masked import Masked
from jaxbatch._reading.cache import Extents
from jaxbatch._reading.index import Index, consecutive
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Spans
from jaxbatch._reading.spec import Spec
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.view import View


class Deferred(Ragged):
    """`rows` gives the padded rows. `count` makes the pass over the data, if anything asks."""

    _keeps_longest = True

    def __init__(self, rows: Source, count: Callable[[], Ragged]) -> None:
        self.rows, self._count, self.longest = rows, count, rows.spec.padded[""]

    @functools.cached_property
    def counted(self) -> Ragged:
        return self._count()

    def __getattr__(self, name: str) -> Any:
        if name in ("values", "offsets"):
            return getattr(self.counted, name)
        raise AttributeError(name)

    @functools.cached_property
    def store(self) -> Source:
        return self.counted.store

    def __len__(self) -> int:
        return len(self.rows)

    def describe(self) -> Spec:
        return self.rows.spec

    def read(self, request: Request) -> Masked:
        return self.rows.read(request)

    def examples(self, request: Request) -> list[np.ndarray]:
        return [data[mask] for data, mask in Source.examples(self, request)]

    def extents(self, spans: Spans) -> Iterator[Extents]:
        return self.rows.extents(spans)

    def inner(self) -> Sequence[Source]:
        return [self.rows]

    def select(self, index: Index, size: int) -> Ragged:
        count = functools.partial(Ragged.select, self, index, size)
        return Deferred(View([self.rows], index, size), count)

    view = select

    def _stretch(self, start: int, size: int, at_most: int) -> Ragged:
        return self.select(consecutive(start, size), size)

    def join(self, parts: Sequence[Any], names: Sequence[str]) -> Ragged:
        count = functools.partial(Ragged.join, self, parts, names)
        if not all(isinstance(part, Deferred) for part in parts):
            return count()
        return Deferred(View([part.rows for part in parts]), count)

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Any:
        return Ragged._unflatten(static, children)

    def __reduce__(self) -> tuple[Any, ...]:
        return Deferred, (self.rows, self._count)
