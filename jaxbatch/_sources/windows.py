"""Slices of one long array, or of each sequence of a `Ragged`."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import (
    Array,
    PyTree,
    ceil_div,
    is_traced,
    locate,
    namespace,
    offsets_of,
    pick,
)
from jaxbatch._reading.padding import read_padded
from jaxbatch._reading.source import Request, Source
from jaxbatch._reading.spans import Extents, Spans, cut_at_edges, spans_of
from jaxbatch._reading.spec import Chunking, RowType, Spec
from jaxbatch._sources.composite import Composite
from jaxbatch._sources.gaps import gaps_in, is_shuffled
from jaxbatch._sources.index import Listed, tables_on_device
from jaxbatch._sources.ragged import Ragged, list_as_array, values_source
from jaxbatch._sources.view import View


class Windows(Composite):
    """A leaf whose row `i` is `tokens[i * stride : i * stride + length]`. Nothing is copied.

    Windows of a `Ragged` are those inside each of its sequences, in order, and a short sequence
    has none. Tokens after the last whole window are in no row. It is a pytree, so `jax.device_put`
    moves it and `jit` accepts it.

    Args:
        tokens: `(total, ...)` or a `Ragged`, in memory, on disk or on a device. A view that is
            shuffled, or has a gap inside a window, is refused unless it is in a `Ragged`.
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

    data_field = "tokens"
    table_field = "_first_windows"
    static_fields = ("length", "stride", "cross", "_count")

    # These two are set only if the windows lie inside the sequences of a `Ragged`.
    _first_windows: Array | None = None
    """The number of each sequence's first window, and then the number of windows."""
    _count: int | None = None

    def __init__(
        self, tokens: Any, length: int, stride: int | None = None, *, cross: bool = False
    ) -> None:
        self.tokens: Any = list_as_array(tokens, "tokens")
        self.length = checks.integer("length", length)
        self.stride = self.length if stride is None else checks.integer("stride", stride)
        self.cross = bool(cross)
        is_ragged = isinstance(tokens, Ragged)
        total = len(self.store)
        if cross and not is_ragged:
            raise TypeError(
                "cross=True runs across the sequences of a Ragged, but tokens is one array. "
                "Leave it out, or pass Ragged(tokens, offsets)."
            )
        if is_ragged and not cross:
            self._number_windows(tokens)
        if total < self.length:
            raise ValueError(f"length={length} is more than the {total} tokens. Lower it.")
        if not is_ragged and self.length > 1:
            self._refuse_gaps()

    @functools.cached_property
    def store(self) -> Source:
        # This is the source of all the tokens, end to end.
        if isinstance(self.tokens, Ragged):
            return self.tokens.store
        return values_source(self.tokens, "tokens")

    def __len__(self) -> int:
        if self._count is not None:
            return self._count
        return max((len(self.store) - self.length) // self.stride + 1, 0)

    def inner(self) -> Sequence[Source]:
        return [self.store]

    def describe(self) -> Spec:
        tokens = self.store.spec
        self._check_table()
        if tokens.place == "device" and len(self.store) > checks.LIMIT:
            raise ValueError(
                f"Windows on a device can have at most {checks.LIMIT:,} tokens, got "
                f"{len(self.store):,}. Keep them on the host."
            )
        row: PyTree = tokens.row.repeated(self.length)
        if self.cross:
            numbers = RowType((self.length,), np.dtype(np.int32))
            row = {"tokens": row, "segment_ids": numbers, "positions": numbers}
        return dataclasses.replace(tokens, row=row, chunks=self._chunks(tokens.chunks))

    def read(self, request: Request) -> PyTree:
        starts = self._starts(request.rows)
        counts = namespace(starts).full_like(starts, self.length)
        tokens = read_padded(self.store, starts, counts, self.length, request.cache)
        if not self.cross:
            return tokens
        return {"tokens": tokens, **_number_segments(self._begins_segment(starts))}

    def resolve(self, rows: Array) -> tuple[Source, Array]:
        if self._first_windows is None:
            return self, rows
        return _at_every_token(self.store, self.length), self._starts(rows, unroll=False)

    def extents(self, spans: Spans) -> Iterator[Extents]:
        first_rows, counts, _ = spans.T
        starts = self._starts(first_rows)
        stops = self._starts(first_rows + counts - 1) + self.length
        return self.store.extents(spans_of(starts, stops - starts, 0))

    def _starts(self, rows: Array, *, unroll: bool = True) -> Array:
        """Return the token at which each of the windows begins."""
        if not isinstance(rows, jax.Array):
            rows = rows.astype(np.int64)
        if self._first_windows is None:
            return rows * self.stride

        first_windows = self._first_windows
        offsets = self.tokens.offsets
        if not isinstance(rows, jax.Array) and not is_traced(first_windows, offsets):
            first_windows = np.asarray(first_windows)
            offsets = np.asarray(offsets)
        sequences = locate(first_windows, rows, unroll=unroll)
        within = rows - pick(first_windows, sequences).astype(rows.dtype)
        return pick(offsets, sequences).astype(rows.dtype) + within * self.stride

    def _begins_segment(self, starts: Array) -> Array:
        """Return which tokens of each window begin it, or begin a sequence inside it."""
        offsets = self.tokens.offsets
        if isinstance(starts, jax.Array):
            columns = jnp.arange(self.length, dtype=starts.dtype)[None]
            tokens = starts[:, None] + columns
            sequence_starts = pick(offsets, locate(offsets, tokens)).astype(starts.dtype)
            return (sequence_starts == tokens) | (columns == 0)

        # On the host, a search for each window is much quicker than one for each token.
        windows = spans_of(starts, self.length, np.arange(len(starts)) * self.length)
        _, segments = cut_at_edges(windows, np.asarray(offsets))
        begins = np.zeros(len(starts) * self.length, bool)
        begins[segments[:, 2]] = True
        return begins.reshape(-1, self.length)

    def _number_windows(self, ragged: Ragged) -> None:
        if is_traced(ragged.offsets):
            raise TypeError(
                "The windows of a Ragged depend on its lengths. Build them outside jit."
            )
        counts = np.maximum((ragged.lengths - self.length) // self.stride + 1, 0)
        if not counts.any():
            raise ValueError(
                f"No sequence is long enough for a window of {self.length}: the longest has "
                f"{ragged.lengths.max(initial=0)}. Lower length, or pass cross=True."
            )
        self._first_windows = offsets_of(counts)
        self._count = int(self._first_windows[-1])
        self._remember_table()
        if ragged.spec.place == "device":
            self._first_windows = tables_on_device(self._first_windows)

    def _chunks(self, of_tokens: Chunking | None) -> Chunking | None:
        """Return the tokens' chunks in our rows. A window belongs to the one it begins in."""
        if of_tokens is None:
            return None
        edges = of_tokens.edges
        if edges is None:
            return of_tokens._replace(is_shared=True)
        before = self._windows_before(edges)
        last_stops = self._starts(np.maximum(before - 1, 0)) + self.length
        crosses_edges = bool(((before > 0) & (last_stops > edges)).any())
        chunks = of_tokens.renumbered(self._windows_before)
        return chunks._replace(is_shared=chunks.is_shared or crosses_edges)

    def _windows_before(self, tokens: np.ndarray) -> np.ndarray:
        """Return how many windows begin before each of the tokens."""
        if self._first_windows is None:
            return np.minimum(ceil_div(tokens, self.stride), len(self))
        sequences = locate(self.tokens.offsets, tokens)
        within = ceil_div(tokens - self.tokens.offsets[sequences], self.stride)
        first_windows = self._first_windows
        return np.minimum(first_windows[sequences] + within, first_windows[sequences + 1])

    def _refuse_gaps(self) -> None:
        total = len(self.store)
        if is_shuffled(self.store):
            raise ValueError(
                "tokens is a view that split has shuffled, so it has gaps everywhere. Split one "
                "series with key=None. To hold out whole series, split a Ragged of them."
            )
        gaps = gaps_in(self.store)
        last_before = np.minimum((gaps - 1) // self.stride, len(self) - 1)
        crossed = gaps[last_before * self.stride + self.length > gaps]
        if not len(crossed):
            return
        shown = ", ".join(map(str, gaps[:8]))
        if len(gaps) > 8:
            shown += ", ..."
        raise ValueError(
            f"tokens is a view that skips rows before its row {crossed[0]}, so some windows would "
            "run across that gap. Choose the rows in order, and make each unbroken stretch a "
            f"series: Windows(Ragged(tokens, [0, {shown}, {total}]), ...). If the gaps do not "
            f"count, as between weekdays, make it one series: Ragged(tokens, [0, {total}])."
        )

    @functools.cached_property
    def _windows_per_series(self) -> np.ndarray | None:
        if self._first_windows is None or is_traced(self._first_windows):
            return None
        return np.diff(jax.device_get(self._first_windows))


class JoinedWindows(View):
    """The `concat` of `Windows` on a device. It is one table of starts, so a batch is one gather.

    It remembers what the checks for mistakes need to know of the datasets that it replaces.
    """

    static_fields = (*View.static_fields, "concat_sizes", "overlaps")
    _windows_per_series: np.ndarray | None = None

    def __init__(
        self,
        tokens: Source,
        length: int,
        starts: Array,
        concat_sizes: tuple[int, ...],
        overlaps: bool,
        windows_per_series: np.ndarray | None,
    ) -> None:
        self._windows_per_series = windows_per_series
        self.concat_sizes = concat_sizes
        self.overlaps = overlaps
        super().__init__([_at_every_token(tokens, length)], Listed(starts), len(starts))


def _at_every_token(tokens: Source, length: int) -> Windows:
    """Return windows whose row `i` begins at token `i`, without the checks of the constructor."""
    windows = object.__new__(Windows)
    windows.tokens = tokens
    windows.length = length
    windows.stride = 1
    windows.cross = False
    return windows


def _number_segments(begins: Array) -> dict[str, Array]:
    """Number the segments of each row from 1, and the positions in each segment from 0."""
    xp = namespace(begins)
    columns = xp.arange(begins.shape[1], dtype=np.int32)[None]
    starts = begins.astype(np.int32) * columns
    running_maximum = np.maximum.accumulate if xp is np else jax.lax.cummax
    return {
        "segment_ids": xp.cumsum(begins, 1, dtype=np.int32),
        "positions": columns - running_maximum(starts, 1),
    }
