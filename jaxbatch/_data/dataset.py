"""A user's pytree as a checked list of sources. Every driver begins by making a `Dataset`."""

import functools
import math
import numbers
from collections.abc import Container, Iterator
from typing import Any

import jax
import numpy as np

from jaxbatch._core import checks, dtypes
from jaxbatch._core.arrays import PyTree, is_traced, is_typed_key, short_name
from jaxbatch._reading.source import Source, innermost
from jaxbatch._reading.spec import Chunking
from jaxbatch._sources.columns import as_source
from jaxbatch._sources.dense import Dense, suits_take
from jaxbatch._sources.mistakes import check_rows_pair_up
from jaxbatch._sources.ragged import Ragged
from jaxbatch._sources.sparse import Sparse
from jaxbatch._sources.windows import Windows

# Larger arrays are checked only as they are read, so that starting takes no longer for more data.
_MOST_VALUES_CHECKED = 2**24


class NotData:
    """The base of samplers. They are pytrees of arrays too, and so could pass for a dataset."""


class Dataset:
    """The leaves of `data`, which all have `size` rows. Elsewhere a leaf is known by its position.

    With `numeric`, leaves that no device can hold are refused.
    """

    def __init__(self, data: PyTree, name: str = "data", *, numeric: bool = True) -> None:
        leaves, structure = jax.tree.flatten_with_path(data, _is_leaf)
        if not leaves:
            raise ValueError(f"{name} is empty: {data!r} holds no array. Pass a pytree of arrays.")
        self.structure: Any = structure
        self.paths = [path for path, _ in leaves]
        self.names = [name + jax.tree_util.keystr(path) for path in self.paths]
        self.sources = [_source(x, name) for (_, x), name in zip(leaves, self.names, strict=True)]
        self.size = len(self.sources[0])
        self.untyped = [i for i, source in enumerate(self.sources) if not source.spec.is_typed]
        """The leaves whose shapes and dtypes are known only when a batch is read."""

        if numeric:
            self.check_numeric()
        by_name = dict(zip(self.names, self.sources, strict=True))
        for name, source in by_name.items():
            if len(source) != self.size:
                raise ValueError(
                    f"{name} has {len(source)} rows, but {self.names[0]} has {self.size}. All "
                    "leaves must have the same length; for uneven sequences use Ragged.from_list, "
                    "and to put datasets end to end use concat."
                )
        check_rows_pair_up(by_name)

    def count(self) -> int:
        """Return the size, after checking that a sampler can go through that many rows."""
        if self.size > checks.LIMIT:
            _refuse_too_many_windows(self)
        return count_examples(self.size)

    def ragged(self) -> dict[str, Ragged]:
        """Return the `Ragged` leaves by their short names, as `Sampler.check` takes them."""
        pairs = zip(self.paths, self.sources, strict=True)
        return {short_name(path): source for path, source in pairs if isinstance(source, Ragged)}

    def chunked(self) -> dict[str, Chunking]:
        """Return the chunks of the leaves that are stored in chunks, by their names."""
        pairs = zip(self.names, self.sources, strict=True)
        return {name: source.spec.chunks for name, source in pairs if source.spec.chunks}

    def listings(self) -> list[int]:
        """Return a checksum of each reader's files, in the order in which the readers first come.

        Saved states depend on it. Each comes once, however many columns or views are in use.
        """
        stores = [store for source in self.sources for store in innermost(source)]
        checksums = [store.spec.files_checksum for store in stores if store.spec.files_checksum]
        return list(dict.fromkeys(checksums))

    def is_traced(self) -> bool:
        return is_traced([source for source in self.sources if source.spec.place == "device"])

    def require_on_device(self, reason: str) -> None:
        """Raise if a leaf is on the host, although rows are chosen in a program for `reason`."""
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
        """Refuse now the 64-bit values in memory that would not survive a transfer to a device."""
        if dtypes.x64_enabled():
            return
        for i, source in enumerate(self.sources):
            if i not in skip:
                for array in _arrays_in_memory(source):
                    _check_narrowing(array, source, self.names[i])

    def check_device_values(self) -> None:
        """Refuse the same in 64-bit arrays that were put on a device before x64 was turned off."""
        for name, array in self._wide_on_device:
            if not dtypes.x64_enabled():
                dtypes.narrow(np.asarray(array), name, x64=False)

    @functools.cached_property
    def _wide_on_device(self) -> list[tuple[str, jax.Array]]:
        wide = []
        for name, source in zip(self.names, self.sources, strict=True):
            if source.spec.place != "device":
                continue
            for array in jax.tree.leaves(source):
                is_concrete = isinstance(array, jax.Array) and not is_traced(array)
                if is_concrete and dtypes.needs_x64(array.dtype):
                    wide.append((name, array))
        return wide


