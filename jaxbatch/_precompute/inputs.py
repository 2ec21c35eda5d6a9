"""The input of `precompute`: where it is cut into pieces, and how a piece is read.

Rows come through the same sources and chunk cache as a loader's do. They are read in order and a
few megabytes at a time, and a chunk stays decoded until its rows are passed.
"""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree, locate
from jaxbatch._data.dataset import Dataset
from jaxbatch._reading.cache import ChunkCache, room_for_whole_leaves
from jaxbatch._reading.collate import uncollated
from jaxbatch._reading.source import Request, Source, naming
from jaxbatch._reading.spec import Chunking, Spec
from jaxbatch._sources.records import Records

Given: TypeAlias = Iterator[tuple[range, Any]]
"""The records or the batches that `f` is called with, each with its input rows."""

_MOST_PIECE_ROWS = 2**14
_MOST_PIECE_BYTES = 2**25  # A worker may be handed all the decoded rows of a piece at once.
_FEWEST_PIECES = 32
_MOST_STRETCH_CHUNKS = 16

_READ_BYTES = 2**23
_OPEN_BYTES = 2**26  # One read decodes no more chunks than fit in this, or else a single one.
_UNKNOWN_BYTES = 2**20  # An object is taken to hold this much, if nothing says how much it does.


