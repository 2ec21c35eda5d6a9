"""The second phase: from row numbers to host arrays. It starts no backend, and can be pickled."""

import contextlib
import dataclasses
import zlib

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree
from jaxbatch._core.rng import MAP, Rng, bits
from jaxbatch._data.dataset import Dataset
from jaxbatch._feed.caching import Caching
from jaxbatch._pipeline.block import Block
from jaxbatch._sources.interface.source import Request, Source, read_rows

_ALL, _NOTHING = slice(None), contextlib.nullcontext()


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

    def read(
        self, block: Block, slots: slice | np.ndarray = _ALL, x64: bool | None = None
    ) -> Block:
        """`block`, with the values of its `slots`.

        Given the `x64` setting of the thread that will use them, they are in a device's dtypes.
        """
        if not self.sources:
            return block
        rows, leaves = np.asarray(block.rows), {}
        rows = rows[..., slots] if rows.ndim else rows
        cache, cached = self.caching or (None, {})
        with cache.block(block.rows.size) if cache else _NOTHING:
            for i, source in self.sources.items():
                keys = self._keys(block, slots, i) if source.spec.random else None
                with cache.leaf(cached[i]) if cache and i in cached else _NOTHING:
                    values = read_rows(source, Request(rows, keys, block.lengths(i)), self.names[i])
                leaves[i] = values if x64 is None else narrow(values, self.names[i], x64, rows)
        return dataclasses.replace(block, leaves=leaves)

    def named_parts(self) -> list[tuple[str, Source]]:
        return [(self.names[i], source) for i, source in self.sources.items()]

    def _keys(self, block: Block, slots: slice | np.ndarray, leaf: int) -> np.ndarray | None:
        if self._rng is None or block.steps is None:
            return None
        # By its path, a leaf keeps its draws when another is added beside it.
        rng = self._rng.fold(zlib.crc32(self.names[leaf].encode()))
        rng = rng.fold(np.asarray(block.steps)[..., None]).fold(np.arange(block.shape.size)[slots])
        return np.stack(bits(rng), axis=-1)


def narrow(values: PyTree, name: str, x64: bool, rows: np.ndarray | None = None) -> PyTree:
    if isinstance(values, np.ndarray):
        return dtypes.narrow(values, name, x64, rows)
    return jax.tree.map_with_path(
        lambda path, x: dtypes.narrow(x, name + jax.tree_util.keystr(path), x64, rows), values
    )
