"""A user's pytree as a checked list of sources."""

import functools
import math
import numbers
from collections.abc import Container, Iterator
from typing import Any

import jax
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import PyTree, is_traced, is_typed_key, short_name
from jaxbatch._reading.fetched import RecordSource
from jaxbatch._reading.source import Source
from jaxbatch._reading.spec import Chunking, check_side_by_side
from jaxbatch._sources.columns import as_source
from jaxbatch._sources.ragged import Ragged

# Larger arrays are checked only as they are read, so that starting takes no longer for more data.
_CHECKED_AHEAD = 2**24


class NotData:
    """The base of samplers, which are pytrees of arrays too, and so could pass for a dataset."""


_LEAVES = Source, Iterator, NotData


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
        self.sources = [_source(x, name) for (_, x), name in zip(leaves, self.names, strict=True)]
        self.size = len(self.sources[0])
        self.records = [i for i, x in enumerate(self.sources) if isinstance(x, RecordSource)]
        """The positions of the leaves whose shapes are known only when a batch is read."""
        if numeric:
            self.check_numeric()
        for name, source in zip(self.names, self.sources, strict=True):
            if len(source) != self.size:
                raise ValueError(
                    f"{name} has {len(source)} rows, but {self.names[0]} has {self.size}. All "
                    "leaves must have the same length; for uneven sequences use Ragged.from_list, "
                    "and to put datasets end to end use concat."
                )
        check_side_by_side(
            {x: source.spec for x, source in zip(self.names, self.sources, strict=True)}
        )

    def ragged(self) -> dict[str, Ragged]:
        """The `Ragged` leaves by their short names, as `Sampler.check` takes them."""
        pairs = zip(self.paths, self.sources, strict=True)
        return {short_name(path): source for path, source in pairs if isinstance(source, Ragged)}

    def chunked(self) -> dict[str, Chunking]:
        pairs = zip(self.names, self.sources, strict=True)
        return {name: source.spec.chunks for name, source in pairs if source.spec.chunks}

    def listings(self) -> list[int]:
        """Checksums of the names and sizes of the files that readers found, in order."""
        return [
            x.spec.listing for source in self.sources for x in source.stores() if x.spec.listing
        ]

    def require_on_device(self, reason: str) -> None:
        for name, source in zip(self.names, self.sources, strict=True):
            if source.spec.place != "device":
                raise ValueError(
                    f"{name} is on the host, but {reason}, so it would become a constant of the "
                    "compiled program. Pass the data as an argument of the function, after "
                    "jax.device_put(data), or jaxbatch.shard_data(data, device) if it is on disk. "
                    "For Records or data too large for the device, call scan or Loader outside jit "
                    "and vmap."
                )

    def check_numeric(self, skip: Container[int] = ()) -> None:
        """Refuse the types that no device can hold, except in the leaves to `skip`."""
        for i, source in enumerate(self.sources):
            if source.spec.place != "device" and i not in skip:
                for row in jax.tree.leaves(source.spec.row):
                    dtypes.check_numeric(row.dtype, self.names[i], dtypes.OR_HOST)

    def check_values(self, skip: Container[int] = ()) -> None:
        """Refuse now what would not survive the transfer to a device."""
        x64 = dtypes.x64_enabled()
        for i, (name, source) in enumerate(zip(self.names, self.sources, strict=True)):
            for array in () if i in skip else source.arrays_in_memory():
                if array.itemsize >= 8 and 0 < array.size <= _CHECKED_AHEAD and not x64:
                    step = math.ceil(len(array) * 2**16 / array.size)
                    for start in range(0, len(array), step):
                        piece = array[start : start + step]
                        rows = range(start, start + len(piece))
                        is_rows = source.spec.is_array and array.shape == source.shape
                        dtypes.narrow(piece, name, x64, rows if is_rows else None)

    def check_device_values(self) -> None:
        """Likewise for 64-bit arrays that were put on a device before x64 was turned off."""
        for name, array in self._wide_on_device:
            if not dtypes.x64_enabled():
                dtypes.narrow(np.asarray(array), name, x64=False)

    @functools.cached_property
    def _wide_on_device(self) -> list[tuple[str, jax.Array]]:
        return [
            (name, array)
            for name, source in zip(self.names, self.sources, strict=True)
            if source.spec.place == "device"
            for array in jax.tree.leaves(source)
            if isinstance(array, jax.Array) and dtypes.is_wide(array.dtype) and not is_traced(array)
        ]

    def is_traced(self) -> bool:
        return is_traced([source for source in self.sources if source.spec.place == "device"])


def is_count(data: PyTree | int) -> bool:
    is_scalar = isinstance(data, jax.Array | np.ndarray) and not data.shape
    return isinstance(data, numbers.Number) or (is_scalar and not is_typed_key(data))


def count_examples(data: PyTree | int) -> int:
    """The number of examples in `data`, which may be that number itself."""
    size = data if is_count(data) else Dataset(data, numeric=False).size
    if is_traced(size):
        raise TypeError(
            "The number of examples decides the order, so it cannot be traced. Pass the data or "
            "its len(), or list the number in jit's static_argnames."
        )
    if size == 0:
        raise ValueError("The dataset is empty: it has 0 examples. It needs at least one.")
    return checks.integer("The number of examples", size)


def _source(leaf: Any, name: str) -> Source:
    if isinstance(leaf, NotData):
        raise TypeError(
            f"{name} must be data, got the sampler {leaf!r}. Pass the dataset that it is for, or "
            "its number of examples where that is enough."
        )
    return as_source(leaf, name)