def is_count(data: PyTree | int) -> bool:
    """Return whether the number of examples was given in place of the data."""
    if isinstance(data, jax.Array | np.ndarray):
        return not data.shape and not is_typed_key(data)
    return isinstance(data, numbers.Number)


def plain_length(data: PyTree) -> int | None:
    """Return the length of data that is only NumPy arrays of numbers, each in memory in one piece.

    Such data passes every check of a `Dataset`, and `np.take` reads it as its sources would. So a
    call that is made in every step can skip building one. For any other data this gives `None`.
    """
    lengths = set()
    for leaf in jax.tree.leaves(data, _is_leaf):
        if not _is_plain(leaf):
            return None
        lengths.add(len(leaf))
    if len(lengths) != 1:
        return None
    return lengths.pop()


def _is_plain(leaf: Any) -> bool:
    if type(leaf) is not np.ndarray or not leaf.ndim:
        return False
    owner = leaf.base
    if owner is None:
        owner = leaf
    is_in_memory = type(owner) is np.ndarray and owner.flags.owndata  # It is no map of a file.
    return is_in_memory and leaf.dtype.kind in "biuf" and leaf.itemsize <= 8 and suits_take(leaf)


def count_examples(data: PyTree | int) -> int:
    """Return the number of examples in `data`, which may be that number itself."""
    if is_count(data):
        size = data
    else:
        size = plain_length(data) or Dataset(data, numeric=False).count()
    if is_traced(size):
        raise TypeError(
            "The number of examples decides the order, so it cannot be traced. Pass the data or "
            "its len(), or list the number in jit's static_argnames."
        )
    if size == 0:
        raise ValueError("The dataset is empty: it has 0 examples. It needs at least one.")
    return checks.integer("The number of examples", size)


def _refuse_too_many_windows(dataset: Dataset) -> None:
    strides = [stride for source in dataset.sources for stride in _strides_in(source)]
    if not strides:
        return
    # Each series or part rounds its own count up, so a tenth of the limit is left for that.
    factor = math.ceil(dataset.size / (0.9 * checks.LIMIT))
    raise ValueError(
        f"The data has {dataset.size:,} windows, but the number of examples must be at most "
        f"{checks.LIMIT:,}. Pass stride={factor * max(strides)} or more to Windows."
    )


def _strides_in(source: Source) -> Iterator[int]:
    if isinstance(source, Windows):
        yield source.stride
        return
    for inner in source.inner():
        yield from _strides_in(inner)


def _is_leaf(node: Any) -> bool:
    # JAX warns of an iterator that is not named as a leaf. It is refused later, with advice.
    return isinstance(node, Source | Iterator | NotData)


def _source(leaf: Any, name: str) -> Source:
    if isinstance(leaf, NotData):
        raise TypeError(
            f"{name} must be data, got the sampler {leaf!r}. Pass the dataset that it is for, or "
            "its number of examples where that is enough."
        )
    return as_source(leaf, name)


def _arrays_in_memory(source: Source) -> Iterator[np.ndarray]:
    """Yield the NumPy arrays whose values reach a batch as they are."""
    if not source.spec.is_typed:
        return  # A `map` may yet change them.
    for store in innermost(source):
        if isinstance(store, Dense) and isinstance(store.array, np.ndarray):
            yield store.array
        elif isinstance(store, Sparse):
            yield store.matrix.data


def _check_narrowing(array: np.ndarray, source: Source, name: str) -> None:
    if array.itemsize < 8 or not 0 < array.size <= _MOST_VALUES_CHECKED:
        return
    has_leafs_rows = source.spec.is_array and array.shape == source.shape
    rows_at_once = math.ceil(len(array) * 2**16 / array.size)
    for start in range(0, len(array), rows_at_once):
        piece = array[start : start + rows_at_once]
        rows = range(start, start + len(piece)) if has_leafs_rows else None
        dtypes.narrow(piece, name, x64=False, rows=rows)
