"""The second phase: from row numbers to host arrays. It starts no backend, and can be pickled."""

import contextlib
import dataclasses
import zlib
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import Array, PyTree, short_name
from jaxbatch._core.rng import MAP, Rng, bits
from jaxbatch._data.dataset import Dataset
from jaxbatch._feed.block import Block
from jaxbatch._running.stopwatch import Stopwatch
from jaxbatch._sources.interface import (
    ChunkCache,
    Chunking,
    LeafCache,
    Request,
    Source,
    naming,
)
from jaxbatch._sources.interface.cache import KEPT_WHOLE, by_table

Slots: TypeAlias = slice | np.ndarray
_NOTHING = contextlib.nullcontext()


class Caching(NamedTuple):
    cache: ChunkCache
    leaves: dict[int, LeafCache]
    """The leaves that go through it, by position."""
    chunks: dict[int, Chunking]
    """The chunks that each of them is read by."""


class Reader:
    """Reads the leaves of a dataset that are not on a device.

    `staying` has the leaves that stay on the host, and says whether all their fields do. Every
    process reads the whole batch of those, and they keep their dtypes.
    """

    def __init__(
        self, dataset: Dataset, key: Rng | None = None, staying: Mapping[int, bool] | None = None
    ) -> None:
        self.sources: dict[int, Source] = {
            i: source for i, source in enumerate(dataset.sources) if source.spec.place != "device"
        }
        self.names, self.staying = dataset.names, staying or {}
        self.short_names = [short_name(path) or "data" for path in dataset.paths]
        self.stopwatch = Stopwatch("reading")
        self.caching: Caching | None = None
        stored = {i: source.spec.chunks for i, source in self.sources.items()}
        self._tables = {i: x.with_all_columns() for i, x in stored.items() if x and x.columns}
        is_random = any(source.spec.random for source in self.sources.values())
        self._rng = key.fold(MAP) if is_random and key and key.keyed else None

    def read(self, block: Block, slots: Slots, x64: bool, for_device: bool = True) -> Block:
        """`block`, with the values of its `slots`. `x64` is the setting of whoever asks."""
        if not self.sources:
            return block
        with self.counting(block):
            leaves = self.read_leaves(
                {i: self.request(i, block, slots, x64) for i in self.sources}, for_device
            )
        return dataclasses.replace(block, leaves=leaves)

    def request(self, leaf: int, block: Block, slots: Slots, x64: bool) -> Request:
        rows, slots = np.asarray(block.rows), slice(None) if leaf in self.staying else slots
        rows = rows[..., slots] if rows.ndim else rows
        keys = self._keys(block, slots, leaf) if self.sources[leaf].spec.random else None
        cache = self.caching.leaves.get(leaf) if self.caching else None
        x64 = x64 or self.staying.get(leaf, False)
        return Request(rows, keys, block.lengths(leaf), cache, x64, leaf in self.staying)

    def read_leaves(
        self, requests: dict[int, Request], for_device: bool = True
    ) -> dict[int, PyTree]:
        """Columns that are not cached still open their row groups once, if those fit in memory."""
        alone = {i: x for i, x in self._tables.items() if i in requests and not requests[i].cache}
        opened = (
            min(x.total_bytes, x.chunk_bytes * requests[i].rows.size) for i, x in alone.items()
        )
        with contextlib.ExitStack() as stack:
            if alone and sum(opened) <= KEPT_WHOLE:
                cache = stack.enter_context(contextlib.closing(ChunkCache()))
                shared = LeafCache(cache, columns=by_table(alone.values()))
                requests = requests | {i: requests[i]._replace(cache=shared) for i in alone}
            return {i: self.read_leaf(i, request, for_device) for i, request in requests.items()}

    def read_leaf(self, leaf: int, request: Request, for_device: bool = True) -> PyTree:
        with naming(self.names[leaf]), self.timing(leaf):
            values = self.sources[leaf].read_shaped(request)
            return self.converted(leaf, values, request) if for_device else values

    def timing(self, leaf: int) -> contextlib.AbstractContextManager[None]:
        return self.stopwatch.timing(self.short_names[leaf])

    def converted(self, leaf: int, values: PyTree, request: Request) -> PyTree:
        """A leaf's values, in the dtypes for where they are going."""
        if leaf in self.staying:
            return values
        return narrow(values, self.names[leaf], request.x64, request.rows)

    def counting(self, block: Block) -> contextlib.AbstractContextManager[None]:
        """Around the reading of a block, which is how time passes for the cache."""
        return self.caching.cache.block(block.rows.size) if self.caching else _NOTHING

    def forget_chunks(self) -> None:
        if self.caching:
            self.caching.cache.forget()

    def named_parts(self) -> list[tuple[str, Source]]:
        return [(self.names[i], source) for i, source in self.sources.items()]

    def _keys(self, block: Block, slots: Slots, leaf: int) -> np.ndarray | None:
        if self._rng is None or block.steps is None:
            return None
        # The key follows the leaf's path and not its position, so adding a leaf changes no draws.
        rng = self._rng.fold(zlib.crc32(self.names[leaf].encode()))
        rng = rng.fold(np.asarray(block.steps)[..., None]).fold(np.arange(block.shape.size)[slots])
        return np.stack(bits(rng), axis=-1)


def narrow(values: PyTree, name: str, x64: bool, rows: Array | None = None) -> PyTree:
    if isinstance(values, np.ndarray):
        return dtypes.narrow(values, name, x64, rows)
    return jax.tree.map_with_path(
        lambda path, x: dtypes.narrow(x, name + jax.tree_util.keystr(path), x64, rows), values
    )
