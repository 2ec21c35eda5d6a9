"""A whole dataset spread over devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxbatch import _dtypes
from jaxbatch._arrays import PyTree
from jaxbatch._placement.layout import count_parts, layout_of, replicated
from jaxbatch._placement.transfer import put
from jaxbatch._sources.arrays import DeviceArray, as_source, unwrap
from jaxbatch._sources.base import Source
from jaxbatch._sources.dataset import Dataset
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.windows import Windows


def shard_data(data: PyTree, sharding: Any) -> PyTree:
    """Like `jax.device_put` for a dataset, even if its rows do not divide among the devices.

    Each process reads only the rows of its own devices, from memory or from disk. A leaf whose
    rows do not divide is stored with a few spare ones, behind a source that hides them.

    Args:
        data: A dataset of arrays, `Ragged` and `Windows`.
        sharding: A device, a `Sharding`, or a pytree prefix of those.

    Examples:
        >>> rows = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
        >>> data = jb.shard_data(np.arange(10), rows)
        >>> len(data), jb.take(data, [9, 0]).tolist()
        (10, [9, 0])
    """
    dataset, layout = Dataset(data), layout_of(sharding)
    if layout.lead is None or layout.per_device:
        raise TypeError(f"sharding must be a device or a Sharding, got {sharding!r}.")
    arrays = [
        _stored(source, name) for source, name in zip(dataset.sources, dataset.names, strict=True)
    ]
    # The first axis is padded below. A size of 0 lets only the others be checked.
    shapes = [jax.ShapeDtypeStruct((0, *array.shape[1:]), array.dtype) for array in arrays]
    targets = jax.tree.leaves(layout.targets(jax.tree.unflatten(dataset.structure, shapes)))
    leaves = []
    for source, array, target, name in zip(
        dataset.sources, arrays, targets, dataset.names, strict=True
    ):
        placed = _place(array, target, name)
        if isinstance(source, Ragged):
            placed = Ragged(placed, source.offsets, longest=source.longest)
            placed.offsets = put(np.asarray(placed.offsets), replicated(target))
        elif isinstance(source, Windows):
            placed = Windows(placed, source.length, source.stride)
        leaves.append(placed)
    return jax.tree.unflatten(dataset.structure, leaves)


def _stored(source: Source, name: str) -> Source:
    """The array that holds a leaf's values."""
    if isinstance(source, Ragged):
        return source._flat
    if source.example is None:
        raise TypeError(f"{name} is read record by record. Make arrays of it first, with take.")
    return as_source(source.tokens) if isinstance(source, Windows) else source


def _place(source: Source, sharding: Sharding, name: str) -> Any:
    size, parts, x64 = len(source), count_parts(sharding, 0), _dtypes.x64_enabled()
    shape = (-(-size // parts) * parts, *source.shape[1:])

    def piece(index: Any) -> np.ndarray:
        rows = np.minimum(np.arange(*index[0].indices(shape[0])), size - 1)
        return _dtypes.narrow(np.asarray(source[rows])[:, *index[1:]], name, x64)

    return unwrap(DeviceArray(jax.make_array_from_callback(shape, sharding, piece), size))