class Inputs:
    """The user's data, with every leaf on the host. Several threads may read it at once."""

    def __init__(self, data: PyTree, batch_size: int | None, is_copy: bool) -> None:
        dataset = Dataset(_lists_as_records(data), numeric=False)
        self.size = dataset.count()
        self.batch_size = batch_size
        self.structure = dataset.structure
        self.names = dataset.names
        self.sources = [_on_host(source) for source in dataset.sources]

        specs = [source.spec for source in self.sources]
        self._row_bytes = sum(spec.row_bytes for spec in specs)
        self._has_objects = any(map(_holds_objects, specs))
        is_plain = all(spec.is_array for spec in specs) and not self._has_objects
        self.are_batches = batch_size is not None or (is_copy and is_plain)
        """Whether rows come several at a time. Plain arrays are copied more quickly so."""

        self._most_rows = 4096
        self._rows_at_once = self._rows_that_fit(self._row_bytes)
        if self._has_objects:
            # Only reading shows how large an object is, so the reads begin small and then grow.
            is_remote = any(spec.place == "remote" for spec in specs)
            self._most_rows = 1024 if is_remote else 128
            self._rows_at_once = 1

        self._in_order, shuffled = _chunked_leaves(specs, self.names)
        self._kept_whole = ChunkCache(shuffled, kept_whole=shuffled, is_in_order=True)
        self.chunks = max(self._in_order.values(), key=lambda x: x.total_bytes, default=None)
        """The chunks that pieces follow. They are those of the largest leaf."""

    def close(self) -> None:
        self._kept_whole.close()

    def piece_edges(self) -> list[int]:
        """Return the first row of each piece, and the end.

        Pieces hold whole batches, and end with a chunk where they can. They depend on the data
        alone, so all callers agree on them. There are enough to keep many workers busy, and few
        enough that saving them takes little time.
        """
        size = self.size
        unit = self.batch_size or 1
        rows = min(_MOST_PIECE_ROWS, 4 * math.isqrt(size), size // _FEWEST_PIECES)
        if self.chunks:
            rows = min(rows, _MOST_PIECE_BYTES * size // max(self.chunks.total_bytes, 1))
        rows = max(rows // unit, 1) * unit
        if not self.chunks or self.chunks.edges is None:
            return [*range(0, size, rows), size]

        chunk_edges = self.chunks.edges
        good_edges = chunk_edges[(chunk_edges % unit == 0) | (chunk_edges == size)]
        edges = [0]
        while edges[-1] < size:
            furthest = edges[-1] + rows
            last_good = int(good_edges[np.searchsorted(good_edges, furthest, side="right") - 1])
            if last_good > edges[-1]:
                edges.append(last_good)
            else:
                edges.append(furthest)
        return edges

    def stretches(self, edges: list[int], fewest: int) -> list[range]:
        """Return runs of pieces that share no chunk with each other. One worker does each run.

        Batches or windows may lie across the edges of all chunks. Then a run ends after some chunks
        all the same, and the chunk in which it ends is read twice. That gives at least `fewest`
        runs, if there are as many chunks.
        """
        pieces = len(edges) - 1
        chunks = self.chunks
        if not chunks or chunks.edges is None:
            return [range(number, number + 1) for number in range(pieces)]
        chunk_of = locate(chunks.edges, np.array(edges)).tolist()
        begins_chunk = np.isin(edges, chunks.edges) & (not chunks.is_shared)
        most_chunks = min(_MOST_STRETCH_CHUNKS, (len(chunks.edges) - 1) // fewest)
        cuts = [0]
        for number in range(1, pieces):
            chunks_passed = chunk_of[number] - chunk_of[cuts[-1]]
            if begins_chunk[number] or chunks_passed >= max(most_chunks, 1):
                cuts.append(number)
        return [range(start, stop) for start, stop in itertools.pairwise([*cuts, pieces])]

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[range], Given]]:
        """Give a function that reads ranges of rows. One worker calls it with rising ranges."""
        with contextlib.closing(ChunkCache(self._in_order, is_in_order=True)) as cache:
            yield lambda rows: self._given(rows, cache)

    def _given(self, rows: range, cache: ChunkCache) -> Given:
        start = rows.start
        while start < rows.stop:
            some = range(start, min(self._end_of_read(start), rows.stop))
            leaves = self._read(some, cache)
            if self.are_batches:
                yield some, self.structure.unflatten(leaves)
            else:
                self._adapt_to(leaves)
                for row, fields in zip(some, zip(*leaves, strict=True), strict=True):
                    yield range(row, row + 1), self.structure.unflatten(fields)
            start = some.stop

    def _end_of_read(self, start: int) -> int:
        if self.batch_size:
            return start + self.batch_size
        stop = start + self._rows_at_once
        if not self.chunks or self.chunks.edges is None:
            return stop
        # A view that keeps few rows of each chunk must not open thousands of chunks at once.
        edges = self.chunks.edges
        most_chunks = max(1, _OPEN_BYTES // (self.chunks.chunk_bytes + 1))
        last_chunk = min(locate(edges, np.array(start)) + most_chunks, len(edges) - 1)
        return min(stop, int(edges[last_chunk]))

    def _read(self, rows: range, cache: ChunkCache) -> list[Any]:
        numbers = np.arange(rows.start, rows.stop)
        leaves = []
        with cache.reading_block(len(rows)):
            for i, source in enumerate(self.sources):
                leaf_cache = cache.for_leaf(i) or self._kept_whole.for_leaf(i)
                request = Request(numbers, cache=leaf_cache, x64=True, stays_on_host=True)
                with naming(self.names[i]):
                    if self.are_batches:
                        leaves.append(source.read(request))
                    else:
                        leaves.append(uncollated(source, request))
        return leaves

    def _adapt_to(self, leaves: list[Any]) -> None:
        """Choose how many rows to read next, from the size of the objects that were just read."""
        if not self._has_objects:
            return
        row_bytes = sum(max(map(_size_of, records[::16])) for records in leaves)
        fitting = self._rows_that_fit(max(row_bytes, self._row_bytes))
        self._rows_at_once = min(2 * self._rows_at_once, fitting)

    def _rows_that_fit(self, row_bytes: int) -> int:
        return max(1, min(self._most_rows, _READ_BYTES // max(row_bytes, 1)))


def _lists_as_records(data: PyTree) -> PyTree:
    """Wrap each list in `Records`. To JAX, it would be a container of several leaves."""

    def is_leaf(node: Any) -> bool:
        return isinstance(node, list | Source | Iterator)

    def wrap(leaf: Any) -> Any:
        if isinstance(leaf, list | range):
            return Records(leaf)
        return leaf

    return jax.tree.map(wrap, data, is_leaf=is_leaf)


def _on_host(source: Source) -> Source:
    if source.spec.place == "device":
        return jax.device_get(source)
    return source


def _holds_objects(spec: Spec) -> bool:
    return not spec.is_typed or (spec.is_array and spec.row.dtype == object)


def _chunked_leaves(
    specs: list[Spec], names: list[str]
) -> tuple[dict[int, Chunking], dict[int, Chunking]]:
    """Return the leaves whose rows go through their chunks in order, and those to keep whole.

    A leaf is kept whole if a view has shuffled it, and there is room.
    """
    in_order = {}
    shuffled = {}
    for i, spec in enumerate(specs):
        if not spec.chunks or spec.chunks.allows_single_rows:
            continue
        if spec.chunks.edges is None:
            shuffled[i] = spec.chunks.with_all_columns()
        else:
            in_order[i] = spec.chunks.with_all_columns()
    shuffled_bytes = sum(chunks.total_bytes for chunks in shuffled.values())
    if not shuffled or shuffled_bytes <= room_for_whole_leaves():
        return in_order, shuffled
    warnings.warn(
        f"{names[min(shuffled)]} is a shuffled view of {shuffled_bytes / 2**30:,.1f} GiB of "
        "chunks, which will be read many times over. Pass the data in its own order, and split or "
        "shuffle the result.",
        stacklevel=5,
    )
    return in_order, {}


def _size_of(value: Any) -> int:
    """Return about how many bytes a record holds. A list is judged by a few of its items."""
    if isinstance(value, str | bytes):
        return 64 + len(value)
    if isinstance(value, int | float | None):
        return 32
    if isinstance(value, Mapping):
        return sum(map(_size_of, value.values()))
    if isinstance(value, tuple):
        return sum(map(_size_of, value))
    if isinstance(value, list) or getattr(value, "dtype", None) == np.dtype(object):
        some = value[:: len(value) // 4 + 1]
        return len(value) * max(map(_size_of, some), default=0)
    return getattr(value, "nbytes", _UNKNOWN_BYTES)
