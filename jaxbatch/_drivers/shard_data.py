"""A whole dataset spread over devices."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import PyTree, round_up
from jaxbatch._data.dataset import Dataset
from jaxbatch._placement.layout import count_parts, layout_of, replicated
from jaxbatch._placement.shard import put
from jaxbatch._reading.source import Source
from jaxbatch._sources.dense import Dense
from jaxbatch._sources.gathered import Gathered
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.recognise import as_leaf
from jaxbatch._sources.windows import Windows


def shard_data(data: PyTree, sharding: Any) -> PyTree:
    """Like `jax.device_put` for a dataset, even if its rows do not divide among the devices.

    Each process reads only the rows of its own devices, from memory or from disk. A leaf whose
    rows do not divide is stored with a few spare ones, behind a source that hides them.

    JAX arrays in `pinned_host` memory count as data on the host.

    Args:
        data: A dataset of arrays, `Ragged` and `Windows`.
        sharding: A device, a `Sharding`, or a pytree prefix of those.

    Examples:
        >>> rows = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
        >>> data = jb.shard_data(np.arange(10), rows)
        >>> len(data), jb.take(data, [9, 0]).tolist()
        (10, [9, 0])
    """
    dataset = Dataset(data)
    layout = layout_of(sharding)
    if layout.lead is None or layout.per_device:
        raise TypeError(f"sharding must be a device or a Sharding, got {sharding!r}.")
    arrays = [_stored_array(source) for source in dataset.sources]
    for array, name in zip(arrays, dataset.names, strict=True):
        if not array.spec.is_array:
            raise TypeError(
                f"{name} is not stored as one array. Make arrays of it first, with take."
            )
    # The first axis is padded below. A size of 0 lets only the others be checked.
    shapes = [jax.ShapeDtypeStruct((0, *array.shape[1:]), array.dtype) for array in arrays]
    targets = jax.tree.leaves(layout.targets(jax.tree.unflatten(dataset.structure, shapes)))
    leaves = []
    for i, source in enumerate(dataset.sources):
        values = _place(arrays[i], targets[i], dataset.names[i])
        leaves.append(_reading_from(source, values, targets[i]))
    return jax.tree.unflatten(dataset.structure, leaves)


def _stored_array(source: Source) -> Source:
    """Return the array behind a leaf. It is moved as it is, and not as the leaf's rows."""
    if isinstance(source, Gathered):
        return _stored_array(source.source)
    if isinstance(source, Ragged | Windows):
        return source.store
    return source


def _reading_from(source: Any, values: Any, sharding: Sharding) -> Any:
    """Return the same leaf, with `values` as its stored array, and its tables on every device."""
    if isinstance(source, Gathered):
        values = _reading_from(source.source, values, sharding)
    elif isinstance(source, Windows) and isinstance(source.tokens, Ragged):
        values = _reading_from(source.tokens, values, sharding)
    elif not isinstance(source, Ragged | Windows):
        return values
    return source._with_data(values, functools.partial(_place_table, sharding))


def _place_table(sharding: Sharding, table: Any) -> Any:
    return put(dtypes.narrow(np.asarray(table), "offsets", x64=False), replicated(sharding))


def _place(source: Source, sharding: Sharding, name: str) -> Any:
    size = len(source)
    parts = count_parts(sharding, 0)
    x64 = dtypes.x64_enabled()
    shape = (round_up(size, parts), *source.shape[1:])

    def piece(index: Any) -> np.ndarray:
        start, stop, _ = index[0].indices(shape[0])
        # A device that has only spare rows reads the last real one, to fill them with.
        rows = range(max(0, min(start, size - 1)), min(stop, size))
        values = np.asarray(source[rows.start : rows.stop])[:, *index[1:]]
        values = dtypes.narrow(values, name, x64, rows)
        spare = stop - start - len(values)
        if not spare:
            return values
        return np.pad(values, [(0, spare)] + [(0, 0)] * (values.ndim - 1), "edge")

    return as_leaf(Dense(jax.make_array_from_callback(shape, sharding, piece), size))
