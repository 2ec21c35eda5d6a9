"""A `Ragged` whose lengths nobody has counted yet, since reading its rows does not need them.

`load_parquet(..., longest=)` gives one, and so starts without a pass over the column.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxbatch._core.masked import Masked
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Extents, Spans
from jaxbatch._reading.spec import Spec
from jaxbatch._sources.index import consecutive
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.view import View


class UncountedRagged(Ragged):
    """It reads from `padded_rows`. If anything asks for its offsets, `count` makes the pass."""

    _has_fixed_width = True

    def __init__(self, padded_rows: Source, count: Callable[[], Ragged]) -> None:
        self.padded_rows = padded_rows
        self.longest = padded_rows.spec.padded[""]
        self._count = count

    @functools.cached_property
    def _counted(self) -> Ragged:
        return self._count()

    def __getattr__(self, name: str) -> Any:
        if name in ("values", "offsets"):
            return getattr(self._counted, name)
        raise AttributeError(name)

    @functools.cached_property
    def store(self) -> Source:
        return self._counted.store

    def __len__(self) -> int:
        return len(self.padded_rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return UncountedRagged, (self.padded_rows, self._count)

    def inner(self) -> Sequence[Source]:
        return [self.padded_rows]

    def describe(self) -> Spec:
        return self.padded_rows.spec

    def read(self, request: Request) -> Masked:
        return self.padded_rows.read(request)

    def examples(self, request: Request) -> list[np.ndarray]:
        values, masks = self.read(request)
        return [row[mask] for row, mask in zip(values, masks, strict=True)]

    def extents(self, spans: Spans) -> Iterator[Extents]:
        return self.padded_rows.extents(spans)

    def _stretch(self, start: int, size: int, at_most: int) -> Ragged:
        rows = View([self.padded_rows], consecutive(start, size), size)
        return UncountedRagged(rows, functools.partial(Ragged._stretch, self, start, size, at_most))

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Any:
        return Ragged._unflatten(static, children)  # Flattening has counted it.
