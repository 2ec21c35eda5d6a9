"""Whole sequences packed into rows of one length."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core import checks
from jaxbatch._core.arrays import aligned_empty, counting_within, first_difference, offsets_of
from jaxbatch._core.rng import PACK, Rng, from_key, whole_order
from jaxbatch._running.threads import wait_for
from jaxbatch._sources.interface import Request, RowType, Source, Spec, read_all
from jaxbatch._sources.interface.spans import spans_of
from jaxbatch._sources.sequences.best_fit import best_fit
from jaxbatch._sources.sequences.ragged import Ragged

_NUMBERS = "segment_ids", "positions"


def pack(
    ragged: Ragged | Mapping[str, Ragged],
    length: int,
    *,
    too_long: Literal["error", "split", "truncate"] = "error",
    key: jax.Array | None = None,
    fill: Any = 0,
    max_segments: int | None = None,
    lazy: bool = False,
) -> dict[str, Any]:
    """Pack sequences into as few rows as best-fit decreasing finds.

    Args:
        ragged: The sequences, or a dict of `Ragged` with equal lengths, such as tokens and their
            labels. Empty sequences take no room and get no segment.
        length: The length of a row.
        too_long: For a sequence longer than a row: raise an `"error"`, `"split"` it into pieces
            that each count as a sequence, or `"truncate"` it.
        key: Breaks ties between equal lengths at random, so that neighbours share no row.
        fill: The value of the padding, or a dict of values by name; 0 for the names left out.
        max_segments: The most sequences in one row.
        lazy: Plan from the lengths alone, and read tokens, on the host, only for a batch.

    Returns:
        `"tokens"`, or the dict's names, beside `"segment_ids"` and `"positions"`. Each is
        `(rows, length)`, with the tokens' feature axes behind. Segments count from 1 in each row,
        and 0 is padding. Positions count from 0 in each segment. Unless lazy, they are arrays, on a
        device if `ragged` is.

    Examples:
        >>> packed = jb.pack(jb.Ragged.from_list([[1, 2], [3, 4, 5], [6]]), 4)
        >>> packed["tokens"].tolist(), packed["segment_ids"].tolist()
        ([[3, 4, 5, 6], [1, 2, 0, 0]], [[1, 1, 1, 2], [1, 1, 0, 0]])
    """
    columns = _columns(ragged)
    length = checks.integer("length", length)
    checks.choice("too_long", too_long, ("error", "split", "truncate"))
    most = length if max_segments is None else checks.integer("max_segments", max_segments)
    fills = fill if isinstance(fill, Mapping) else dict.fromkeys(columns, fill)
    if unknown := [name for name in fills if name not in columns]:
        raise ValueError(f"fill names {unknown}, but the columns are {list(columns)}.")
    fills = {
        name: checks.scalar_of(f"fill for {name!r}", fills.get(name, 0), column.store.dtype)
        for name, column in columns.items()
    }

    offsets = checks.concrete("ragged", next(iter(columns.values())).offsets)
    rng = from_key(key).fold(PACK)
    rows = _plan(offsets.astype(np.int64, copy=False), length, too_long, rng, most)
    on_device = any(column.spec.place == "device" for column in columns.values())
    packed: dict[str, Source] = {}
    for name, column in columns.items():
        on_host = jax.device_get(column) if column.spec.place == "device" else column
        packed[name] = _Tokens(rows, on_host.store, fills[name])
    packed |= {name: _Numbers(rows, name) for name in _NUMBERS}
    if lazy:
        return packed
    place = jnp.asarray if on_device else np.asarray
    return {name: place(read_all(x, len(x), np.asarray)) for name, x in packed.items()}


class _Packing(NamedTuple):
    """Row `i` is the pieces `firsts[i]:firsts[i + 1]`, which are spans of the values."""

    length: int
    firsts: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray

    def pieces(self, rows: Any) -> tuple[np.ndarray, np.ndarray]:
        """The pieces of some rows, and where each goes in the flat batch."""
        counts = self.firsts[rows + 1] - self.firsts[rows]
        segments = counting_within(counts)
        pieces = np.repeat(self.firsts[rows], counts) + segments
        before = offsets_of(self.sizes[pieces])[:-1]
        columns = before - before[np.arange(len(pieces)) - segments]
        return pieces, np.repeat(np.arange(len(rows)) * self.length, counts) + columns


class _Tokens(Source):
    def __init__(self, rows: _Packing, store: Source, fill: Any) -> None:
        self._rows, self._store, self._fill = rows, store, fill

    def __len__(self) -> int:
        return len(self._rows.firsts) - 1

    def describe(self) -> Spec:
        store = self._store.spec
        row = store.row.repeated(self._rows.length)
        return Spec(
            row, store.place, store.chunks and store.chunks._replace(edges=None, assumed_edges=None)
        )

    def read(self, request: Request) -> np.ndarray:
        pieces, at = self._rows.pieces(request.rows)
        out = aligned_empty((len(request.rows), *self.spec.row.shape), self.dtype)
        out[...] = self._fill
        spans = spans_of(self._rows.starts[pieces], self._rows.sizes[pieces], at)
        flat = out.reshape(len(out) * self._rows.length, *out.shape[2:])
        wait_for(self._store.copy_spans(spans, flat, request.cache))
        return out

    def inner(self) -> Sequence[Source]:
        return [self._store]


class _Numbers(Source):
    def __init__(self, rows: _Packing, name: str) -> None:
        self._rows, self._name = rows, name

    def __len__(self) -> int:
        return len(self._rows.firsts) - 1

    def describe(self) -> Spec:
        return Spec(RowType((self._rows.length,), np.dtype(np.int32)), "memory")

    def read(self, request: Request) -> np.ndarray:
        pieces, at = self._rows.pieces(request.rows)
        out = aligned_empty((len(request.rows), self._rows.length), np.dtype(np.int32))
        length, sizes = self._rows.length, self._rows.sizes[pieces]
        gaps = np.diff(at, append=out.size) - sizes  # the padding after each piece
        runs = np.stack([sizes, gaps], axis=1).ravel()

        def spread(for_each_piece: np.ndarray, for_padding: int) -> np.ndarray:
            values = np.full(len(runs), for_padding, np.int32)
            values[::2] = for_each_piece
            return np.repeat(values, runs).reshape(out.shape)

        if self._name == "segment_ids":
            out[...] = spread(pieces - self._rows.firsts[request.rows[at // length]] + 1, 0)
            return out
        columns = np.arange(length, dtype=np.int32)
        np.subtract(columns, spread(at % length, length), out=out)
        return np.maximum(out, columns * 0, out=out)  # a scalar 0 takes twice as long


def _columns(ragged: Any) -> dict[str, Ragged]:
    columns = dict(ragged) if isinstance(ragged, Mapping) else {"tokens": ragged}
    if not columns or set(columns) & set(_NUMBERS):
        raise ValueError(
            f"ragged needs columns with names other than {_NUMBERS}, got {list(columns)}."
        )
    first, *_ = columns
    for name, column in columns.items():
        if not isinstance(column, Ragged):
            what = f"ragged[{name!r}]" if isinstance(ragged, Mapping) else "ragged"
            raise TypeError(
                f"{what} must be a Ragged, got {type(column).__name__}. Use Ragged.from_list."
            )
        at = None if name == first else first_difference(column.lengths, columns[first].lengths)
        if at is not None:
            raise ValueError(
                f"{name!r} and {first!r} differ in length at sequence {at}. Columns that are "
                "packed together need one value for each token."
            )
    return columns


def _plan(offsets: np.ndarray, length: int, too_long: str, rng: Rng, most: int) -> _Packing:
    starts, sizes = _pieces(offsets, length, too_long)
    order = whole_order(rng, checks.integer("The number of sequences", len(sizes), low=0))
    order = order[np.argsort(-sizes[order], kind="stable")]
    rows = best_fit(sizes[order], length, most)
    order = order[np.argsort(rows, kind="stable")]
    return _Packing(length, offsets_of(np.bincount(rows)), starts[order], sizes[order])


def _pieces(offsets: np.ndarray, length: int, too_long: str) -> tuple[np.ndarray, np.ndarray]:
    """The start and size of everything to be packed."""
    starts, sizes = offsets[:-1], np.diff(offsets)
    if sizes.max(initial=0) > length and too_long == "error":
        raise ValueError(
            f"Sequence {sizes.argmax()} has length {sizes.max()}, longer than a row of {length}. "
            'Raise length, or pass too_long="split" or too_long="truncate".'
        )
    if sizes.max(initial=0) > length and too_long == "split":
        count = -(-sizes // length)
        skipped = counting_within(count) * length
        starts, sizes = np.repeat(starts, count) + skipped, np.repeat(sizes, count) - skipped
    elif not sizes.all():
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
    return starts, np.minimum(sizes, length, out=sizes).astype(np.int32)
