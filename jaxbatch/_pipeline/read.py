"""The second phase: from row numbers to host arrays. It starts no backend, and can be pickled."""

import contextlib
import dataclasses
import zlib
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree
from jaxbatch._core.rng import MAP, Rng, bits
from jaxbatch._data.dataset import Dataset
from jaxbatch._pipeline.block import Block
from jaxbatch._sources.interface import ChunkCache, LeafCache, Request, Source, naming

Slots: TypeAlias = slice | np.ndarray


class Caching(NamedTuple):
    cache: ChunkCache
    leaves: dict[int, bool]
    """The leaves that go through it, by position, and whether each is kept whole."""


class Reader:
    """Reads the leaves of a dataset that are not on a device."""

    def __init__(self, dataset: Dataset, key: Rng | None = None) -> None:
        self.sources: dict[int, Source] = {
            i: source for i, source in enumerate(dataset.sources) if source.spec.place != "device"
        }
        self.names = dataset.names
        self.caching: Caching | None = None
        is_random = any(source.spec.random for source in self.sources.values())
        self._rng = key.fold(MAP) if is_random and key and key.keyed else None

    def read(self, block: Block, slots: Slots, x64: bool, for_device: bool = True) -> Block:
        """`block`, with the values of its `slots`. `x64` is the setting of whoever asks."""
        if not self.sources:
            return block
        rows, leaves = np.asarray(block.rows), {}
        rows = rows[..., slots] if rows.ndim else rows
        cache, kept = self.caching or (None, {})
        with cache.block(block.rows.size) if cache else contextlib.nullcontext():
            for i, source in self.sources.items():
                keys = self._keys(block, slots, i) if source.spec.random else None
                own = LeafCache(cache, kept[i]) if cache and i in kept else None
                with naming(self.names[i]):
                    values = source.read_shaped(Request(rows, keys, block.lengths(i), own, x64))
                leaves[i] = narrow(values, self.names[i], x64, rows) if for_device else values
        return dataclasses.replace(block, leaves=leaves)

    def named_parts(self) -> list[tuple[str, Source]]:
        return [(self.names[i], source) for i, source in self.sources.items()]

    def _keys(self, block: Block, slots: Slots, leaf: int) -> np.ndarray | None:
        if self._rng is None or block.steps is None:
            return None
        # The key follows the leaf's path and not its position, so adding a leaf changes no draws.
        rng = self._rng.fold(zlib.crc32(self.names[leaf].encode()))
        rng = rng.fold(np.asarray(block.steps)[..., None]).fold(np.arange(block.shape.size)[slots])
        return np.stack(bits(rng), axis=-1)


def narrow(values: PyTree, name: str, x64: bool, rows: np.ndarray | None = None) -> PyTree:
    if isinstance(values, np.ndarray):
        return dtypes.narrow(values, name, x64, rows)
    return jax.tree.map_with_path(
        lambda path, x: dtypes.narrow(x, name + jax.tree_util.keystr(path), x64, rows), values
    )
