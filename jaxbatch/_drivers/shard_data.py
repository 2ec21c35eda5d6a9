"""A whole dataset spread over devices."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree
from jaxbatch._data.dataset import Dataset
from jaxbatch._placement.layout import count_parts, layout_of, replicated
from jaxbatch._placement.transfer import put
from jaxbatch._sources.interface.source import Source
from jaxbatch._sources.leaves import unwrap
from jaxbatch._sources.sequences.ragged import Ragged
from jaxbatch._sources.sequences.windows import Windows
from jaxbatch._sources.stores.dense import Dense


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
    leaves = [
        _around(source, _place(array, target, name), replicated(target))
        for source, array, target, name in zip(
            dataset.sources, arrays, targets, dataset.names, strict=True
        )
    ]
    return jax.tree.unflatten(dataset.structure, leaves)


def _stored(source: Source, name: str) -> Source:
    """The array that holds a leaf's values."""
    if isinstance(source, Ragged | Windows):
        return source.store
    if not source.spec.is_array:
        raise TypeError(f"{name} is not stored as one array. Make arrays of it first, with take.")
    return source


def _around(source: Any, values: Any, everywhere: Sharding) -> Any:
    """`source` over other `values`, with its tables on all their devices."""
    if not isinstance(source, Ragged | Windows):
        return values
    inner = source.values if isinstance(source, Ragged) else source.tokens

    def place(leaf: Any) -> Any:
        if leaf is inner:
            return _around(inner, values, everywhere) if isinstance(inner, Ragged) else values
        return put(dtypes.narrow(np.asarray(leaf), "offsets", x64=False), everywhere)

    return jax.tree.map(place, source, is_leaf=lambda node: node is inner)


def _place(source: Source, sharding: Sharding, name: str) -> Any:
    size, parts, x64 = len(source), count_parts(sharding, 0), dtypes.x64_enabled()
    shape = (-(-size // parts) * parts, *source.shape[1:])

    def piece(index: Any) -> np.ndarray:
        rows = np.minimum(np.arange(*index[0].indices(shape[0])), size - 1)
        return dtypes.narrow(np.asarray(source[rows])[:, *index[1:]], name, x64, rows)

    return unwrap(Dense(jax.make_array_from_callback(shape, sharding, piece), size))
