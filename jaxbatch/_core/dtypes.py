"""The way from the user's values to arrays that a device can hold, with no silent change.

It has two steps. A source calls `to_numpy` on whatever it is given, such as a list, a tensor or a
data frame. Before a batch goes to a device, `narrow` casts it to the dtype that it will have there,
which has 32 bits unless JAX's x64 setting is on.

NumPy and JAX would round a large integer, drop a mask or wrap a value round on that way, and say
nothing. These functions raise an error instead. Their argument `name` is what the message calls the
value.
"""

import collections
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbatch._core.arrays import Array
from jaxbatch._core.extras import is_instance

OR_HOST = ' A Loader can also leave it on the host: give that entry "host" in sharding=.'
"""The last sentence of an error about values that no device can hold."""

# `np.asarray` takes values of exactly these types as they are.
_PLAIN_TYPES = {np.ndarray, int, float, bool, str, bytes}
_LIST_TYPES = (list, tuple, collections.deque)

# A device holds each key as its value, unless x64 is on.
_NARROWER = {
    np.dtype(np.int64): np.dtype(np.int32),
    np.dtype(np.uint64): np.dtype(np.uint32),
    np.dtype(np.float64): np.dtype(np.float32),
    np.dtype(np.complex128): np.dtype(np.complex64),
}


def x64_enabled() -> bool:
    """Return JAX's x64 setting on this thread. Read it before handing work to another thread."""
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


def native(dtype: np.dtype) -> np.dtype:
    """Return `dtype` in this machine's byte order."""
    if dtype.isnative:
        return dtype
    return dtype.newbyteorder("=")


def needs_x64(dtype: Any) -> bool:
    """Return whether a device holds `dtype` only with x64 on."""
    return dtype in _NARROWER


def device_dtype(dtype: np.dtype, x64: bool | None) -> np.dtype:
    """Return the dtype that `dtype` becomes on a device. `x64=None` means this thread's setting."""
    if x64 is None:
        x64 = x64_enabled()
    dtype = native(dtype)
    if x64:
        return dtype
    return _NARROWER.get(dtype, dtype)


def is_numeric(dtype: np.dtype) -> bool:
    """Return whether `dtype` is a number or a boolean that JAX knows."""
    # The characters stand for the floats of 16, 32 and 64 bits, and for the two complex types.
    if dtype.kind in "biu" or dtype.char in "efdFD":
        return True
    # JAX adds types such as bfloat16. They share their kinds with records ("V") and with the long
    # double ("g"), which it does not take.
    return dtype.kind in "Vf" and dtype.char not in "Vg" and jnp.issubdtype(dtype, jnp.number)


def is_pandas_or_torch(value: Any) -> bool:
    """Return whether `value` is an array of pandas or PyTorch, which `to_numpy` takes."""
    is_pandas = is_instance(value, "pandas", "DataFrame") or _is_pandas_column(value)
    return is_pandas or is_instance(value, "torch", "Tensor")


def _is_pandas_column(value: Any) -> bool:
    is_bare = is_instance(value, "pandas.api.extensions", "ExtensionArray")
    return is_bare or is_instance(value, "pandas", "Series", "Index")


def to_numpy(value: Any, name: str, x64: bool | None = None) -> np.ndarray:
    """Return any array in memory as a NumPy array, without a copy where that is possible.

    Code that runs in a worker has to pass `x64`, which is otherwise this thread's setting.
    """
    if type(value) in _PLAIN_TYPES:
        return np.asarray(value)
    if isinstance(value, _LIST_TYPES):
        array = np.asarray(value)
        if array.dtype == np.float64 and array.size and array.max() >= 2**63:
            # NumPy makes floats of integers that need uint64 beside ones that it takes for int64.
            items = np.asarray(value, object)
            if all(isinstance(item, int | np.integer) and item >= 0 for item in items.flat):
                return items.astype(np.uint64)
        check_integers(value, array, name, x64)
        return array
    if isinstance(value, bytes):
        return np.asarray(bytes(value))  # NumPy would take a subclass of bytes for a number.
    if is_instance(value, "torch", "Tensor"):
        return _from_tensor(value, name)
    if is_instance(value, "pandas", "DataFrame") or is_instance(value, "polars", "DataFrame"):
        return _from_data_frame(value, name, x64)
    if hasattr(value, "_mask") and not _is_pandas_column(value) and np.ma.is_masked(value):
        raise TypeError(
            f"{name} is a masked array, whose mask would be lost. "
            "Pass jaxbatch.Masked(array.filled(0), ~np.ma.getmaskarray(array))."
        )
    array = np.asarray(value)
    if array.dtype.kind in "fO":
        _refuse_missing_values(value, name)
    return array


