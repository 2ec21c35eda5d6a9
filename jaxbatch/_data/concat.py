"""Datasets end to end."""

from collections.abc import Iterable, Mapping

import jax
import numpy as np

from jaxbatch._core.arrays import PyTree
from jaxbatch._data.dataset import Dataset
from jaxbatch._reading.fetched import RecordSource
from jaxbatch._reading.source import Source
from jaxbatch._reading.spec import RowType
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.view import join_rows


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
        leaves.append(join_rows(sources, names).as_leaf())
    return jax.tree.unflatten(parts[0].structure, leaves)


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
    if isinstance(source, RecordSource):
        return "records" + f" with longest={sorted(source.spec.padded)}" * bool(source.spec.padded)
    return f"rows of {jax.tree.map(describe, source.spec.row)}"
