"""Datasets end to end."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch import _dtypes
from jaxbatch._arrays import Array, PyTree, align
from jaxbatch._sources.arrays import unwrap
from jaxbatch._sources.base import Composite, Example, Source
from jaxbatch._sources.dataset import Dataset
from jaxbatch._sources.ragged import Ragged, offsets_of


def concat(datasets: Iterable[PyTree]) -> PyTree:
    """Join datasets of the same structure, row shapes and dtypes.

    Arrays in memory or on a device are copied into one. Data on disk, `Records` and `Windows` are
    not: they become one lazy view.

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
    leaves = [
        _join([part.sources[i] for part in parts], [part.names[i] for part in parts])
        for i in range(len(parts[0].sources))
    ]
    return jax.tree.unflatten(parts[0].structure, leaves)


def _join(sources: list[Source], names: list[str]) -> Any:
    on_device = any(source.on_device for source in sources)
    kinds = [_describe(source, on_device) for source in sources]
    for name, kind in zip(names, kinds, strict=True):
        if kind != kinds[0]:
            raise ValueError(
                f"{name} has {kind}, but {names[0]} has {kinds[0]}. Cast or reshape them to match."
            )
    if ragged := [source for source in sources if isinstance(source, Ragged)]:
        values = _join([source._flat for source in ragged], names)
        return Ragged(values, offsets_of(np.concatenate([source.lengths for source in ragged])))
    if all(source.in_memory for source in sources):
        arrays = [source[:] if unwrap(source) is source else unwrap(source) for source in sources]
        if not on_device:
            return np.concatenate(arrays)
        x64 = _dtypes.x64_enabled()
        return jnp.concatenate(
            [
                array if isinstance(array, jax.Array) else _dtypes.narrow(array, name, x64)
                for array, name in zip(arrays, names, strict=True)
            ]
        )
    if on_device and not all(source.on_device for source in sources):
        name = next(name for name, source in zip(names, sources, strict=True) if source.on_device)
        raise ValueError(
            f"{name} is on a device, and cannot join data that stays on the host. "
            "Pass jax.device_get(...) of it."
        )
    return Joined([source for source in sources if len(source)] or sources[:1])


def _describe(source: Source, on_device: bool) -> str:
    if isinstance(source, Ragged):
        return f"ragged {_describe(source._flat, on_device)}"
    if source.example is None:
        return "records"
    dtype = jax.dtypes.canonicalize_dtype(source.dtype) if on_device else source.dtype
    return f"rows of {'str' if dtype.kind in 'SU' else dtype}{list(source.example.shape)}"


class Joined(Composite):
    """Several sources, end to end."""

    children, static = ("parts",), ()

    def __init__(self, parts: list[Source]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    @property
    def on_device(self) -> bool:
        return self.parts[0].on_device

    @property
    def example(self) -> Example | None:
        return self.parts[0].example

    def take(self, rows: Array) -> PyTree:
        offsets = offsets_of(np.array([len(part) for part in self.parts]))
        if self.on_device:
            out = None
            for part, start in zip(self.parts, offsets.tolist(), strict=False):
                taken = part.take(jnp.clip(rows - start, 0, len(part) - 1))
                out = taken if out is None else jnp.where(align(rows >= start, taken), taken, out)
            return out
        which = np.searchsorted(offsets, rows, side="right") - 1
        needed = np.unique(which).tolist() or [0]
        pieces = [self.parts[i].take(rows[which == i] - offsets[i]) for i in needed]
        back = np.argsort(np.argsort(which, kind="stable"))
        return jax.tree.map(lambda *xs: np.concatenate(xs)[back], *pieces)

    def host_arrays(self) -> list[np.ndarray]:
        return [array for part in self.parts for array in part.host_arrays()]
