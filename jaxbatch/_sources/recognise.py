"""The store for each kind of array that users pass, or the reason that there is none."""

from typing import Any

import jax
import numpy as np

from jaxbatch._core import dtypes
from jaxbatch._core.arrays import is_traced, is_typed_key
from jaxbatch._core.extras import is_instance
from jaxbatch._reading.source import Source
from jaxbatch._sources import arrow
from jaxbatch._sources.dense import Dense
from jaxbatch._sources.lazy_array import LazyArray
from jaxbatch._sources.mapped import as_mapped
from jaxbatch._sources.sparse import Sparse, is_backed_sparse, is_sparse


def as_store(leaf: Any, name: str = "data") -> Source:
    if isinstance(leaf, Source):
        return leaf
    if is_sparse(leaf):
        return Sparse(leaf, name)
    if isinstance(leaf, jax.Array):
        array = _off_host_memory(leaf, name)
    elif isinstance(leaf, np.ndarray) or dtypes.is_in_memory(leaf):
        array = dtypes.to_numpy(leaf, name)
    else:
        _refuse_unless_sliceable(leaf, name)
        return LazyArray(leaf)
    if not array.ndim:
        raise _scalar_error(name, array)
    mapped = as_mapped(array) if isinstance(array, np.ndarray) else None
    return Dense(array) if mapped is None else mapped


def _off_host_memory(array: jax.Array, name: str) -> Any:
    """An array of the memory kind `pinned_host` is host data: no device can gather from it."""
    if jax.typeof(array).memory_space != jax.memory.Space.Host:
        return array
    if is_traced(array) or not array.is_fully_addressable:
        raise ValueError(
            f"{name} is in host memory, and is traced or spread over processes. Move it to the "
            "device first, or pass it as NumPy outside jit."
        )
    return np.asarray(array)


def is_sliceable(leaf: Any) -> bool:
    return all(hasattr(leaf, attribute) for attribute in ("shape", "dtype", "__getitem__"))


def _refuse_unless_sliceable(leaf: Any, name: str) -> None:
    kind = type(leaf).__name__
    if isinstance(leaf, str | bytes):
        raise TypeError(
            f"{name} is the string {leaf[:40]!r}, not an array. Encode strings as integers, and "
            "open files with np.load or jaxbatch.datasets. For a list of strings that stays on the "
            'host, pass np.array(strings, object), and give that entry "host" in sharding=.'
        )
    if isinstance(leaf, int | float | complex | np.generic) or getattr(leaf, "shape", None) == ():
        raise _scalar_error(name, leaf)
    if sparse_fix := _stored_sparse_fix(leaf):
        fix = sparse_fix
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
    raise TypeError(f"{name} is a {kind}, not an array. {fix}")


def _stored_sparse_fix(leaf: Any) -> str | None:
    """For a sparse matrix as anndata stores it: backed, or as its group in HDF5 or Zarr."""
    is_backed = is_backed_sparse(leaf)
    group = leaf.group if is_backed else leaf
    is_group = is_instance(group, "h5py", "Group") or is_instance(group, "zarr", "Group")
    if not is_group or not {"data", "indices", "indptr"} <= set(group):
        return None
    if "csc" in str(group.attrs.get("encoding-type", group.attrs.get("h5sparse_format"))):
        load = "matrix.to_memory()" if is_backed else "anndata.io.read_elem(group)"
        return f"It is sparse and stored by columns, so its rows are scattered. Pass {load}."
    lead = "With group = matrix.group, pass" if is_backed else "Pass"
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