def _from_tensor(tensor: Any, name: str) -> np.ndarray:
    if tensor.device.type != "cpu":
        raise TypeError(f"{name} is a tensor on {tensor.device}. Pass tensor.cpu().")
    if str(tensor.dtype) == "torch.bfloat16":
        # PyTorch cannot hand this type to NumPy, but float32 holds each of its values.
        return tensor.detach().float().numpy().astype(jnp.bfloat16)
    return tensor.numpy(force=True)


def _from_data_frame(frame: Any, name: str, x64: bool | None) -> np.ndarray:
    """Return the columns of a pandas or Polars frame side by side, in their common dtype."""
    if is_instance(frame, "pandas", "DataFrame"):
        columns = [frame.iloc[:, i] for i in range(frame.shape[1])]
    else:
        columns = frame.get_columns()
    arrays = [to_numpy(column, f"{name}[{column.name!r}]") for column in columns]

    merged = frame.to_numpy()
    if merged.dtype == object and arrays:
        # pandas gives objects for booleans beside numbers, where NumPy finds a numeric dtype.
        merged = np.stack(arrays, axis=1)

    dtype = device_dtype(merged.dtype, x64)
    for column, array in zip(columns, arrays, strict=True):
        if is_rounded(array, dtype):
            raise ValueError(
                f"{name} has floats beside the integer column {column.name!r}, which would be "
                "rounded. Pass a dict of its columns, so that each keeps its dtype."
            )
    return merged


def _refuse_missing_values(column: Any, name: str) -> None:
    """Refuse a column of numbers with gaps. NumPy makes NaN of those, and floats of integers."""
    if _is_pandas_column(column):
        # The dtype of a categorical column's values is that of its categories.
        values = getattr(column.dtype, "categories", column)
        # pandas' own `Float64` tells a gap from a NaN. In NumPy's floats, a NaN is a value.
        has_own_gaps = not isinstance(getattr(column.dtype, "na_value", np.nan), float)
        if values.dtype.kind not in ("biuf" if has_own_gaps else "biu"):
            return
        is_missing = np.asarray(column.isna())
        fix = "column.fillna(0)"
    elif is_instance(column, "polars", "Series"):
        is_missing = np.asarray(column.is_null())
        fix = "column.fill_null(0)"
    else:
        return
    if is_missing.any():
        raise ValueError(
            f"{name} has no value in row {is_missing.argmax()}. Drop such rows, or pass {fix}, "
            "with a mask beside it if you need one."
        )


def is_rounded(array: np.ndarray, dtype: np.dtype) -> bool:
    """Return whether `array` holds an integer that would change if it were cast to a float."""
    if array.dtype.kind not in "iu" or dtype.kind not in "fc" or not array.size:
        return False
    # A float has the bits of its mantissa and a leading 1, so it holds every integer up to here.
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    if -limit <= int(array.min()) and int(array.max()) <= limit:
        return False
    # It holds some of the larger ones too. Python compares an int with a float exactly.
    large = array[(array > limit) | (array < -limit)]
    return bool(large.astype(dtype).tolist() != large.tolist())


def check_integers(values: Any, array: np.ndarray, name: str, x64: bool | None) -> None:
    """Refuse nested lists with an integer that is rounded, because floats stand beside it.

    `array` is what NumPy made of `values`. The lists are searched only if that is float64 or
    complex128, and has a value beyond 2**24, up to which even float32 holds every integer.
    """
    if array.dtype.char not in "dD" or not (abs(array) >= 2**24).any():
        return
    dtype = device_dtype(array.dtype, x64)
    pending = [values]
    while pending:
        value = pending.pop()
        if isinstance(value, _LIST_TYPES):
            pending.extend(item for item in value if type(item) is not float)
        elif is_rounded(np.asarray(value), dtype):
            raise ValueError(
                f"{name} holds the integer {value} beside numbers that make it {dtype}, which "
                "would round it. Keep integers in a field of their own, or write it as a float to "
                "allow the rounding."
            )


def integers_join_as_floats(distinct: Collection[np.dtype]) -> bool:
    """Return whether NumPy would make floats of these integers, as it does of int64 and uint64."""
    return all(dtype.kind in "biu" for dtype in distinct) and np.result_type(*distinct).kind == "f"


def common_dtype(arrays: Sequence[np.ndarray]) -> np.dtype:
    """Return the dtype in which to join arrays. It is NumPy's, or uint64 where that is exact."""
    distinct = {array.dtype for array in arrays}
    if integers_join_as_floats(distinct) and all(x.min(initial=0) >= 0 for x in arrays):
        return np.dtype(np.uint64)
    return np.result_type(*distinct)


def check_joined(arrays: Sequence[Any], dtype: np.dtype, names: Sequence[str], x64: bool) -> None:
    """Refuse arrays whose values would change in their common `dtype`."""
    for name, array in zip(names, arrays, strict=True):
        if array.dtype.kind == dtype.kind or dtype.kind == "O" or not array.size:
            continue
        becomes_text = dtype.kind in "SU"
        if becomes_text or is_rounded(array, device_dtype(dtype, x64)):
            raise ValueError(
                f"{name} holds {array.dtype} values that would change beside the {dtype} of the "
                "others. Give them all one dtype."
            )


