"""The source for each kind of array that users pass, or the reason that there is none."""

from typing import Any

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import Array, is_traced, is_typed_key
from jaxbatch._core.extras import is_instance
from jaxbatch._reading.source import Source
from jaxbatch._sources import arrow
from jaxbatch._sources.dense import Dense
from jaxbatch._sources.lazy_array import LazyArray
from jaxbatch._sources.mapped import as_mapped
from jaxbatch._sources.sparse import Sparse


def array_source(leaf: Any, name: str = "data") -> Source:
    """Return the source that reads `leaf`. A new kind of array gets its case here."""
    if isinstance(leaf, Source):
        return leaf
    if isinstance(leaf, jax.Array):
        return _dense_or_mapped(_off_pinned_host(leaf, name), name)
    if isinstance(leaf, np.ndarray) or dtypes.is_pandas_or_torch(leaf):
        return _dense_or_mapped(dtypes.to_numpy(leaf, name), name)
    if is_sparse(leaf):
        if leaf.ndim != 2:
            raise ValueError(
                f"{name} is sparse with shape {leaf.shape}, not a matrix. Pass its .toarray()."
            )
        return Sparse(leaf)
    _check_is_lazy_array(leaf, name)
    return LazyArray(leaf)


def as_leaf(source: Source) -> Any:
    """Return what the user gets for a source. For one that only wraps an array, it is the array."""
    if isinstance(source, Dense) and len(source.array) == len(source):
        return source.array
    if isinstance(source, Sparse):
        return source.matrix
    return source


def is_sliceable(leaf: Any) -> bool:
    return all(hasattr(leaf, attribute) for attribute in ("shape", "dtype", "__getitem__"))


def is_sparse(leaf: Any) -> bool:
    return is_instance(leaf, "scipy.sparse", "spmatrix", "sparray")


def is_backed_sparse(leaf: Any) -> bool:
    """Return whether it is a sparse matrix that anndata has left on disk."""
    return is_instance(leaf, "anndata.abc", "CSRDataset", "CSCDataset")


def _dense_or_mapped(array: Array, name: str) -> Source:
    if not array.ndim:
        raise _scalar_error(name, array)
    if isinstance(array, np.ndarray):
        mapped = as_mapped(array)
        if mapped is not None:
            return mapped
    return Dense(array)


def _off_pinned_host(array: jax.Array, name: str) -> Array:
    """Return an array of the memory kind `pinned_host` as NumPy. No device can gather from it."""
    if jax.typeof(array).memory_space != jax.memory.Space.Host:
        return array
    if is_traced(array) or not array.is_fully_addressable:
        raise ValueError(
            f"{name} is in host memory, and is traced or spread over processes. Move it to the "
            "device first, or pass it as NumPy outside jit."
        )
    return np.asarray(array)


def _check_is_lazy_array(leaf: Any, name: str) -> None:
    """Raise for all that cannot be read by indexing, with the fix for what it seems to be."""
    if isinstance(leaf, str | bytes):
        raise TypeError(
            f"{name} is the string {leaf[:40]!r}, not an array. Encode strings as integers, and "
            "open files with np.load or jaxbatch.datasets. For a list of strings that stays on the "
            'host, pass np.array(strings, object), and give that entry "host" in sharding=.'
        )
    if isinstance(leaf, int | float | complex | np.generic) or getattr(leaf, "shape", None) == ():
        raise _scalar_error(name, leaf)

    if is_backed_sparse(leaf) or _is_sparse_group(leaf):
        fix = _stored_sparse_fix(leaf)
    elif hasattr(leaf, "toarray"):
        fix = "Pass its .toarray(), or a SciPy matrix."
    elif arrow.is_table(leaf):
        fix = "Pass jaxbatch.datasets.from_arrow(table), which gives its columns."
    elif is_sliceable(leaf):
        return
    elif hasattr(leaf, "keys"):
        fix = "Pass dict(...) of its arrays."
    elif hasattr(leaf, "__len__") and hasattr(leaf, "__getitem__"):
        fix = "Wrap it in jaxbatch.Records(...), or convert it with np.asarray."
    elif hasattr(leaf, "__iter__"):
        fix = "Read it into arrays. Or, if it gives batches, pass it to prefetch_to_device."
    else:
        fix = "Every leaf has to be an array, a Ragged or a source."
    raise TypeError(f"{name} is a {type(leaf).__name__}, not an array. {fix}")


def _is_sparse_group(leaf: Any) -> bool:
    """Return whether it is a group of HDF5 or Zarr in which anndata has stored a sparse matrix."""
    is_group = is_instance(leaf, "h5py", "Group") or is_instance(leaf, "zarr", "Group")
    return is_group and {"data", "indices", "indptr"} <= set(leaf)


def _stored_sparse_fix(leaf: Any) -> str:
    if is_backed_sparse(leaf):
        attributes = leaf.group.attrs
        load = "matrix.to_memory()"
        lead = "With group = matrix.group, pass"
    else:
        attributes = leaf.attrs
        load = "anndata.io.read_elem(group)"
        lead = "Pass"
    if "csc" in str(attributes.get("encoding-type", attributes.get("h5sparse_format"))):
        return f"It is sparse and stored by columns, so its rows are scattered. Pass {load}."
    return (
        f"It is a sparse matrix on disk. {lead} "
        "{name: jaxbatch.Ragged(group[name], group['indptr'][:]) for name in ('data', 'indices')}, "
        "which gives each row's values and their columns."
    )


def _scalar_error(name: str, value: Any) -> Exception:
    if is_typed_key(value):
        return TypeError(f"{name} is a JAX key, not an array. The key comes before the data.")
    return ValueError(
        f"{name} is a scalar ({value}), but every leaf needs a first axis of examples. Leave it "
        "out; or, if it is an item of a list, pass np.asarray(the_list) or Records(the_list)."
    )
