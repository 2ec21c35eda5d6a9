"""A user's pytree as a checked list of sources, and a list of their rows as a batch again."""

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxbatch import _checks, _dtypes
from jaxbatch._arrays import Array, PyTree, is_traced
from jaxbatch._masked import Masked, restrict
from jaxbatch._sources.arrays import as_source
from jaxbatch._sources.base import Source
from jaxbatch._sources.ragged import Ragged

# Larger arrays are checked only as they are read, so that starting takes no longer for more data.
_CHECKED_AHEAD = 2**24
_LEAVES = Source, Iterator


class Dataset:
    """The leaves of `data`, which all have `size` rows."""

    def __init__(self, data: PyTree, name: str = "data", *, numeric: bool = True) -> None:
        # JAX deprecates iterators as leaves unless they are named. They are refused below.
        leaves, structure = jax.tree.flatten_with_path(data, lambda x: isinstance(x, _LEAVES))
        self.structure: Any = structure
        if not leaves:
            raise ValueError(f"{name} is empty: {data!r} holds no array. Pass a pytree of arrays.")
        self.paths = [path for path, _ in leaves]
        self.names = [name + jax.tree_util.keystr(path) for path in self.paths]
        self.sources = [as_source(x, name) for (_, x), name in zip(leaves, self.names, strict=True)]
        self.size = len(self.sources[0])
        for name, source in zip(self.names, self.sources, strict=True):
            if numeric and source.example is not None and not source.on_device:
                _dtypes.check_numeric(source.dtype, name)
            if len(source) != self.size:
                raise ValueError(
                    f"{name} has {len(source)} rows, but {self.names[0]} has {self.size}. All "
                    "leaves must have the same length; for uneven sequences use Ragged.from_list."
                )

    def ragged(self) -> dict[int, tuple[str, Ragged]]:
        """The ragged leaves and their short names, by position."""
        return {
            i: (short_name(self.paths[i]), source)
            for i, source in enumerate(self.sources)
            if isinstance(source, Ragged)
        }

    def require_on_device(self, reason: str) -> None:
        for name, source in zip(self.names, self.sources, strict=True):
            if not source.on_device:
                raise ValueError(
                    f"{name} is on the host, but {reason}, so it would become a constant of the "
                    "compiled program. Pass the data as an argument of the function, after "
                    "jax.device_put(data). For Records or data too large for the device, call scan "
                    "or Loader outside jit and vmap."
                )

    def check_values(self) -> None:
        """Refuse now what would not survive the transfer to a device."""
        x64 = _dtypes.x64_enabled()
        for name, source in zip(self.names, self.sources, strict=True):
            for array in source.host_arrays():
                if array.itemsize >= 8 and 0 < array.size <= _CHECKED_AHEAD and not x64:
                    for piece in np.array_split(array, math.ceil(array.size / 2**16)):
                        _dtypes.narrow(piece, name, x64)

    def is_traced(self) -> bool:
        return is_traced(self.sources)


def count_examples(data: PyTree | int) -> int:
    """The number of examples in `data`, which may be that number itself."""
    is_number = isinstance(data, numbers.Number)
    size = data if is_number else Dataset(data, numeric=False).size
    if size == 0:
        raise ValueError("The dataset is empty: it has 0 examples. It needs at least one.")
    return _checks.integer("The number of examples", size)


def take_rows(source: Source, rows: Array, length: int | None) -> PyTree:
    """The rows of a source, with the shape of `rows` in front. `length` is for `Ragged`."""
    take = (lambda r: source.take(r, length)) if isinstance(source, Ragged) else source.take
    if source.on_device:
        for _ in rows.shape[1:]:
            take = jax.vmap(take)
        return take(rows) if rows.ndim else jax.tree.map(lambda x: x[0], take(rows[None]))
    if math.prod(rows.shape[:-1]) > 1 and source.row_bytes() is None:
        # A collate function must see the same batches, however many are asked for.
        batches = [take_rows(source, batch, length) for batch in rows]
        return jax.tree.map(lambda *xs: np.stack(xs), *batches)
    return jax.tree.map(lambda x: x.reshape(rows.shape + x.shape[1:]), take(rows.ravel()))


def rebuild(structure: Any, leaves: Sequence[PyTree], mask: Array | None) -> PyTree:
    batch = jax.tree.unflatten(structure, leaves)
    return batch if mask is None else Masked(restrict(batch, mask), mask)


def short_name(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def lookup(leaf: str, names: Sequence[str]) -> int:
    """Which of `names` is the leaf's path, or else the longest ending of it."""
    matches = [name for name in names if f"/{leaf}".endswith(f"/{name}")]
    if not matches:
        raise ValueError(
            f"The sampler has lengths for {list(names)}, but none for the ragged leaf {leaf!r}. "
            "Name them like the leaves, or pass one array of lengths for all."
        )
    return names.index(max(matches, key=len))
