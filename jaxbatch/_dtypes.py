"""Host arrays in dtypes that a device can hold, with nothing changed in silence."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_NARROWER = {
    np.dtype(np.int64): np.dtype(np.int32),
    np.dtype(np.uint64): np.dtype(np.uint32),
    np.dtype(np.float64): np.dtype(np.float32),
    np.dtype(np.complex128): np.dtype(np.complex64),
}


def x64_enabled() -> bool:
    """The setting on this thread. Read it before handing work to another."""
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def to_numpy(value: Any, name: str) -> np.ndarray:
    """View a pandas, PyTorch or other in-memory array as NumPy, without a copy where possible."""
    torch, pandas = sys.modules.get("torch"), sys.modules.get("pandas")
    if torch and isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            raise TypeError(f"{name} is a tensor on {value.device}. Pass tensor.cpu().")
        if value.dtype == torch.bfloat16:
            return value.detach().view(torch.int16).numpy().view(jnp.bfloat16)
        return value.numpy(force=True)
    if pandas and isinstance(value, pandas.DataFrame):
        return _merge_columns(value, name)
    if hasattr(value, "_mask") and isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(
            f"{name} is a masked array, whose mask would be lost. "
            "Pass jaxbatch.Masked(array.filled(0), ~array.mask)."
        )
    return np.asarray(value)


def _merge_columns(frame: Any, name: str) -> np.ndarray:
    array = frame.to_numpy()
    if array.dtype == object and frame.shape[1]:  # as with bool columns beside numbers
        array = np.stack([np.asarray(column) for _, column in frame.items()], axis=1)
    if array.dtype.kind == "f":
        exact_up_to = 2 ** (np.finfo(jax.dtypes.canonicalize_dtype(array.dtype)).nmant + 1)
        for label, column in frame.items():
            if column.dtype.kind in "iu" and column.abs().max() > exact_up_to:
                raise ValueError(
                    f"{name} has floats beside the integer column {label!r}, which would be "
                    "rounded. Pass dict(frame), so that each column keeps its dtype."
                )
    return array


def check_numeric(dtype: np.dtype, name: str) -> None:
    if dtype.kind in "biu" or dtype.char in "efdFD":
        return
    if dtype.kind in "Vf" and dtype.char not in "Vg" and jnp.issubdtype(dtype, jnp.number):
        return  # bfloat16 and its like
    what, fix = {
        "U": ("strings", "Encode them as integers, for example with np.unique or a tokenizer"),
        "O": ("Python objects", "Encode strings as integers; use Ragged for uneven sequences"),
        "M": ("dates", "Convert them to numbers"),
        "V": ("structured records", "Pass a dict with one array per field"),
    }.get({"S": "U", "T": "U", "m": "M"}.get(dtype.kind, dtype.kind), ("values", "Cast them"))
    raise TypeError(f"{name} holds {what} (dtype {dtype}), which no device can hold. {fix}.")


def narrow(array: np.ndarray, name: str, x64: bool) -> np.ndarray:
    """`array` in the dtype that it will have on a device. It may be the same object."""
    check_numeric(array.dtype, name)
    dtype = native(array.dtype)
    if x64 or dtype not in _NARROWER:
        return array.astype(dtype, copy=False)
    with np.errstate(over="ignore", under="ignore"):
        narrowed = array.astype(_NARROWER[dtype])
    changed = narrowed != array if dtype.kind in "iu" else np.isinf(narrowed)
    if changed.any() and (lost := array[changed & np.isfinite(array)]).size:
        raise ValueError(
            f"{name} holds the {dtype} value {lost[0]}, which does not fit the device's "
            f"{narrowed.dtype}. Rescale or renumber it, or turn on jax_enable_x64."
        )
    return narrowed
