"""The leaves that stay on the host, wholly or in part, and so go round the finishing phase."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree, as_objects
from jaxbatch._data.dataset import Dataset
from jaxbatch._feed.block import Block
from jaxbatch._feed.finish import gather_in_place, join
from jaxbatch._feed.read import Slots, narrow
from jaxbatch._placement.host import is_all_host, is_host, put_back, take_out
from jaxbatch._placement.layout import replicated
from jaxbatch._placement.shard import our_launches


class HostLeaves:
    """What the `"host"` entries of a `sharding=` mean for one dataset. There may be none."""

    def __init__(self, dataset: Dataset, sharding: Any) -> None:
        self._dataset, self._prefix = dataset, sharding
        self._prefixes: dict[int, PyTree] = {}
        positions = jax.tree.unflatten(dataset.structure, range(len(dataset.sources)))
        rest = take_out(sharding, positions, "data", self._prefixes.__setitem__)
        self.structure: Any = jax.tree.structure(rest)
        """That of the leaves which go to the devices, wholly or in part."""
        self.sharding = take_out(sharding, sharding, "sharding")
        """The sharding of all that goes to the devices."""
        self.leaves = {i: is_all_host(prefix) for i, prefix in self._prefixes.items()}
        """For each leaf with something on the host, whether that is all of it."""
        self.is_everything = is_all_host(sharding)
        self._on_device = [i for i in self.leaves if dataset.sources[i].spec.place == "device"]

    def take_out(self, block: Block, slots: Slots) -> tuple[PyTree, Block]:
        """A block's batches as NumPy, as far as they stay; and the block that the devices get.

        The leaves that stay were read whole. Of their other fields, the devices get only `slots`.
        """
        dataset, leaves = self._dataset, dict(block.leaves)
        staying = dict.fromkeys(range(len(dataset.sources)))
        for i, prefix in self._prefixes.items():
            staying[i] = self._fetch(i, block) if i in self._on_device else leaves.pop(i)
            rest = None if is_host(prefix) else take_out(prefix, staying[i], dataset.names[i])
            if not self.leaves[i]:
                local = (slice(None),) * (block.rows.ndim - 1) + (slots,)
                rest = jax.tree.map(lambda x, local=local: x[local], rest)
                leaves[i] = narrow(rest, dataset.names[i], dtypes.x64_enabled(), block.rows[local])
        mask = None if block.mask is None else np.array(block.mask)
        return join(dataset.structure, staying, mask), dataclasses.replace(block, leaves=leaves)

    def put_back(self, staying: PyTree, rest: PyTree) -> PyTree:
        return put_back(self._prefix, staying, rest)

    def separate(self, staying: PyTree, rests: list[PyTree]) -> list[PyTree]:
        """A batch for each step: views of what `take_out` gave, beside what the devices built."""
        if rests:
            columns = jax.tree.map(lambda *arrays: as_objects(arrays), *rests)
            staying = self.put_back(staying, columns)
        structure: Any
        columns, structure = jax.tree.flatten(staying)
        return list(map(structure.unflatten, zip(*columns, strict=True)))

    def _fetch(self, leaf: int, block: Block) -> PyTree:
        """The rows of a leaf that is on devices, which may be those of several processes."""

        def to_numpy(x: jax.Array) -> np.ndarray:
            is_here = x.is_fully_addressable or x.is_fully_replicated
            return np.array(x if is_here else jax.device_put(x, replicated(x.sharding)))

        rows = Block(block.shape, None, block.rows, None)
        with our_launches():
            return jax.tree.map(to_numpy, gather_in_place(self._dataset.sources[leaf], rows, leaf))
