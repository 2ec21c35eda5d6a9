"""The input, read in order and a little at a time. A chunk stays decoded until it is passed."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree, locate
from jaxbatch._data.dataset import Dataset, count_examples
from jaxbatch._reading.cache import ChunkCache, room_for_whole_leaves
from jaxbatch._reading.collate import uncollated
from jaxbatch._reading.source import Request, Source, naming
from jaxbatch._sources.records import Records

Given: TypeAlias = tuple[range, Any]
"""Some input rows, and what `f` gets or gives for them."""

_READ_BYTES = 2**23
_OPEN_BYTES = 2**26  # of the chunks that one read decodes, unless it is a single one
_UNKNOWN_BYTES = 2**20  # what an object is taken to hold, if nothing says


class Inputs:
    """The user's data, with every leaf on the host."""

    def __init__(self, data: PyTree, batch_size: int | None, is_copy: bool) -> None:
        dataset = Dataset(_with_records(data), numeric=False)
        self.size, self.batch_size = count_examples(dataset.size), batch_size
        self.structure, self.names = dataset.structure, dataset.names
        self.sources: list[Source] = [
            jax.device_get(x) if x.spec.place == "device" else x for x in dataset.sources
        ]
        specs = [source.spec for source in self.sources]
        self.row_bytes = sum(spec.row_bytes for spec in specs)
        self.has_objects = any(
            x.row is None or (x.is_array and x.row.dtype == object) for x in specs
        )
        """If so, `row_bytes` leaves some of a row out."""
        is_plain = all(spec.is_array for spec in specs) and not self.has_objects
        self.are_batches = batch_size is not None or (is_copy and is_plain)
        """Whether rows come several at a time. Plain arrays are copied more quickly so."""
        self.is_remote = any(spec.place == "remote" for spec in specs)

        stored = {i: x.chunks.with_all_columns() for i, x in enumerate(specs) if x.chunks}
        stored = {i: x for i, x in stored.items() if not x.allows_single_rows}
        self.passing = {i: x for i, x in stored.items() if x.edges is not None}
        """The leaves whose rows go through their chunks in order."""
        self.chunks = max(self.passing.values(), key=lambda x: x.total_bytes, default=None)
        self.kept = {i: x for i, x in stored.items() if x.edges is None}
        """The leaves that a view has shuffled. Their chunks stay decoded, if there is room."""
        if (total := sum(x.total_bytes for x in self.kept.values())) > room_for_whole_leaves():
            warnings.warn(
                f"{self.names[min(self.kept)]} is a shuffled view of {total / 2**30:,.1f} GiB of "
                "chunks, which will be read many times over. Pass the data in its own order, and "
                "split or shuffle the result.",
                stacklevel=4,
            )
            self.kept = {}


class Reading:
    """One worker's way through the inputs."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._cache = ChunkCache(inputs.kept | inputs.passing, inputs.kept, is_in_order=True)
        self._most = 4096 if not inputs.has_objects else 1024 if inputs.is_remote else 128
        self._step = self._fitting(_READ_BYTES if inputs.has_objects else inputs.row_bytes)

    def close(self) -> None:
        self._cache.close()

    def given(self, rows: range) -> Iterator[Given]:
        """What `f` is called with for these rows: each record, or each batch."""
        inputs, start = self._inputs, rows.start
        while start < rows.stop:
            stop = start + inputs.batch_size if inputs.batch_size else self._next_stop(start)
            some = range(start, min(stop, rows.stop))
            leaves = self._read(some)
            if inputs.are_batches:
                yield some, inputs.structure.unflatten(leaves)
            else:
                if inputs.has_objects:
                    weight = sum(max(map(_weight, leaf[::16])) for leaf in leaves)
                    self._step = min(2 * self._step, self._fitting(max(weight, inputs.row_bytes)))
                for row, fields in zip(some, zip(*leaves, strict=True), strict=True):
                    yield range(row, row + 1), inputs.structure.unflatten(fields)
            start = some.stop

    def _fitting(self, row_bytes: int) -> int:
        return max(1, min(self._most, _READ_BYTES // max(row_bytes, 1)))

    def _next_stop(self, start: int) -> int:
        """A view that keeps few rows of each chunk must not open thousands of them at once."""
        if not (chunks := self._inputs.chunks) or chunks.edges is None:
            return start + self._step
        last = locate(chunks.edges, np.array(start)) + max(
            1, _OPEN_BYTES // (chunks.chunk_bytes + 1)
        )
        return min(start + self._step, int(chunks.edges[min(last, len(chunks.edges) - 1)]))

    def _read(self, rows: range) -> list[Any]:
        inputs, numbers, leaves = self._inputs, np.arange(rows.start, rows.stop), []
        with self._cache.reading_block(len(rows)):
            for i, source in enumerate(inputs.sources):
                request = Request(
                    numbers, cache=self._cache.for_leaf(i), x64=True, stays_on_host=True
                )
                with naming(inputs.names[i]):
                    leaves.append(
                        source.read(request) if inputs.are_batches else uncollated(source, request)
                    )
        return leaves


def _with_records(data: PyTree) -> PyTree:
    """A list of strings, numbers or records cannot be a list of columns, so it is one."""

    def is_column(node: Any) -> bool:
        if isinstance(node, list) and node:
            leaves = jax.tree.leaves(node[0], lambda x: isinstance(x, Source))
            return any(isinstance(x, str | bytes) or not hasattr(x, "__len__") for x in leaves)
        return isinstance(node, range)

    def is_leaf(node: Any) -> bool:
        return isinstance(node, Source | Iterator) or is_column(node)

    return jax.tree.map(lambda x: Records(x) if is_column(x) else x, data, is_leaf=is_leaf)


def _weight(value: Any) -> int:
    """About how many bytes a record holds. A list is judged by a few of its items."""
    if isinstance(value, str | bytes):
        return 64 + len(value)
    if isinstance(value, Mapping | tuple):
        return sum(map(_weight, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, list) or getattr(value, "dtype", None) == np.dtype(object):
        return len(value) * max(map(_weight, value[:: len(value) // 4 + 1]), default=0)
    return 32 if isinstance(value, int | float | None) else getattr(value, "nbytes", _UNKNOWN_BYTES)