def check_numeric(dtype: np.dtype, name: str, other_fix: str = "") -> None:
    """Refuse a dtype that no device can hold. `other_fix` is a sentence to end the message with."""
    if is_numeric(dtype):
        return
    if dtype.kind in "UT":
        contents = "strings"
        fix = "Encode them as integers, for example with np.unique or a tokenizer"
    elif dtype.kind == "S":
        contents = "bytes"
        fix = "Decode them into arrays, with Records(..., map=)"
    elif dtype.kind == "O":
        contents = "Python objects"
        fix = (
            "Leave it out, make arrays of it in Records(data, map=), or use Ragged for sequences. "
            'Of a pandas column of categories or strings, pass column.astype("category").cat.codes'
        )
    elif dtype.kind in "Mm":
        contents = "dates"
        fix = "Convert them to numbers"
    elif dtype.kind == "V" and not dtype.names and dtype.itemsize <= 2:
        contents = "raw bits"
        lost = "bfloat16" if dtype.itemsize == 2 else "float8_e4m3fn"
        fix = f"A .npy file forgets types like {lost}, so name it again: array.view(jnp.{lost})"
        other_fix = ""  # These are numbers, so no other advice applies.
    elif dtype.kind == "V":
        contents = "structured records"
        fix = "Pass a dict with one array per field"
    else:
        contents = "values"
        fix = "Cast them"
    raise TypeError(
        f"{name} holds {contents} (dtype {dtype}), which no device can hold. {fix}.{other_fix}"
    )


def narrow(
    array: np.ndarray, name: str, x64: bool, rows: Array | range | None = None
) -> np.ndarray:
    """Return `array` in the dtype that it will have on a device. That may be the same object.

    Floats may lose precision. It is an error if one overflows, or if an integer changes at all.
    `rows` are the row numbers along the leading axes of `array`, for messages.
    """
    if not is_numeric(array.dtype):
        _refuse_non_numeric(array, name, rows)
    dtype = device_dtype(array.dtype, x64)
    if dtype.itemsize == array.itemsize:
        return array.astype(dtype, copy=False)

    with np.errstate(over="ignore", under="ignore"):
        narrowed = array.astype(dtype)
    # An integer that overflows wraps round, and a float becomes infinite.
    overflowed = narrowed != array if dtype.kind in "iu" else np.isinf(narrowed)
    if not overflowed.any():
        return narrowed
    # A value that was infinite before has not changed.
    positions = np.argwhere(overflowed & np.isfinite(array))
    if len(positions) == 0:
        return narrowed

    position = tuple(positions[0])
    in_row = ""
    if rows is not None:
        in_row = f" in row {_row_at(rows, position)}"
    raise ValueError(
        f"{name} holds the {native(array.dtype)} value {array[position]}{in_row}, which does not "
        f"fit the device's {dtype}. Rescale or renumber it, or turn on jax_enable_x64."
    )


def _refuse_non_numeric(array: np.ndarray, name: str, rows: Array | range | None) -> None:
    """Raise the error for an array that is not numeric, with the record at fault if it is known."""
    if rows is None:
        check_numeric(array.dtype, name)
    elif array.size and array.dtype.kind in "OSU":
        raise _non_numeric_record(array, name, rows)
    else:
        check_numeric(array.dtype, name, OR_HOST)


def _non_numeric_record(array: np.ndarray, name: str, rows: Array | range) -> TypeError:
    position, value = _first_non_numeric(array, name)
    if value is None:
        contents = "None"
        fix = "give such records a number there, or leave the field out"
    elif isinstance(value, str):
        contents = "strings"
        fix = "encode them as integers, or leave the field out"
    elif isinstance(value, bytes):
        contents = "bytes"
        fix = "decode them into arrays, or leave the field out"
    else:
        contents = f"a {type(value).__name__}"
        fix = "turn it into an array, or a dict of arrays"
    return TypeError(
        f"{name} holds {contents} in record {_row_at(rows, position)}, which no device can hold. "
        f"In Records(..., map=), {fix}.{OR_HOST}"
    )


def _first_non_numeric(array: np.ndarray, name: str) -> tuple[tuple[int, ...], Any]:
    """Return the position and the value of the first element that is not made of numbers."""
    for position, value in np.ndenumerate(array):
        if not is_numeric(to_numpy(value, name).dtype):
            return position, value
    # Every element is numeric, but is held as an object. So the first is as wrong as any.
    first = (0,) * array.ndim
    return first, array[first]


def _row_at(rows: Array | range, position: tuple[int, ...]) -> int:
    """Return the row number of a position in an array whose leading axes are those of `rows`."""
    numbers = np.asarray(rows)
    return numbers[position[: numbers.ndim]]
