"""Datasets end to end."""

import dataclasses
import functools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import Array, PyTree, is_traced, namespace, offsets_of
from jaxbatch._data.dataset import Dataset
from jaxbatch._sources.interface.source import RowType, Source
from jaxbatch._sources.leaves import unwrap
from jaxbatch._sources.sequences.deferred import Deferred
from jaxbatch._sources.sequences.ragged import Ragged
from jaxbatch._sources.sequences.windows import Windows
from jaxbatch._sources.stores.dense import Dense
from jaxbatch._sources.stores.sparse import Sparse
from jaxbatch._sources.views.view import Listed, View


def concat(datasets: Iterable[PyTree]) -> PyTree:
    """Join datasets of the same structure, row shapes and dtypes.

    Arrays in memory or on a device are copied into one, and so are the tokens of `Windows` on a
    device. All else becomes one lazy view, which keeps the lengths that its parts have now.

    Examples:
        >>> jb.concat([{"x": np.arange(2)}, {"x": np.arange(3)}])
        {'x': array([0, 1, 0, 1, 2])}
    """
    if isinstance(datasets, Mapping | Source | np.ndarray | jax.Array):
        raise TypeError(f"datasets must be a list of datasets, got one {type(datasets).__name__}.")
    parts = [Dataset(data, f"datasets[{i}]", numeric=False) for i, data in enumerate(datasets)]
    if not parts:
        raise ValueError("datasets is empty. Pass at least one.")
    for i, part in enumerate(parts):
        if part.structure != parts[0].structure:
            raise ValueError(
                f"datasets[{i}] has the structure {part.structure}, but datasets[0] has "
                f"{parts[0].structure}. They must have the same leaves."
            )
    leaves = []
    for i in range(len(parts[0].sources)):
        sources, names = [part.sources[i] for part in parts], [part.names[i] for part in parts]
        _require_alike(sources, names)
        leaves.append(unwrap(_join(sources, names)))
    return jax.tree.unflatten(parts[0].structure, leaves)


def _join(sources: list[Any], names: list[str]) -> Source:
    if all(isinstance(source, Deferred) for source in sources):
        return Deferred(
            View([x.rows for x in sources]), functools.partial(_join_ragged, sources, names)
        )
    if isinstance(sources[0], Ragged):
        return _join_ragged(sources, names)
    if all(isinstance(source, Sparse) for source in sources):
        matrices = [source.matrix for source in sources]
        return Sparse(sys.modules["scipy.sparse"].vstack(matrices, format="csr"), names[0])
    on_device = [source.spec.place == "device" for source in sources]
    if all(isinstance(source, Dense) for source in sources):
        return Dense(_concatenate(sources, names, any(on_device)))
    if any(on_device) and not all(on_device):
        raise ValueError(
            f"{names[on_device.index(True)]} is on a device, and cannot join data that stays on "
            "the host. Pass jax.device_get(...) of it."
        )
    sources = [source for source in sources if len(source)] or sources[:1]
    if all(on_device) and len(sources) > 1 and (joined := _join_windows(sources)) is not None:
        return joined
    return View(sources)


def _join_ragged(sources: list[Ragged], names: list[str]) -> Ragged:
    values = unwrap(_join([source.store for source in sources], names))
    joined = Ragged(values, offsets_of(np.concatenate([source.lengths for source in sources])))
    if isinstance(values, View):
        joined._parts = tuple(map(len, sources))
    return joined


def _concatenate(sources: list[Dense], names: list[str], on_device: bool) -> Array:
    arrays = [source[:] if unwrap(source) is source else source.array for source in sources]
    if not on_device:
        return np.concatenate(arrays)
    x64 = dtypes.x64_enabled()
    arrays = [
        array if isinstance(array, jax.Array) else dtypes.narrow(array, name, x64)
        for array, name in zip(arrays, names, strict=True)
    ]
    return jax.lax.concatenate(arrays, 0)


def _join_windows(sources: list[Source]) -> Source | None:
    """Windows on a device as one table of starts in one store, so that a batch is one gather."""
    stores: dict[int, tuple[Source, int]] = {}
    total, starts = 0, []
    for source in sources:
        found = _windows_within(source)
        if found is None:
            return None
        windows, rows = found
        if id(windows.store) not in stores:
            stores[id(windows.store)] = windows.store, total
            total += len(windows.store)
        starts.append(windows._starts(rows) + stores[id(windows.store)][1])
    store = _join([store for store, _ in stores.values()], ["tokens"] * len(stores))
    table = namespace(starts).concatenate(starts).astype(np.int32)
    joined = View([Windows(store, windows.length, 1)], Listed(table), len(table))
    overlaps, parts = any(source.spec.overlaps for source in sources), tuple(map(len, sources))
    joined.spec = dataclasses.replace(joined.spec, overlaps=overlaps, parts=parts)
    return joined


def _windows_within(source: Any) -> tuple[Windows, Array] | None:
    """The `Windows` that a source is a view of, and its rows there. It compiles nothing."""
    rows = np.arange(len(source))
    while isinstance(source, View) and len(source.parts) == 1 and not is_traced(source.index):
        rows = rows if source.index is None else jax.device_get(source.index)(rows)
        source = source.parts[0]
    return (source, rows) if isinstance(source, Windows) and not source.cross else None


def _require_alike(sources: list[Source], names: list[str]) -> None:
    on_device = any(source.spec.place == "device" for source in sources)
    kinds = [_describe(source, on_device) for source in sources]
    for name, kind in zip(names, kinds, strict=True):
        if kind != kinds[0]:
            raise ValueError(
                f"{name} has {kind}, but {names[0]} has {kinds[0]}. Cast or reshape them to match."
            )


def _describe(source: Source, on_device: bool) -> str:
    def describe(row: RowType) -> str:
        dtype = jax.dtypes.canonicalize_dtype(row.dtype) if on_device else row.dtype
        return f"{'str' if dtype.kind in 'SU' else dtype}{list(row.shape)}"

    if isinstance(source, Ragged):
        values = source.spec.row.data
        return f"ragged rows of {describe(RowType(values.shape[1:], values.dtype))}"
    if source.spec.collated:
        return (
            f"records with longest={sorted(source.spec.padded)}"
            if source.spec.padded
            else "records"
        )
    return f"rows of {jax.tree.map(describe, source.spec.row)}"
