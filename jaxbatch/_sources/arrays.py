"""Sources for plain arrays: on a device, in host memory, or behind an HDF5-like interface."""

import sys
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxbatch import _dtypes
from jaxbatch._arrays import Array, aligned_empty, is_typed_key
from jaxbatch._sources.base import Composite, Example, NumpyArray, Source
from jaxbatch._sources.mapped import MappedArray, find_mapping


def as_source(leaf: Any, name: str = "data") -> Source:
    """Wrap one leaf of a dataset, or say why it cannot be one."""
    if isinstance(leaf, Source):
        return leaf
    if not isinstance(leaf, jax.Array | np.ndarray):
        _refuse_unless_array(leaf, name)
        if not _is_in_memory(leaf):
            return SliceableArray(leaf)
    array = leaf if isinstance(leaf, jax.Array) else _dtypes.to_numpy(leaf, name)
    if not array.ndim:
        raise _scalar_error(name, array)
    if isinstance(array, jax.Array):
        return DeviceArray(array, len(array))
    mapping = find_mapping(array)
    return HostArray(array) if mapping is None else MappedArray(array, mapping)


def as_array_source(leaf: Any, name: str) -> Source:
    """Like `as_source`, for arguments that have to be one numeric array."""
    source = as_source(np.asarray(leaf) if isinstance(leaf, list | tuple) else leaf, name)
    if source.example is None:
        raise TypeError(f"{name} must be one array, got {source!r}.")
    if not source.on_device:
        _dtypes.check_numeric(source.dtype, name)
    return source


def unwrap(source: Source) -> Any:
    """The plain array behind a source, if it is no more than that."""
    if not isinstance(source, NumpyArray | DeviceArray):
        return source
    return source.array if len(source.array) == len(source) else source


class DeviceArray(Composite):
    """The first `size` rows of a JAX array. The others only make it divide among devices."""

    children, static = ("array",), ("size",)
    in_memory = True

    def __init__(self, array: jax.Array, size: int) -> None:
        self.array, self.size = array, size

    def __len__(self) -> int:
        return self.size

    @property
    def on_device(self) -> bool:
        return isinstance(self.array, jax.Array)  # not so after jax.device_get

    @property
    def example(self) -> Example:
        return Example(self.array.shape[1:], self.array.dtype)

    def take(self, rows: Array) -> Array:
        if not self.on_device:
            return self.array[rows]
        return self.array.at[rows].get(
            mode="promise_in_bounds",
            wrap_negative_indices=False,
            out_sharding=_gathered_sharding(self.array, rows),
        )


def _gathered_sharding(array: jax.Array, rows: Array) -> NamedSharding | None:
    """On Explicit axes a gather has to be told: split it as the rows, and the rest as the array."""
    of_array, of_rows = jax.typeof(array).sharding, jax.typeof(rows).sharding
    mesh = of_array.mesh if of_rows.mesh.empty else of_rows.mesh
    if not mesh.explicit_axes:
        return None
    leading = [*of_rows.spec, *[None] * (rows.ndim - len(of_rows.spec))]
    used = set(jax.tree.leaves(leading))
    trailing = [None if used & set(jax.tree.leaves(axes)) else axes for axes in of_array.spec]
    return NamedSharding(mesh, PartitionSpec(*leading, *trailing[1:]))


class HostArray(NumpyArray):
    in_memory = True

    def take(self, rows: Array) -> np.ndarray:
        array = self.array
        # np.take is the quicker, but it first copies the whole of any other array.
        if not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
            return super().take(rows)
        out = aligned_empty((len(rows), *array.shape[1:]), array.dtype)
        return array.take(rows, axis=0, out=out, mode="clip")  # the default mode copies twice

    def spans(self, starts: Array, counts: Array, width: int) -> np.ndarray:
        if width < 32:
            return super().spans(starts, counts, width)
        out = np.zeros((len(starts), width, *self.example.shape), self.dtype)
        for i, (start, count) in enumerate(zip(starts.tolist(), counts.tolist(), strict=True)):
            out[i, :count] = self.array[start : start + count]
        return out

    def host_arrays(self) -> list[np.ndarray]:
        return [self.array]


class SliceableArray(Source):
    """An array that is read by indexing, such as an HDF5 dataset or a Zarr array."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __len__(self) -> int:
        return self.array.shape[0]

    @property
    def example(self) -> Example:
        return Example(tuple(self.array.shape[1:]), _dtypes.native(np.dtype(self.array.dtype)))

    def take(self, rows: Array) -> np.ndarray:
        if not len(rows):
            return np.empty((0, *self.example.shape), self.dtype)
        distinct, where = np.unique(rows, return_inverse=True)  # HDF5 accepts nothing else
        return np.asarray(self.array[distinct], self.dtype)[where]


def _is_in_memory(leaf: Any) -> bool:
    kinds = [("torch", "Tensor"), *(("pandas", name) for name in ("DataFrame", "Series", "Index"))]
    return any(
        library in sys.modules and isinstance(leaf, getattr(sys.modules[library], name))
        for library, name in kinds
    )


def _refuse_unless_array(leaf: Any, name: str) -> None:
    kind = type(leaf).__name__
    if isinstance(leaf, str | bytes):
        raise TypeError(
            f"{name} is the string {leaf[:40]!r}, not an array. Encode strings as integers, and "
            "open files with np.load or jaxbatch.datasets."
        )
    if isinstance(leaf, int | float | complex | np.generic) or getattr(leaf, "shape", None) == ():
        raise _scalar_error(name, leaf)
    if hasattr(leaf, "toarray"):
        raise TypeError(f"{name} is a sparse {kind}. Pass its .toarray(), or wrap it in Records.")
    if _is_in_memory(leaf) or all(hasattr(leaf, a) for a in ("shape", "dtype", "__getitem__")):
        return
    if hasattr(leaf, "keys"):
        fix = "Pass dict(...) of its arrays."
    elif hasattr(leaf, "__len__") and hasattr(leaf, "__getitem__"):
        fix = "Wrap it in jaxbatch.Records(...), or convert it with np.asarray."
    elif hasattr(leaf, "__iter__"):
        fix = "Read it into arrays. Or, if it gives batches, pass it to prefetch_to_device."
    else:
        fix = "Every leaf has to be an array, a Ragged or a source."
    raise TypeError(f"{name} is a {kind}, not an array. {fix}")


def _scalar_error(name: str, value: Any) -> Exception:
    if is_typed_key(value):
        return TypeError(f"{name} is a JAX key, not an array. The key comes before the data.")
    return ValueError(
        f"{name} is a scalar ({value}), but every leaf needs a first axis of examples. Leave it "
        "out; or, if it is an item of a list, pass np.asarray(the_list) or Records(the_list)."
    )
