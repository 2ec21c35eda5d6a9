"""Datasets end to end. `_join` decides, for each kind of leaf, whether that is a copy or a view."""

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import Array, PyTree, is_traced, namespace, offsets_of
from jaxbatch._data.dataset import Dataset
from jaxbatch._data.leaks import rows_overlap
from jaxbatch._reading.source import Source
from jaxbatch._reading.spans import spans_of
from jaxbatch._reading.spec import RowType
from jaxbatch._sources.dense import Dense
from jaxbatch._sources.mistakes import windows_per_series
from jaxbatch._sources.ragged import Ragged, ragged_like
from jaxbatch._sources.recognise import as_leaf
from jaxbatch._sources.sparse import Sparse
from jaxbatch._sources.uncounted_ragged import UncountedRagged
from jaxbatch._sources.view import Concat, View
from jaxbatch._sources.windows import JoinedWindows, Windows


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
    for leaf in range(len(parts[0].sources)):
        sources = [part.sources[leaf] for part in parts]
        names = [part.names[leaf] for part in parts]
        _check_alike(sources, names)
        leaves.append(as_leaf(_join(sources, names)))
    return jax.tree.unflatten(parts[0].structure, leaves)


def _join(parts: Sequence[Any], names: Sequence[str]) -> Source:
    """Return one source for some whose rows are alike."""

    def all_are(kind: type) -> bool:
        return all(isinstance(part, kind) for part in parts)

    if all_are(UncountedRagged):
        count = functools.partial(_join_sequences, parts, names)
        return UncountedRagged(Concat([part.padded_rows for part in parts]), count)
    if all_are(Ragged):
        return _join_sequences(parts, names)
    if all_are(Dense):
        return Dense(_join_arrays(parts, names))
    if all_are(Sparse):
        matrices = [part.matrix for part in parts]
        return Sparse(sys.modules["scipy.sparse"].vstack(matrices, format="csr"))

    on_device = [part.spec.place == "device" for part in parts]
    if any(on_device) and not all(on_device):
        raise ValueError(
            f"{names[on_device.index(True)]} is on a device, and cannot join data that stays on "
            "the host. Pass jax.device_get(...) of it."
        )
    with_rows = [part for part in parts if len(part)] or parts[:1]
    if all(on_device) and len(with_rows) > 1:
        joined = _join_windows(with_rows)
        if joined is not None:
            return joined
    return Concat(with_rows)


def _join_arrays(parts: Sequence[Dense], names: Sequence[str]) -> Array:
    arrays = []
    for part in parts:
        has_spare_rows = len(part.array) > len(part)
        arrays.append(part[:] if has_spare_rows else part.array)
    if not any(isinstance(array, jax.Array) for array in arrays):
        return np.concatenate(arrays)
    for i, array in enumerate(arrays):
        if not isinstance(array, jax.Array):
            arrays[i] = dtypes.narrow(array, names[i], dtypes.x64_enabled())
    return jax.lax.concatenate(arrays, 0)


def _join_sequences(parts: Sequence[Ragged], names: Sequence[str]) -> Ragged:
    values = _join([part.store for part in parts], names)
    offsets = offsets_of(np.concatenate([part.lengths for part in parts]))
    joined = ragged_like(parts, as_leaf(values), offsets)
    if isinstance(values, View):
        joined._concat_sizes = tuple(map(len, parts))
    return joined


def _join_windows(parts: Sequence[Source]) -> Source | None:
    """Join plain `Windows` on a device, or subsets of them. Return `None` for any other parts.

    A view would have to read every part for every batch. So their tokens become one array, in
    which tokens that several parts share stand only once.
    """
    stores: list[Source] = []
    offset_of: dict[int, int] = {}  # It says where each store begins, by the store's identity.
    starts = []
    for part in parts:
        rows = np.arange(len(part))
        while isinstance(part, View) and len(part.parts) == 1 and not is_traced(part.index):
            if part.index is not None:
                rows = jax.device_get(part.index)(rows)
            part = part.parts[0]
        if not isinstance(part, Windows) or part.cross:
            return None
        if id(part.store) not in offset_of:
            offset_of[id(part.store)] = sum(map(len, stores))
            stores.append(part.store)
        starts.append(part._starts(rows) + offset_of[id(part.store)])
        length = part.length

    starts_of_all = namespace(starts).concatenate(starts).astype(np.int32)
    every_row = spans_of([0], len(starts_of_all), 0)
    return JoinedWindows(
        _join(stores, ["tokens"] * len(stores)),
        length,
        starts_of_all,
        concat_sizes=tuple(map(len, parts)),
        overlaps=any(map(rows_overlap, parts)),
        windows_per_series=windows_per_series(View(parts), every_row),
    )


def _check_alike(sources: list[Source], names: list[str]) -> None:
    on_device = any(source.spec.place == "device" for source in sources)
    first = _describe_rows(sources[0], on_device)
    for name, source in zip(names, sources, strict=True):
        own = _describe_rows(source, on_device)
        if own != first:
            fix = "Cast or reshape them to match."
            if not source.spec.is_typed or not sources[0].spec.is_typed:
                fix = "Make each a Records, with the same fields in longest=."
            raise ValueError(f"{name} has {own}, but {names[0]} has {first}. {fix}")


def _describe_rows(source: Source, on_device: bool) -> str:
    """Return words for a source's rows, which are the same for all sources that it can join."""

    def describe(row: RowType) -> str:
        if row.dtype.kind in "SU":
            return f"str{list(row.shape)}"
        dtype = jax.dtypes.canonicalize_dtype(row.dtype) if on_device else row.dtype
        return f"{dtype}{list(row.shape)}"

    spec = source.spec
    if isinstance(source, Ragged):
        padded = spec.row.data
        return f"ragged rows of {describe(RowType(padded.shape[1:], padded.dtype))}"
    if spec.is_typed:
        return f"rows of {jax.tree.map(describe, spec.row)}"
    if spec.padded:
        return f"records with longest={sorted(spec.padded)}"
    return "records"
