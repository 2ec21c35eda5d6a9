"""Slices of one long array, or of each of many."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import Array, PyTree, is_traced, locate, namespace, offsets_of, pick
from jaxbatch._reading.cache import Extents
from jaxbatch._reading.index import Listed, table_on_device
from jaxbatch._reading.padding import number_segments
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Spans, cut, spans_of
from jaxbatch._reading.spec import Chunking, RowType, Spec
from jaxbatch._sources.composite import Composite
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.values import as_values, list_as_array
from jaxbatch._sources.view import View, join_rows, with_rows


class Windows(Composite):
    """A leaf whose row `i` is `tokens[i * stride : i * stride + length]`. Nothing is copied.

    Windows of a `Ragged` are those inside each of its sequences, in order, and a short sequence
    has none. Tokens after the last whole window are in no row. It is a pytree, so `jax.device_put`
    moves it and `jit` accepts it.

    Args:
        tokens: `(total, ...)` or a `Ragged`, in memory, on disk or on a device.
        length: The length of a window.
        stride: The distance between the starts of windows; `length` by default.
        cross: Run across the sequences of a `Ragged`. A row is then `"tokens"`, `"segment_ids"`
            and `"positions"`: segments count from 1 in each row, and positions from 0 in each.

    Examples:
        >>> jb.take(jb.Windows(np.arange(10), 4, stride=3), [0, 2])
        array([[0, 1, 2, 3],
               [6, 7, 8, 9]])
        >>> series = jb.Ragged.from_list([[1, 2, 3], [4], [5, 6]])
        >>> jb.Windows(series, 2, stride=1)[:].tolist()
        [[1, 2], [2, 3], [5, 6]]
        >>> jb.Windows(series, 3, cross=True)[1]["segment_ids"].tolist()
        [1, 2, 2]
    """

    children, tables, static = ("tokens",), ("_firsts",), ("length", "stride", "cross", "_count")

    def __init__(
        self, tokens: Any, length: int, stride: int | None = None, *, cross: bool = False
    ) -> None:
        self.tokens: Any = list_as_array(tokens, "tokens")
        self.length = checks.integer("length", length)
        self.stride = self.length if stride is None else checks.integer("stride", stride)
        self.cross = bool(cross)
        self._firsts: Array | None = None  # the first window of each sequence, and the end
        self._count: int | None = None
        if not isinstance(tokens, Ragged):
            self.store = as_values(self.tokens, "tokens")
            if cross:
                raise TypeError(
                    "cross=True runs across the sequences of a Ragged, but tokens is one array. "
                    "Leave it out, or pass Ragged(tokens, offsets)."
                )
        elif not cross:
            self._number_windows(tokens)
        if len(self.store) < self.length:
            raise ValueError(
                f"length={length} is more than the {len(self.store)} tokens. Lower it."
            )
        if not isinstance(tokens, Ragged) and self.store.spec.place != "device":
            self._warn_of_gaps()

    @classmethod
    def _at_every_token(cls, store: Source, length: int) -> "Windows":
        """Row `i` begins at token `i`. It is for starts that are known to be sound."""
        return cls._unflatten((cls._seal, length, 1, False, None), (store, None))

    def _warn_of_gaps(self) -> None:
        gaps = self.store.gaps()
        last_before = np.minimum((gaps - 1) // self.stride, len(self) - 1) * self.stride
        if len(crossed := gaps[last_before + self.length > gaps]):
            shown = ", ".join(map(str, gaps[:8])) + ", ..." * (len(gaps) > 8)
            warnings.warn(
                f"tokens is a view that skips rows before its row {crossed[0]}, so some windows "
                "run across that gap. Choose the rows in order, and make each unbroken stretch a "
                f"series: Windows(Ragged(tokens, [0, {shown}, {len(self.store)}]), ...).",
                stacklevel=3,
            )

    def _number_windows(self, ragged: Ragged) -> None:
        if is_traced(ragged.offsets):
            raise TypeError(
                "The windows of a Ragged depend on its lengths. Build them outside jit."
            )
        firsts = offsets_of(np.maximum((ragged.lengths - self.length) // self.stride + 1, 0))
        if not firsts[-1]:
            raise ValueError(
                f"No sequence is long enough for a window of {self.length}: the longest has "
                f"{ragged.lengths.max(initial=0)}. Lower length, or pass cross=True."
            )
        self._count, self._firsts = int(firsts[-1]), firsts
        if ragged.spec.place == "device":
            self._firsts = table_on_device(firsts)
        self.seal()

    @functools.cached_property
    def store(self) -> Source:
        is_ragged = isinstance(self.tokens, Ragged)
        return self.tokens.store if is_ragged else as_values(self.tokens, "tokens")

    def __len__(self) -> int:
        return self._count or max((len(self.store) - self.length) // self.stride + 1, 0)

    def describe(self) -> Spec:
        store = self.store.spec
        self.refuse_changed_tables()
        if store.place == "device" and len(self.store) > checks.LIMIT:
            raise ValueError(
                f"Windows on a device can have at most {checks.LIMIT:,} tokens, got "
                f"{len(self.store):,}. Keep them on the host."
            )
        row: PyTree = store.row.repeated(self.length)
        if self.cross:
            numbers = RowType((self.length,), np.dtype(np.int32))
            row = {"tokens": row, "segment_ids": numbers, "positions": numbers}
        longest = self.tokens.longest if self._count else len(self.store)
        overlaps = self.stride < self.length <= longest - self.stride
        chunks = store.chunks and self._chunks(store.chunks)
        is_known = self._firsts is not None and not is_traced(self._firsts)
        series = np.diff(jax.device_get(self._firsts)) if is_known else None
        return Spec(row, store.place, chunks, overlaps=overlaps, series=series, axis=store.axis)

    def _chunks(self, chunks: Chunking) -> Chunking:
        """A window belongs to the chunk in which it starts."""
        if (edges := chunks.edges) is None:
            return chunks._replace(is_shared=True)
        before = self._count_before(edges)
        ends = self._starts(np.maximum(before - 1, 0)) + self.length
        is_shared = chunks.is_shared or bool(((before > 0) & (ends > edges)).any())
        return chunks.renumbered(self._count_before)._replace(is_shared=is_shared)

    def _count_before(self, tokens: np.ndarray) -> np.ndarray:
        """How many windows start before each of the tokens."""
        if self._firsts is None:
            return np.minimum(-(-tokens // self.stride), len(self))
        series = locate(self.tokens.offsets, tokens)
        within = -((self.tokens.offsets[series] - tokens) // self.stride)
        return np.minimum(self._firsts[series] + within, self._firsts[series + 1])

    def resolve(self, rows: Array) -> tuple[Source, Array]:
        if self._firsts is None:
            return self, rows
        return self._at_every_token(self.store, self.length), self._starts(rows, unroll=False)

    def read(self, request: Request) -> PyTree:
        starts = self._starts(request.rows)
        counts = namespace(starts).full_like(starts, self.length)
        tokens = self.store.spans(starts, counts, self.length, request.cache)
        if not self.cross:
            return tokens
        return {"tokens": tokens, **number_segments(self._begins(starts))}

    def extents(self, spans: Spans) -> Iterator[Extents]:
        first, last = self._starts(spans[:, 0]), self._starts(spans[:, 0] + spans[:, 1] - 1)
        return self.store.extents(spans_of(first, last + self.length - first, 0))

    def inner(self) -> Sequence[Source]:
        return [self.store]

    def join(self, parts: Sequence[Source], names: Sequence[str]) -> Source | None:
        # On a device, it is one table of starts in one store, so that a batch is one gather.
        if any(part.spec.place != "device" for part in parts) or len(parts := with_rows(parts)) < 2:
            return None
        stores: dict[int, tuple[Source, int]] = {}  # by identity, each with where it begins
        total, starts = 0, []
        for part in parts:
            rows = np.arange(len(part))
            while isinstance(part, View) and len(part.parts) == 1 and not is_traced(part.index):
                rows = rows if part.index is None else jax.device_get(part.index)(rows)
                part = part.parts[0]
            if not isinstance(part, Windows) or part.cross:
                return None
            if id(part.store) not in stores:
                stores[id(part.store)], total = (part.store, total), total + len(part.store)
            starts.append(part._starts(rows) + stores[id(part.store)][1])
        store = join_rows([store for store, _ in stores.values()], ["tokens"] * len(stores))
        table = namespace(starts).concatenate(starts).astype(np.int32)
        return _Joined(Windows._at_every_token(store, self.length), table, parts)

    def stored(self) -> Source:
        return self.store

    def over(self, values: Any, place_table: Callable[[Any], Array]) -> Any:
        tokens = self.tokens.over(values, place_table) if self.cross or self._count else values
        return self.rebuilt(tokens, place_table)

    def _starts(self, rows: Array, *, unroll: bool = True) -> Array:
        rows = rows if isinstance(rows, jax.Array) else rows.astype(np.int64)
        if self._firsts is None:
            return rows * self.stride
        tables = [self._firsts, self.tokens.offsets]
        if not isinstance(rows, jax.Array) and not is_traced(tables):
            tables = [np.asarray(table) for table in tables]
        series = locate(tables[0], rows, unroll=unroll)
        first, offset = (pick(table, series).astype(rows.dtype) for table in tables)
        return offset + (rows - first) * self.stride

    def _begins(self, starts: Array) -> Array:
        """Which tokens of each window begin a segment."""
        offsets, length = self.tokens.offsets, self.length
        if isinstance(starts, jax.Array):
            columns = jnp.arange(length, dtype=starts.dtype)[None]
            tokens = starts[:, None] + columns
            first = pick(offsets, locate(offsets, tokens)).astype(starts.dtype)
            return (first == tokens) | (columns == 0)
        begins = np.zeros(len(starts) * length, bool)
        spans = np.stack([starts, np.full_like(starts, length), np.arange(len(starts)) * length], 1)
        begins[cut(spans, np.asarray(offsets))[1][:, 2]] = True
        return begins.reshape(-1, length)


class _Joined(View):
    """Chosen windows of one store. It keeps what was true of the datasets that they came from."""

    static = (*View.static, "_overlaps", "_sizes")

    def __init__(self, windows: Windows, starts: Array, parts: Sequence[Source]) -> None:
        self._overlaps, self._sizes = any(x.spec.overlaps for x in parts), tuple(map(len, parts))
        super().__init__([windows], Listed(starts), len(starts))

    def describe(self) -> Spec:
        return dataclasses.replace(super().describe(), overlaps=self._overlaps, parts=self._sizes)
