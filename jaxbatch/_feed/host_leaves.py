"""The leaves that stay on the host, wholly or in part, and so go round the last two phases."""

from typing import Any

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree, as_objects
from jaxbatch._data.dataset import Dataset
from jaxbatch._feed.block import Block
from jaxbatch._feed.finish import gather_in_place, join
from jaxbatch._feed.read import Slots, narrow
from jaxbatch._placement import host
from jaxbatch._placement.layout import replicated
from jaxbatch._placement.shard import our_launches


class HostLeaves:
    """What `"host"` and `"process"` in a `sharding=` mean for one dataset. There may be none."""

    def __init__(self, dataset: Dataset, sharding: Any) -> None:
        host.check_process_is_alone(sharding)
        self._dataset = dataset
        self._sharding = sharding
        self._prefixes: dict[int, PyTree] = {}  # These are the parts of `sharding` for each leaf.
        positions = jax.tree.unflatten(dataset.structure, range(len(dataset.sources)))
        others = host.take_out(sharding, positions, "data", self._prefixes.__setitem__)

        self.device_structure: Any = jax.tree.structure(others)
        """That of the leaves which go to the devices, wholly or in part."""
        self.device_sharding = host.take_out(sharding, sharding, "sharding")
        """The sharding of all that goes to the devices."""
        self.leaves = {i: host.is_all_host(prefix) for i, prefix in self._prefixes.items()}
        """For each leaf with something on the host, whether that is all of it."""
        self.is_everything = host.is_all_host(sharding)

    def divide(self, block: Block, slots: Slots) -> tuple[Block, Block]:
        """Divide a block that was read into what stays on the host and what the devices get.

        A leaf with fields for both was read whole. The devices get only the `slots` of theirs.
        """
        if not self.leaves:
            return block.with_leaves({}), block
        staying = {}
        going = {}
        for i, values in block.leaves.items():
            if i not in self.leaves:
                going[i] = values
                continue
            staying[i] = values
            others = self._without_host_fields(i, values)
            if not self.leaves[i]:
                local = (slice(None),) * (block.rows.ndim - 1) + (slots,)
                others = jax.tree.map(lambda x, local=local: x[local], others)
                name = self._dataset.names[i]
                going[i] = narrow(others, name, dtypes.x64_enabled(), block.rows[local])
        return block.with_leaves(staying), block.with_leaves(going)

    def stacked(self, staying: Block, own: slice) -> PyTree:
        """Return a block's batches in NumPy, with `None` for each leaf that does not stay.

        Leaves that lie on devices are fetched here, so only the caller's thread may call it.
        """
        leaves = dict.fromkeys(range(len(self._dataset.sources))) | staying.leaves
        for i in sorted(self.leaves.keys() - staying.leaves.keys()):
            leaves[i] = self._fetch(i, staying, own)
        mask = None if staying.mask is None else np.array(staying.mask[..., own])
        return join(self._dataset.structure, leaves, mask)

    def put_back(self, stacked: PyTree, from_devices: PyTree) -> PyTree:
        return host.put_back(self._sharding, stacked, from_devices)

    def batches(self, stacked: PyTree, from_devices: list[PyTree]) -> list[PyTree]:
        """Return a batch for each step: views of `stacked`, beside what the devices built."""
        if from_devices:
            columns = jax.tree.map(lambda *arrays: as_objects(arrays), *from_devices)
            stacked = self.put_back(stacked, columns)
        structure: Any
        columns, structure = jax.tree.flatten(stacked)
        return list(map(structure.unflatten, zip(*columns, strict=True)))

    def _without_host_fields(self, leaf: int, values: PyTree) -> PyTree:
        """It raises if the leaf's fields are not those that `sharding` names."""
        prefix = self._prefixes[leaf]
        if host.is_host(prefix):
            return None
        return host.take_out(prefix, values, self._dataset.names[leaf])

    def _fetch(self, leaf: int, block: Block, own: slice) -> PyTree:
        """Return the rows of a leaf that is on devices, which may be those of several processes."""
        index = (slice(None),) * (block.rows.ndim - 1) + (own,)

        def to_numpy(x: jax.Array) -> np.ndarray:
            if not (x.is_fully_addressable or x.is_fully_replicated):
                x = jax.device_put(x, replicated(x.sharding))
            return np.array(np.asarray(x)[index])

        with our_launches():
            gathered = gather_in_place(self._dataset.sources[leaf], block.only_rows(), leaf)
            values = jax.tree.map(to_numpy, gathered)
        self._without_host_fields(leaf, values)
        return values
