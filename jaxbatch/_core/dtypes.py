"""Host arrays in dtypes that a device can hold, with nothing changed in silence."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import Array
from jaxbatch._core.extras import is_instance

_PLAIN = {np.ndarray, int, float, bool, str, bytes}
_NARROWER = {
    np.dtype(np.int64): np.dtype(np.int32),
    np.dtype(np.uint64): np.dtype(np.uint32),
    np.dtype(np.float64): np.dtype(np.float32),
    np.dtype(np.complex128): np.dtype(np.complex64),
}
_NOT_NUMBERS = {
    "U": ("strings", "Encode them as integers, for example with np.unique or a tokenizer"),
    "S": ("bytes", "Decode them into arrays, with Records(..., map=)"),
    "O": (
        "Python objects",
        "Leave it out, make arrays of it in Records(data, map=), or use Ragged for sequences. Of a "
        'pandas column of categories or strings, pass column.astype("category").cat.codes',
    ),
    "M": ("dates", "Convert them to numbers"),
    "V": ("structured records", "Pass a dict with one array per field"),
}
OR_HOST = ' A Loader can also leave it on the host: give that entry "host" in sharding=.'


def x64_enabled() -> bool:
    """The setting on this thread. Read it before handing work to another."""
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_wide(dtype: Any) -> bool:
    """Whether a device holds it only with x64 on."""
    return dtype in _NARROWER


def device_dtype(dtype: np.dtype, x64: bool) -> np.dtype:
    return native(dtype) if x64 else _NARROWER.get(native(dtype), native(dtype))


def is_in_memory(value: Any) -> bool:
    """Whether it is an array of another library that `to_numpy` takes."""
    is_pandas = is_instance(value, "pandas", "DataFrame", "Series", "Index")
    return is_pandas or is_instance(value, "torch", "Tensor")


def to_numpy(value: Any, name: str, x64: bool | None = None) -> np.ndarray:
    """View a pandas, PyTorch or other in-memory array as NumPy, without a copy where possible.

    Code that runs in a worker has to pass `x64`, which is otherwise this thread's setting.
    """
    if type(value) in _PLAIN:
        return np.asarray(value)
    if isinstance(value, list | tuple | collections.deque):
        check_integers(value, array := np.asarray(value), name, x64)
        return array
    if isinstance(value, bytes):  # NumPy takes a subclass for a number
        return np.asarray(bytes(value))
    if is_instance(value, "torch", "Tensor"):
        if value.device.type != "cpu":
            raise TypeError(f"{name} is a tensor on {value.device}. Pass tensor.cpu().")
        if str(value.dtype) == "torch.bfloat16":
            return value.detach().float().numpy().astype(jnp.bfloat16)
        return value.numpy(force=True)
    if is_instance(value, "pandas", "DataFrame") or is_instance(value, "polars", "DataFrame"):
        return _merge_columns(value, name, x64_enabled() if x64 is None else x64)
    if hasattr(value, "_mask") and np.ma.is_masked(value):
        raise TypeError(
            f"{name} is a masked array, whose mask would be lost. "
            "Pass jaxbatch.Masked(array.filled(0), ~np.ma.getmaskarray(array))."
        )
    array = np.asarray(value)
    if array.dtype.kind in "fO":
        _refuse_missing(value, name)
    return array


def check_integers(values: Any, array: np.ndarray, name: str, x64: bool | None) -> None:
    """`array` has the numbers of the nested lists `values`. Refuse an integer that it changes."""
    if array.dtype.char not in "dD" or not (abs(array) >= 2**24).any():
        return
    dtype = device_dtype(array.dtype, x64_enabled() if x64 is None else x64)
    pending = [values]
    while pending:
        if isinstance(value := pending.pop(), list | tuple | collections.deque):
            pending += (x for x in value if type(x) is not float)
        elif is_rounded(np.asarray(value), dtype):
            raise ValueError(
                f"{name} holds the integer {value} beside numbers that make it {dtype}, which "
                "would round it. Keep integers in a field of their own, or write it as a float to "
                "allow the rounding."
            )


def _refuse_missing(column: Any, name: str) -> None:
    """NumPy turns integers with gaps into floats, which rounds the large ones."""
    if is_instance(column, "pandas", "Series", "Index"):
        kind = getattr(column.dtype, "categories", column).dtype.kind
        missing, fix = np.asarray(column.isna()) & (kind in "biu"), "column.fillna(0)"
    elif is_instance(column, "polars", "Series") and not column.dtype.is_float():
        missing, fix = np.asarray(column.is_null()), "column.fill_null(0)"
    else:
        return
    if missing.any():
        raise ValueError(
            f"{name} has no value in row {missing.argmax()}. Drop such rows, or pass {fix}, with "
            "a mask beside it if you need one."
        )


def _merge_columns(frame: Any, name: str, x64: bool) -> np.ndarray:
    series = [frame.iloc[:, i] for i in range(frame.shape[1])] if hasattr(frame, "iloc") else frame
    columns = [(column.name, to_numpy(column, f"{name}[{column.name!r}]")) for column in series]
    array = frame.to_numpy()
    if array.dtype == object and columns:  # as with bool columns beside numbers
        array = np.stack([column for _, column in columns], axis=1)
    for label, column in columns:
        if is_rounded(column, device_dtype(array.dtype, x64)):
            raise ValueError(
                f"{name} has floats beside the integer column {label!r}, which would be rounded. "
                "Pass a dict of its columns, so that each keeps its dtype."
            )
    return array


def check_joined(arrays: Sequence[Any], dtype: np.dtype, names: Sequence[str], x64: bool) -> None:
    """Refuse arrays whose values would change in their common `dtype`."""
    for name, array in zip(names, arrays, strict=True):
        if array.dtype.kind == dtype.kind or dtype.kind == "O" or not array.size:
            continue
        if dtype.kind in "SU" or is_rounded(array, device_dtype(dtype, x64)):
            raise ValueError(
                f"{name} holds {array.dtype} values that would change beside the {dtype} of the "
                "others. Give them all one dtype."
            )


def is_rounded(array: np.ndarray, dtype: np.dtype) -> bool:
    if array.dtype.kind not in "iu" or dtype.kind not in "fc" or not array.size:
        return False
    exact = 2 ** (np.finfo(dtype).nmant + 1)  # every integer up to this one is held exactly
    if max(-int(array.min()), int(array.max())) <= exact:
        return False
    large = array[(array > exact) | (array < -exact)]
    return bool(large.astype(dtype).tolist() != large.tolist())  # Python compares them exactly


def is_numeric(dtype: np.dtype) -> bool:
    if dtype.kind in "biu" or dtype.char in "efdFD":
        return True
    # bfloat16 and its like
    return dtype.kind in "Vf" and dtype.char not in "Vg" and jnp.issubdtype(dtype, jnp.number)


def check_numeric(dtype: np.dtype, name: str, other_fix: str = "") -> None:
    if is_numeric(dtype):
        return
    kind = {"T": "U", "m": "M"}.get(dtype.kind, dtype.kind)
    what, fix = _NOT_NUMBERS.get(kind, ("values", "Cast them"))
    if kind == "V" and not dtype.names and dtype.itemsize <= 2:
        lost = "bfloat16" if dtype.itemsize == 2 else "float8_e4m3fn"
        what, other_fix = "raw bits", ""
        fix = f"A .npy file forgets types like {lost}, so name it again: array.view(jnp.{lost})"
    raise TypeError(
        f"{name} holds {what} (dtype {dtype}), which no device can hold. {fix}.{other_fix}"
    )


def narrow(
    array: np.ndarray, name: str, x64: bool, rows: Array | range | None = None
) -> np.ndarray:
    """`array` in the dtype that it will have on a device. It may be the same object.

    `rows` are the row numbers along its leading axes, for messages.
    """
    if not is_numeric(array.dtype):
        if rows is not None and array.size and array.dtype.kind in "OSU":
            raise _not_numbers(array, name, np.asarray(rows))
        check_numeric(array.dtype, name, "" if rows is None else OR_HOST)
    dtype = device_dtype(array.dtype, x64)
    if dtype.itemsize == array.itemsize:
        return array.astype(dtype, copy=False)
    with np.errstate(over="ignore", under="ignore"):
        narrowed = array.astype(dtype)
    changed = narrowed != array if dtype.kind in "iu" else np.isinf(narrowed)
    if changed.any() and (lost := np.argwhere(changed & np.isfinite(array))).shape[0]:
        at = tuple(lost[0])
        where = "" if rows is None else f" in row {np.asarray(rows)[at[: np.ndim(rows)]]}"
        raise ValueError(
            f"{name} holds the {native(array.dtype)} value {array[at]}{where}, which does not fit "
            f"the device's {dtype}. Rescale or renumber it, or turn on jax_enable_x64."
        )
    return narrowed


def _not_numbers(array: np.ndarray, name: str, rows: np.ndarray) -> TypeError:
    """The error for a field of records, with the first record that is at fault."""
    odd = (item for item in np.ndenumerate(array) if not is_numeric(to_numpy(item[1], name).dtype))
    at, value = next(odd, next(np.ndenumerate(array)))
    if value is None:
        what, fix = "None", "give such records a number there, or leave the field out"
    elif isinstance(value, str):
        what, fix = "strings", "encode them as integers, or leave the field out"
    elif isinstance(value, bytes):
        what, fix = "bytes", "decode them into arrays, or leave the field out"
    else:
        what, fix = f"a {type(value).__name__}", "turn it into an array, or a dict of arrays"
    return TypeError(
        f"{name} holds {what} in record {rows[at[: rows.ndim]]}, which no device can hold. In "
        f"Records(..., map=), {fix}.{OR_HOST}"
    )
